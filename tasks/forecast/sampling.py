"""Which origins, and of which series, make a run's samples."""

import numpy as np
import pandas as pd

from tdtrain.data.draws import Draw

from ..panels.panel import Panel
from ..panels.scores import IN_UNITS
from .splits import observed_spans
from .windows import Picks

CUT_SHORT = 0.2  # of the training windows, which teach the model what to do with a new series


class TrainingOrigins:
    """For series that are forecast together."""

    def __init__(self, origins: np.ndarray, recency: float) -> None:
        self.origins, self.recency = origins, recency

    def __len__(self) -> int:
        return len(self.origins)

    def take(self, samples: np.ndarray) -> Picks:
        return Picks(self.origins[samples])

    def draw(self, draw: Draw) -> Picks:
        if not self.recency:
            return self.take(draw.samples(len(self)).numpy())
        return self.take(_recent(len(self), draw.uniform(1)[:, 0].double().numpy(), self.recency))


class TrainingWindows:
    """For series that are forecast alone: each origin from its first value to its last before `stop`."""

    def __init__(self, panel: Panel, stop: int, context: int, weights: np.ndarray, recency: float) -> None:
        first, last = (steps.ravel() for steps in observed_spans(panel, stop))
        self.first, self.spans = first + 1, (last - first).clip(0)
        self.ends, self.context, self.recency = self.spans.cumsum(), context, recency
        self.chances = (weights * np.minimum(self.spans, 2 * context)).cumsum()

    def __len__(self) -> int:
        return int(self.ends[-1])

    def take(self, samples: np.ndarray) -> Picks:
        series = np.searchsorted(self.ends, samples, "right")
        return Picks(self.first[series] + samples - (self.ends - self.spans)[series], series)

    def draw(self, draw: Draw) -> Picks:
        """A series and then an origin, so that the work does not depend on how many there are."""
        which, when, cut, length = draw.uniform(4).double().numpy().T
        series = np.searchsorted(self.chances, which * self.chances[-1], "right")
        origins = self.first[series] + _recent(self.spans[series], when, self.recency)
        kept = ((2 * self.context) ** length).astype(int)
        return Picks(origins, series, since=np.where(cut < CUT_SHORT, np.maximum(origins - kept, 1), 0))


def series_weights(sizes: np.ndarray, loss: str, metric: str) -> np.ndarray:
    """For an error in the user's units, a series is drawn the more often the more it moves."""
    power = ((loss in IN_UNITS) + (metric in IN_UNITS)) / 2
    return np.nan_to_num(sizes / pd.Series(sizes).median(), nan=1) ** power


def scorable_picks(panel: Panel, origins: np.ndarray, horizon: int) -> Picks:
    """At each origin, the series that have an earlier value and one to forecast."""
    first, n_targets = observed_spans(panel, int(origins[-1]))[0].ravel(), len(panel.index.targets)
    found = [
        np.flatnonzero(
            (first < origin)
            & ~np.isnan(panel.values[origin : origin + horizon][..., :n_targets]).all(0).ravel()
        )
        for origin in origins
    ]
    return Picks(np.repeat(origins, [*map(len, found)]), np.concatenate(found))


def thinned(origins: np.ndarray, most: int) -> np.ndarray:
    """Spread evenly, and ending with the last."""
    return origins[
        np.unique(np.linspace(len(origins) - 1, 0, min(max(most, 1), len(origins))).round().astype(int))
    ]


def some_of(picks: Picks, most: int) -> Picks:
    return picks.take(np.sort(np.random.default_rng(0).permutation(len(picks.origins))[:most]))


def _recent(count: np.ndarray | int, uniform: np.ndarray, recency: float) -> np.ndarray:
    """A place below `count`, which a higher `recency` makes a later one."""
    return (count * uniform ** (1 / (1 + recency))).astype(int)
