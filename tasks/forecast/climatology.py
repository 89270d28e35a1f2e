"""A grid's baselines: each cell's usual value at that time of day and year, and its departure from that."""

from typing import NamedTuple, Self

import numpy as np

from ..panels.observations import chunks
from ..panels.panel import Panel
from ..panels.time.calendars import Calendar
from ..panels.time.cycles import cycle_lengths
from ..panels.time.timestamps import WEEK
from .windows import Windows, divide

CLIMATIC = ("climatology", "anomaly_persistence")
MOST_PHASES = 52  # a daily grid's year is cut into weeks


class Climatology(NamedTuple):
    """The training mean at each phase of the day and the year, where it saw them twice, or of the season."""

    periods: np.ndarray
    """The cycles' lengths, in the calendar's ticks."""
    departures: np.ndarray
    """`(keys, targets, phases)`, cycle after cycle. With the series' mean, they add up to the usual."""

    @classmethod
    def fit(cls, panel: Panel, stop: int, season: int, mean: np.ndarray) -> Self:
        """`mean` is `(keys, targets)`. A week is no cycle of nature."""
        calendar = panel.calendar
        week = {"microsecond": WEEK, "day": 7}.get(calendar.frequency.unit)
        natural, given = ([n for n in cycle_lengths(calendar, own, stop) if n != week] for own in (1, season))
        blank = cls(np.array(natural or given, float), np.zeros(0))
        total, count = np.zeros((2, blank._counts(calendar).sum(), *mean.shape))
        for steps in chunks(panel.values, 0, stop):
            offsets = panel.values[steps][..., : mean.shape[1]] - mean
            for phases in blank._phases(calendar, np.arange(steps.start, steps.stop)).T:
                np.add.at(total, phases, np.nan_to_num(offsets))
                np.add.at(count, phases, ~np.isnan(offsets))
        return blank._replace(departures=np.moveaxis(divide(total, count), 0, -1))

    def forecasts(self, windows: Windows, origins: np.ndarray, calendar: Calendar) -> dict[str, np.ndarray]:
        """`departures` must be `(windows or 1, keys, targets, phases)`, for the series of the windows."""

        def usual(steps: np.ndarray) -> np.ndarray:
            phases = self._phases(calendar, steps)
            found = np.take_along_axis(self.departures, phases.reshape(*steps.shape[:-1], -1), -1)
            return windows.mean + found.reshape(*found.shape[:-1], *phases.shape[-2:]).sum(-1)

        origins, age = origins[:, None, None, None], np.isnan(windows.observed[..., ::-1]).argmin(-1)
        ahead = usual(origins + np.arange(windows.seasonal.shape[-1]))
        anomaly = windows.filled[..., -1:] - usual(origins - 1 - age[..., None])
        return dict(zip(CLIMATIC, (ahead, ahead + anomaly), strict=True))

    def _counts(self, calendar: Calendar) -> np.ndarray:
        return np.minimum(self.periods / calendar.frequency.every, MOST_PHASES).round().astype(int)

    def _phases(self, calendar: Calendar, steps: np.ndarray) -> np.ndarray:
        """`(*steps.shape, cycles)`: places along the last axis of `departures`."""
        counts = self._counts(calendar)
        within = (calendar.ticks(steps)[..., None] % self.periods * counts // self.periods).astype(int)
        return within + counts.cumsum() - counts
