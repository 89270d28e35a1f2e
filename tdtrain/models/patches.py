"""Cutting a lattice of any rank into patches, and putting it together again."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.errors import UsageError, require_count
from tdtrain.lattice.geometry import Lattice, checked_trained_shape
from tdtrain.lattice.limits import require_size
from tdtrain.mixers.base import trained_stride
from tdtrain.ops import linear
from tdtrain.ops.padding import wound, wrapped, zero_padded
from tdtrain.ops.precision import autocast_dtype, without_autocast

NARROW_INPUT = 32  # up to this width, a full-precision embedding costs less than the casts round a half one


class Patches(nn.Module):
    """Spatial patches. One is present if any of its cells is; edges are padded with absent cells."""

    valid: Tensor | None

    def __init__(
        self,
        lattice: Lattice,
        patch: int | Sequence[int],
        trained_shape: Sequence[int] | None = None,
        other_shape: str = "finer",
    ) -> None:
        super().__init__()
        sizes = list(patch) if isinstance(patch, Sequence) else [patch] * lattice.rank
        if len(sizes) != lattice.rank:
            raise UsageError(f"patch={sizes} needs one size for each axis of {lattice!r}, or a single size.")
        for size in sizes:
            require_count("patch", size)
        self.shape = lattice.shape
        trained_shape = checked_trained_shape(lattice, trained_shape)  # the weights fix the size of a patch
        self.sizes = [min(size, length) for size, length in zip(sizes, trained_shape, strict=True)]
        self.trained_shape = trained_shape
        self.dilations = [
            trained_stride(trained / length) if size == 1 and other_shape == "finer" else 1
            for size, trained, length in zip(self.sizes, trained_shape, self.shape, strict=True)
        ]
        """How far apart neighbours are: on a finer grid, patches of one cell keep the trained distance."""
        self.windows, self.volume = self.sizes, math.prod(self.sizes)
        """The cells that a token reads and writes, along each axis and in all."""
        self.grid, self.trained_grid = self.grid_for(lattice.shape), self.grid_for(trained_shape)
        self.is_whole = lattice.is_dense and math.prod(self.grid) * self.volume == lattice.n_cells
        self.register_buffer("valid", None if self.is_whole else lattice.mask, persistent=False)
        valid = None if lattice.is_dense else cut_patches(lattice.mask.unsqueeze(-1), self.sizes).any(-1)
        self.lattice = lattice.resized(self.grid, valid)

    def grid_for(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(math.ceil(length / size) for length, size in zip(shape, self.sizes, strict=True))

    def cell_mask(self, x: Tensor, present: Tensor | None) -> Tensor | None:
        """`(B, [T,] *shape, 1)`, or None if every cell of every patch is present."""
        if self.valid is not None:
            lead = x.shape[: -1 - len(self.shape)]  # `x` may be the cells or the patches
            present = self.valid.expand(*lead, *self.shape) if present is None else present & self.valid
        return None if present is None else present.unsqueeze(-1)

    def split(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The patches `(B, [T,] *grid, volume·C)`, and which of their cells exist, `(..., volume)`."""
        if mask is None:
            return cut_patches(x, self.sizes), None
        return cut_patches(torch.where(mask, x, 0), self.sizes), cut_patches(mask, self.sizes)

    def merge(self, patches: Tensor, mask: Tensor | None) -> Tensor:
        x = join_patches(patches, self.grid, self.sizes)
        for axis, length in enumerate(self.shape, x.ndim - 1 - len(self.shape)):
            x = x.narrow(axis, 0, length)
        return x if mask is None else torch.where(mask, x, 0)


class OverlappingPatches(Patches):
    """Patches that also read and write `overlap` cells beyond each side, and round a periodic axis.

    Embedding them is a strided convolution, and merging them is its transpose.
    """

    def __init__(
        self,
        lattice: Lattice,
        patch: int | Sequence[int],
        trained_shape: Sequence[int] | None,
        overlap: int,
        other_shape: str = "finer",
    ) -> None:
        super().__init__(lattice, patch, trained_shape, other_shape)
        require_size("overlap", overlap)
        self.wraps = lattice.wraps
        self.margins = [overlap if length > 1 else 0 for length in self.trained_shape]
        self.windows = [size + 2 * margin for size, margin in zip(self.sizes, self.margins, strict=True)]
        self.gain = (self.volume / math.prod(self.windows)) ** 0.5  # many tokens write to each cell
        self.volume = math.prod(self.windows)
        if not all(self.wraps):  # what lies beyond an edge is absent
            self.valid = lattice.mask

    def split(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if mask is None:
            return self._cut(x), None
        return self._cut(torch.where(mask, x, 0)), self._cut(mask)

    def merge(self, patches: Tensor, mask: Tensor | None) -> Tensor:
        rank, lead = len(self.grid), patches.shape[: -1 - len(self.grid)]
        x = patches.reshape(-1, *self.grid, *self.windows, patches.shape[-1] // self.volume)
        for axis in range(rank):
            x = _dilated(x.movedim(1 + rank, 2 + axis), 2 + axis, self.dilations[axis])
            x = _overlap_add(x, 1 + axis, self.sizes[axis])
            margin, length = self.margins[axis] * self.dilations[axis], self.shape[axis]
            x = wound(x, 1 + axis, margin, length) if self.wraps[axis] else x.narrow(1 + axis, margin, length)
        x = (x * self.gain).reshape(*lead, *x.shape[1:])
        return x if mask is None else torch.where(mask, x, 0)

    def _cut(self, x: Tensor) -> Tensor:
        rank = len(self.grid)
        first = x.ndim - 1 - rank
        for axis, (size, length) in enumerate(zip(self.sizes, self.shape, strict=True)):
            pad, margin = (
                wrapped if self.wraps[axis] else zero_padded,
                self.margins[axis] * self.dilations[axis],
            )
            x = pad(x, first + axis, margin, margin + -length % size)
        for axis, (window, dilation) in enumerate(zip(self.windows, self.dilations, strict=True)):
            x = x.unfold(first + axis, (window - 1) * dilation + 1, self.sizes[axis])
            x = x if dilation == 1 else x[..., ::dilation]
        return x.movedim(first + rank, -1).flatten(first + rank)


def _dilated(x: Tensor, dim: int, dilation: int) -> Tensor:
    """With `dilation - 1` zeros after each value."""
    return (
        x
        if dilation == 1
        else zero_padded(x.unsqueeze(dim + 1), dim + 1, 0, dilation - 1).flatten(dim, dim + 1)
    )


def _overlap_add(x: Tensor, dim: int, stride: int) -> Tensor:
    """Lay windows `stride` apart and add them up. `dim` counts the windows, and the next runs along one."""
    pieces = zero_padded(x, dim + 1, 0, -x.shape[dim + 1] % stride).split(stride, dim + 1)
    shifted = [zero_padded(piece, dim, i, len(pieces) - 1 - i) for i, piece in enumerate(pieces)]
    return sum(shifted[1:], shifted[0]).flatten(dim, dim + 1)


def cut_patches(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """`(..., *shape, C)` to `(..., *grid, volume·C)`, with zeros beyond the edges."""
    rank = len(sizes)
    lead, axes = x.shape[: -1 - rank], list(zip(x.shape[-1 - rank : -1], sizes, strict=True))
    grid = [math.ceil(length / size) for length, size in axes]
    padding = [n for length, size in axes[::-1] for n in (0, -length % size)]
    x = F.pad(x, (0, 0, *padding)) if any(padding) else x
    x = x.reshape(-1, *(n for pair in zip(grid, sizes, strict=True) for n in pair), x.shape[-1])
    return x.permute(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), -1).reshape(*lead, *grid, -1)


def join_patches(patches: Tensor, grid: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """The inverse of `cut_patches`, but for its zeros beyond the edges, which stay."""
    rank, lead = len(grid), patches.shape[: -1 - len(grid)]
    woven = [1 + axis + part * rank for axis in range(rank) for part in (0, 1)]
    x = patches.reshape(-1, *grid, *sizes, patches.shape[-1] // math.prod(sizes)).permute(0, *woven, -1)
    return x.reshape(*lead, *(n * size for n, size in zip(grid, sizes, strict=True)), -1)


class Embedding(nn.Module):
    """A linear map with a bias for each present cell of a patch, so an absent cell is not taken for a 0."""

    def __init__(self, d_input: int, volume: int, d_model: int) -> None:
        super().__init__()
        start = nn.Linear(volume * d_input, d_model)
        self.weight = start.weight
        self.cell_bias = nn.Parameter(start.bias.detach().repeat(volume, 1))

    def forward(self, x: Tensor, exists: Tensor | None) -> Tensor:
        if x.shape[-1] <= NARROW_INPUT and autocast_dtype(x):
            with without_autocast(x):
                return self.forward(x.to(self.weight.dtype), exists)
        if exists is None:
            h = linear(x, self.weight, self.cell_bias.mean(0))
        else:
            h = linear(x, self.weight) + linear(exists.to(x.dtype), self.cell_bias.T / len(self.cell_bias))
        return h.to(self.weight.dtype)  # under autocast, the residual stream stays in full precision
