"""Index tables that turn the present cells of a mask into rows, and back."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

MIN_SAVING = 384  # padding tokens that a further mixer call must save to pay for itself
MIN_SAVING_SHARE = 0.1


class Grouping(NamedTuple):
    """Which cells share a row: those that differ only on a run of neighbouring axes."""

    axes: tuple[int, ...]
    flipped: tuple[int, ...] = ()
    """Those of `axes` that are walked backwards."""
    fill: Literal["exact", "padded", "spaced"] = "exact"
    """Rows of equal length with no padding; short rows padded at the end; or every cell in its place."""

    def shifted(self, by: int) -> "Grouping":
        return Grouping(tuple(a + by for a in self.axes), tuple(a + by for a in self.flipped), self.fill)


class Block(NamedTuple):
    """Rows of one length, which take one mixer call."""

    rows: int
    length: int
    has_padding: bool


class RowIndex(nn.Module):
    """Slots, laid out block after block and row after row. A module, so that it follows the device."""

    cell_of_slot: Tensor
    """Padding has the number of cells: one past the last."""
    slot_of_cell: Tensor
    filled: Tensor

    def __init__(self, mask: Tensor, index: Tensor, grouping: Grouping) -> None:
        super().__init__()
        first, last = grouping.axes[0], grouping.axes[-1]
        lines = mask.flip(grouping.flipped).reshape(
            math.prod(mask.shape[:first]), -1, math.prod(mask.shape[last + 1 :])
        )
        counts, order = lines.sum(1).flatten().sort(descending=True, stable=True)
        histogram = [(n, rows) for n, rows in enumerate(counts.bincount().tolist()) if n and rows][::-1]
        if grouping.fill == "spaced":
            self.blocks = [Block(sum(rows for _, rows in histogram), lines.shape[1], has_padding=True)]
            place = torch.arange(lines.shape[1], device=mask.device).view(1, -1, 1)
        else:
            worthwhile = max(MIN_SAVING, MIN_SAVING_SHARE * len(index)) if grouping.fill == "padded" else 0
            self.blocks = _blocks(histogram, worthwhile)
            place = lines.cumsum(1) - 1

        widths = torch.cat([counts.new_full((block.rows,), block.length) for block in self.blocks])
        starts = torch.zeros_like(counts).index_put((order[: len(widths)],), widths.cumsum(0) - widths)
        slots = (
            (starts.view(len(lines), 1, -1) + place).view(mask.shape).flip(grouping.flipped).flatten()[index]
        )
        n_slots = sum(block.rows * block.length for block in self.blocks)
        cells = slots.new_full((n_slots,), -1).index_put(
            (slots,), torch.arange(len(slots), device=mask.device)
        )
        self.register_buffer("slot_of_cell", slots, persistent=False)
        self.register_buffer("filled", cells >= 0, persistent=False)
        self.register_buffer("cell_of_slot", cells % (len(slots) + 1), persistent=False)


def _blocks(histogram: list[tuple[int, int]], worthwhile: float) -> list[Block]:
    """From (length, rows), longest first: start a block whenever that saves enough padding."""
    blocks: list[Block] = []
    remaining = sum(rows for _, rows in histogram)
    for length, rows in histogram:
        if blocks and (blocks[-1].length - length) * remaining <= worthwhile:
            blocks[-1] = Block(blocks[-1].rows + rows, blocks[-1].length, has_padding=True)
        else:
            blocks.append(Block(rows, length, has_padding=False))
        remaining -= rows
    return blocks


class Layout(nn.Module):
    """The present cells of a mask in row-major order, and each grouping of them that has been asked for."""

    mask: Tensor
    index: Tensor
    coords: Tensor

    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        coords = mask.nonzero()  # (n, mask.ndim)
        index = sum(coords[:, axis] * math.prod(mask.shape[axis + 1 :]) for axis in range(mask.ndim))
        for name, table in {"mask": mask, "index": index, "coords": coords}.items():
            self.register_buffer(name, torch.as_tensor(table), persistent=False)
        self.groupings = nn.ModuleDict()

    def rows(self, grouping: Grouping) -> RowIndex:
        flipped = sum(2**axis for axis in grouping.flipped)
        key = f"{grouping.axes[0]}-{grouping.axes[-1]}-{flipped}-{grouping.fill}"
        if key not in self.groupings:
            self.groupings[key] = RowIndex(self.mask, self.index, grouping)
        return self.groupings[key]  # type: ignore[return-value]
