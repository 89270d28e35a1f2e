"""Index tables that turn the present cells of a mask into rows, and back."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from tdtrain.lattice.binning import (
    Block,
    Histogram,
    in_blocks,
    in_shared_rows,
    row_for_each_line,
    sharing_pays,
)

Fill = Literal["exact", "padded", "shared", "spaced"]
"""Rows of equal length with no padding; short rows padded at the end; several short lines in a row; or every
cell in its place."""


class Grouping(NamedTuple):
    """Which cells share a row: those that differ only on a run of neighbouring axes."""

    axes: tuple[int, ...]
    flipped: tuple[int, ...] = ()
    """Those of `axes` that are walked backwards."""
    fill: Fill = "exact"

    def shifted(self, by: int) -> "Grouping":
        return Grouping(tuple(a + by for a in self.axes), tuple(a + by for a in self.flipped), self.fill)


class RowIndex(nn.Module):
    """Slots, laid out block after block and row after row. A module, so that it follows the device."""

    cell_of_slot: Tensor
    """Padding has the number of cells: one past the last."""
    slot_of_cell: Tensor
    marks: Tensor
    """Whether a slot is filled. Where lines share rows, a number for its line instead, and -1 at padding."""

    def __init__(self, mask: Tensor, index: Tensor, grouping: Grouping, lead: int) -> None:
        super().__init__()
        first, last = grouping.axes[0], grouping.axes[-1]
        lines = mask.flip(grouping.flipped).reshape(
            math.prod(mask.shape[:first]), -1, math.prod(mask.shape[last + 1 :])
        )
        lengths = lines.sum(1).flatten()
        counts, order = lengths.sort(descending=True, stable=True)
        (histogram,), n_frames = _histograms(counts[None]), math.prod(mask.shape[: min(first, lead)])
        place = lines.cumsum(1) - 1
        if grouping.fill == "spaced":
            arrangement = row_for_each_line([Block(sum(n for _, n in histogram), lines.shape[1], True)])
            place = torch.arange(lines.shape[1], device=mask.device).view(1, -1, 1)
        elif grouping.fill == "shared" and sharing_pays(histogram, n_frames):
            frame = order // (len(order) // n_frames)
            order = order[torch.where(counts > 0, frame, n_frames).argsort(stable=True)]
            arrangement = in_shared_rows(histogram, _histograms(lengths.view(n_frames, -1)))
        else:
            arrangement = in_blocks(histogram, padded=grouping.fill != "exact")
        self.blocks = arrangement.blocks

        def of_cells(values: Tensor) -> Tensor:
            return values.expand_as(lines).reshape(mask.shape).flip(grouping.flipped).flatten()[index]

        firsts = _first_slots(counts.new_tensor(arrangement.runs))
        starts = torch.zeros_like(counts).index_put((order[: len(firsts)],), firsts).view(len(lines), 1, -1)
        slots, unfilled = of_cells(starts + place), counts.new_full((arrangement.n_slots,), -1)
        cells = unfilled.index_put((slots,), torch.arange(len(slots), device=mask.device))
        marks = unfilled.index_put((slots,), of_cells(starts)) if arrangement.shared else cells >= 0
        self.register_buffer("slot_of_cell", slots, persistent=False)
        self.register_buffer("marks", marks, persistent=False)
        self.register_buffer("cell_of_slot", cells % (len(slots) + 1), persistent=False)


def _first_slots(runs: Tensor) -> Tensor:
    """Each line's, from a table of `Run`s."""
    lines, first, stride = runs.T
    run = torch.repeat_interleave(lines)
    place_in_run = torch.arange(len(run), device=run.device) - (lines.cumsum(0) - lines)[run]
    return first[run] + stride[run] * place_in_run


def _histograms(counts: Tensor) -> list[Histogram]:
    """From the lengths of each frame's lines, `(frames, lines)`."""
    tallies = counts.new_zeros(len(counts), int(counts.max()) + 1)
    rows = tallies.scatter_add_(1, counts, torch.ones_like(counts)).tolist()
    return [[(length, n) for length, n in enumerate(row) if length and n][::-1] for row in rows]


class Layout(nn.Module):
    """The present cells of a mask in row-major order, and each grouping of them that has been asked for.

    The mask's first `lead` axes are those of samples and time.
    """

    mask: Tensor
    index: Tensor
    coords: Tensor

    def __init__(self, mask: Tensor, lead: int = 0) -> None:
        super().__init__()
        self.lead = lead
        coords = mask.nonzero()  # (n, mask.ndim)
        index = sum(coords[:, axis] * math.prod(mask.shape[axis + 1 :]) for axis in range(mask.ndim))
        for name, table in {"mask": mask, "index": index, "coords": coords}.items():
            self.register_buffer(name, torch.as_tensor(table), persistent=False)
        self.groupings = nn.ModuleDict()

    def rows(self, grouping: Grouping) -> RowIndex:
        flipped = sum(2**axis for axis in grouping.flipped)
        key = f"{grouping.axes[0]}-{grouping.axes[-1]}-{flipped}-{grouping.fill}"
        if key not in self.groupings:
            self.groupings[key] = RowIndex(self.mask, self.index, grouping, self.lead)
        return self.groupings[key]  # type: ignore[return-value]
