"""Index tables that turn the present cells of a mask into rows, and back."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.lattice.binning import (
    Arrangement,
    Block,
    Histogram,
    bucket,
    in_blocks,
    in_buckets,
    in_shared_rows,
    row_for_each_line,
    sharing_pays,
)
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.grouping import CellLines, Grouping, inverse, lines_along_axes, lines_by_rule
from tdtrain.lattice.rules import flat_places, joined_key
from tdtrain.ops import Ragged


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
        lines = layout.find_lines(grouping)
        arrangement, order = _arranged(lines, layout, grouping)
        firsts, n_lines = _first_slots(order.new_tensor(arrangement.runs)), int(lines.lengths.count_nonzero())
        starts = torch.zeros_like(order).index_put((order[:n_lines],), firsts[:n_lines])[lines.line]
        slots, unfilled = starts + lines.place, starts.new_full((arrangement.n_slots,), -1)
        cells = unfilled.index_put((slots,), torch.arange(len(slots), device=slots.device))
        marks = unfilled.index_put((slots,), starts) if arrangement.shared else cells >= 0
        marks[firsts[n_lines:]] = (
            True  # a spare row holds a cell of zeros: no mixer is ready for an empty one
        )
        slots = F.pad(slots, (0, len(layout.index) - len(slots)))  # spare cells read any slot
        self.blocks = arrangement.blocks
        self.register_buffer("slot_of_cell", slots, persistent=False)
        self.register_buffer("marks", marks, persistent=False)
        self.register_buffer("cell_of_slot", cells % (len(slots) + 1), persistent=False)

    @property
    def is_even(self) -> bool:
        """Whether all the lines have one length."""
        return len(self.blocks) == 1 and not self.blocks[0].has_padding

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


class RaggedLines(NamedTuple):
    """The tables of a `RaggedIndex`."""

    ragged: Ragged
    cell_of_slot: Tensor | None
    slot_of_cell: Tensor | None
    """None if the packed cells lie in that order already."""


class RaggedIndex(nn.Module):
    """The lines end to end, with one slot for each of the layout's cells. Spare cells stay at the end."""

    def __init__(self, layout: "Layout", grouping: Grouping) -> None:
        super().__init__()
        lines, n_cells = layout.find_lines(grouping._replace(fill="padded")), len(layout.index)
        longest = bucket(int(lines.lengths.max()), lines.most)
        ragged = Ragged.of(lines.lengths, n_cells, longest, lines.most)
        self.blocks, tables = [Block(1, n_cells, has_padding=False)], ragged._asdict()
        self.most, self.buckets = tables.pop("most"), tables.pop("buckets")
        if grouping.rule is not None or grouping.flipped or grouping.axes[-1] < layout.mask.ndim - 1:
            slots = ragged.starts.index_select(0, lines.line) + lines.place
            slots = torch.cat([slots.long(), torch.arange(len(slots), n_cells, device=slots.device)])
            tables |= {"cell_of_slot": inverse(slots), "slot_of_cell": slots}
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def tables(self) -> RaggedLines:
        tables: Any = self._buffers
        ragged = Ragged(*(tables[name] for name in Ragged._fields[:4]), self.most, self.buckets)  # type: ignore[call-arg]
        return RaggedLines(ragged, tables.get("cell_of_slot"), tables.get("slot_of_cell"))


def _arranged(lines: CellLines, layout: "Layout", grouping: Grouping) -> tuple[Arrangement, Tensor]:
    """The rows, and the order in which they take the lines. Empty lines come last."""
    counts, order = lines.lengths.sort(descending=True, stable=True)
    (histogram,) = _histograms(counts[None])
    n_frames = math.prod(layout.mask.shape[: min(grouping.axes[0], layout.lead)])
    if grouping.fill == "spaced" and grouping.rule is None:
        rows = sum(n for _, n in histogram)
        rows = bucket(rows, len(counts)) if layout.bucketed else rows
        return row_for_each_line([Block(rows, lines.most, has_padding=True)]), order
    if layout.bucketed and grouping.fill != "exact":
        return in_buckets(histogram, len(counts), lines.most), order
    if grouping.fill == "shared" and sharing_pays(histogram, n_frames):
        frame = order // (len(order) // n_frames)
        order = order[torch.where(counts > 0, frame, n_frames).argsort(stable=True)]
        return in_shared_rows(histogram, _histograms(lines.lengths.view(n_frames, -1))), order
    return in_blocks(histogram, padded=grouping.fill != "exact"), order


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
        if (key := grouping.key(grouping.fill, self.lead)) not in self.groupings:
            self.groupings[key] = RowIndex(self, grouping).to(self.mask.device)
        return self.groupings[key]  # type: ignore[return-value]

    def lines(self, grouping: Grouping) -> RaggedLines:
        if (key := grouping.key("ragged", self.lead)) not in self.groupings:
            self.groupings[key] = RaggedIndex(self, grouping).to(self.mask.device)
        return self.groupings[key].tables()  # type: ignore[operator]

    def find_lines(self, grouping: Grouping) -> CellLines:
        own = slice(self.count_present())
        if grouping.rule is None:
            return lines_along_axes(self.mask.cpu(), self.index.cpu()[own], grouping)
        return lines_by_rule(self.coords.cpu()[own], self.mask.shape[: self.lead], grouping)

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
        (layout.lines if bucketed and grouping.ragged else layout.rows)(grouping.shifted(1))
    return layout
