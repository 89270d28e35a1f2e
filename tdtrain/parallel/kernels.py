"""The kernel composition over slabs. A layer mixes every axis, so the cells move inside it, and back."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor

from tdtrain.compose.contraction import slice_sums
from tdtrain.compose.kernel import AxisKernel, LineKernels, PooledKernels
from tdtrain.compose.sweep import Sweep
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.packing import Packing
from tdtrain.ops import linear
from tdtrain.parallel.collectives import summed
from tdtrain.parallel.partition import SlabPacking


def long_dims(lattice: Lattice) -> list[int]:
    """Those of `(B, [T,] *shape)` that have a kernel."""
    return [1 + lattice.time + axis for axis, size in enumerate(lattice.shape) if size > 1]


class SlabLineKernels(LineKernels):
    def forward(self, h: Tensor, packing: Packing) -> Tensor:
        if isinstance(packing, SlabPacking):
            return _line_kernels(self, packing, False, h)
        return super().forward(h, packing)

    def without_rows(self, packing: Packing) -> Callable[[Tensor], Tensor] | None:
        if isinstance(packing, SlabPacking):
            return partial(_line_kernels, self, packing, self.normalised)
        return super().without_rows(packing)


class SlabPooledKernels(PooledKernels):
    def forward(self, h: Tensor, packing: Packing) -> Tensor:
        if isinstance(packing, SlabPacking):
            return _pooled_kernels(self, h, packing)
        return super().forward(h, packing)


def _line_kernels(op: LineKernels, start: SlabPacking, along_lines: bool, h: Tensor) -> Tensor:
    sweeps, packing = cast(list[Sweep], [*op.sweeps]), start
    values = h if op.folded else op.value(h)
    for index, sweep in enumerate(sweeps):
        if not packing.suits(sweep.grouping):
            other = packing.best_for([later.grouping for later in sweeps[index:]])
            h, values, packing = packing.moved(h, other), packing.moved(values, other), other
        lines = sweep.lines(packing) if along_lines else None
        values = cast(AxisKernel, sweep.mixer).along(lines, h, values) if lines else sweep(h, packing, values)
    return packing.moved(linear(values, *op.last_map()), start)


def _pooled_kernels(op: PooledKernels, h: Tensor, packing: SlabPacking) -> Tensor:
    """These work on whole grids, so their slabs have equal numbers of cells, present or not."""
    partition, dims = packing.partition, long_dims(packing.lattice)
    if len(dims) < 2:  # time is never pooled
        steps = partition.even(1)
        return steps.moved(PooledKernels.forward(op, packing.moved(h, steps), steps), packing)
    longest = sorted(dims, key=lambda dim: (-partition.dims[dim], dim != packing.dim))[:2]
    first, second = map(partition.even, longest)
    h = packing.moved(h, first)
    grid = first.unpack(h)
    mask = None if partition.mask is None else first.unpack(torch.ones_like(h[..., :1]))
    counts = None if mask is None else _whole_sums(mask, first, dims)
    matrices = dict(zip(dims, op.matrices(_whole_sums(grid, first, dims), counts), strict=True))

    values = (grid if op.folded else first.unpack(op.value(h))).unflatten(-1, (op.n_heads, -1))
    weighed = mask is not None and op.normalised  # so that the weights on present cells add up to 1
    if mask is not None and weighed:
        values = torch.cat([values, mask.unsqueeze(-1).expand_as(values[..., :1]).to(values.dtype)], -1)
    for dim in dims:
        values = values if dim == first.dim else _contracted(matrices[dim], values, dim, packing.lattice)
    there, back = (partition.without_mask.even(dim) for dim in longest)
    values = back.unpack(there.moved(there.pack(values.flatten(-2)), back)).unflatten(-1, (op.n_heads, -1))
    values = _contracted(matrices[first.dim], values, first.dim, packing.lattice)
    values = second.pack(values.flatten(-2)).unflatten(-1, (op.n_heads, -1))
    if weighed:
        values = values[..., :-1] / values[..., -1:].clamp(min=torch.finfo(values.dtype).tiny ** 0.5)
    return second.moved(linear(values.flatten(-2), *op.last_map()), packing)


def _whole_sums(grid: Tensor, slab: SlabPacking, dims: list[int]) -> list[Tensor]:
    """`slice_sums` of the whole lattice, from this process's `(B, [T,] *shape, D)`."""
    sums = slice_sums(grid.reshape(-1, *(grid.shape[dim] for dim in dims), grid.shape[-1]))
    own, lengths = sums[axis := dims.index(slab.dim)], [slab.partition.dims[dim] for dim in dims]
    sums[axis] = own.new_zeros(len(own), lengths[axis], own.shape[2]).index_copy(
        1, slab.placed(slab.slices), own
    )
    return [*summed(torch.cat(sums, 1), slab.group).split(lengths, 1)]


def _contracted(matrix: Tensor, values: Tensor, dim: int, lattice: Lattice) -> Tensor:
    """`(B·T, H, A, A)` times `(B, [T,] *shape, H, d)`, along `dim`."""
    places = 1 + lattice.time, 2 + lattice.time
    lines = values.movedim((-2, dim), places)
    mixed = matrix.to(lines.dtype) @ lines.reshape(*matrix.shape[:3], -1)
    return mixed.view(lines.shape).movedim(places, (-2, dim))
