"""Embedding, positions, a composition and a head."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.compose import COMPOSITIONS, Composition, Flatten
from tdtrain.compose.blocks import new_norm
from tdtrain.compose.stages import scale_of_layers
from tdtrain.errors import UsageError, require_choice, require_count
from tdtrain.lattice.geometry import Lattice, checked_trained_shape
from tdtrain.lattice.layout import Layout
from tdtrain.lattice.limits import require_number, require_size
from tdtrain.lattice.mask_index import MaskIndex
from tdtrain.lattice.packing import Packing, check_input
from tdtrain.lattice.traced_packing import TracedPacking
from tdtrain.mixers.encodings import ENCODINGS
from tdtrain.models.cell_layers import CellConv, Refinement
from tdtrain.models.choices import (
    Mixers,
    alternating_plain_modules,
    cyclic_plan,
    given_directions,
    mixer_factories,
    two_way_axes,
)
from tdtrain.models.mask_indexer import MaskIndexer
from tdtrain.models.patches import Embedding, OverlappingPatches, Patches
from tdtrain.models.pooling import ClassToken, mean_pool, with_class_slice
from tdtrain.models.positions import POSITIONS, AddedPositions
from tdtrain.models.regridding import NEEDS_ALL_CELLS, PLACES, Regridding
from tdtrain.models.tubelets import Tubelets
from tdtrain.models.unmet import Asked, refuse_options_of_others, refuse_unmet, unmet_arguments
from tdtrain.ops import Linear
from tdtrain.ops.gate import is_exporting, outside_graph
from tdtrain.ops.precision import cast_together


class Encoded(NamedTuple):
    """A batch as the last layer leaves it."""

    tokens: Tensor
    """After the last norm, `(frames, n, D)`. `packing.unpack` puts them in their places."""
    packing: Packing
    """Of the tokens' lattice; with `pool`, of the coarsest scale, or with the class token's slice."""
    mask: Tensor | None
    """The batch's `present`, on the device."""
    stem: Tensor | None
    """With `d_cell`, each cell's own features."""
    patches: Tensor
    exists: Tensor | None
    """Each step's patches, as `Patches.split` gives them."""


class LatticeModel(nn.Module):
    """`(B, [T,] *shape, d_input)` to `(B, [T,] *shape, d_output)`, or to `(B, d_output)` with `pool`.

    `mixer` may be a list by layer, which repeats, or map axis names to mixers; an axis left out gets
    attention. `n_layers=None` is twice the number of axes, and at least 4. `stages` are the layers at each
    scale in its place, and without `pool` there are as many on the way back up. `pool` is `mean` or `cls`.
    `order` and `directions` make the cyclic plan. `time_patch` is the number of steps in a token.
    `overlap` lets a patch read and write that many cells beyond each side. `d_cell` is the width of a
    convolution on the cells before the patches, and of one after them. `position_scale` is the starting
    size of added positions. `norm` is `layer`, `rms`, or False for none in the blocks.

    `trained_shape` is the shape that the weights belong to, and `other_shape` says what the lattice's own
    then is: `finer`, the same domain in other cells, or `larger`, another number of the same cells. With
    `regrid`, which says where values lie, finer data is interpolated to the trained shape and back.

    `options` go to the composition. `unmet` has the reason for each argument that this model cannot obey.
    They are refused, unless `strict` is False.
    """

    def __init__(
        self,
        lattice: Lattice,
        d_input: int,
        d_output: int,
        composition: str | type[Composition] = "axial",
        mixer: Mixers = "attention",
        d_model: int = 64,
        n_layers: int | None = None,
        n_heads: int = 4,
        mlp_ratio: float = 2,
        positions: str = "factorized",
        causal: bool = True,
        *,
        patch: int | Sequence[int] = 1,
        time_patch: int = 1,
        stages: Sequence[int] | None = None,
        overlap: int = 0,
        d_cell: int = 0,
        position_scale: float = 1.0,
        pool: str | None = None,
        order: Sequence[str] | None = None,
        directions: str | Mapping[str, str] | None = None,
        trained_shape: Sequence[int] | None = None,
        other_shape: str = "finer",
        regrid: str | None = None,
        norm: bool | str = "layer",
        norm_eps: float = 1e-5,
        strict: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        require_count("d_input", d_input)
        require_count("d_output", d_output)
        require_size("d_model", d_model)
        require_size("time_patch", time_patch)
        require_number("position_scale", position_scale)
        if d_cell:
            require_size("d_cell", d_cell)
        require_choice("positions", positions, POSITIONS)
        if pool is not None:
            require_choice("pool", pool, ("mean", "cls"))
        if isinstance(composition, str):
            require_choice("composition", composition, COMPOSITIONS)
            refuse_options_of_others(composition, options)
            composition = COMPOSITIONS[composition]
        self.lattice, self.d_input, self.pool, self.other_shape = lattice, d_input, pool, other_shape
        self.regridding = None
        if regrid is not None:
            require_choice("regrid", regrid, PLACES)
            if other_shape == "larger":
                raise UsageError("regrid interpolates a finer grid, so it cannot go with other_shape=larger.")
            if (shape := checked_trained_shape(lattice, trained_shape)) != lattice.shape:
                self.regridding, lattice = Regridding(lattice, shape, regrid), lattice.resized(shape)

        patches = (
            OverlappingPatches(lattice, patch, trained_shape, overlap, other_shape)
            if overlap
            else Patches(lattice, patch, trained_shape, other_shape)
        )
        time_patch, asked_steps = time_patch if lattice.time else 1, time_patch
        self.tubelets = Tubelets(time_patch, lags=causal and not pool) if time_patch > 1 else None
        self.patches = patches if patches.volume * time_patch > 1 else None
        if self.tubelets is not None:  # steps beyond the ends of time are absent, so there is always a mask
            patches.valid = lattice.mask
        self.tokens = patches.lattice
        self.layout = None if self.tokens.is_dense or pool != "cls" else Layout(self.tokens.mask)
        self.stem = CellConv(lattice, patches, d_input, d_cell) if d_cell else None
        self.embed = Embedding(d_cell or d_input, patches.volume * time_patch, d_model)
        added = positions not in (*ENCODINGS, "none")
        self.positions = (
            AddedPositions(
                positions, patches.trained_grid, d_model, lattice.time, position_scale, other_shape
            )
            if added
            else None
        )
        by_axis = not issubclass(composition, Flatten)
        self.class_token = ClassToken(self.tokens, d_model, whole_slice=by_axis) if pool == "cls" else None
        inner = self.tokens if self.class_token is None else self.class_token.lattice
        trained = [n + i - t for n, i, t in zip(patches.trained_grid, inner.shape, patches.grid, strict=True)]
        if by_axis and [size > 1 for size in trained] != [size > 1 for size in inner.shape]:
            raise UsageError(
                f"Weights for a grid of {tuple(trained)} tokens do not fit one of {inner.shape}: "
                "an axis of length 1 has no layers, so it must have that length in both or in neither."
            )
        factories = mixer_factories(mixer, inner, d_model, n_heads)
        depth = n_layers
        if stages is not None:
            options |= {"stages": stages, "comes_back": not pool}
            depth = len(scale_of_layers(stages, comes_back=not pool))
        plan = cyclic_plan(inner, depth, order, given := given_directions(directions, inner, causal))
        if composition.follows_plan:
            undecided = [axis for axis in two_way_axes(inner, causal) if axis not in given]
            plan = alternating_plain_modules(plan, factories, undecided)
        self.stack = composition(
            factories,
            plan,
            inner,
            d_model,
            mlp_ratio=mlp_ratio,
            causal=causal,
            encoding=positions if positions in ENCODINGS else None,
            n_heads=n_heads,
            trained_shape=trained,
            other_shape=other_shape,
            norm=norm,
            norm_eps=norm_eps,
            **options,
        )
        self.norm = new_norm(norm or True, d_model, norm_eps)
        self.to_steps = Linear(d_model, time_patch * d_model) if self.tubelets and not pool else None
        self.refinement = Refinement(lattice, patches, d_model, d_cell) if d_cell and not pool else None
        self.head = (
            Linear(d_model, d_output if pool else d_output * patches.volume)
            if self.refinement is None
            else Linear(d_cell, d_output)
        )
        for tables in filter(None, (self.patches, self.layout)):
            tables.to(self.embed.weight.device)  # they were built on the CPU, whatever the default device
        self._geometry = self.mask_indexer().geometry
        self._linears = tuple(module for module in self.modules() if isinstance(module, Linear))
        asked = Asked(mixer, order, directions, position_scale, n_layers, stages, asked_steps)
        self.unmet = unmet_arguments(self, asked, factories)
        if strict:
            refuse_unmet(self.unmet)

    def mask_indexer(self, bucketed: bool | None = None) -> MaskIndexer:
        """A picklable function from `present` to the `MaskIndex` that `forward` takes in its place.

        It holds no weights and works on the CPU, so a DataLoader's workers can run it. `bucketed` rounds
        sizes up to a few shapes, which a GPU or a compiler plans for once. That is the default unless the
        model is on the CPU now.
        """
        return MaskIndexer(
            self.lattice,
            None if self.patches is None else tuple(self.patches.sizes),
            self.tubelets,
            self.tokens,
            self.class_token is not None,
            self.stack.scales,
            not self.embed.weight.is_cpu if bucketed is None else bucketed,
        )

    def forward(
        self, x: Tensor, present: Tensor | MaskIndex | None = None, condition: Tensor | None = None
    ) -> Tensor:
        """`present` is best left on the CPU, wherever `x` is: on a device it has to be read back.

        `condition`, `(B, d_condition)`, is for a model that was built with that width.
        """
        check_input(self.lattice, x, present, self.d_input)
        is_indexed = self.regridding is None and not is_exporting()
        if present is not None and is_indexed and not self._is_ready(present, x):
            is_compiled = torch.compiler.is_dynamo_compiling()
            present = self._index_for_graph(present, x) if is_compiled else self._index(present, x)
        # A recomputed block runs outside this call, so it has to cast its own weights.
        frames = math.prod(x.shape[: 1 + self.lattice.time]) // (self.tubelets.size if self.tubelets else 1)
        recomputes = self.stack.recomputes(frames * self.stack.lattice.n_cells * self.stack.d_model, x.device)
        with cast_together(() if recomputes else self._linears, x):
            y = self.decode(self.encode(self._on_trained_grid(x, present), present, condition))
            return y if self.pool or self.regridding is None else self.regridding(y, "back")

    def features(
        self, x: Tensor, present: Tensor | MaskIndex | None = None, condition: Tensor | None = None
    ) -> Tensor:
        """`(B, d_model)`: the class token, or else the mean of the tokens, as the head would get them."""
        check_input(self.lattice, x, present, self.d_input)
        return self._pooled(self.encode(self._on_trained_grid(x, present), present, condition))

    def encode(
        self, x: Tensor, present: Tensor | MaskIndex | None = None, condition: Tensor | None = None
    ) -> Encoded:
        """All that comes before the head. It neither checks nor regrids its input."""
        layouts = self.stack.layouts if self.class_token is None else [self.layout, *self.stack.layouts]
        mask = stem = exists = traced = None
        if isinstance(present, Tensor) and is_exporting():
            mask, traced = present, self.mask_indexer().of_tokens(present)
        elif present is not None:
            index: Any = present if self._is_ready(present, x) else self._index(present, x)
            mask, layouts = index.mask, index.for_compiler if torch.compiler.is_compiling() else index.layouts
        if self.stem is not None:
            x = F.gelu(stem := self.stem(x, mask))
        if self.patches is not None:
            x, exists = self.patches.split(x, self.patches.cell_mask(x, mask))
        inputs: list[Any] = [x, exists]
        if self.tubelets is not None:
            inputs = [self.tubelets.split(part) for part in inputs]
        dims = inputs[0].shape[:-1]
        if self.class_token is None:
            packing = self.stack.packing_with(layouts, dims)
        else:
            packing = Packing(self.tokens, layouts[0], dims)
        packing = self._with_traced(packing, traced)
        h = self.embed(*(None if part is None else packing.pack(part) for part in inputs))  # (frames, n, D)
        if self.positions is not None:
            h = self.positions(h, packing)
        if self.class_token is not None:
            tokens = self.class_token.prepend(packing.unpack(h))
            packing = self.stack.packing_with(layouts[1:], tokens.shape[:-1])
            packing = self._with_traced(
                packing, None if traced is None else with_class_slice(traced, self.tokens)
            )
            h = packing.pack(tokens)
        h, packing = self.stack.encode(h, packing, condition)
        return Encoded(self.norm(h), packing, mask, stem, x, exists)

    def decode(self, encoded: Encoded) -> Tensor:
        """The head, and the way from tokens back to cells."""
        if self.pool:
            return self.head(self._pooled(encoded))
        h, packing, mask, stem, *_ = encoded
        head = (self.refinement or self).head
        y = packing.unpack(head(h)) if self.tubelets is None else head(self.at_each_step(encoded))
        if self.patches is not None:
            y = self.patches.merge(y, self.patches.cell_mask(y, mask))
        if self.refinement is None:
            return y
        return self.refinement.join.zeroed(self.head(self.refinement(y, stem, mask)), mask)

    def _is_ready(self, present: Tensor | MaskIndex, x: Tensor) -> bool:
        is_ours = isinstance(present, MaskIndex) and present.made_for == self._geometry
        return is_ours and present.mask.device == x.device  # type: ignore[union-attr]

    def _index(self, present: Tensor | MaskIndex, x: Tensor) -> MaskIndex:
        scales = tuple(scale.for_batch(x) for scale in self.stack.scales)
        return replace(self.mask_indexer(), scales=scales).index(present).to(x.device)

    @outside_graph
    def _index_for_graph(self, present: Tensor | MaskIndex, x: Tensor) -> MaskIndex:
        return self.mask_indexer(bucketed=True).index(present).to(x.device)

    def _with_traced(self, packing: Packing, mask: Tensor | None) -> Packing:
        factors = [scale.factors for scale in self.stack.coarser]
        return packing if mask is None else TracedPacking(packing, mask, factors)

    def _on_trained_grid(self, x: Tensor, present: Tensor | MaskIndex | None) -> Tensor:
        if self.regridding is None:
            return x
        if present is not None:
            raise UsageError(NEEDS_ALL_CELLS)
        return self.regridding(x, "there")

    def _pooled(self, encoded: Encoded) -> Tensor:
        if self.class_token is None:
            return mean_pool(encoded.tokens, encoded.packing)
        return self.class_token.read(encoded.packing.unpack(encoded.tokens))

    def at_each_step(self, encoded: Encoded) -> Tensor:
        """`(B, T, *grid, D)`. Where tubelets lag, a step also reads the latest inputs of its own patch."""
        (h, packing, *_, patches, exists), tubelets = encoded, self.tubelets
        assert tubelets is not None and self.to_steps is not None and exists is not None
        h = tubelets.merge(packing.unpack(self.to_steps(h)), patches.shape[1])
        if not tubelets.lags:
            return h
        return F.gelu(h + self.embed(*map(tubelets.ending_at_each_step, (patches, exists))))
