"""Embedding, positions, a composition and a head."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from tdtrain.compose import COMPOSITIONS, Composition
from tdtrain.errors import UsageError, require_choice, require_count
from tdtrain.lattice.geometry import TIME, Lattice
from tdtrain.lattice.layout import Layout
from tdtrain.lattice.packing import Packing, check_input
from tdtrain.lattice.plan import ScanPlan
from tdtrain.mixers import MIXERS, Mixer
from tdtrain.mixers.encodings import ENCODINGS
from tdtrain.models.patches import Embedding, Patches
from tdtrain.models.pooling import ClassToken, mean_pool
from tdtrain.models.positions import POSITIONS, AddedPositions

MixerChoice = str | Callable[..., nn.Module]
"""A built-in's name, or a class or function that takes `d_model`, and `n_heads` if it has that argument."""


class LatticeModel(nn.Module):
    """`(B, [T,] *shape, d_input)` to `(B, [T,] *shape, d_output)`, or to `(B, d_output)` with `pool`.

    `mixer` may map axis names to mixers; an axis left out gets attention. `n_layers=None` is twice the
    number of axes, and at least 4. `pool` is `mean` or `cls`. `order` and `directions` make the cyclic plan.
    `trained_shape` is the shape that the weights belong to. `options` go to the composition.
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
        pool: str | None = None,
        order: Sequence[str] | None = None,
        directions: str | Mapping[str, str] | None = None,
        trained_shape: Sequence[int] | None = None,
        norm_eps: float = 1e-5,
        **options: Any,
    ) -> None:
        super().__init__()
        for name, size in {"d_input": d_input, "d_output": d_output, "d_model": d_model}.items():
            require_count(name, size)
        require_choice("positions", positions, POSITIONS)
        if pool is not None:
            require_choice("pool", pool, ("mean", "cls"))
        if isinstance(composition, str):
            require_choice("composition", composition, COMPOSITIONS)
            composition = COMPOSITIONS[composition]
        self.lattice, self.d_input, self.pool = lattice, d_input, pool

        patches = Patches(lattice, patch)
        self.patches = patches if patches.volume > 1 else None
        self.tokens = patches.lattice
        self.layout = None if self.tokens.is_dense else Layout(self.tokens.mask)
        trained_grid = patches.grid_for(trained_shape or lattice.shape)
        self.embed = Embedding(d_input, patches.volume, d_model)
        added = positions not in (*ENCODINGS, "none")
        self.positions = AddedPositions(positions, trained_grid, d_model) if added else None
        self.class_token = ClassToken(self.tokens, d_model) if pool == "cls" else None
        inner = self.tokens if self.class_token is None else self.class_token.lattice
        self.stack = composition(
            mixer_factories(mixer, inner, d_model, n_heads),
            _plan(inner, n_layers, order, directions or _default_directions(mixer, inner, causal)),
            inner,
            d_model,
            mlp_ratio=mlp_ratio,
            causal=causal,
            encoding=positions if positions in ENCODINGS else None,
            n_heads=n_heads,
            trained_shape=[
                n + i - t for n, i, t in zip(trained_grid, inner.shape, self.tokens.shape, strict=True)
            ],
            **options,
        )
        self.norm = nn.LayerNorm(d_model)
        self.head: nn.Module = nn.Linear(d_model, d_output if pool else d_output * patches.volume)
        for norm in (self.norm, *(branch.norm for branch in self.stack.branches)):
            norm.eps = norm_eps  # type: ignore[union-attr]

    def forward(self, x: Tensor, present: Tensor | None = None) -> Tensor:
        check_input(self.lattice, x, present, self.d_input)
        cell_mask = exists = None
        if self.patches is not None:
            cell_mask = self.patches.cell_mask(x, present)
            x, exists = self.patches.split(x, cell_mask)
            present = None if present is None or exists is None else exists.any(-1)
        layout = self.stack.layout if self.class_token is None else self.layout
        packing = Packing(self.tokens, layout, x.shape[:-1], present)
        h = self.embed(packing.pack(x), None if exists is None else packing.pack(exists))  # (frames, n, D)
        if self.positions is not None:
            h = self.positions(h, packing)
        if self.class_token is not None:
            tokens = self.stack(*self.class_token.prepend(packing.unpack(h), present))
            return self.head(self.norm(self.class_token.read(tokens)))
        h = self.norm(self.stack.run_packed(h, packing))
        if self.pool:
            return self.head(mean_pool(h, packing))
        y = packing.unpack(self.head(h))
        return y if self.patches is None else self.patches.merge(y, cell_mask)


def mixer_factories(
    mixer: MixerChoice | Mapping[str, MixerChoice], lattice: Lattice, d_model: int, n_heads: int
) -> Any:
    """What a composition takes as its `mixer`: a factory with no arguments, or one for each axis."""
    if isinstance(mixer, Mapping):
        for axis in mixer:
            require_choice("axis", axis, lattice.axis_names)
        return {
            axis: mixer_factories(mixer.get(axis, "attention"), lattice, d_model, n_heads)
            for axis in lattice.axis_names
        }
    if isinstance(mixer, str):
        require_choice("mixer", mixer, MIXERS)
        mixer = MIXERS[mixer]
    if mixer is None or isinstance(mixer, nn.Module):
        return mixer
    takes = inspect.signature(mixer).parameters
    if not takes:
        return mixer
    return partial(mixer, d_model, n_heads=n_heads) if "n_heads" in takes else partial(mixer, d_model)


def _default_directions(
    mixer: MixerChoice | Mapping[str, MixerChoice], lattice: Lattice, causal: bool
) -> dict[str, str]:
    """A plain module may be one-way, so it is given a spatial axis in both orders by turns."""
    directions = {}
    for axis in lattice.axis_names:
        choice = mixer.get(axis, "attention") if isinstance(mixer, Mapping) else mixer
        kind = (
            choice.func
            if isinstance(choice, partial)
            else type(choice)
            if isinstance(choice, nn.Module)
            else choice
        )
        is_plain = isinstance(kind, type) and not issubclass(kind, Mixer)
        directions[axis] = (
            "alternate" if is_plain and not (causal and lattice.time and axis == TIME) else "both"
        )
    return directions


def _plan(
    lattice: Lattice, n_layers: int | None, order: Sequence[str] | None, directions: str | Mapping[str, str]
) -> ScanPlan:
    axes = order or lattice.long_axes or lattice.axis_names
    if isinstance(axes, str):
        raise UsageError(f"order is a list of axis names, not {order!r}.")
    if not isinstance(directions, str):
        for axis in directions:
            require_choice("axis", axis, lattice.axis_names)
        directions = {axis: way for axis, way in directions.items() if axis in axes}
    return ScanPlan.cyclic(axes, max(4, 2 * len(axes)) if n_layers is None else n_layers, directions)
