"""A lattice at ever coarser scales, and a batch's layout at each."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.layout import Grouping, Layout, built_ahead, sample_layout
from tdtrain.lattice.packing import needs_index


class Scale(NamedTuple):
    lattice: Lattice
    groupings: tuple[Grouping, ...] = ()
    """Those of its sweeps."""
    factors: tuple[int, ...] = ()
    """How many cells of the next finer scale one cell holds, along each spatial axis."""

    def for_batch(self, x: Tensor) -> "Scale":
        """With only the groupings whose rows must be ready for `x`."""
        return Scale(self.lattice, built_ahead(self.groupings, x), self.factors)


def coarsened(mask: Tensor, factors: Sequence[int]) -> Tensor:
    """`factors` are for the last axes of `mask`. A coarse cell is present if any of its cells is."""
    for axis, factor in enumerate(factors, -len(factors)):
        if factor > 1:
            mask = F.pad(mask, (0, 0) * (-1 - axis) + (0, -mask.shape[axis] % factor))
            mask = mask.unflatten(axis, (-1, factor)).any(axis)
    return mask


def coarser_lattice(lattice: Lattice, factors: Sequence[int]) -> Lattice:
    valid = None if lattice.is_dense else coarsened(lattice.mask, factors)
    return lattice.resized(coarser_shape(lattice.shape, factors), valid)


def coarser_shape(shape: Sequence[int], factors: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-length // factor) for length, factor in zip(shape, factors, strict=True))


def fixed_layouts(scales: Sequence[Scale], device: torch.device) -> list[Layout | None]:
    """Those of each scale's own mask, with all their tables, so that a compiled forward builds nothing."""
    layouts: list[Layout | None] = []
    for (lattice, groupings, _), coarser in zip(scales, [*scales[1:], None], strict=True):
        has_rule = any(grouping.rule is not None for grouping in groupings)
        if lattice.is_dense and (not has_rule or device.type == "meta"):  # there a model only holds shapes
            layouts.append(None)
            continue
        layout = Layout(lattice.mask)
        for grouping in groupings:
            if needs_index(lattice, grouping):
                in_frame = grouping.shifted(-lattice.time)
                if not layout.rows(in_frame).is_even and grouping.ragged and in_frame.axes[0] >= 0:
                    layout.lines(in_frame)
        if coarser is not None:
            layout.merged_slots(coarser.factors)
        layouts.append(layout.to(device))  # it was built on the CPU
    return layouts


def sample_layouts(scales: Sequence[Scale], present: Tensor, bucketed: bool) -> list[Layout]:
    """The layout of one batch's mask, `(B, [T,] *shape)` on the CPU, at each scale from the finest on."""
    layouts: list[Layout] = []
    for lattice, groupings, factors in scales:
        if layouts:
            layouts[-1].merged_slots(factors)
            present = coarsened(layouts[-1].mask, factors)
        layouts.append(sample_layout(lattice, present, groupings, bucketed))
    return layouts
