"""Embedding, positions, a composition and a head."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.compose import COMPOSITIONS, Composition, Flatten
from tdtrain.compose.stack import new_norm
from tdtrain.errors import UsageError, require_choice, require_count
from tdtrain.lattice.geometry import Lattice, checked_trained_shape
from tdtrain.lattice.layout import Layout, built_ahead
from tdtrain.lattice.limits import require_number, require_size
from tdtrain.lattice.mask_index import MaskIndex
from tdtrain.lattice.packing import Packing, check_input
from tdtrain.mixers.encodings import ENCODINGS
from tdtrain.models.cell_layers import CellConv, Refinement
from tdtrain.models.choices import (
    MixerChoice,
    cyclic_plan,
    default_directions,
    given_directions,
    mixer_factories,
)
from tdtrain.models.mask_indexer import MaskIndexer
from tdtrain.models.patches import Embedding, OverlappingPatches, Patches
from tdtrain.models.pooling import ClassToken, mean_pool
from tdtrain.models.positions import POSITIONS, AddedPositions
from tdtrain.models.regridding import NEEDS_ALL_CELLS, PLACES, Regridding
from tdtrain.models.unmet import refuse_unmet, unmet_arguments
from tdtrain.ops import Linear
from tdtrain.ops.precision import cast_together


class LatticeModel(nn.Module):
    """`(B, [T,] *shape, d_input)` to `(B, [T,] *shape, d_output)`, or to `(B, d_output)` with `pool`.

    `mixer` may map axis names to mixers; an axis left out gets attention. `n_layers=None` is twice the
    number of axes, and at least 4. `pool` is `mean` or `cls`. `order` and `directions` make the cyclic plan.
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
        mixer: MixerChoice | Mapping[str, MixerChoice] = "attention",
        d_model: int = 64,
        n_layers: int | None = None,
        n_heads: int = 4,
        mlp_ratio: float = 2,
        positions: str = "factorized",
        causal: bool = True,
        *,
        patch: int | Sequence[int] = 1,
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
        require_number("position_scale", position_scale)
        if d_cell:
            require_size("d_cell", d_cell)
        require_choice("positions", positions, POSITIONS)
        if pool is not None:
            require_choice("pool", pool, ("mean", "cls"))
        if isinstance(composition, str):
            require_choice("composition", composition, COMPOSITIONS)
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
        self.patches = patches if patches.volume > 1 else None
        self.tokens = patches.lattice
        self.layout = None if self.tokens.is_dense else Layout(self.tokens.mask)
        self.stem = CellConv(lattice, patches, d_input, d_cell) if d_cell else None
        self.embed = Embedding(d_cell or d_input, patches.volume, d_model)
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
        usual = default_directions(factories, inner, causal) if composition.follows_plan else {}
        self.stack = composition(
            factories,
            cyclic_plan(inner, n_layers, order, usual | given_directions(directions, inner, causal)),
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
        self.refinement = Refinement(lattice, patches, d_model, d_cell) if d_cell and not pool else None
        self.head = (
            Linear(d_model, d_output if pool else d_output * patches.volume)
            if self.refinement is None
            else Linear(d_cell, d_output)
        )
        for tables in filter(None, (self.patches, self.layout)):
            tables.to(self.embed.weight.device)  # they were built on the CPU, whatever the default device
        self._linears = tuple(module for module in self.modules() if isinstance(module, Linear))
        self.unmet = unmet_arguments(self, mixer, factories, order, directions, position_scale)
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
            self.tokens,
            None if self.class_token is None else self.class_token.lattice,
            tuple(self.stack.groupings),
            not self.embed.weight.is_cpu if bucketed is None else bucketed,
        )

    def forward(self, x: Tensor, present: Tensor | MaskIndex | None = None) -> Tensor:
        """`present` is best left on the CPU, wherever `x` is: on a device it has to be read back."""
        check_input(self.lattice, x, present, self.d_input)
        # A recomputed block runs outside this call, so it has to cast its own weights.
        frames = math.prod(x.shape[: 1 + self.lattice.time])
        recomputes = self.stack.recomputes(frames * self.stack.lattice.n_cells * self.stack.d_model, x.device)
        with cast_together(() if recomputes else self._linears, x):
            if self.regridding is None:
                return self._predict(x, present)
            if present is not None:
                raise UsageError(NEEDS_ALL_CELLS)
            y = self._predict(self.regridding(x, "there"), None)
            return y if self.pool else self.regridding(y, "back")

    def _predict(self, x: Tensor, present: Tensor | MaskIndex | None) -> Tensor:
        layouts = [self.stack.layout] if self.class_token is None else [self.layout, self.stack.layout]
        mask = cell_mask = exists = None
        if present is not None:
            indexer = replace(self.mask_indexer(), groupings=built_ahead(self.stack.groupings, x))
            index = indexer.index(present).to(x.device)
            mask, layouts = index.mask, [*index.layouts]
        if self.stem is not None:
            x = F.gelu(own := self.stem(x, mask))
        if self.patches is not None:
            cell_mask = self.patches.cell_mask(x, mask)
            x, exists = self.patches.split(x, cell_mask)
        packing = Packing(self.tokens, layouts[0], x.shape[:-1])
        h = self.embed(packing.pack(x), None if exists is None else packing.pack(exists))  # (frames, n, D)
        if self.positions is not None:
            h = self.positions(h, packing)
        if self.class_token is not None:
            tokens = self.class_token.prepend(packing.unpack(h))
            packing = Packing(self.stack.lattice, layouts[1], tokens.shape[:-1])
            tokens = packing.unpack(self.stack.run_packed(packing.pack(tokens), packing))
            return self.head(self.norm(self.class_token.read(tokens)))
        h = self.norm(self.stack.run_packed(h, packing))
        if self.pool:
            return self.head(mean_pool(h, packing))
        y = packing.unpack((self.refinement or self).head(h))
        y = y if self.patches is None else self.patches.merge(y, cell_mask)
        if self.refinement is None:
            return y
        return self.refinement.join.zeroed(self.head(self.refinement(y, own, mask)), mask)
