"""The residual loop that every composition shares."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tdtrain.compose.sweep import Sweep
from tdtrain.errors import UsageError, require_choice, require_count
from tdtrain.lattice.geometry import OTHER_SHAPES, TIME, Lattice, checked_trained_shape
from tdtrain.lattice.layout import Fill, Grouping, Layout, built_ahead, sample_layout
from tdtrain.lattice.limits import require_flags, require_number, require_size
from tdtrain.lattice.mask_index import MaskIndex
from tdtrain.lattice.packing import Packing, check_input, needs_index
from tdtrain.lattice.plan import ScanPlan, Step
from tdtrain.mixers.attention import Attention
from tdtrain.mixers.base import Mixer, Rows
from tdtrain.mixers.encodings import ENCODINGS, Encoding
from tdtrain.ops import Linear, LinearPair, block

KEPT_BYTES = 24  # about what a block keeps for the backward pass, for each value that it is given

NORMS: dict[str, Callable[..., nn.Module]] = {"layer": nn.LayerNorm, "rms": nn.RMSNorm}

MixerSource = nn.Module | Callable[[], nn.Module]
"""A built module, shared by all layers, or a factory that is called once per layer."""


def is_worth_recomputing(values: float, device: torch.device) -> bool:
    """`values` is the residual stream's size times the number of blocks."""
    room = torch.cuda.get_device_properties(device).total_memory // 2 if device.type == "cuda" else 2**31
    return values * KEPT_BYTES > room


def new_norm(kind: bool | str, d_model: int, eps: float) -> nn.Module:
    """True is `layer`, and False is none."""
    if isinstance(kind, bool):
        return nn.LayerNorm(d_model, eps) if kind else nn.Identity()
    require_choice("norm", kind, NORMS)
    return NORMS[kind](d_model, eps)


class MLP(nn.Module):
    """Two linear maps with a GELU between them, applied to each cell alone."""

    def __init__(self, d_model: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = Linear(d_model, hidden), Linear(hidden, d_model)

    def forward(self, h: Tensor, packing: Packing) -> Tensor:
        return self.down(F.gelu(self.up(h)))

    def without_rows(self, packing: Packing) -> LinearPair:
        return LinearPair(self.up, self.down)


class ResidualBlock(nn.Module):
    """`h + dropout(op(norm(h)))`."""

    def __init__(self, norm: nn.Module, op: nn.Module, dropout: float, residual: bool) -> None:
        super().__init__()
        self.norm, self.op, self.dropout, self.residual = norm, op, dropout, residual

    def forward(self, h: Tensor, packing: Packing) -> Tensor:
        return block(h, self.norm, self.op, packing, self.dropout if self.training else 0.0, self.residual)


class Composition(nn.Module):
    """Layers over the packed cells of a lattice. A subclass writes `build_layer`.

    `mixer` may also map each axis name to its own source. `chunk` caps the rows per mixer call.
    `mlp_ratio` adds an MLP to each layer. `causal=False` makes time two-way. `encoding` is `rotary` or
    `relative`. `checkpoint` recomputes activations in the backward pass; by default, if they are large.
    `trained_shape` is the shape that the weights belong to, and `other_shape` says what the lattice's own
    then is: `finer`, the same domain in other cells, or `larger`, another number of the same cells.
    """

    follows_plan = True
    """False if the plan gives the depth only."""

    def __init__(
        self,
        mixer: MixerSource | Mapping[str, MixerSource],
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
    ) -> None:
        super().__init__()
        require_size("d_model", d_model)
        require_count("n_heads", n_heads)
        require_number("mlp_ratio", mlp_ratio)
        require_number("dropout", dropout)
        require_number("norm_eps", norm_eps)
        require_flags(
            residual=residual, causal=causal, checkpoint=False if checkpoint is None else checkpoint
        )
        require_choice("other_shape", other_shape, OTHER_SHAPES)
        if chunk is not None:
            require_count("chunk", chunk)
        if encoding is not None:
            require_choice("encoding", encoding, ENCODINGS)
        self.plan, self.lattice, self.d_model, self.n_heads = plan, lattice, d_model, n_heads
        self.chunk, self.causal, self.encoding, self.checkpoint = chunk, causal, encoding, checkpoint
        self.trained_shape, self.other_shape = checked_trained_shape(lattice, trained_shape), other_shape
        self.layout = None if lattice.is_dense else Layout(lattice.mask)
        self.groupings: list[Grouping] = []  # those of the sweeps, which a mask per sample is indexed for
        self.mixed_axes: set[str | None] = set()  # those that a mixer was made for; None is all at once

        self._sources = [mixer]  # in a list, so that a shared module is not registered twice
        self.branches = nn.ModuleList()  # the residual blocks; stored weights have this name
        for index, step in enumerate(plan.resolve(lattice, warn=self.follows_plan)):
            ops = self.build_layer(index, step)
            if mlp_ratio:
                ops = [*ops, MLP(d_model, max(round(mlp_ratio * d_model), 1))]
            self.branches.extend(
                ResidualBlock(new_norm(norm, d_model, norm_eps), op, dropout, residual) for op in ops
            )
        del self._sources  # a lambda would stop the stack from being pickled
        if self.layout is not None:  # it was built on the CPU, and the weights on the default device
            self.layout.to(torch.get_default_device())
        if encoding is not None and not any(isinstance(module, Encoding) for module in self.modules()):
            raise UsageError(
                f"{encoding} positions act inside attention, and this model has none. "
                "Use factorized, full or sincos positions, or the attention mixer."
            )

    def build_layer(self, index: int, step: Step) -> Sequence[nn.Module]:
        """One layer's operations, each `(h, packing) -> h`. Norm, residual and MLP are added round them."""
        raise NotImplementedError

    def forward(self, x: Tensor, present: Tensor | None = None) -> Tensor:
        check_input(self.lattice, x, present, self.d_model)
        packing = self.packing(x, present)
        return packing.unpack(self.run_packed(packing.pack(x), packing))

    def packing(self, x: Tensor, present: Tensor | None) -> Packing:
        """`present` is best left on the CPU, where its index tables are built."""
        if present is None:
            return Packing(self.lattice, self.layout, x.shape[:-1])
        present = present.cpu()
        layout = sample_layout(self.lattice, present, built_ahead(self.groupings, x), bucketed=not x.is_cpu)
        return Packing(self.lattice, MaskIndex(present, [layout]).to(x.device).layouts[0], x.shape[:-1])

    def recomputes(self, values: int, device: torch.device) -> bool:
        """Whether a residual stream of this many values is checkpointed."""
        if self.checkpoint is None and self.training:
            return is_worth_recomputing(values * len(self.branches), device)
        return bool(self.checkpoint) and self.training

    def run_packed(self, h: Tensor, packing: Packing) -> Tensor:
        recompute = self.recomputes(h.numel(), h.device)
        for branch in self.branches:
            h = checkpoint(branch, h, packing, use_reentrant=False) if recompute else branch(h, packing)
        return h

    def new_mixer(self, axis: str | None = None) -> nn.Module:
        source = self._sources[0]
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

    def sweep(
        self, mixer: nn.Module, axes: str | Sequence[str], direction: str = "both", *, mirror: bool = False
    ) -> Sweep:
        """`mixer` along one axis, or over a list of neighbouring axes that are flattened into one row.

        `mirror` reverses the cells inside each time step.
        """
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
        is_ring = len(indices) == 1 and self._wraps(indices[0])
        if isinstance(mixer, Mixer) and mixer.keeps_gaps and (isinstance(axes, str) or is_ring):
            fill = "spaced"
        if type(mixer) is Attention and not causal_time and direction == "both":
            fill = "shared"  # not for a subclass, which may mix across the lines of a row
        grouping = Grouping(indices, indices if direction == "backward" else spatial if mirror else (), fill)
        if grouping not in self.groupings:
            self.groupings.append(grouping)
        if self.layout is not None and needs_index(self.lattice, grouping):
            # Now, so that a compiled forward builds nothing.
            self.layout.rows(grouping.shifted(-self.lattice.time))
        facts = Rows(
            causal=causal_time or direction != "both",
            step_size=self.lattice.n_valid if attends and joined and causal_time else 1,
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
