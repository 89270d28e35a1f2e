"""A mask for each sample, in shapes that do not depend on it. An exported graph needs that."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tdtrain.errors import UsageError
from tdtrain.lattice.layout import Grouping
from tdtrain.lattice.packing import Packing, RowFunction
from tdtrain.lattice.scales import coarsened
from tdtrain.ops import Lines


class TracedPacking(Packing):
    """Holds every cell of `fixed`, and hides those that are not `present`. So it costs as much as no mask.

    `factors` are those of each coarser scale.
    """

    def __init__(self, fixed: Packing, present: Tensor, factors: Sequence[Sequence[int]] = ()) -> None:
        self.present = present if fixed.layout is None else present & fixed.layout.mask
        coarser = fixed.coarser and TracedPacking(
            fixed.coarser, coarsened(self.present, factors[0]), factors[1:]
        )
        super().__init__(fixed.lattice, fixed.layout, fixed.dims, coarser)
        self.is_present = fixed.pack(self.present.unsqueeze(-1))

    @property
    def mask(self) -> Tensor:
        return self.present

    @property
    def mask_varies(self) -> bool:
        return True

    def pack(self, x: Tensor) -> Tensor:
        return _only(self.is_present, super().pack(x))

    def unpack(self, h: Tensor) -> Tensor:
        return super().unpack(_only(self.is_present, h))

    def side_by_side(self, h: Tensor, coarse: Packing, factors: Sequence[int]) -> Tensor:
        return super().side_by_side(_only(self.is_present, h), coarse, factors)

    def lines(self, axes: tuple[int, ...], causal: bool) -> Lines | None:
        return None

    def lines_in_windows(self, grouping: Grouping, causal: bool) -> Lines | None:
        return None

    def map_rows(
        self, function: RowFunction, inputs: Sequence[Tensor], grouping: Grouping, with_coords: bool = False
    ) -> Tensor:
        if grouping.fill == "exact":
            raise UsageError(
                "A plain module takes rows with no padding, whose lengths follow the mask. "
                "Make the mixer a subclass of tdtrain.mixers.Mixer."
            )

        def masked(rows: Sequence[Tensor], marks: Tensor | None, coords: Tensor | None) -> Tensor:
            values, filled = rows[:-1], rows[-1].squeeze(-1) > 0
            if marks is not None and marks.dtype != torch.bool:
                return function(values, torch.where(filled, marks, -1), coords)
            if grouping.fill != "padded":
                return function(values, filled, coords)
            # Each row's present cells move up, in their order, and the others become its padding.
            count, ahead = filled.sum(1, keepdim=True), filled.long().cumsum(1)
            slots = torch.arange(filled.shape[1], device=filled.device).expand_as(ahead)
            places = torch.where(filled, ahead - 1, count + slots - ahead)
            order = torch.zeros_like(places).scatter(1, places, slots)
            where = None if coords is None else _taken(coords.expand(order.shape[0], -1, -1), order)
            return _taken(function([_taken(own, order) for own in values], slots < count, where), places)

        cleared = [_only(self.is_present, h) for h in inputs]
        return super().map_rows(
            masked, [*cleared, self.is_present.to(inputs[0].dtype)], grouping, with_coords
        )


def _only(kept: Tensor, values: Tensor) -> Tensor:
    return values & kept if values.dtype == torch.bool else torch.where(kept, values, 0)


def _taken(rows: Tensor, order: Tensor) -> Tensor:
    return rows.gather(1, order.unsqueeze(-1).expand(-1, -1, rows.shape[-1]))
