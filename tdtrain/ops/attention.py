"""Attention along the lines of a batch, straight from its packed cells: no copy, transpose or padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdtrain.ops.kernel import Gradients, Kernel
from tdtrain.ops.library import call

MOST_PLACES = 2**31 - 1  # the tables hold 32-bit numbers
SPARE = 16  # as in lines.h


class Lines(NamedTuple):
    """Which of `n` packed cells each of them sees. lines.h describes the table."""

    table: Tensor
    n: int
    length: int
    """No line is longer."""


def find_lines(
    grid: tuple[int, int, int], samples: int, frames: int, places: Tensor | None, step: int | None
) -> Lines:
    """Lines along the middle axis of `grid`, whose first axis is cut into `samples`.

    The grid is also cut into `frames`, each with cells at the rising flat `places`, or else everywhere.
    With `step`, that many places along a line are one time step, and no cell sees a later step.
    """
    before, length, after = grid
    frame_size = before * length * after // frames
    per_frame = frame_size if places is None else len(places)
    table = torch.zeros(4, frames * per_frame + SPARE, dtype=torch.int32, device="cpu")
    cells = frames, per_frame, frame_size, None if places is None else places.contiguous()
    call("find_lines", *cells, length, after, step or length, before * after // samples, table)
    return Lines(table, frames * per_frame, min(length, frames * per_frame))


def attend_along(lines: Lines, n_heads: int, *parts: Tensor) -> Tensor:
    """Side by side, `parts` hold the queries, keys and values of the cells: `(..., 3·D)` in all."""
    return _Attention(lines, n_heads)(*parts)


@dataclass
class _Attention(Kernel):
    lines: Lines
    n_heads: int

    def fits(self, *parts: Any) -> bool:
        width, spare = divmod(sum(part.shape[-1] for part in parts), 3)
        return not (spare or width % self.n_heads) and all(
            part.shape[-1] % width == 0 and part.numel() == self.lines.n * part.shape[-1] for part in parts
        )

    def twin(self, *parts: Any) -> Tensor:
        """Every line is padded to the longest."""
        cells, first, end = self.lines.table[:3, : self.lines.n].long()
        q, k, v = torch.cat(parts, -1).view(self.lines.n, 3, self.n_heads, -1)[cells].unbind(1)
        starts, line = first.unique_consecutive(return_inverse=True)
        slots = starts[:, None] + torch.arange(int((end - first).max()), device=q.device)  # (lines, L)
        within = slots.clamp(max=self.lines.n - 1)
        q, k, v = (each[within].transpose(1, 2) for each in (q, k, v))
        seen = slots[:, None, None, :] < end[within][:, None, :, None]
        mixed = torch.where(seen, q @ k.mT * q.shape[-1] ** -0.5, -torch.inf).softmax(-1) @ v
        slot = cells.argsort()
        return mixed[line[slot], :, slot - first[slot]].reshape(*parts[0].shape[:-1], -1)

    def forward(self, *parts: Any) -> Sequence[Tensor]:
        x, width = parts[0], sum(part.shape[-1] for part in parts) // 3
        out, peaks = x.new_empty((*x.shape[:-1], width)), x.new_empty((2, self.n_heads, self.lines.n))
        call("attention", *self._sizes(width), peaks, out, *_located(parts, width))
        return out, out, peaks

    def backward(self, grad: Tensor, wanted: Sequence[bool], *saved: Any) -> Gradients:
        (*parts, out, peaks), width = saved, grad.shape[-1]
        grads = [torch.empty_like(part) for part in parts]
        tensors = peaks, out, grad, *_located(parts, width), *_located(grads, width)[::2]
        call("attention_backward", *self._sizes(width), *tensors)
        return grads

    def _sizes(self, width: int) -> tuple[Tensor, int, int, int]:
        return self.lines.table, self.lines.n, self.n_heads, width // self.n_heads


def _located(parts: Sequence[Tensor], width: int) -> list[int]:
    """The address and row stride of the queries, then of the keys, then of the values."""
    return [
        number
        for part in parts
        for column in range(0, part.shape[-1], width)
        for number in (part.data_ptr() + 4 * column, part.shape[-1])
    ]
