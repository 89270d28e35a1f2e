"""Index tables that turn the present cells of a mask into rows, and back."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.lattice.binning import (
    Block,
    Histogram,
    bucket,
    in_blocks,
    in_one_bucket,
    in_shared_rows,
    row_for_each_line,
    sharing_pays,
)
from tdtrain.lattice.geometry import Lattice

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

    def __init__(self, layout: "Layout", grouping: Grouping) -> None:
        super().__init__()
        mask, index, lead = layout.mask.cpu(), layout.index.cpu(), layout.lead
        bucketed = layout.bucketed and grouping.fill != "exact"
        first, last = grouping.axes[0], grouping.axes[-1]
        lines = mask.flip(grouping.flipped).reshape(
            math.prod(mask.shape[:first]), -1, math.prod(mask.shape[last + 1 :])
        )
        lengths = lines.sum(1).flatten()
        counts, order = lengths.sort(descending=True, stable=True)
        (histogram,), n_frames = _histograms(counts[None]), math.prod(mask.shape[: min(first, lead)])
        place = lines.cumsum(1) - 1
        if grouping.fill == "spaced":
            rows = sum(n for _, n in histogram)
            rows = bucket(rows, len(counts)) if bucketed else rows
            arrangement = row_for_each_line([Block(rows, lines.shape[1], has_padding=True)])
            place = torch.arange(lines.shape[1], device=mask.device).view(1, -1, 1)
        elif bucketed:
            arrangement = in_one_bucket(histogram, len(counts), lines.shape[1])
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
        n_present = sum(length * n for length, n in histogram)  # the layout's spare cells get no slot
        cells = unfilled.index_put((slots[:n_present],), torch.arange(n_present, device=mask.device))
        marks = unfilled.index_put((slots,), of_cells(starts)) if arrangement.shared else cells >= 0
        if bucketed:  # a spare row holds one cell of zeros, since no mixer is ready for an empty row
            marks[firsts[counts[: len(firsts)] == 0]] = True
        self.register_buffer("slot_of_cell", slots, persistent=False)
        self.register_buffer("marks", marks, persistent=False)
        self.register_buffer("cell_of_slot", cells % (len(slots) + 1), persistent=False)


def _first_slots(runs: Tensor) -> Tensor:
    """Each line's, from a table of `Stretch`es."""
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

    The mask's first `lead` axes are those of samples and time. The tables are built on the CPU.

    With `bucketed`, every size is rounded up, so that batches share a few shapes. The spare cells at the end
    repeat the last present one; no row holds them, and what is computed from them is dropped.
    """

    mask: Tensor
    index: Tensor
    coords: Tensor
    targets: Tensor
    """Only if bucketed: `index`, but spare cells have the place after the mask's last."""

    def __init__(self, mask: Tensor, lead: int = 0, bucketed: bool = False) -> None:
        super().__init__()
        coords = mask.nonzero()  # (n, mask.ndim)
        index = sum(coords[:, axis] * math.prod(mask.shape[axis + 1 :]) for axis in range(mask.ndim))
        tables = {"mask": mask, "index": torch.as_tensor(index, device=mask.device), "coords": coords}
        self.lead, self.bucketed = lead, bucketed
        if bucketed:
            spare = bucket(len(coords), mask.numel()) - len(coords)
            tables["targets"] = F.pad(tables["index"], (0, spare), value=mask.numel())
            for name in ("index", "coords"):
                tables[name] = torch.cat([tables[name], tables[name][-1:].repeat_interleave(spare, 0)])
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)
        self.groupings = nn.ModuleDict()

    def rows(self, grouping: Grouping) -> RowIndex:
        flipped = sum(2**axis for axis in grouping.flipped)
        key = f"{grouping.axes[0]}-{grouping.axes[-1]}-{flipped}-{grouping.fill}"
        if key not in self.groupings:
            self.groupings[key] = RowIndex(self, grouping).to(self.mask.device)
        return self.groupings[key]  # type: ignore[return-value]


def built_ahead(groupings: Iterable[Grouping], x: Tensor) -> tuple[Grouping, ...]:
    """Those whose rows must be ready for the batch `x`. A CPU makes only the ones that it comes to need."""
    return () if x.is_cpu and not torch.compiler.is_compiling() else tuple(groupings)


def sample_layout(lattice: Lattice, present: Tensor, groupings: Iterable[Grouping], bucketed: bool) -> Layout:
    """The layout of one batch's mask, `(B, [T,] *shape)` on the CPU, with the rows of each grouping."""
    mask = present if lattice.is_dense else present & lattice.mask
    layout = Layout(mask, 1 + lattice.time, bucketed)
    for grouping in groupings if len(layout.index) else ():
        layout.rows(grouping.shifted(1))
    return layout
