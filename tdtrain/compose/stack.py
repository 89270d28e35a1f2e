"""The residual loop that every composition shares."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tdtrain.compose.blocks import MLPS, ResidualBlock, new_norm
from tdtrain.compose.conditioning import Conditioning
from tdtrain.compose.stages import Merge, Spread, scale_of_layers
from tdtrain.compose.sweep import Sweep
from tdtrain.errors import UsageError, require_choice, require_count
from tdtrain.lattice.geometry import OTHER_SHAPES, TIME, Lattice, checked_trained_shape
from tdtrain.lattice.grouping import Fill, Grouping
from tdtrain.lattice.layout import Layout
from tdtrain.lattice.limits import require_flags, require_number, require_size
from tdtrain.lattice.mask_index import MaskIndex
from tdtrain.lattice.packing import Packing, check_input
from tdtrain.lattice.plan import ScanPlan, Step
from tdtrain.lattice.rules import CellRule, KeyFunction, Listed, StepWindows
from tdtrain.lattice.scales import Scale, coarser_lattice, coarser_shape, fixed_layouts, sample_layouts
from tdtrain.mixers.attention import Attention
from tdtrain.mixers.base import Mixer, Rows
from tdtrain.mixers.encodings import ENCODINGS, Encoding

KEPT_BYTES = 24  # about what a block keeps for the backward pass, for each value that it is given
USUAL_CARD = 80 * 10**9  # bytes, in a plan for GPUs that this machine lacks
MOST_INDEXED_AT_ONCE = 2**22  # cells. A larger lattice is indexed at its first use, which a split never makes

MixerSource = nn.Module | Callable[[], nn.Module]
"""A built module, shared by all layers, or a factory that is called once per layer."""


def is_worth_recomputing(values: float, device: torch.device) -> bool:
    """`values` is the residual stream's size times the number of blocks."""
    if device.type != "cuda":
        return values * KEPT_BYTES > 2**31
    card = torch.cuda.get_device_properties(device).total_memory if torch.cuda.is_available() else USUAL_CARD
    return values * KEPT_BYTES > card // 2


class Composition(nn.Module):
    """Layers over the packed cells of a lattice. A subclass writes `build_layer`.

    `mixer` may also map each axis name to its own source, or be a list by layer, which repeats. `chunk` caps
    the rows per mixer call. `mlp_ratio` adds an `mlp`, `gelu` or `swiglu`, to each layer. `causal=False`
    makes time two-way. `encoding` is `rotary` or `relative`. `checkpoint` recomputes activations in the
    backward pass; by default, if they are large. `drop_path` is the chance that the last layer's blocks skip
    a sample. With `d_condition`, every block is modulated by a `condition` of that width.

    `stages` are the layers at each scale, each half as fine as the last. The stack then `comes_back` up
    through as many layers, or else ends at the coarsest scale. The plan has a step for each layer, and in
    `build_layer`, `lattice` is that of the layer's scale.

    `trained_shape` is the shape that the weights belong to, and `other_shape` says what the lattice's own
    then is: `finer`, the same domain in other cells, or `larger`, another number of the same cells.
    """

    follows_plan = True
    """False if the plan gives the depth only."""

    def __init__(
        self,
        mixer: MixerSource | Mapping[str, MixerSource] | Sequence[MixerSource | Mapping[str, MixerSource]],
        plan: ScanPlan,
        lattice: Lattice,
        d_model: int,
        *,
        dropout: float = 0.0,
        norm: bool | str = True,
        residual: bool = True,
        chunk: int | None = None,
        mlp_ratio: float = 0,
        causal: bool = True,
        encoding: str | None = None,
        n_heads: int = 4,
        checkpoint: bool | None = None,
        trained_shape: Sequence[int] | None = None,
        other_shape: str = "finer",
        norm_eps: float = 1e-5,
        mlp: str = "gelu",
        drop_path: float = 0.0,
        d_condition: int = 0,
        stages: Sequence[int] | None = None,
        comes_back: bool = True,
    ) -> None:
        super().__init__()
        require_size("d_model", d_model)
        require_count("n_heads", n_heads)
        require_number("mlp_ratio", mlp_ratio)
        require_number("dropout", dropout)
        require_number("norm_eps", norm_eps)
        require_number("drop_path", drop_path)
        require_flags(residual=residual, causal=causal, comes_back=comes_back)
        require_flags(checkpoint=False if checkpoint is None else checkpoint)
        require_choice("mlp", mlp, MLPS)
        if drop_path == 1 or (drop_path and not residual):
            raise UsageError("drop_path must be below 1, and needs the residual to go round a block.")
        conditioning = Conditioning(d_condition, d_model) if d_condition else None
        scales = [0] * len(plan) if stages is None else scale_of_layers(stages, comes_back)
        if len(scales) != len(plan):
            raise UsageError(f"stages={stages} need a plan of {len(scales)} steps, not of {len(plan)}.")
        require_choice("other_shape", other_shape, OTHER_SHAPES)
        if chunk is not None:
            require_count("chunk", chunk)
        if encoding is not None:
            require_choice("encoding", encoding, ENCODINGS)
        self.plan, self.lattice, self.d_model, self.n_heads = plan, lattice, d_model, n_heads
        self.chunk, self.causal, self.encoding, self.checkpoint = chunk, causal, encoding, checkpoint
        self.trained_shape, self.other_shape = checked_trained_shape(lattice, trained_shape), other_shape
        self.d_condition, self.drop_path, self.comes_back = d_condition, drop_path, comes_back
        self.mlp, self.mlp_ratio = mlp, mlp_ratio
        self.groupings: list[Grouping] = []  # those of the sweeps, which a mask per sample is indexed for
        self.mixed_axes: set[str | None] = set()  # those that a mixer was made for; None is all at once

        def fresh_norm() -> nn.Module:
            return new_norm(norm, d_model, norm_eps)

        def blocks_of(ops: Sequence[nn.Module]) -> list[nn.Module]:
            ops = [*ops, MLPS[mlp](d_model, max(round(mlp_ratio * d_model), 1))] if mlp_ratio else ops
            width = d_model if d_condition else 0
            return [ResidualBlock(fresh_norm(), op, dropout, residual, width) for op in ops]

        self.branches = nn.ModuleList()  # the blocks and changes of scale; stored weights have this name
        self.depths: list[float] = []  # of each branch's layer, as a share of all layers
        self._build_layers(mixer, scales, blocks_of, fresh_norm)
        self.tables = nn.ModuleList()  # the layouts, once they are built
        if lattice.n_cells <= MOST_INDEXED_AT_ONCE:
            self._build_tables(torch.get_default_device())
        self.conditioning = conditioning
        if encoding is not None and not any(isinstance(module, Encoding) for module in self.modules()):
            raise UsageError(
                f"{encoding} positions act inside attention, and this model has none. "
                "Use factorized, full or sincos positions, or the attention mixer."
            )

    def build_layer(self, index: int, step: Step) -> Sequence[nn.Module]:
        """One layer's operations, each `(h, packing) -> h`. Norm, residual and MLP are added round them."""
        raise NotImplementedError

    def _build_layers(
        self,
        mixer: Any,
        scales: Sequence[int],
        blocks_of: Callable[[Sequence[nn.Module]], list[nn.Module]],
        fresh_norm: Callable[[], nn.Module],
    ) -> None:
        """`scales` has each layer's. While it is built, the stack stands for that scale."""
        sources = [*mixer] if isinstance(mixer, list | tuple) else [mixer]
        if not sources:
            raise UsageError("A list of mixers needs at least one.")
        stands, factors = [(self.lattice, self.trained_shape, self.groupings)], []
        for _ in range(max(scales)):
            lattice, trained, _ = stands[-1]
            factors.append(tuple(min(length, 2) for length in trained))
            stands.append((coarser_lattice(lattice, factors[-1]), coarser_shape(trained, factors[-1]), []))
        steps = self.plan.resolve(self.lattice, warn=self.follows_plan)
        for index, (step, scale, before) in enumerate(zip(steps, scales, [0, *scales], strict=False)):
            if scale != before:
                change = Merge if scale > before else Spread
                self.branches.append(change(fresh_norm(), self.d_model, factors[min(scale, before)]))
            self.lattice, self.trained_shape, self.groupings = stands[scale]
            self._source = [sources[index % len(sources)]]  # in a list, or a shared module is registered
            self.branches.extend(blocks_of(self.build_layer(index, step)))
            self.depths += [(index + 1) / len(steps)] * (len(self.branches) - len(self.depths))
        del self._source  # a lambda would stop the stack from being pickled
        self.lattice, self.trained_shape, self.groupings = stands[0]
        self.coarser = tuple(
            Scale(lattice, tuple(groupings), merged)
            for (lattice, _, groupings), merged in zip(stands[1:], factors, strict=True)
        )

    @property
    def scales(self) -> tuple[Scale, ...]:
        """From the finest on."""
        return Scale(self.lattice, tuple(self.groupings)), *self.coarser

    @property
    def layouts(self) -> list[Layout | None]:
        """Those of the lattice's own mask, at each scale."""
        if not self.tables:
            self._build_tables(next(self.parameters(), torch.empty(0)).device)
        return [*self.tables]

    def _build_tables(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.tables.extend(fixed_layouts(self.scales, device))  # type: ignore[arg-type]

    def forward(self, x: Tensor, present: Tensor | None = None, condition: Tensor | None = None) -> Tensor:
        check_input(self.lattice, x, present, self.d_model)
        packing = self.packing(x, present)
        h, packing = self.encode(packing.pack(x), packing, condition)
        return packing.unpack(h)

    def packing(self, x: Tensor, present: Tensor | None) -> Packing:
        """`present` is best left on the CPU, where its index tables are built."""
        if present is None:
            return self.packing_with(self.layouts, x.shape[:-1])
        present = present.cpu()
        layouts = sample_layouts([scale.for_batch(x) for scale in self.scales], present, not x.is_cpu)
        return self.packing_with(MaskIndex(present, layouts).to(x.device).layouts, x.shape[:-1])

    def packing_with(self, layouts: Sequence[Layout | None], dims: Sequence[int]) -> Packing:
        """For a batch of `dims`, `(B, [T,] *shape)`, from its layout at each scale."""
        lead, coarser = dims[: 1 + self.lattice.time], None
        for scale, layout in zip(self.coarser[::-1], layouts[:0:-1], strict=True):
            coarser = Packing(scale.lattice, layout, (*lead, *scale.lattice.shape), coarser)
        return Packing(self.lattice, layouts[0], dims, coarser)

    def recomputes(self, values: int, device: torch.device) -> bool:
        """Whether a residual stream of this many values is checkpointed."""
        if self.checkpoint is None and self.training:
            return is_worth_recomputing(values * len(self.branches), device)
        return bool(self.checkpoint) and self.training

    def encode(self, h: Tensor, packing: Packing, condition: Tensor | None = None) -> tuple[Tensor, Packing]:
        """The packed output, with the packing of the scale that it is at."""
        h = self.run_packed(h, packing) if condition is None else self.run_packed(h, packing, condition)
        while not self.comes_back and packing.coarser is not None:
            packing = packing.coarser
        return h, packing

    def run_packed(self, h: Tensor, packing: Packing, condition: Tensor | None = None) -> Tensor:
        recompute, skips = self.recomputes(h.numel(), h.device), []
        further = self.block_inputs(condition, self.kept_paths(packing.dims[0], h), packing.dims[0])
        for branch, inputs in zip(self.branches, further, strict=True):
            if isinstance(branch, Merge):
                assert packing.coarser is not None
                skips.append((h, packing))
                h, packing = branch(h, packing, packing.coarser), packing.coarser
            elif isinstance(branch, Spread):
                skip, packing = skips.pop()
                h = branch(h, packing, skip)
            elif recompute:
                h = checkpoint(branch, h, packing, *inputs, use_reentrant=False)
            else:
                h = branch(h, packing, *inputs)
        return h

    def kept_paths(self, n_samples: int, like: Tensor) -> Tensor | None:
        """Stochastic depth (Huang et al., 2016), whose rate rises with depth to `drop_path`.

        `(branches, samples, 1)`: 0 where a block skips a sample, and elsewhere what keeps the mean.
        """
        if not (self.drop_path and self.training):
            return None
        draws = torch.rand(len(self.depths), n_samples, 1, dtype=torch.float32, device=like.device)
        rates = [self.drop_path * depth for depth in self.depths]
        kept = [(draw >= rate).to(like.dtype) / (1 - rate) for draw, rate in zip(draws, rates, strict=True)]
        return torch.stack(kept)

    def block_inputs(
        self, condition: Tensor | None, kept: Tensor | None, n_samples: int
    ) -> list[tuple[Tensor | None, ...]]:
        """For each branch, what a block takes after `h` and `packing`."""
        if self.conditioning is not None:
            condition = self.conditioning(condition, n_samples)
        elif condition is not None:
            raise UsageError("This model takes no `condition`. Build it with d_condition, that one's width.")
        if kept is None:
            return [() if condition is None else (condition,)] * len(self.branches)
        return [(condition, own) for own in kept]

    def new_mixer(self, axis: str | None = None) -> nn.Module:
        source = self._source[0]
        self.mixed_axes.add(axis)
        if isinstance(source, Mapping):
            if axis is None or axis not in source:
                wanted = "one mixer for all axes" if axis is None else f"a mixer for axis {axis!r}"
                raise UsageError(
                    f"{type(self).__name__} needs {wanted}, but was given mixers for {list(source)}."
                )
            source = source[axis]
        mixer = source if isinstance(source, nn.Module) or not callable(source) else source()
        if not isinstance(mixer, nn.Module):
            raise UsageError(
                f"{type(self).__name__} needs a mixer: a module, or a factory with no arguments that "
                f"returns one. It got mixer={mixer!r}."
            )
        return mixer

    def sweep_groups(
        self,
        mixer: nn.Module,
        group: KeyFunction | None = None,
        order: KeyFunction | None = None,
        *,
        join_time: bool = True,
    ) -> Sweep:
        """`mixer` over groups of cells, in an order of your own.

        `group` and `order` are called once, with the spatial coordinates `(n, rank)` of the lattice's cells.
        They return a key for each: `(n,)`, or `(n, k)` where the first counts most. Cells with the same
        `group` make a row, sorted by `order`; by default all cells do, in row-major order. With `join_time`
        a row holds its group at all steps, one after another.
        """
        require_flags(join_time=join_time)
        axes = self.lattice.axis_names if join_time else self.lattice.names
        return self.sweep(mixer, axes, rule=Listed(self.lattice, group, order))

    def sweep(
        self,
        mixer: nn.Module,
        axes: str | Sequence[str],
        direction: str = "both",
        *,
        mirror: bool = False,
        rule: CellRule | None = None,
        steps: StepWindows | None = None,
    ) -> Sweep:
        """`mixer` along one axis, or over a list of neighbouring axes that are flattened into one row.

        `mirror` reverses the cells inside each time step. `rule` and `steps` are those of `Grouping`.
        """
        if not axes:
            raise UsageError(f"A sweep needs an axis to mix along, and was given none of {self.lattice!r}.")
        indices = tuple(self.lattice.axis_index(axis) for axis in ([axes] if isinstance(axes, str) else axes))
        spatial = indices[1:] if self.lattice.time and indices[0] == 0 else indices
        joined = bool(spatial) and spatial != indices
        if indices != tuple(range(indices[0], indices[-1] + 1)) or (
            joined and len(spatial) < self.lattice.rank
        ):
            raise UsageError(
                f"A row spans neighbouring axes, and all or none of them with time; not {list(axes)}."
            )
        causal_time = self.causal and spatial != indices
        if causal_time and direction == "backward":
            raise UsageError(
                f"Sweeping {TIME} backward would leak the future. Pass causal=False if that is meant."
            )

        attends = isinstance(mixer, Mixer) and mixer.attends
        fill: Fill = "padded" if isinstance(mixer, Mixer) else "exact"
        is_ring = len(indices) == 1 and self._wraps(indices[0]) and rule is None
        if isinstance(mixer, Mixer) and mixer.keeps_gaps and (isinstance(axes, str) or is_ring):
            fill = "spaced"
        if type(mixer) is Attention and not causal_time and direction == "both" and rule is None:
            fill = "shared"  # not for a subclass, which may mix across the lines of a row
        flipped = indices if direction == "backward" else spatial if mirror else ()
        ragged = isinstance(mixer, Mixer) and mixer.takes_ragged and self.chunk is None
        if isinstance(mixer, Mixer) and mixer.keeps_gaps:
            ragged &= fill == "spaced" and rule is None and len(indices) == 1
        grouping = Grouping(indices, flipped, fill, rule, steps, ragged)
        if grouping not in self.groupings:
            self.groupings.append(grouping)
        step_size = self.lattice.n_valid if rule is None else rule.longest
        facts = Rows(
            causal=causal_time or direction != "both",
            step_size=step_size if attends and joined and causal_time else 1,
            spacing=self._spacing(indices[0]) if len(indices) == 1 else 1.0,
            periodic=is_ring and fill == "spaced" and direction == "both",
        )
        encoding = self.new_encoding(indices, getattr(mixer, "n_heads", None)) if attends else None
        return Sweep(mixer, grouping, facts, encoding, self.chunk)

    def new_encoding(self, axes: Sequence[int], n_heads: int | None = None) -> Encoding | None:
        if self.encoding is None:
            return None
        extents = self.trained_shape if self.other_shape == "finer" else self.lattice.shape

        def along(shape: Sequence[int]) -> list[int | None]:
            return [None if axis < self.lattice.time else shape[axis - self.lattice.time] for axis in axes]

        spacing, wraps = [*map(self._spacing, axes)], [*map(self._wraps, axes)]
        kind = ENCODINGS[self.encoding]
        return kind(along(self.trained_shape), spacing, n_heads or self.n_heads, wraps, along(extents))

    def _wraps(self, axis: int) -> bool:
        return self.lattice.axis_names[axis] in self.lattice.periodic

    def _spacing(self, axis: int) -> float:
        spatial = axis - self.lattice.time
        if spatial < 0 or self.other_shape == "larger":
            return 1.0
        return self.trained_shape[spatial] / self.lattice.shape[spatial]

    def extra_repr(self) -> str:
        return f"d_model={self.d_model}, layers={len(self.plan)}, lattice={self.lattice!r}"
