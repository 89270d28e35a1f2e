"""Index tables that turn the present cells of a mask into rows, and back."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.lattice.binning import (
    Arrangement,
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
from tdtrain.lattice.rules import CellRule, StepWindows, flat_places, joined_key

Fill = Literal["exact", "padded", "shared", "spaced"]
"""Rows of equal length with no padding; short rows padded at the end; several short lines in a row; or every
cell in its place."""


class Grouping(NamedTuple):
    """Which cells share a row: those that differ only on a run of neighbouring axes, or some of those."""

    axes: tuple[int, ...]
    flipped: tuple[int, ...] = ()
    """Those of `axes` that are walked backwards."""
    fill: Fill = "exact"
    rule: CellRule | None = None
    """Cuts a step into rows, and orders them. `axes` are then all spatial ones, and time if steps join."""
    steps: StepWindows | None = None
    """With a `rule`, cuts joined time too."""

    def shifted(self, by: int) -> "Grouping":
        axes, flipped = tuple(a + by for a in self.axes), tuple(a + by for a in self.flipped)
        return Grouping(axes, flipped, self.fill, self.rule, self.steps)


class Slots(NamedTuple):
    """The tables of a `RowIndex`."""

    blocks: list[Block]
    cell_of_slot: Tensor
    slot_of_cell: Tensor
    marks: Tensor


class RowIndex(nn.Module):
    """Slots, laid out block after block and row after row. A module, so that it follows the device."""

    cell_of_slot: Tensor
    """Padding has the number of cells: one past the last."""
    slot_of_cell: Tensor
    marks: Tensor
    """Whether a slot is filled. Where lines share rows, a number for its line instead, and -1 at padding."""

    def __init__(self, layout: "Layout", grouping: Grouping) -> None:
        super().__init__()
        bucketed = layout.bucketed and grouping.fill != "exact"
        place = _place_on_lines if grouping.rule is None else _place_by_rule
        arrangement, starts, places, spare_rows = place(layout, grouping, bucketed)
        slots, unfilled = starts + places, starts.new_full((arrangement.n_slots,), -1)
        n_present = layout.count_present()  # its spare cells get no slot
        cells = unfilled.index_put((slots[:n_present],), torch.arange(n_present, device=slots.device))
        marks = unfilled.index_put((slots,), starts) if arrangement.shared else cells >= 0
        if bucketed:  # a spare row holds one cell of zeros, since no mixer is ready for an empty row
            marks[spare_rows] = True
        self.blocks = arrangement.blocks
        self.register_buffer("slot_of_cell", slots, persistent=False)
        self.register_buffer("marks", marks, persistent=False)
        self.register_buffer("cell_of_slot", cells % (len(slots) + 1), persistent=False)

    def over_steps(self, n_steps: int) -> Slots:
        """For several frames that lie end to end: each row goes on through them all, and is padded last."""
        n_cells, device = self.slot_of_cell.shape[0], self.slot_of_cell.device
        sizes, parts = [block.rows * block.length for block in self.blocks], []
        for block, slots in zip(self.blocks, self.cell_of_slot.split(sizes), strict=True):
            cells = slots.view(block.rows, block.length)
            lengths = (cells < n_cells).sum(1, keepdim=True)
            places = torch.arange(n_steps * block.length, device=device)
            joined = places // lengths * n_cells + cells.gather(1, places % lengths)
            parts.append(joined.clamp(max=n_steps * n_cells).flatten())
        cell_of_slot = torch.cat(parts)
        slots = torch.arange(cell_of_slot.shape[0], device=device)
        slot_of_cell = slots.new_zeros(n_steps * n_cells + 1).scatter(0, cell_of_slot, slots)[:-1]
        blocks = [Block(rows, n_steps * length, has_padding) for rows, length, has_padding in self.blocks]
        return Slots(blocks, cell_of_slot, slot_of_cell, cell_of_slot < n_steps * n_cells)


class _Placement(NamedTuple):
    arrangement: Arrangement
    starts: Tensor
    places: Tensor
    """For each cell, the first slot of its line, and its place in that line."""
    spare_rows: Tensor
    """The first slot of each row that has no line."""


def _place_by_rule(layout: "Layout", grouping: Grouping, bucketed: bool) -> _Placement:
    rule, lead, coords = grouping.rule, layout.lead, layout.coords.cpu()
    assert rule is not None
    n_present, n_cells = layout.count_present(), len(coords)
    frames, coords = coords[:n_present, :lead], coords[:n_present, lead:]
    apart, along, n_frames, n_steps = [*frames.T], [], math.prod(layout.mask.shape[:lead]), 1
    if lead and grouping.axes[0] < lead:  # a row goes on through time
        along, (n_frames, n_steps) = [apart.pop()], layout.mask.shape[:lead]
        if grouping.steps is not None:
            apart.append(grouping.steps.window_of(along[0]))
            runs = grouping.steps.runs(n_steps)
            n_frames, n_steps = n_frames * sum(n for n, _ in runs), max(length for _, length in runs)
    rows = joined_key([coords.new_zeros(n_present), *apart, *rule.row_keys(coords)])
    in_order = joined_key([rows, *along, *rule.order_keys(coords)]).argsort(stable=True)
    _, lines, lengths = rows[in_order].unique_consecutive(return_inverse=True, return_counts=True)
    places = torch.arange(n_present, device=rows.device) - (lengths.cumsum(0) - lengths)[lines]
    counts, order = lengths.sort(descending=True, stable=True)
    (histogram,) = _histograms(counts[None])
    if bucketed:
        arrangement = in_one_bucket(histogram, n_frames * rule.n_rows, n_steps * rule.longest)
    else:
        arrangement = in_blocks(histogram, padded=grouping.fill != "exact")
    firsts = _first_slots(counts.new_tensor(arrangement.runs))
    starts = torch.empty_like(counts).index_put((order,), firsts[: len(order)])
    ranks = torch.empty_like(in_order).index_put((in_order,), torch.arange(n_present, device=rows.device))
    ranks = F.pad(ranks, (0, n_cells - n_present))
    return _Placement(arrangement, starts[lines][ranks], places[ranks], firsts[len(order) :])


def _place_on_lines(layout: "Layout", grouping: Grouping, bucketed: bool) -> _Placement:
    mask, index, lead = layout.mask.cpu(), layout.index.cpu(), layout.lead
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

    def of_cells(values: Tensor) -> Tensor:
        return values.expand_as(lines).reshape(mask.shape).flip(grouping.flipped).flatten()[index]

    firsts = _first_slots(counts.new_tensor(arrangement.runs))
    starts = torch.zeros_like(counts).index_put((order[: len(firsts)],), firsts).view(len(lines), 1, -1)
    return _Placement(arrangement, of_cells(starts), of_cells(place), firsts[counts[: len(firsts)] == 0])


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
    slots_in_boxes: Tensor
    """Only once `merged_slots` has made it."""

    def __init__(self, mask: Tensor, lead: int = 0, bucketed: bool = False) -> None:
        super().__init__()
        coords = mask.nonzero()  # (n, mask.ndim)
        tables = {"mask": mask, "index": flat_places(coords, mask.shape), "coords": coords}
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
        if grouping.rule is not None:
            key += f"-{grouping.rule.name}"
        if grouping.steps is not None and self.lead:
            key += f"-{grouping.steps.first}-{grouping.steps.size}"
        if key not in self.groupings:
            self.groupings[key] = RowIndex(self, grouping).to(self.mask.device)
        return self.groupings[key]  # type: ignore[return-value]

    def merged_slots(self, factors: Sequence[int]) -> Tensor:
        """Each cell's slot, where each present box of `factors` cells has a slot for all of its own.

        Boxes come in row-major order, as the cells of the coarser layout do. A spare cell has -1.
        """
        if "slots_in_boxes" not in self._buffers:
            n_present, coords = self.count_present(), self.coords.cpu()
            sizes = coords.new_tensor([*[1] * self.lead, *factors])
            slots = torch.full_like(self.index, -1, device="cpu")
            if n_present:
                boxes = joined_key([slots + 1, *(coords // sizes).T]).unique(return_inverse=True)[1]
                places = flat_places(coords % sizes, sizes.tolist())
                slots[:n_present] = (boxes * math.prod(factors) + places)[:n_present]
            self.register_buffer("slots_in_boxes", slots.to(self.mask.device), persistent=False)
        return self.slots_in_boxes

    def count_present(self) -> int:
        """The cells without the spare ones. It may read the mask, so it is for building tables."""
        return int(self.mask.count_nonzero()) if self.bucketed else len(self.index)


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
