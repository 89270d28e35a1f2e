"""The packed residual stream: present cells only, and how they group into rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.layout import Grouping, Layout, RowIndex, Slots
from tdtrain.lattice.mask_index import MaskIndex
from tdtrain.lattice.rules import StepWindows, Windows
from tdtrain.lattice.window_lines import window_lines
from tdtrain.ops import Lines, Ragged
from tdtrain.ops.gate import is_exporting

RowFunction = Callable[[Sequence[Tensor], Any, Tensor | None], Tensor]
"""Maps each input's rows `(M, L, D)`, `RowIndex.marks` and coordinates `(M or 1, L, axes)` to rows.

For a grouping that is `ragged`, there may be one row, with a `Ragged` in place of the marks.
"""


def check_input(lattice: Lattice, x: Tensor, present: Tensor | MaskIndex | None, width: int) -> None:
    lead = 1 + lattice.time
    if x.ndim != lead + lattice.rank + 1 or x.shape[lead:-1] != lattice.shape:
        expected = ", ".join(map(str, ("B, T" if lattice.time else "B", *lattice.shape, width)))
        raise UsageError(
            f"Expected channels-last input of shape ({expected}) for {lattice!r}, not {tuple(x.shape)}."
        )
    if x.shape[-1] != width:
        raise UsageError(
            f"Wrong feature width: expected {width} features on the last dimension, not {x.shape[-1]}."
        )
    if any(size == 0 for size in x.shape[:lead]):
        raise UsageError(
            f"The input needs at least one sample and time step, but its shape is {tuple(x.shape)}."
        )
    if present is not None:
        check_present(present.mask if isinstance(present, MaskIndex) else present, x.shape[:-1])


def check_present(present: Tensor, shape: Sequence[int]) -> None:
    if present.dtype != torch.bool or present.shape != shape:
        raise UsageError(
            f"`present` must be boolean with shape {tuple(shape)}, "
            f"not {present.dtype} with shape {tuple(present.shape)}."
        )


class Packing:
    """One batch's present cells, held as `(frames, n, D)`.

    With no mask or a fixed one, a frame is one step of one sample, and all frames share a layout that
    was built once. With a mask per sample, the whole batch is one frame, with a layout of its own.
    Axes are counted as in `lattice.axis_names`. `coarser` is the same batch at the next scale, if any.
    """

    def __init__(
        self, lattice: Lattice, layout: Layout | None, dims: Sequence[int], coarser: "Packing | None" = None
    ) -> None:
        self.coarser = coarser
        self.lattice, self.layout, self.dims = lattice, layout, tuple(dims)  # (B, [T,] *shape)
        self.lead = self.dims[: 1 + lattice.time]
        self.per_sample = layout is not None and layout.lead > 0
        self.frames = 1 if self.per_sample else math.prod(self.lead)
        self.cells_per_frame = math.prod(self.dims) if self.per_sample else lattice.n_cells
        self._lines: dict[tuple[tuple[int, ...] | Grouping, bool], Lines] = {}

    def pack(self, x: Tensor) -> Tensor:
        """`(B, [T,] *shape, D)` to `(frames, n, D)`. Absent values are never read."""
        cells = x.reshape(self.frames, self.cells_per_frame, x.shape[-1])
        return cells if self.layout is None else _select(cells, self.layout.index)

    def pack_columns(self, x: Tensor) -> Tensor:
        """`(B·T, D, cells)` to `(frames, D, n)`."""
        if self.layout is None:
            return x
        if self.per_sample:
            x = x.transpose(0, 1).flatten(1).unsqueeze(0)
        return x.gather(2, self.layout.index.expand(*x.shape[:2], -1))

    def unpack(self, h: Tensor) -> Tensor:
        """`(frames, n, D)` to `(B, [T,] *shape, D)`, with 0 at absent cells."""
        places, width = self.cells_per_frame, h.shape[-1]
        if self.layout is not None and self.layout.bucketed:
            h = h.new_zeros(1, places + 1, width).index_copy_(1, self.layout.targets, h)[:, :places]
        elif self.layout is not None:
            h = h.new_zeros(self.frames, places, width).index_copy_(1, self.layout.index, h)
        return h.reshape(*self.dims, width)

    @property
    def mask(self) -> Tensor | None:
        """Boolean `(B, [T,] *shape)`, or None when every cell is present."""
        return None if self.layout is None else self.layout.mask.expand(self.dims)

    @property
    def mask_varies(self) -> bool:
        """From sample to sample."""
        return self.per_sample

    def lookup(self, table: Tensor, axis: int) -> Tensor:
        """Each packed cell's row of `table`, `(length of axis, D)`; broadcasts to `(frames, n, D)`."""
        if axis < self.lattice.time and not self.per_sample:
            return table.repeat(self.dims[0], 1).unsqueeze(1)
        if self.layout is None:
            after = (1,) * (len(self.dims) - axis - 2)
            return self.lookup_cells(table.view(len(table), *after, -1).expand(*self.lattice.shape, -1))
        return table.index_select(0, self.layout.coords[:, axis + self._offset])

    def lookup_cells(self, table: Tensor) -> Tensor:
        """Each packed cell's entry of `table`, `(*shape, D)`, as `(n, D)`."""
        cells = table.reshape(self.lattice.n_cells, -1)
        return (
            cells if self.layout is None else cells.index_select(0, self.layout.index % self.lattice.n_cells)
        )

    def per_cell(self, values: Tensor) -> Tensor:
        """Each packed cell's row of `values`, `(B, D)`; broadcasts to `(frames, n, D)`."""
        if self.layout is not None and self.per_sample:
            return values.index_select(0, self.layout.coords[:, 0])
        if self.lattice.time:
            values = values.unsqueeze(1).expand(*self.lead, -1).flatten(0, 1)
        return values.unsqueeze(1)

    def side_by_side(self, h: Tensor, coarse: "Packing", factors: Sequence[int]) -> Tensor:
        """The cells of each of `coarse`'s, `(frames, n of coarse, cells·D)`, with 0 for absent ones."""
        n_boxes = coarse.cells_per_frame if coarse.layout is None else coarse.layout.index.shape[0]
        volume, width = math.prod(factors), h.shape[-1]
        slots = self._merged_slots(factors, h.device) % (n_boxes * volume + 1)  # the last takes spare cells
        boxes = h.new_zeros(self.frames, n_boxes * volume + 1, width).index_copy_(1, slots, h)
        return boxes[:, :-1].reshape(self.frames, n_boxes, volume * width)

    def taken_apart(self, boxes: Tensor, factors: Sequence[int]) -> Tensor:
        """The reverse of `side_by_side`."""
        cells = boxes.unflatten(-1, (math.prod(factors), boxes.shape[-1] // math.prod(factors))).flatten(1, 2)
        return _select(cells, self._merged_slots(factors, boxes.device).clamp(min=0))

    def _merged_slots(self, factors: Sequence[int], device: torch.device) -> Tensor:
        if self.layout is not None:
            return self.layout.merged_slots(factors)
        slots, stride = torch.zeros((), dtype=torch.long, device=device), math.prod(factors)
        places = slots
        for length, factor in zip(self.dims[len(self.lead) :], factors, strict=True):
            cells = torch.arange(length, device=device)
            slots = slots.unsqueeze(-1) * -(-length // factor) + cells // factor
            places = places.unsqueeze(-1) * factor + cells % factor
        return (slots * stride + places).flatten()

    def map_rows(
        self, function: RowFunction, inputs: Sequence[Tensor], grouping: Grouping, with_coords: bool = False
    ) -> Tensor:
        """Apply `function` to packed `inputs` as the rows of `grouping`, and return its outputs packed."""
        if inputs[0].shape[1] == 0:  # one discarded token keeps every parameter in the graph, which DDP needs
            coords = self._grid(grouping, inputs[0])[:, :1]
            return function([_with_zero_cell(h) for h in inputs], None, coords)[:, :0]
        if grouping.rule is not None and grouping.axes[0] < self.lattice.time and not self.per_sample:
            return self._map_through_time(function, inputs, grouping, with_coords)
        if self.per_sample or (self.layout is not None and needs_index(self.lattice, grouping)):
            grouping = grouping.shifted(self._offset)
            is_ragged = grouping.ragged and self._prefers_ragged(grouping, inputs[0])
            return (self._map_ragged if is_ragged else self._map_indexed)(
                function, inputs, grouping, with_coords
            )
        assert grouping.rule is None, "A rule needs a layout, even on a dense lattice."
        return self._map_views(function, inputs, grouping, with_coords)

    def lines(self, axes: tuple[int, ...], causal: bool) -> Lines | None:
        """The lines along these axes, or None if the packed cells end in spare ones."""
        if self.layout is not None and self.layout.bucketed:
            return None
        if (axes, causal) not in self._lines:
            first, last, dims = axes[0] + 1, axes[-1] + 1, self.dims
            grid = math.prod(dims[:first]), math.prod(dims[first : last + 1]), math.prod(dims[last + 1 :])
            places = None if self.layout is None else self.layout.index
            step = grid[1] // dims[first] if causal else None
            self._lines[axes, causal] = Lines(grid, dims[0], self.frames, places, step)
        return self._lines[axes, causal]

    def lines_in_windows(self, grouping: Grouping, causal: bool) -> Lines | None:
        """The same for a grouping with a rule, or None if that is not one of windows."""
        if not isinstance(grouping.rule, Windows) or self.layout is None or self.layout.bucketed:
            return None
        if (grouping, causal) not in self._lines:
            whole = self.lead[1] if grouping.axes[0] < self.lattice.time else 1
            spans = grouping.steps or StepWindows(whole, whole)
            self._lines[grouping, causal] = window_lines(self.layout, self.lead, grouping.rule, spans, causal)
        return self._lines[grouping, causal]

    @property
    def _offset(self) -> int:
        """From an axis of the lattice to the same axis of the layout's mask."""
        return 1 if self.per_sample else -self.lattice.time

    def _map_views(
        self, function: RowFunction, inputs: Sequence[Tensor], grouping: Grouping, with_coords: bool
    ) -> Tensor:
        h = inputs[0]
        dims = self.dims if self.layout is None else (*self.lead, h.shape[1])
        # With a fixed mask, the spatial axes are one packed axis, which rows take whole or not at all.
        first, last = (min(axis + 1, len(dims) - 1) for axis in (grouping.axes[0], grouping.axes[-1]))
        flipped = sorted({min(axis + 1, len(dims) - 1) for axis in grouping.flipped})
        before, length, after = (
            math.prod(d) for d in (dims[:first], dims[first : last + 1], dims[last + 1 :])
        )

        def flip(cells: Tensor) -> Tensor:
            return cells.reshape(*dims, -1).flip(flipped) if flipped else cells

        coords = self._grid(grouping, h) if with_coords else None
        if after == 1:  # the rows lie in order already
            mixed = function([_shaped(flip(cells), before, length) for cells in inputs], None, coords)
        else:
            lines = [flip(cells).reshape(before, length, after, -1).transpose(1, 2) for cells in inputs]
            mixed = function([rows.flatten(0, 1) for rows in lines], None, coords)
            mixed = mixed.reshape(before, after, length, -1).transpose(1, 2)
        return _shaped(flip(mixed), *h.shape[:2])

    def _grid(self, grouping: Grouping, like: Tensor) -> Tensor:
        """`(1, L, axes)`: the coordinates of a row that needs no index."""
        ranges = [torch.arange(self.dims[axis + 1], device=like.device) for axis in grouping.axes]
        grid = torch.stack(torch.meshgrid(*ranges, indexing="ij"), -1)
        if self.layout is not None and not self.per_sample and grouping.axes[-1] >= self.lattice.time:
            grid = grid.flatten(-1 - self.lattice.rank, -2).index_select(-2, self.layout.index)
        flipped = sorted({min(axis - grouping.axes[0], grid.ndim - 2) for axis in grouping.flipped})
        return grid.flip(flipped).reshape(1, -1, len(ranges))

    def _prefers_ragged(self, grouping: Grouping, h: Tensor) -> bool:
        assert self.layout is not None
        if self.per_sample:
            return self.layout.bucketed
        return not (h.is_cpu or is_exporting() or self.layout.rows(grouping).is_even)

    def _map_ragged(
        self, function: RowFunction, inputs: Sequence[Tensor], grouping: Grouping, with_coords: bool
    ) -> Tensor:
        assert self.layout is not None
        (ragged, cell_of_slot, slot_of_cell), coords = self.layout.lines(grouping), None

        def as_row(cells: Tensor) -> Tensor:
            in_order = cells if cell_of_slot is None else _select(cells, cell_of_slot)
            return in_order.flatten(0, 1).unsqueeze(0)

        if with_coords or grouping.fill == "spaced":  # the gaps show only in them
            swept = self.layout.coords[:, grouping.axes[0] : grouping.axes[-1] + 1]
            coords = as_row(swept.expand(self.frames, -1, -1))
        all_frames: Ragged = ragged if self.frames == 1 else ragged.repeated(self.frames)
        mixed = function([as_row(h) for h in inputs], all_frames, coords).reshape(*inputs[0].shape[:2], -1)
        return mixed if slot_of_cell is None else _select(mixed, slot_of_cell)

    def _map_indexed(
        self, function: RowFunction, inputs: Sequence[Tensor], grouping: Grouping, with_coords: bool
    ) -> Tensor:
        assert self.layout is not None
        index, coords = self.layout.rows(grouping), None
        if with_coords:
            swept = slice(grouping.axes[0], grouping.axes[-1] + 1)
            coords = self.layout.coords[index.cell_of_slot % inputs[0].shape[1], swept]
            coords = coords.expand(self.frames, -1, -1)
        return _map_slots(function, inputs, index, coords)

    def _map_through_time(
        self, function: RowFunction, inputs: Sequence[Tensor], grouping: Grouping, with_coords: bool
    ) -> Tensor:
        """The rows of a rule under a fixed mask, whose tables are those of one step."""
        assert self.layout is not None
        index, (n_samples, n_steps) = self.layout.rows(grouping.shifted(self._offset)), self.lead
        n_cells, outputs, start = inputs[0].shape[1], [], 0
        for count, length in [(1, n_steps)] if grouping.steps is None else grouping.steps.runs(n_steps):
            slots, coords, stop = index.over_steps(length), None, start + count * length
            if with_coords:
                cells = slots.cell_of_slot % (length * n_cells)
                firsts = torch.arange(start, stop, length, device=cells.device).repeat(n_samples)
                steps = (firsts.unsqueeze(1) + cells // n_cells).unsqueeze(-1)
                places = self.layout.coords[cells % n_cells].expand(steps.shape[0], -1, -1)
                coords = torch.cat([steps, places], -1)
            windows = [
                h.unflatten(0, self.lead)[:, start:stop].reshape(-1, length * n_cells, h.shape[-1])
                for h in inputs
            ]
            mixed = _map_slots(function, windows, slots, coords)
            outputs.append(mixed.reshape(n_samples, count * length, n_cells, -1))
            start = stop
        return (torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]).flatten(0, 1)


def needs_index(lattice: Lattice, grouping: Grouping) -> bool:
    """Whether these rows need tables in a fixed layout. Rows of all spatial axes, or of none, are views."""
    spatial = sum(axis >= lattice.time for axis in grouping.axes)
    is_uneven = spatial > 0 and (spatial < lattice.rank or grouping.fill == "spaced")
    return is_uneven or grouping.rule is not None


def _map_slots(
    function: RowFunction, inputs: Sequence[Tensor], index: RowIndex | Slots, coords: Tensor | None
) -> Tensor:
    """All frames of `inputs` have the rows of `index`. `coords` are `(frames, slots, axes)`."""
    frames, outputs, start = inputs[0].shape[0], [], 0
    for block, *rows in zip(index.blocks, *(_blocks_of(h, index) for h in inputs), strict=True):
        own, marks = slice(start, start + block.rows * block.length), None
        if block.has_padding:
            marks = index.marks[own].expand(frames, -1).reshape(-1, block.length).contiguous()
        where = None if coords is None else coords[:, own].reshape(-1, block.length, coords.shape[-1])
        outputs.append(function(rows, marks, where).reshape(frames, own.stop - start, -1))
        start = own.stop
    return _select(torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0], index.slot_of_cell)


def _blocks_of(h: Tensor, index: RowIndex | Slots) -> list[Tensor]:
    """The rows `(M, L, D)` of each block. Padding reads a cell of zeros."""
    padded = any(block.has_padding for block in index.blocks)
    slots = _select(_with_zero_cell(h) if padded else h, index.cell_of_slot)
    sizes = [block.rows * block.length for block in index.blocks]
    parts = slots.split(sizes, 1) if len(sizes) > 1 else [slots]
    return [
        part.reshape(-1, block.length, h.shape[-1]) for block, part in zip(index.blocks, parts, strict=True)
    ]


def _shaped(h: Tensor, rows: int, length: int) -> Tensor:
    """As `(rows, length, D)`. A reshape that changes nothing still costs a call in each pass."""
    return h if h.ndim == 3 and h.shape[1] == length else h.reshape(rows, length, -1)


def _with_zero_cell(h: Tensor) -> Tensor:
    return F.pad(h, (0, 0, 0, 1))


def _select(cells: Tensor, index: Tensor) -> Tensor:
    """`cells[:, index]`. Selecting on a leading dimension is the faster kernel, forward and backward."""
    frames, n, width = cells.shape
    if isinstance(frames, int) and frames == 1:
        return cells.reshape(n, width).index_select(0, index).unsqueeze(0)
    return cells.index_select(1, index)
