"""The times and series that weights have learned from, on which no test may score them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tdtrain.data.description import Description
from tdtrain.data.draws import mix_seed

from .panel import Panel
from .series import SeriesIndex
from .time.calendars import Calendar
from .time.frequencies import Frequency


class Period(NamedTuple):
    """From `start` up to `stop`, in the frequency's ticks since 1970."""

    frequency: Frequency
    start: int
    stop: int
    series: np.ndarray
    """As from `series_ids`."""

    @classmethod
    def first_steps(cls, panel: Panel, count: int) -> Self:
        first, frequency = panel.calendar.first, panel.calendar.frequency
        return cls(frequency, first, first + count * frequency.every, series_ids(panel.index))

    def steps_in(self, calendar: Calendar) -> range:
        """Those that lie in this period, if only in part."""
        own = calendar.frequency
        if own[:3] == self.frequency[:3]:
            return range(
                (self.start - calendar.first) // own.every, -((calendar.first - self.stop) // own.every)
            )
        if (own.unit == "number") != (self.frequency.unit == "number"):
            return range(0)
        ticks = self.frequency.ticks(calendar.stamps)
        steps = calendar.steps[(self.start <= ticks) & (ticks < self.stop) & (calendar.steps >= 0)]
        # A time may mark the end of its step, so the next step may have begun in the period.
        return range(steps.min(), steps.max() + 2) if len(steps) else range(0)


def series_ids(index: SeriesIndex) -> np.ndarray:
    """A number for each combination of labels, the same in any file and under any column names."""

    def ids(labels: list[Any]) -> np.ndarray:
        return np.array([mix_seed(str(label).casefold().removesuffix(".0")) for label in labels], np.int64)

    places, labels = index.places(), index.axes or index.labels
    return np.unique(np.sum([ids(labels[axis])[places[axis]] for axis in labels], 0))


def stored_periods(periods: Sequence[Period]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """As a description's `facts` and `arrays`."""
    facts = [[period.frequency.facts(), int(period.start), int(period.stop)] for period in periods]
    return {"seen": facts}, {f"seen{i}": period.series for i, period in enumerate(periods)}


def restore_periods(description: Description) -> list[Period]:
    """There are none in a description of other data than a panel."""
    return [
        Period(Frequency.restore(frequency), start, stop, description.arrays[f"seen{i}"])
        for i, (frequency, start, stop) in enumerate(description.facts.get("seen", ()))
    ]


def unseen_part(steps: range, panel: Panel, periods: Iterable[Period]) -> range:
    """The longest run of `steps` outside every period that has one of the panel's series."""
    own, parts = series_ids(panel.index), [steps]
    for period in periods:
        if np.isin(period.series, own).any() and (seen := period.steps_in(panel.calendar)):
            before = [range(part.start, min(part.stop, seen.start)) for part in parts]
            parts = [range(max(part.start, seen.stop), part.stop) for part in parts] + before
    return max(parts, key=len)
