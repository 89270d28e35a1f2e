"""Evenly spaced steps from the times in a file. A step that the file lacks is still a step."""

import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError

SECOND = 10**6  # times are counted in microseconds
HOUR = 3600 * SECOND
DAY = 24 * HOUR
YEAR_DAYS = {"360_day": 360.0, "noleap": 365.0, "365_day": 365.0, "all_leap": 366.0, "366_day": 366.0}
UNITS = {
    "year": ("month", 12, "y|ys|ye|a|yearly|annual"),
    "quarter": ("month", 3, "q|qs|qe|quarterly"),
    "month": ("month", 1, "m|ms|me|monthly"),
    "week": ("day", 7, "w|weekly"),
    "day": ("day", 1, "d|daily"),
    "weekday": ("weekday", 1, "b"),
    "hour": ("microsecond", HOUR, "h|hourly"),
    "minute": ("microsecond", 60 * SECOND, "min"),
    "second": ("microsecond", SECOND, "s"),
    "millisecond": ("microsecond", 1000, "milli"),
    "microsecond": ("microsecond", 1, "us"),
    "unit": ("number", 1, ""),
}


@dataclass(frozen=True)
class Timestamps:
    """The distinct times of a file, in any order."""

    times: Any
    """As given: numbers, a `DatetimeIndex` or cftime dates."""
    instants: np.ndarray
    wall: np.ndarray | None = None
    """What the local clock showed; None for plain numbers."""
    months: np.ndarray | None = None
    calendar: str = "standard"

    @classmethod
    def of_numbers(cls, numbers: np.ndarray) -> Self:
        return cls(numbers, numbers.astype(np.int64))

    @classmethod
    def of_dates(cls, dates: pd.DatetimeIndex, wall: pd.DatetimeIndex | None = None) -> Self:
        wall = dates.tz_localize(None) if wall is None else wall
        months = wall.to_numpy().astype("datetime64[M]").astype(np.int64)
        return cls(dates, dates.as_unit("us").asi8, wall.as_unit("us").asi8, months)

    @classmethod
    def of_cftime(cls, dates: np.ndarray) -> Self:
        epoch = dates[0].replace(year=1970, month=1, day=1, hour=0, minute=0, second=0, microsecond=0)
        instants = np.array([(date - epoch) // timedelta(microseconds=1) for date in dates])
        months = np.array([12 * (date.year - 1970) + date.month - 1 for date in dates])
        return cls(dates, instants, instants, months, dates[0].calendar)

    def ticks(self, unit: str) -> np.ndarray:
        """Each time as a count of `unit` since 1970."""
        if (self.wall is None) != (unit == "number"):
            held, needed = ("numbers", "dates") if self.wall is None else ("dates", "numbers")
            raise UsageError(f"The times are {held}, but the run or task.frequency needs {needed}.")
        if self.wall is None or unit == "microsecond":
            return self.instants
        if unit == "month" and self.months is not None:
            return self.months
        days = self.wall // DAY
        if self.whole_days_apart:  # midnight, written in UTC, may cross the date line at a clock change
            last = self.wall.argmax()
            days = days[last] + (self.wall - self.wall[last] + DAY // 2) // DAY
        return days if unit == "day" else np.busday_count(np.datetime64(0, "D"), days.astype("datetime64[D]"))

    @property
    def whole_days_apart(self) -> bool:
        """Give or take the hour of a clock change."""
        assert self.wall is not None
        wall = np.unique(self.wall)
        drift = (wall - wall[-1] + HOUR) % DAY
        return bool((drift <= 2 * HOUR).all() and (np.diff(wall) >= DAY - HOUR).all())


class Frequency(NamedTuple):
    unit: str
    every: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `15min`, `2 weeks`, `monthly`, `B`; a bare number for times that are numbers."""
        count, name = re.findall(r"^(\d*)\s*(.*)$", text.strip().lower(), flags=re.DOTALL)[0]
        for long, (unit, size, short) in UNITS.items():
            # 15m and 10ms may mean minutes and milliseconds, so only M and MS alone are months
            if (
                re.fullmatch(f"{long}s?|{short}", name)
                and int(count or 1)
                and not (count and name in ("m", "ms"))
            ):
                return cls(unit, size * int(count or 1))
        raise UsageError(
            f"task.frequency={text} is not understood. Try 15min, hour, day, weekday, 2weeks or month."
        )

    @classmethod
    def infer(cls, stamps: Timestamps) -> Self:
        if len(np.unique(stamps.instants)) < 2:
            raise UsageError(f"Every row has the time {stamps.times[0]}. Is task.time the right column?")
        unit = _unit_of(stamps)
        ticks, first = np.unique(stamps.ticks(unit), return_index=True)
        gaps = np.diff(ticks)
        every = int(np.gcd.reduce(gaps))
        if (gaps == every).mean() < 0.1:
            usual = cls(unit, int(np.quantile(gaps, 0.5, method="lower")))
            odd = int((gaps % usual.every != 0).argmax())
            raise UsageError(
                f"The times are unevenly spaced: typically {usual} apart, but {stamps.times[first[odd]]} is "
                f"followed by {stamps.times[first[odd + 1]]}. Mend that, or set "
                f"task.frequency={str(usual).replace(' ', '')} to put each time in the step that holds it."
            )
        return cls(unit, every)

    @property
    def season(self) -> int:
        """The steps in the shortest natural cycle, or 1."""
        cycles = {"month": [12], "weekday": [5], "day": [7, 364], "number": []}
        for cycle in cycles.get(self.unit, [DAY if self.every >= 60 * SECOND else 60 * SECOND, 7 * DAY]):
            if cycle > self.every and cycle % self.every == 0:
                return cycle // self.every
        return 1

    def __str__(self) -> str:
        name, size = next(
            (name, size)
            for name, (unit, size, _) in UNITS.items()
            if unit == self.unit and self.every % size == 0
        )
        return f"{self.every // size} {name}{'s' * (self.every > size)}"


def _unit_of(stamps: Timestamps) -> str:
    if stamps.wall is None:
        return "number"
    wall, first = np.unique(stamps.wall, return_index=True)
    gaps = np.diff(wall)
    four_weekly = len(gaps) > 1 and not (gaps % (28 * DAY)).any()
    if (
        len(gaps)
        and gaps.min() >= 25 * DAY
        and np.diff(stamps.ticks("month")[first]).all()
        and not four_weekly
    ):
        return "month"
    if not len(gaps) or not stamps.whole_days_apart:
        return "microsecond"
    days = stamps.ticks("day")[first]
    working = (
        len(days) >= 15 and np.median(np.diff(days)) == 1 and np.is_busday(days.astype("datetime64[D]")).all()
    )
    return "weekday" if working and stamps.calendar == "standard" else "day"


def _month_length(time: Any) -> int:
    return time.days_in_month if isinstance(time, pd.Timestamp) else time.daysinmonth


class Calendar:
    """Steps 0 to `length - 1`, from a file's first time to its last, and on into the future."""

    def __init__(self, stamps: Timestamps, frequency: Frequency | None = None) -> None:
        self.frequency = frequency or Frequency.infer(stamps)
        unit, every = self.frequency
        ticks = stamps.ticks(unit)
        self.first = int(ticks.min())
        if ((ticks - self.first) % every).any():  # uneven times fall into round steps; weeks start on Monday
            self.first -= (self.first + 3 * (unit == "day")) % every
        self.steps = (ticks - self.first) // every
        """The step of each of the stamps."""
        self.length = int(self.steps.max()) + 1
        self.year_days = YEAR_DAYS.get(stamps.calendar, 365.2425)
        last = int(stamps.instants.argmax())
        self._last_time, self._last_tick = stamps.times[last], int(ticks[last])
        self._month_ends = unit == "month" and all(time.day == _month_length(time) for time in stamps.times)
        self._clock_shift = np.zeros(1, np.int64), np.zeros(1, np.int64)
        if unit == "microsecond" and stamps.wall is not None and (stamps.wall != stamps.instants).any():
            order = np.argsort(ticks)
            self._clock_shift = ticks[order], (stamps.wall - stamps.instants)[order]

    def ticks(self, steps: np.ndarray) -> np.ndarray:
        """The steps as counts of the unit since 1970, by the local clock."""
        ticks = self.first + steps * self.frequency.every
        since, shifts = self._clock_shift
        return ticks + shifts[(np.searchsorted(since, ticks, "right") - 1).clip(0)]

    def time(self, step: int) -> Any:
        """The time of any step, of the kind that the file has."""
        unit, every = self.frequency
        last, tick = self._last_time, self.first + int(step) * every
        ahead = tick - self._last_tick
        if unit == "number":
            return tick
        if unit == "microsecond":
            return last + timedelta(microseconds=ahead)
        if unit == "month":
            month = last.replace(year=1970 + tick // 12, month=tick % 12 + 1, day=1)
            return month.replace(day=min(31 if self._month_ends else last.day, _month_length(month)))
        if isinstance(last, pd.Timestamp):
            return last + (pd.offsets.BDay(ahead) if unit == "weekday" else pd.DateOffset(days=ahead))
        return last + timedelta(days=ahead)

    def name(self, step: int) -> str:
        time = str(self.time(step))
        return {"month": time[:7], "day": time[:10], "weekday": time[:10]}.get(self.frequency.unit, time)

    def span(self, steps: range) -> str:
        return f"{self.name(steps[0])} to {self.name(steps[-1])}"

    def longest_gap(self) -> tuple[int, str]:
        """The most steps in a row that the file lacks, and a phrase that places them."""
        held = np.unique(self.steps)
        if len(held) == self.length:
            return 0, "no gaps"
        i = int(np.diff(held).argmax())
        size = int(held[i + 1] - held[i] - 1)
        return (
            size,
            f"no data for the {size:,} steps between {self.name(held[i])} and {self.name(held[i + 1])}",
        )
