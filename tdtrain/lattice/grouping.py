"""Which of a mask's present cells share a line, and in what order."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.lattice.rules import CellRule, StepWindows, joined_key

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
    ragged: bool = False
    """The mixer also takes its lines end to end, which a GPU and a compiler prefer."""

    def shifted(self, by: int) -> "Grouping":
        axes, flipped = tuple(a + by for a in self.axes), tuple(a + by for a in self.flipped)
        return Grouping(axes, flipped, self.fill, self.rule, self.steps, self.ragged)

    def key(self, fill: str, lead: int) -> str:
        """Of its tables, in a layout with `lead` axes of samples and time."""
        key = f"{self.axes[0]}-{self.axes[-1]}-{sum(2**axis for axis in self.flipped)}-{fill}"
        if self.rule is not None:
            key += f"-{self.rule.name}"
        if self.steps is not None and lead:
            key += f"-{self.steps.first}-{self.steps.size}"
        return key


class CellLines(NamedTuple):
    lengths: Tensor
    """Of all the lines, whose number does not depend on the mask."""
    line: Tensor
    place: Tensor
    """For each present cell, its line and its place there."""
    most: int
    """The length of a line with no absent cell."""


def lines_along_axes(mask: Tensor, index: Tensor, grouping: Grouping) -> CellLines:
    """`index` has the present cells' flat places."""
    first, last = grouping.axes[0], grouping.axes[-1]
    before, after = math.prod(mask.shape[:first]), math.prod(mask.shape[last + 1 :])

    def flipped(grid: Tensor) -> Tensor:
        return grid.reshape(mask.shape).flip(grouping.flipped) if grouping.flipped else grid

    def of_cells(values: Tensor) -> Tensor:
        return flipped(values.expand_as(counts)).reshape(-1).index_select(0, index)

    counts = flipped(mask).reshape(before, -1, after).cumsum(1, dtype=torch.int32)
    lines = torch.arange(before * after, dtype=torch.int32, device=mask.device).view(before, 1, after)
    most = counts.shape[1]
    if grouping.fill == "spaced":
        place = of_cells(torch.arange(most, device=mask.device).view(1, -1, 1))
    else:
        place = of_cells(counts) - 1
    return CellLines(counts[:, -1].flatten().long(), of_cells(lines), place, most)


def lines_by_rule(coords: Tensor, lead: tuple[int, ...], grouping: Grouping) -> CellLines:
    """`coords` are the present cells', and start with the axes of samples and time, which are `lead` long."""
    rule, (frames, coords) = grouping.rule, coords.tensor_split([len(lead)], 1)
    assert rule is not None
    apart, along, n_frames, n_steps = [*frames.T], [], math.prod(lead), 1
    if lead and grouping.axes[0] < len(lead):  # a row goes on through time
        along, (n_frames, n_steps) = [apart.pop()], lead
        if grouping.steps is not None:
            apart.append(grouping.steps.window_of(along[0]))
            runs = grouping.steps.runs(n_steps)
            n_frames, n_steps = n_frames * sum(n for n, _ in runs), max(length for _, length in runs)
    rows = joined_key([coords.new_zeros(len(coords)), *apart, *rule.row_keys(coords)])
    in_order = joined_key([rows, *along, *rule.order_keys(coords)]).argsort(stable=True)
    _, lines, lengths = rows[in_order].unique_consecutive(return_inverse=True, return_counts=True)
    ranks = inverse(in_order)
    line = lines[ranks]
    place = ranks - (lengths.cumsum(0) - lengths)[line]
    return CellLines(
        F.pad(lengths, (0, n_frames * rule.n_rows - len(lengths))), line, place, n_steps * rule.longest
    )


def inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
