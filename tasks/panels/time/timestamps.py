"""The distinct times of a file, and the clock by which they are regular."""

import re
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from tdtrain.errors import UsageError, note

SECOND = 10**6  # times are counted in microseconds
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY
ROUND_TIMES = [HOUR, *(n * MINUTE for n in (30, 15, 10, 5, 1)), SECOND, 10**5, 10**4, 10**3]
# A zone for each widespread rule of daylight saving. task.timezone names any other.
ZONES = [
    *(f"Europe/{city}" for city in ("Berlin", "London", "Helsinki", "Moscow")),
    *(f"America/{city}" for city in ("New_York", "Chicago", "Denver", "Los_Angeles", "Anchorage", "Halifax")),
    *(f"America/{city}" for city in ("Mexico_City", "Santiago", "Sao_Paulo")),
    *("Australia/Sydney", "Australia/Adelaide", "Pacific/Auckland"),
    *("Asia/Jerusalem", "Asia/Tehran", "Africa/Cairo"),
]


class Clock(NamedTuple):
    """Local time: that of `zone`, or else the file's own, plus `shift`."""

    zone: str | None = None
    shift: int = 0
    guessed: bool = False
    """The file is on another clock than its data was, as when local midnights are stored in UTC."""


@dataclass(frozen=True)
class Timestamps:
    """In any order."""

    times: Any
    """As given: numbers, a `DatetimeIndex` or xarray's `CFTimeIndex`."""
    instants: np.ndarray
    wall: np.ndarray
    """What the local clock showed."""
    calendar: str | None = "standard"
    """None for plain numbers."""
    clock: Clock = Clock()  # noqa: RUF009

    @classmethod
    def of(cls, times: Any, wall: pd.DatetimeIndex | None = None) -> Self:
        if isinstance(times, pd.DatetimeIndex):
            wall = times.tz_localize(None) if wall is None else wall
            return cls(times, times.as_unit("us").asi8, wall.as_unit("us").asi8)
        if not hasattr(times[0], "calendar"):
            numbers = np.asarray(times, np.int64)
            return cls(numbers, numbers, numbers, None)
        import xarray as xr

        dates = xr.CFTimeIndex(times)
        return cls(dates, dates.asi8, dates.asi8, dates[0].calendar)

    def rounded(self, precision: float = 0) -> Self:
        """Without the error of a float, or of a logger that is a moment late. `precision` is the float's."""
        for size in ROUND_TIMES if self.calendar else ():
            errors = (self.wall + size // 2) % size - size // 2
            worst = int(np.abs(errors).max())
            if not np.ptp(errors):
                break
            if worst > max(size / 50, precision * (size > 2 * precision)):
                continue
            merged = len(np.unique(self.instants - errors)) < len(np.unique(self.instants))
            if merged and not (worst < SECOND / 20 and size >= MINUTE):
                continue
            if worst > max(SECOND, precision):
                note(
                    f"Times are up to {worst / SECOND:.0f} seconds off the round ones that they are read as."
                )
            if self.in_pandas:
                times = self.times - pd.to_timedelta(errors, "us")
            else:
                times = type(self.times)([self.date(wall) for wall in self.wall - errors])
            return replace(self, times=times, instants=self.instants - errors, wall=self.wall - errors)
        return self

    @property
    def in_pandas(self) -> bool:
        return isinstance(self.times, pd.DatetimeIndex)

    @cached_property
    def dates(self) -> Any:
        """The local dates, without a zone."""
        return pd.DatetimeIndex(self.wall.view("datetime64[us]")) if self.in_pandas else self.times

    def date(self, wall: int) -> Any:
        return self.dates[0] + timedelta(microseconds=int(wall) - int(self.wall[0]))

    def wall_of(self, date: Any) -> int:
        return int(self.wall[0]) + (date - self.dates[0]) // timedelta(microseconds=1)

    def at(self, wall: int) -> Any:
        """The time at which the local clock shows `wall`, of the kind that the file has."""
        date = self.date(wall - self.clock.shift)
        if not self.in_pandas or not (zone := self.clock.zone or self.times.tz):
            return date
        return date.tz_localize(zone, ambiguous=True, nonexistent="shift_forward").tz_convert(self.times.tz)

    def count(self, unit: str, local: bool = False) -> np.ndarray:
        """Each time as a count of `unit` since 1970. Every month has 31 monthdays, and ends on the last."""
        if (self.calendar is None) != (unit == "number"):
            held, needed = ("dates", "numbers") if self.calendar else ("numbers", "dates")
            raise UsageError(f"The times are {held}, but the run or task.frequency needs {needed}.")
        if unit in ("number", "microsecond"):
            return self.wall if local else self.instants
        if unit in ("month", "monthday"):
            year, month, day, length = (
                np.asarray(getattr(self.dates, field), np.int64)
                for field in ("year", "month", "day", "days_in_month")
            )
            months = 12 * (year - 1970) + month - 1
            return months if unit == "month" else 31 * months + np.where(day == length, 30, day - 1)
        days = self.wall // DAY
        if self.whole_days_apart:  # midnight, written in UTC, may cross the date line at a clock change
            last = self.wall.argmax()
            days = days[last] + (self.wall - self.wall[last] + DAY // 2) // DAY
        return days if unit == "day" else np.busday_count(np.datetime64(0, "D"), days.astype("datetime64[D]"))

    @cached_property
    def whole_days_apart(self) -> bool:
        """Give or take the hour of a clock change."""
        wall = np.unique(self.wall)
        drift = (wall - wall[-1] + HOUR) % DAY
        return bool((drift <= 2 * HOUR).all() and (np.diff(wall) >= DAY - HOUR).all())

    def share_on(self, offset: pd.DateOffset) -> float:
        """How many of the latest dates are dates of `offset`."""
        return float(np.mean([offset.is_on_offset(date) for date in self.dates.sort_values()[-60:]]))

    def on(self, clock: Clock) -> Self:
        """By another clock. Times without a zone are local already, unless it is a guessed one."""
        if not self.in_pandas or not (clock.guessed or (clock.zone and self.times.tz)):
            return self
        wall = _local(self.instants, clock.zone) if clock.zone else self.wall
        return replace(self, wall=wall + clock.shift, clock=clock)

    @property
    def stated_clock(self) -> Clock:
        zone = str(getattr(self.times, "tz", None))  # a fixed offset has no name, and may change later
        return Clock(zone if re.fullmatch(r"UTC|\w+/[\w/+-]+", zone) else None)

    def likely_clock(self) -> Clock:
        """The stated one, unless the times jump by another zone's daylight saving, or are its midnights."""
        clock = self.stated_clock
        if not self.in_pandas or len(self.wall) < 3:
            return clock
        usual_gap, of_day = np.median(np.diff(np.sort(self.wall))), np.unique(self.wall % DAY)
        all_day = usual_gap <= HOUR and len(np.unique(of_day // HOUR)) == 24
        if 1 < len(of_day) <= len(self.wall) / 3 and not all_day and not np.ptp(self.wall - self.instants):
            walls = {zone: _local(self.instants, zone) for zone in ZONES}
            counts = {zone: len(np.unique(wall % DAY)) for zone, wall in walls.items()}
            zone, last = min(counts, key=counts.__getitem__), self.instants.argmax()
            if counts[zone] < len(of_day):  # only the jumps are known, so the last time stays as it is
                clock = Clock(zone, int(self.wall[last] - walls[zone][last]), guessed=True)
        local = self.on(clock)
        if usual_gap > 8 * DAY and len(of_day := np.unique(local.wall % DAY)) == 1 and of_day[0]:
            midnight = Clock(clock.zone, clock.shift + DAY - int(of_day[0]), guessed=True)
            now, then = (
                max(stamps.share_on(to_offset(alias)) for alias in ("SMS", "SME", "BMS", "BME"))
                for stamps in (local, self.on(midnight))
            )
            return midnight if then > 0.9 > now else clock
        return clock


def zone_with_offsets(utc: pd.DatetimeIndex, offsets: pd.TimedeltaIndex) -> str | None:
    """The zone whose clock changes are those of a file's UTC offsets, so that the next one is known."""
    if offsets.nunique() == 1:
        return None
    stamps = Timestamps.of(utc, utc.tz_localize(None) + offsets)
    return next((zone for zone in ZONES if (_local(stamps.instants, zone) == stamps.wall).all()), None)


def _local(instants: np.ndarray, zone: str) -> np.ndarray:
    return pd.DatetimeIndex(instants.view("datetime64[us]"), tz="UTC").tz_convert(zone).tz_localize(None).asi8
