"""Factorised kernel attention, after FactFormer (Li et al., 2023) and CaFA (Li et al., 2024)."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.compose.contraction import apply_kernels, project_columns, slice_sums
from tdtrain.compose.stack import Composition, MixerSource
from tdtrain.compose.sweep import Sweep
from tdtrain.errors import UsageError, require_choice
from tdtrain.lattice.geometry import TIME, Lattice
from tdtrain.lattice.limits import require_flags
from tdtrain.lattice.packing import Packing
from tdtrain.lattice.plan import ScanPlan, Step
from tdtrain.mixers.attention import attend_rows, check_heads
from tdtrain.mixers.base import Mixer, Rows
from tdtrain.mixers.encodings import Encoding
from tdtrain.ops import Linear, Lines, attend_along, linear
from tdtrain.ops.attention import join_heads, split_heads
from tdtrain.ops.precision import lowered
from tdtrain.ops.ragged import PaddedLines

NORM_EPS = 1e-5


class AxialKernel(Composition):
    """Each layer applies one kernel per spatial axis and head, axis after axis; then `mixer` runs along time.

    The plan gives the depth only, and without time `mixer` is not used.

    Args:
        kernel: `pooled` makes one matrix from features averaged over the other axes' present cells, and
            `per_line` one for each line.
        gate: `softmax` gives weights that add up to 1 over present cells; `linear` leaves them unnormalised.
        qk_norm: normalise queries and keys.
        identity: blend a learned share of the identity into each matrix.
    """

    follows_plan = False

    def __init__(
        self,
        mixer: MixerSource | Mapping[str, MixerSource] | None,
        plan: ScanPlan,
        lattice: Lattice,
        d_model: int,
        *,
        kernel: str = "pooled",
        gate: str = "softmax",
        qk_norm: bool = False,
        identity: bool = True,
        **options: Any,
    ) -> None:
        require_choice("kernel", kernel, ("pooled", "per_line"))
        require_choice("gate", gate, ("softmax", "linear"))
        require_flags(qk_norm=qk_norm, identity=identity)
        self.kernel, self.gate, self.qk_norm, self.identity = kernel, gate, qk_norm, identity
        super().__init__(mixer, plan, lattice, d_model, **options)  # type: ignore[arg-type]

    def build_layer(self, index: int, step: Step) -> list[nn.Module]:
        check_heads(self.d_model, self.n_heads)
        names = [name for name in self.lattice.long_axes if name in self.lattice.names]
        if [size > 1 for size in self.trained_shape] != [size > 1 for size in self.lattice.shape]:
            raise UsageError(
                f"Kernels for {self.trained_shape} cells do not fit {self.lattice.shape}: "
                "an axis of length 1 has none, so it must have that length in both or in neither."
            )

        def new_kernel() -> AxisKernel:
            return AxisKernel(self.d_model, self.n_heads, self.gate, self.qk_norm, self.identity)

        space: nn.Module
        sizes = (self.d_model, self.n_heads, self.gate == "softmax")
        if self.kernel == "per_line":
            space = LineKernels([self.sweep(new_kernel(), name) for name in names], *sizes)
        else:
            axes = [self.lattice.axis_index(name) for name in names]
            kernels = [PooledKernel(new_kernel(), self.new_encoding([axis])) for axis in axes]
            space = PooledKernels(kernels, *sizes)
        return [space, self.sweep(self.new_mixer(TIME), TIME)] if self.lattice.time else [space]


class AxisKernel(Mixer):
    """The queries, keys and gate of one axis. As a mixer, it weighs `values` by the features `x`."""

    attends = takes_ragged = True

    def __init__(self, d_model: int, n_heads: int, gate: str, qk_norm: bool, identity: bool) -> None:
        super().__init__()
        self.n_heads, self.gate = n_heads, gate
        self.qk = Linear(d_model, 2 * d_model)
        self.qk_gain = nn.Parameter(torch.ones(n_heads, 1, 1)) if qk_norm else None
        # Some heads start by leaving the axis alone, and others by mixing along it.
        self.identity_logit = (
            nn.Parameter(torch.linspace(-1, 1, n_heads)[torch.randperm(n_heads)]) if identity else None
        )

    def forward(self, x: Tensor, rows: Rows = Rows(), values: Tensor | None = None) -> Tensor:
        values = x if values is None else values
        if rows.ragged is not None and self.gate != "softmax":
            return self._by_buckets(PaddedLines(rows.ragged), x, rows._replace(ragged=None), values)
        v = values.unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
        # A long row's matrix would be larger than its values.
        if self.gate == "softmax" and (rows.ragged is not None or v.shape[2] > v.shape[3]):
            mixed = _with_identity([self], attend_rows(*self.queries_and_keys(x, rows), v, rows), v)
        else:
            mixed = kernel_matrices([self], [x], [rows]).squeeze(0) @ v
        return join_heads(mixed)

    def _by_buckets(self, padded: PaddedLines, x: Tensor, rows: Rows, values: Tensor) -> Tensor:
        places = [None] * len(padded.shapes) if rows.coords is None else padded.rows(rows.coords[0])
        blocks = zip(padded.rows(x[0]), padded.is_own, places, padded.rows(values[0]), strict=True)
        mixed = [
            self.forward(features, rows._replace(mask=mask, coords=coords), own)
            for features, mask, coords, own in blocks
        ]
        return padded.joined(mixed).unsqueeze(0)

    def along(self, lines: Lines, h: Tensor, values: Tensor) -> Tensor:
        """With a softmax gate, the same as a sweep of `forward`, straight from the packed cells."""
        q, k = map(join_heads, self.queries_and_keys(h, Rows()))
        both = attend_along(q, k, values, lines=lines, n_heads=self.n_heads), values
        mixed, unmixed = (split_heads(cells, 1, self.n_heads)[0] for cells in both)
        return join_heads(_with_identity([self], mixed, unmixed))

    def queries_and_keys(self, features: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        if self.n_heads == 1 and self.gate == "softmax" and self.qk_gain is None and rows.encoding is None:
            # The keys' map moves to the queries. Their bias shifts a whole row, which a softmax ignores.
            to_q, to_k = self.qk.weight.chunk(2)
            q = linear(features, to_k.T @ to_q, self.qk.bias[: len(to_q)] @ to_k)
            return q.unsqueeze(1), features.to(q.dtype).unsqueeze(1)
        q, k = split_heads(self.qk(features), 2, self.n_heads)
        if self.qk_gain is None:
            return q, k
        q, k = (F.rms_norm(part, part.shape[-1:], eps=1e-6) for part in (q, k))
        return q * self.qk_gain.to(q.dtype), k


def kernel_matrices(
    kernels: Sequence[AxisKernel], features: Sequence[Tensor], rows: Sequence[Rows]
) -> Tensor:
    """`(axes, M, H, A, A)` from each axis's features `(M, A, D)`. Axes of one length share their launches."""
    queries, keys, biases = [], [], []
    for kernel, own, facts in zip(kernels, features, rows, strict=True):
        (q, k), encoding, coords = kernel.queries_and_keys(own, facts), facts.encoding, facts.coords
        if encoding is not None and coords is not None:
            q, k = encoding.rotate(q, coords), encoding.rotate(k, coords)
            biases += [encoding.bias(coords, coords).to(k.dtype)] if encoding.has_bias else []
        queries.append(q)
        keys.append(k)
    scores = (_stacked(queries) @ _stacked(keys).mT).mul_(q.shape[-1] ** -0.5)
    scores = scores + _stacked(biases) if biases else scores
    masks = [facts.mask for facts in rows if facts.mask is not None]
    seen = _stacked(masks)[:, :, None, None] if masks else None
    if kernels[0].gate == "softmax":
        scores = scores if seen is None else torch.where(seen, scores, torch.finfo(scores.dtype).min)
        weights = scores.softmax(-1)
    elif seen is None:
        weights = scores / scores.shape[-1]
    else:
        weights = torch.where(seen, scores, 0) / seen.sum(-1, keepdim=True).clamp(min=1)
    identity = torch.eye(k.shape[2], dtype=weights.dtype, device=k.device)
    return _with_identity(kernels, weights, identity).to(k.dtype)


def _with_identity(kernels: Sequence[AxisKernel], mixed: Tensor, unmixed: Tensor) -> Tensor:
    """Blend each head's learned share of `unmixed` into `mixed`, `([axes,] M, H, A, ·)`."""
    logits = [kernel.identity_logit for kernel in kernels if kernel.identity_logit is not None]
    if not logits:
        return mixed
    share = (4 * _stacked(logits)).sigmoid().to(mixed.dtype)
    return torch.lerp(mixed, unmixed, share.view(*mixed.shape[:-4], 1, -1, 1, 1))


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([*tensors]) if len(tensors) > 1 else tensors[0].unsqueeze(0)


class _Projected(nn.Module):
    """The linear maps before and after the kernels."""

    def __init__(self, d_model: int, n_heads: int, normalised: bool) -> None:
        super().__init__()
        self.value, self.out = Linear(d_model, d_model), Linear(d_model, d_model)
        self.n_heads, self.normalised = n_heads, normalised
        # One weighted mean of all channels commutes with a linear map, so the two maps become one.
        self.folded = n_heads == 1 and normalised

    def last_map(self) -> tuple[Tensor, Tensor]:
        if self.folded:
            return self.out.weight @ self.value.weight, self.out(self.value.bias)
        return lowered(self.out.weight), lowered(self.out.bias)


class LineKernels(_Projected):
    def __init__(self, sweeps: list[nn.Module], d_model: int, n_heads: int, normalised: bool) -> None:
        super().__init__(d_model, n_heads, normalised)
        self.sweeps = nn.ModuleList(sweeps)

    def forward(self, h: Tensor, packing: Packing) -> Tensor:
        values = h if self.folded else self.value(h)
        for sweep in self.sweeps:
            values = sweep(h, packing) if values is h else sweep(h, packing, values)
        return linear(values, *self.last_map())

    def without_rows(self, packing: Packing) -> Callable[[Tensor], Tensor] | None:
        lines = [cast(Sweep, sweep).lines(packing) for sweep in self.sweeps]
        return partial(self._along, lines) if self.normalised and all(lines) else None

    def _along(self, lines: Sequence[Any], h: Tensor) -> Tensor:
        values = h if self.folded else self.value(h)
        for sweep, own_lines in zip(self.sweeps, lines, strict=True):
            values = cast(AxisKernel, sweep.mixer).along(own_lines, h, values)
        return linear(values, *self.last_map())


class PooledKernel(nn.Module):
    def __init__(self, kernel: AxisKernel, encoding: Encoding | None) -> None:
        super().__init__()
        self.kernel, self.encoding = kernel, encoding

    def rows(self, totals: Tensor, counts: Tensor | None) -> Rows:
        """From the sums of this axis's slices, `(frames, A, D)`, and their cell counts `(frames, A, 1)`."""
        mask = None if counts is None else counts.squeeze(-1) > 0
        if self.encoding is None:
            return Rows(mask=mask)
        coords = torch.arange(totals.shape[1], device=totals.device).view(1, -1, 1)
        return Rows(mask=mask, coords=coords, encoding=self.encoding)


class PooledKernels(_Projected):
    def __init__(self, kernels: list[PooledKernel], d_model: int, n_heads: int, normalised: bool) -> None:
        super().__init__(d_model, n_heads, normalised)
        self.kernels = nn.ModuleList(kernels)

    def forward(self, h: Tensor, packing: Packing) -> Tensor:
        shape = [size for size in packing.lattice.shape if size > 1]
        width, n_cells = h.shape[-1], packing.lattice.n_cells
        # One frame per sample and step: time is never pooled.
        grid = packing.unpack(h).reshape(-1, *shape, width)
        mask = None if packing.mask is None else packing.mask.reshape(-1, *shape, 1).to(h.dtype).contiguous()
        frames = grid.shape[0]  # not len(), which would fix the batch size of an exported program
        matrices = self.matrices(slice_sums(grid), None if mask is None else slice_sums(mask))

        def mix(cells: Tensor) -> Tensor:
            """`(frames, cells, H, d)` to packed `(…, H·d, n)`."""
            return packing.pack_columns(apply_kernels(matrices, cells.transpose(1, 2)))

        if not self.folded:
            grid = packing.unpack(self.value(h))
        values = mix(grid.reshape(frames, n_cells, self.n_heads, -1))
        if mask is not None and self.normalised:  # so that the weights on present cells add up to 1
            mass = mix(mask.view(frames, n_cells, 1, 1).expand(-1, -1, self.n_heads, 1))
            share = 1 / mass.clamp(min=torch.finfo(mass.dtype).tiny ** 0.5)
            values = (values.unflatten(1, (self.n_heads, -1)) * share.unsqueeze(2)).flatten(1, 2)
        return project_columns(values, *self.last_map())

    def matrices(self, totals: Sequence[Tensor], counts: Sequence[Tensor | None] | None) -> list[Tensor]:
        """Each axis's `(frames, H, A, A)`, from the sums and counts of the present cells in its slices."""
        shape = [total.shape[1] for total in totals]
        counts = counts or [None] * len(shape)
        matrices: dict[int, Tensor] = {}
        for length in sorted(set(shape)):
            axes = [axis for axis, size in enumerate(shape) if size == length]
            pooled = [cast(PooledKernel, self.kernels[axis]) for axis in axes]
            features = [
                _normalised_mean(totals[axis], counts[axis], math.prod(shape) // length) for axis in axes
            ]
            rows = [part.rows(totals[axis], counts[axis]) for part, axis in zip(pooled, axes, strict=True)]
            stacked = kernel_matrices([part.kernel for part in pooled], features, rows)
            matrices.update(zip(axes, stacked.unbind(), strict=True))
        return [matrices[axis] for axis in range(len(shape))]


def _normalised_mean(totals: Tensor, counts: Tensor | None, dense_count: int) -> Tensor:
    if counts is None:  # a layer norm undoes any scale, save in its epsilon
        return F.layer_norm(totals, totals.shape[-1:], eps=NORM_EPS * dense_count**2)
    return F.layer_norm(totals / counts.clamp(min=1), totals.shape[-1:], eps=NORM_EPS)
