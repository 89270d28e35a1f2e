"""What the model is shown of a panel with gaps: the classical estimates, and how far each can be trusted."""

from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self, get_args

import numpy as np

from tdtrain.data.description import Description
from tdtrain.errors import UsageError

from ..panels.panel import Panel, Schema
from ..panels.time.cycles import cycle_features
from . import estimates
from .estimates import POWERS, Method, Nearest, Smoother, around, climatology, interpolate, weighted_mean

FORMAT = 1
METHODS: tuple[Method, ...] = get_args(Method)


class Estimates(NamedTuple):
    """Each is `(steps, series)` and standardised."""

    seen: np.ndarray
    fills: dict[str, np.ndarray]
    """By method. They equal the observed values where there are any."""
    others: list[np.ndarray]
    """The means of the other series, from the widest view to the narrowest."""
    shares: list[np.ndarray]
    """How much of each of those is observed."""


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
    floor: np.ndarray
    """For each series, 0 if it was never negative, and otherwise minus infinity."""
    stretch: np.ndarray
    """`(1, quantiles)`: the band's calibration."""
    rank: int = 0
    """How many EOFs fill best."""
    anchor: str = "linear"
    unit: float = 1.0
    """The anchor's mean absolute error, in standard deviations."""

    @classmethod
    def restore(cls, description: Description) -> Self:
        if (version := description.facts["format"]) > FORMAT:
            raise UsageError(
                f"The run has format {version}, and this tdtrain reads {FORMAT}. Upgrade tdtrain."
            )
        arrays = {name: each for name, each in description.arrays.items() if name not in ("keys", "exists")}
        return cls(Schema.restore(description), **description.facts["filler"] | arrays)

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        values = {name: getattr(self, name) for name in self.__dataclass_fields__ if name != "schema"}
        arrays = {name: each for name, each in values.items() if isinstance(each, np.ndarray)}
        facts = {"format": FORMAT, "filler": {name: values[name] for name in values if name not in arrays}}
        return self.schema.facts() | facts, arrays | self.schema.series.arrays()

    def of_series(self, array: np.ndarray) -> np.ndarray:
        """The targets of `(..., keys, channels)`, as `(..., series)`."""
        return array[..., : len(self.schema.series.targets)].reshape(*array.shape[:-2], -1)

    def standardised(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.of_series(self.mean)) / self.of_series(self.std)).astype(np.float32)

    def estimate(self, z: np.ndarray) -> Estimates:
        means, shares = zip(*(weighted_mean(z, each) for each in self._smoothers), strict=True)
        near = (means[1] + means[2]) / 2
        guesses = {
            "climatology": climatology(z, self.season),
            "mean": means[0],
            "neighbours": near,
            "seasonal_neighbours": near + climatology(z - near, self.season, prior=1),
        }
        fills = {"linear": interpolate(z)} | {name: around(z, each) for name, each in guesses.items()}
        fills["eof"] = deque(estimates.fills_by_eofs(z, self.rank), maxlen=1)[0][1]
        return Estimates(~np.isnan(z), fills, [*means, guesses["seasonal_neighbours"]], list(shares))

    def features(self, found: Estimates) -> np.ndarray:
        """`(steps, series, features)`. Ratios without a bound go through arcsinh."""
        anchor, steps = found.fills[self.anchor], np.arange(len(found.seen), dtype=np.int32)[:, None]
        change = np.diff(anchor, axis=0, prepend=anchor[:1], append=anchor[-1:])
        gaps = [each - anchor for name, each in found.fills.items() if name != self.anchor]
        gaps += [*(each - anchor for each in found.others), change[:-1], change[1:]]
        parts = [np.arcsinh(each / (2 * self.unit)) for each in gaps]
        parts += [np.arcsinh(anchor), found.seen, *(np.sqrt(each) for each in found.shares)]
        for nearest in Nearest.find(found.seen):
            distance = np.where((nearest < 0) | (nearest == len(steps)), 1000, np.abs(nearest - steps))
            parts += [np.log1p(distance, dtype=np.float32) / 2, distance == 1]
        return np.moveaxis(np.stack(parts, dtype=np.float32), 0, -1).copy()  # faster than on the last axis

    def surroundings(self, panel: Panel) -> tuple[np.ndarray, np.ndarray]:
        """What no hiding changes: `(steps, features)` of the calendar, and `(steps, keys, features)`."""
        index, values = panel.index, panel.values[:]
        parts = [np.broadcast_to(self.attributes, (len(values), *self.attributes.shape))]
        for i, name in list(enumerate(index.channels))[len(index.targets) :]:
            if name in index.categories:
                parts.append(values[..., i, None] == np.arange(len(index.categories[name])))
            else:
                z = (values[..., i] - self.mean[:, i]) / self.std[:, i]
                parts.append(np.stack([np.arcsinh(interpolate(z)), np.isnan(z)], -1))
        dates = cycle_features(panel.calendar, self.cycles, np.arange(len(values)))
        return dates.astype(np.float32), np.concatenate(parts, -1, dtype=np.float32)

    @cached_property
    def _smoothers(self) -> list[Smoother]:
        index = self.schema.series
        everything = estimates.all_others(1 if self.schema.conventions.wide else len(index.targets))
        if self.on_grid:
            return [everything, *(estimates.by_distance(index, power) for power in POWERS)]
        if self.likeness.size:
            return [everything, *(estimates.by_likeness(self.likeness, power) for power in POWERS)]
        return [everything] * 3
