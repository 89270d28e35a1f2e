"""A panel as a task that fills it sees it: its targets, its covariates, and how its gaps lie."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..panels.panel import Panel
from .masks import Hider, find_twins
from .telltales import Telltales


@dataclass(frozen=True)
class Gaps:
    panel: Panel
    context: int
    hide_together: bool
    absent_rows_are_zero: bool

    @cached_property
    def values(self) -> np.ndarray:
        """The targets, as `(steps, series)`."""
        targets = self.panel.values[:][..., : len(self.panel.index.targets)]
        return targets.reshape(len(targets), -1)

    @cached_property
    def covariates(self) -> np.ndarray:
        """`(steps, keys, covariates)`. One carried on into an absent row would tell of the row before."""
        covariates, has_row = self.panel.values[:][..., len(self.panel.index.targets) :], self.panel.listed
        if self.hide_together and self.absent_rows_are_zero and has_row is not None:
            return np.where(has_row[..., None], covariates, np.nan)
        return covariates

    @cached_property
    def hider(self) -> Hider:
        return Hider(self.context // 2, find_twins(self.values) if self.hide_together else None)

    def by_key(self, array: np.ndarray) -> np.ndarray:
        """`(steps, series, ...)` as `(steps, keys, targets, ...)`."""
        return array.reshape(len(array), *self.panel.index.exists.shape, *array.shape[2:])

    def find_telltales(self, visible: np.ndarray) -> Telltales:
        telltales = Telltales.none(self.covariates.shape[-1], len(self.panel.index.targets))
        if not self.hide_together:
            return telltales
        if self.absent_rows_are_zero:  # to have a row at all is to have had a sale
            return telltales._replace(shares=telltales.shares + 1)
        seen = self.by_key(~np.isnan(self.values))
        inner_gaps = ~seen & np.maximum.accumulate(seen) & np.maximum.accumulate(seen[::-1])[::-1]
        return Telltales.fit(self.by_key(visible), self.covariates, inner_gaps, self.context)
