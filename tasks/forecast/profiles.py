"""Each series' usual shape over a season, which a context of few seasons cannot tell from noise."""

from collections import deque
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ..panels.panel import Panel
from ..panels.time.calendars import Calendar
from .features import RECENT_STEPS
from .windows import Picks, WindowSpec, divide

MEMORY = 0.9  # of a season's weight, one season later


class Profiles:
    """`learned` is as from `fit_profile`, for the panel's series.

    It holds the training targets, so a step before `stop` is given the profile as it stood then.
    """

    def __init__(self, learned: np.ndarray, panel: Panel, spec: WindowSpec, stop: int) -> None:
        self.learned, self.panel, self.season, self.stop = learned, panel, spec.season, stop
        leads = np.arange(spec.season)
        self.leads = leads[(leads < spec.horizon) | (leads >= spec.season - RECENT_STEPS)]
        """The phases that are forecast, and those of the latest few steps."""

    def at(self, picks: Picks) -> np.ndarray:
        """`(windows, 1, 1, leads)`. It is 0 for a series that is new, or is cut short to stand for one."""
        steps, series = picks.origins[:, None] + self.leads, picks.histories[:, None]
        found = self.learned.reshape(-1, self.season)[
            series, _phases(self.panel.calendar, steps, self.season)
        ]
        if (early := steps < self.stop).any():
            found = np.where(early, self._by_step[steps * early, series], found)
        return np.where(picks.is_cut[:, None], 0, found)[:, None, None]

    @cached_property
    def _by_step(self) -> np.ndarray:
        table = np.concatenate([*_running(self.panel, self.stop, self.season)])
        return table.reshape(len(table), -1)


def fit_profile(panel: Panel, stop: int, season: int) -> np.ndarray:
    """`(keys, targets, season)`: how far each phase has lain above the mean of the season before it."""
    (last,) = deque(_running(panel, stop, season), maxlen=1)
    return np.moveaxis(np.roll(last, _phases(panel.calendar, 0, season), 0), 0, -1)


def _running(panel: Panel, stop: int, season: int) -> Iterator[np.ndarray]:
    """`(season, keys, targets)` before each season up to `stop`, and after the last."""
    shape = panel.index.exists.shape
    total, weight = np.zeros((2, season, *shape))
    before = np.full_like(total, np.nan)
    for start in range(0, stop, season):
        yield total / (weight + 1)  # few seasons are believed less
        values = panel.values[start : min(start + season, stop)][..., : shape[1]]
        n, both = len(values), np.concatenate([before, values])
        earlier = (part.cumsum(0) - part for part in (np.nan_to_num(both), ~np.isnan(both)))
        sums, counts = (part[season:] - part[:n] for part in earlier)
        known = ~np.isnan(values) & (counts > season / 2)
        total[:n] = np.where(known, MEMORY * total[:n] + values - divide(sums, counts), total[:n])
        weight[:n] = np.where(known, MEMORY * weight[:n] + 1, weight[:n])
        before = values
    yield total / (weight + 1)


def _phases(calendar: Calendar, steps: np.ndarray | int, season: int) -> np.ndarray:
    """The same for a date in any file, wherever that starts."""
    return (calendar.first // calendar.frequency.every + np.asarray(steps)) % season
