"""Pooled kernels over slabs: the slices' sums are added up, and one move brings the cut axis together."""

import torch
from torch import Tensor

from tdtrain.compose.contraction import slice_sums
from tdtrain.compose.kernel import PooledKernels
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.packing import Packing
from tdtrain.ops import linear
from tdtrain.parallel.collectives import summed
from tdtrain.parallel.partition import SlabPacking


def long_dims(lattice: Lattice) -> list[int]:
    """Those of `(B, [T,] *shape)` that have a kernel."""
    return [1 + lattice.time + axis for axis, size in enumerate(lattice.shape) if size > 1]


def pooled_kernels(op: PooledKernels, h: Tensor, packing: Packing) -> Tensor:
    """In place of `op.forward`. Kernels work on whole grids, so these slabs have equal numbers of cells."""
    if not isinstance(packing, SlabPacking):
        return PooledKernels.forward(op, h, packing)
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
