"""What the model is shown of a panel with gaps: the classical estimates, and how far each can be trusted."""

from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self, get_args

import numpy as np

from tdtrain.data.description import Description

from ..panels.panel import Panel, Schema
from ..panels.scores import Quantities
from ..panels.time.cycles import cycle_features
from . import estimates
from .estimates import POWERS, Method, Nearest, Smoother, around, climatology, interpolate, weighted_mean
from .telltales import Telltales


class Estimates(NamedTuple):
    """Each is `(steps, series)` and standardised."""

    seen: np.ndarray
    fills: dict[str, np.ndarray]
    """By method. They equal the observed values where there are any."""
    others: list[np.ndarray]
    """Guesses from the other series. The first are their means, from the widest view to the narrowest."""
    shares: list[np.ndarray]
    """How much of each of those means is observed."""


@dataclass(frozen=True)
class Filler:
    """What is learned before any gradient. A run folder keeps it, so its names are a stored format."""

    schema: Schema
    context: int
    season: int
    cycles: list[float]
    quantiles: list[float]
    on_grid: bool
    mean: np.ndarray
    std: np.ndarray
    """`mean` and `std` are `(keys, channels)`."""
    attributes: np.ndarray
    """`(keys, features)` of the static covariates."""
    likeness: np.ndarray
    """Empty for a grid, and for very many series."""
    bounds: np.ndarray
    """The fields of `Bounds`, stacked."""
    blanks: np.ndarray
    blank_shares: np.ndarray
    """`blanks` and `blank_shares` are the fields of `Telltales`."""
    stretch: np.ndarray
    """`(1, quantiles)`: the band's calibration."""
    rank: int = 0
    """How many EOFs fill best."""
    regresses: bool = False
    """Whether `regression` is among the estimates, as it is for a table of a few to some thousand series."""
    anchor: str = "linear"
    unit: float = 1.0
    """The anchor's mean absolute error, in standard deviations."""

    @classmethod
    def restore(cls, description: Description) -> Self:
        arrays = {
            name: array for name, array in description.arrays.items() if name in cls.__dataclass_fields__
        }
        return cls(Schema.restore(description), **description.facts["filler"] | arrays)

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        values = {name: getattr(self, name) for name in self.__dataclass_fields__ if name != "schema"}
        arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        facts = {"filler": {name: values[name] for name in values if name not in arrays}}
        return self.schema.facts() | facts, arrays | self.schema.series.arrays()

    @cached_property
    def quantities(self) -> Quantities:
        index = self.schema.series
        mean, std = (
            np.where(index.exists, part[:, : len(index.targets)], np.nan) for part in (self.mean, self.std)
        )
        return Quantities.of(index, self.schema.conventions.wide, mean, std)

    @property
    def methods(self) -> tuple[str, ...]:
        return tuple(name for name in get_args(Method) if name != "regression" or self.regresses)

    @property
    def usual_metric(self) -> str:
        return "mae" if self.quantities.same_units else "z_mae"

    @property
    def telltales(self) -> Telltales:
        return Telltales(self.blanks, self.blank_shares)

    def of_series(self, array: np.ndarray) -> np.ndarray:
        """The targets of `(..., keys, channels)`, as `(..., series)`."""
        return array[..., : len(self.schema.series.targets)].reshape(*array.shape[:-2], -1)

    def standardised(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.of_series(self.mean)) / self.of_series(self.std)).astype(np.float32)

    def estimate(self, z: np.ndarray) -> Estimates:
        means, shares = zip(*(weighted_mean(z, smoother) for smoother in self._smoothers), strict=True)
        near = (means[1] + means[2]) / 2
        guesses = {
            "climatology": climatology(z, self.season),
            "mean": means[0],
            "neighbours": near,
            "seasonal_neighbours": near + climatology(z - near, self.season, prior=1),
        }
        fills = {"linear": interpolate(z)} | {name: around(z, guess) for name, guess in guesses.items()}
        fills["eof"] = deque(estimates.fills_by_eofs(z, self.rank), maxlen=1)[0][1]
        others = [*means, guesses["seasonal_neighbours"]]
        if self.regresses:
            usual = guesses["climatology"]
            others.append(usual + estimates.regression(z - usual, fills["climatology"] - usual))
            fills["regression"] = around(z, others[-1])
        return Estimates(~np.isnan(z), fills, others, list(shares))

    def features(self, found: Estimates) -> np.ndarray:
        """`(steps, series, features)`. Ratios without a bound go through arcsinh."""
        anchor, steps = found.fills[self.anchor], np.arange(len(found.seen), dtype=np.int32)[:, None]
        change = np.diff(anchor, axis=0, prepend=anchor[:1], append=anchor[-1:])
        gaps = [fill - anchor for name, fill in found.fills.items() if name != self.anchor]
        gaps += [*(mean - anchor for mean in found.others), change[:-1], change[1:]]
        parts = [np.arcsinh(gap / (2 * self.unit)) for gap in gaps]
        parts += [np.arcsinh(anchor), found.seen, *map(np.sqrt, found.shares)]
        for nearest in Nearest.find(found.seen):
            distance = np.where((nearest < 0) | (nearest == len(steps)), 1000, np.abs(nearest - steps))
            parts += [np.log1p(distance, dtype=np.float32) / 2, distance == 1]
        return np.moveaxis(np.stack(parts, dtype=np.float32), 0, -1).copy()  # faster than on the last axis

    def date_features(self, panel: Panel) -> np.ndarray:
        """`(steps, features)`."""
        return cycle_features(panel.calendar, self.cycles, np.arange(panel.calendar.length)).astype(
            np.float32
        )

    def covariate_features(self, covariates: np.ndarray) -> np.ndarray:
        """`(steps, keys, features)`, of the attributes and of `(steps, keys, covariates)`."""
        index = self.schema.series
        parts = [np.broadcast_to(self.attributes, (len(covariates), *self.attributes.shape))]
        for i, values in enumerate(np.moveaxis(covariates, -1, 0), len(index.targets)):
            if categories := index.categories.get(index.channels[i]):
                parts.append(values[..., None] == np.arange(len(categories)))
            else:
                z = (values - self.mean[:, i]) / self.std[:, i]
                parts.append(np.stack([np.arcsinh(interpolate(z)), np.isnan(z)], -1))
        return np.concatenate(parts, -1, dtype=np.float32)

    @cached_property
    def _smoothers(self) -> list[Smoother]:
        index = self.schema.series
        everything = estimates.all_others(1 if self.schema.conventions.wide else len(index.targets))
        if self.on_grid:
            return [everything, *(estimates.by_distance(index, power) for power in POWERS)]
        if self.likeness.size:
            return [everything, *(estimates.by_likeness(self.likeness, power) for power in POWERS)]
        return [everything] * 3
