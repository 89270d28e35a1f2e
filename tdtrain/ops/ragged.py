"""Lines of uneven length, laid end to end with no padding between them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.ops.buckets import buckets_of

LONG_LINE = 512


class Ragged(NamedTuple):
    """Where the lines lie among N slots. A line may be empty, and slots after the last line are spare.

    Without `buckets`, masks change only the tables' values, N and the length of `places`. So one compiled
    graph serves them all. It has no properties, which the compiler of torch 2.9 cannot follow on a tuple.
    """

    starts: Tensor
    """`(lines + 1,)`, int32: each line's first slot, and then the first spare one."""
    line: Tensor
    """`(N,)`, int32: each slot's line. A spare slot has the number of lines."""
    by_length: Tensor
    """The lines, longest first."""
    places: Tensor
    """0, 1, 2…, at least as many as the longest line has cells."""
    most: int
    """The length of a line with no absent cell."""
    buckets: tuple[tuple[int, int], ...] = ()
    """A count of lines and the length to pad them to, for the lines that have cells, taken `by_length`."""

    @classmethod
    def of(cls, lengths: Tensor, n_slots: int, longest: int, most: int) -> "Ragged":
        """From the lines' lengths, on the CPU. Some line must have a cell."""
        starts = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
        line = torch.repeat_interleave(
            starts.diff(append=starts.new_full((1,), n_slots)), output_size=n_slots
        )
        in_order, by_length = lengths.sort(descending=True, stable=True)
        found, counts = in_order.unique_consecutive(return_counts=True)
        histogram = [pair for pair in zip(found.tolist(), counts.tolist(), strict=True) if pair[0]]
        buckets = tuple((sum(lines for _, lines in part), part[0][0]) for part in buckets_of(histogram))
        return cls(starts, line, by_length, _count(longest, starts.device), most, buckets)

    @classmethod
    def even(cls, n_lines: int, length: int, device: torch.device) -> "Ragged":
        starts, line = _count(n_lines + 1, device) * length, _count(n_lines * length, device) // length
        by_length = torch.arange(n_lines, device=device)
        return cls(starts, line, by_length, _count(length, device), length, ((n_lines, length),))

    def repeated(self, times: int) -> "Ragged":
        """The same lines again and again. There must be no spare slot."""
        turn = _count(times, self.line.device).unsqueeze(1)
        return Ragged(
            F.pad((self.starts[1:] + turn * self.line.shape[0]).flatten(), (1, 0)),
            (self.line + turn * self.n_lines()).flatten(),
            (self.by_length.unsqueeze(1) + turn.T * self.n_lines()).flatten(),
            self.places,
            self.most,
            tuple((lines * times, length) for lines, length in self.buckets),
        )

    def n_lines(self) -> int:
        return self.starts.shape[0] - 1

    def slots(self) -> Tensor:
        return _count(self.line.shape[0], self.line.device)

    def place(self) -> Tensor:
        """Each slot's, in its line."""
        return self.slots() - self.starts[self.line]

    def reversal(self) -> Tensor:
        """The order of slots that turns each line round."""
        ends = F.pad(self.starts[1:], (0, 1))[self.line]
        return torch.where(self.line < self.n_lines(), ends - 1 - self.place(), self.slots())

    def without_spare(self, x: Tensor) -> Tensor:
        """`(N, ...)` with 0 in the spare slots, and no gradient from them."""
        return torch.where((self.line < self.n_lines()).view(-1, *[1] * (x.ndim - 1)), x, 0)

    def quarantined(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`(N, ...)` made finite, and what to add to a result: NaN along each line that was not, else 0.

        Neighbouring lines share matrix products, where a weight of 0 would not stop a NaN.
        """
        is_finite = x.detach().isfinite().flatten(1).all(1)
        spoilt = F.pad((~is_finite).cumsum(0), (1, 0))[self.starts].diff() > 0
        stain = torch.where(F.pad(spoilt, (0, 1))[self.line], torch.nan, 0).to(x.dtype)
        shape = (-1, *[1] * (x.ndim - 1))
        return torch.where(is_finite.view(shape), x, 0), stain.view(shape)


class PaddedLines:
    """Ragged lines as blocks of rows: a block for each bucket, or else one for all the lines.

    Padding repeats a line's last slot. An empty line borrows a slot, so that no row is all padding.
    """

    def __init__(self, ragged: Ragged) -> None:
        self.ragged, self.shapes = ragged, ragged.buckets or ((ragged.n_lines(), ragged.places.shape[0]),)
        self.slots: list[Tensor] = []
        self.is_own: list[Tensor] = []
        firsts, ends = (edge[ragged.by_length].unsqueeze(1) for edge in (ragged.starts, ragged.starts[1:]))
        ends, row_starts, row, start = torch.maximum(ends, firsts + 1), [], 0, 0
        for rows, length in self.shapes:
            slots, own_ends = firsts[row : row + rows] + ragged.places[:length], ends[row : row + rows]
            self.slots.append(torch.minimum(slots, own_ends - 1).clamp(max=ragged.line.shape[0] - 1))
            self.is_own.append(slots < own_ends)
            row_starts.append(torch.arange(rows, device=slots.device) * length + start)
            row, start = row + rows, start + rows * length
        of_lines = ragged.by_length.new_zeros(ragged.n_lines() + 1)
        of_lines = of_lines.scatter(0, ragged.by_length[:row], torch.cat(row_starts))
        self._there = torch.cat([slots.flatten() for slots in self.slots])
        self._back = ragged.without_spare(of_lines[ragged.line] + ragged.place())

    def rows(self, x: Tensor) -> list[Tensor]:
        """`(N, ...)` to each block's `(rows, length, ...)`."""
        parts = x.index_select(0, self._there).split([rows * length for rows, length in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def joined(self, blocks: Sequence[Tensor]) -> Tensor:
        """The reverse of `rows`, with 0 in the spare slots."""
        parts = [block.flatten(0, 1) for block in blocks]
        whole = torch.cat(parts) if len(parts) > 1 else parts[0]
        return self.ragged.without_spare(whole.index_select(0, self._back))


def sample_lines(*lengths: int, spare: int = 5) -> Ragged:
    return Ragged.of(torch.tensor(lengths), sum(lengths) + spare, max(lengths), max(lengths) + 3)


def _count(n: int, device: torch.device) -> Tensor:
    return torch.arange(n, dtype=torch.int32, device=device)
