"""Attention along the lines of a batch, straight from its packed cells."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tdtrain.ops.attention import attend, join_heads, split_heads
from tdtrain.ops.kernel import Gradients, Kernel
from tdtrain.ops.library import call
from tdtrain.ops.routes import Operation
from tdtrain.ops.trial import Sample, leaf, sample

MOST_PLACES = 2**31 - 1  # the kernels' table holds 32-bit numbers
SPARE = 16  # as in lines.h


@dataclass(eq=False)
class Lines:
    """Which packed cells see each other: those on a line along the middle axis of `grid`."""

    grid: tuple[int, int, int]
    samples: int
    """The first axis is cut into this many."""
    frames: int = 1
    places: Tensor | None = None
    """The grid is also cut into `frames`, each with cells at these flat places, or else everywhere.

    The cells of a line come in the order of their steps.
    """
    step: int | None = None
    """This many places along a line are one time step, and no cell sees a later step."""

    @property
    def frame_size(self) -> int:
        return math.prod(self.grid) // self.frames

    @cached_property
    def n_cells(self) -> int:
        return self.frames * (self.frame_size if self.places is None else self.places.shape[0])

    @cached_property
    def table(self) -> Tensor:
        """For the CPU's kernels, as lines.h describes it."""
        before, length, after = self.grid
        table = torch.zeros(4, self.n_cells + SPARE, dtype=torch.int32, device="cpu")
        places = None if self.places is None else self.places.contiguous()
        cells = self.frames, self.n_cells // self.frames, self.frame_size, places
        call("find_lines", *cells, length, after, self.step or length, before * after // self.samples, table)
        return table

    def fit_table(self, x: Tensor) -> bool:
        """Whether there can be a `table`, and `x` has a vector for each of its cells."""
        return math.prod(self.grid) <= MOST_PLACES and x.numel() == self.n_cells * x.shape[-1]


@Operation
def attend_along(*parts: Tensor, lines: Lines, n_heads: int) -> Tensor:
    """Side by side, `parts` hold the queries, keys and values of the cells: `(..., 3·D)` in all."""
    (before, length, after), qkv = lines.grid, torch.cat(parts, -1)
    places = torch.arange(lines.frame_size, device=qkv.device) if lines.places is None else lines.places

    def as_rows(cells: Tensor) -> Tensor:
        cells = cells.reshape(lines.frames, len(places), -1)
        grid = cells.new_zeros(lines.frames, lines.frame_size, cells.shape[-1]).index_copy(1, places, cells)
        return grid.view(before, length, after, -1).transpose(1, 2).flatten(0, 1)

    present = as_rows(qkv.new_ones(lines.n_cells, dtype=torch.bool)).unsqueeze(1)  # (M, 1, L, 1)
    steps = torch.arange(length, device=qkv.device) // (lines.step or length)
    seen = (present.mT & (steps.unsqueeze(1) >= steps)) | ~present
    q, k, v = split_heads(as_rows(qkv), 3, n_heads)
    mixed = join_heads(attend(q, k, v, seen)).unflatten(0, (before, after)).transpose(1, 2)
    return mixed.reshape(lines.frames, lines.frame_size, -1)[:, places].reshape(*qkv.shape[:-1], -1)


@attend_along.checked_on
def _samples(dtype: torch.dtype, width: int) -> Iterator[Sample]:
    uneven = Lines((2, 6, 2), samples=2, frames=2, places=torch.tensor([0, 2, 3, 6, 7, 8, 11]), step=2)
    for lines in (Lines((2, 19, 1), samples=2), uneven):
        yield sample(leaf(lines.n_cells, 3 * width, dtype=dtype), lines=lines, n_heads=2)


@attend_along.route("cpu", torch.float32, name="c++")
def _kernel(*parts: Tensor, lines: Lines, n_heads: int) -> Tensor | None:
    """With no copy, transpose or padding."""
    return _Attention(lines, n_heads).attempt(*parts)


@dataclass
class _Attention(Kernel):
    lines: Lines
    n_heads: int

    def fits(self, *parts: Any) -> bool:
        width, spare = divmod(sum(part.shape[-1] for part in parts), 3)
        return not (spare or width % self.n_heads) and all(
            part.shape[-1] % width == 0 and self.lines.fit_table(part) for part in parts
        )

    def twin(self, *parts: Any) -> Tensor:
        return attend_along.twin(*parts, lines=self.lines, n_heads=self.n_heads)

    def forward(self, *parts: Any) -> Sequence[Tensor]:
        x, width = parts[0], sum(part.shape[-1] for part in parts) // 3
        out, peaks = x.new_empty((*x.shape[:-1], width)), x.new_empty((2, self.n_heads, self.lines.n_cells))
        call("attention", *self._sizes(width), peaks, out, *_located(parts, width))
        return out, out, peaks

    def backward(self, grad: Tensor, wanted: Sequence[bool], *saved: Any) -> Gradients:
        (*parts, out, peaks), width = saved, grad.shape[-1]
        grads = [torch.empty_like(part) for part in parts]
        tensors = peaks, out, grad, *_located(parts, width), *_located(grads, width)[::2]
        call("attention_backward", *self._sizes(width), *tensors)
        return grads

    def _sizes(self, width: int) -> tuple[Tensor, int, int, int]:
        return self.lines.table, self.lines.n_cells, self.n_heads, width // self.n_heads


def _located(parts: Sequence[Tensor], width: int) -> list[int]:
    """The address and row stride of the queries, then of the keys, then of the values."""
    return [
        number
        for part in parts
        for column in range(0, part.shape[-1], width)
        for number in (part.data_ptr() + 4 * column, part.shape[-1])
    ]
