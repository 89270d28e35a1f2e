"""Numbered steps from the times in a file. A step that the file lacks is still a step."""

from contextlib import suppress
from datetime import timedelta
from typing import Any, Self

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError, note

from .frequencies import SLOT_CYCLES, Frequency, infer_frequency, local_step, offset_named
from .timestamps import DAY, HOUR, ZONES, Clock, Timestamps

YEAR_DAYS = {"360_day": 360.0, "noleap": 365.0, "365_day": 365.0, "all_leap": 366.0, "366_day": 366.0}
MONDAY = -3  # in days since 1970
STEPS_COMPARED = 200


class Calendar:
    """Steps 0 to `length - 1`, from a file's first time to its last, and on into the future."""

    def __init__(self, stamps: Timestamps, frequency: Frequency) -> None:
        self.stamps, self.frequency = stamps, frequency._replace(local=_is_local(stamps, frequency))
        ticks, every = self.frequency.ticks(stamps), frequency.every
        self.first = int(ticks.min())
        phases, counts = np.unique(ticks % every, return_counts=True)
        aligned = len(phases) == 1 or (self.frequency.local and counts.max() > 0.9 * len(ticks))
        self.first -= (self.first - (int(phases[counts.argmax()]) if aligned else self._phase())) % every
        self.steps = (ticks - self.first) // every
        """The step of each of the stamps, or -1 for one that is left out."""
        self.held = np.unique(self.steps)
        self.length = int(self.held[-1]) + 1
        self.binned = not aligned or len(self.held) < len(np.unique(stamps.instants))
        """The file's times are not those of the steps, but fall into them."""
        self.year_days = YEAR_DAYS.get(stamps.calendar or "", 365.2425)
        self._last = int(stamps.instants.argmax())
        self._last_tick = int(ticks[self._last])
        self._day = self._day_of_month() if frequency.unit == "month" else None
        self._clock_shift = np.zeros(1, np.int64), np.zeros(1, np.int64)
        if self.on_instants and (stamps.wall != stamps.instants).any():
            order = np.argsort(ticks)
            self._clock_shift = ticks[order], (stamps.wall - stamps.instants)[order]

    @classmethod
    def fit(cls, stamps: Timestamps, given: Frequency | None = None, zone: str | None = None) -> Self:
        """For training. Its frequency then holds all that is needed to read other data the same way."""
        # CF times are UTC.
        clock = Clock(zone, guessed=not stamps.times.tz) if zone else stamps.likely_clock()
        calendar = cls._by_clock(stamps, clock, given)
        if clock.guessed and calendar.on_instants and not zone:
            calendar = cls._by_clock(stamps, stamps.stated_clock, given)
        if zone and given and calendar.binned and given.unit == "microsecond" and given.every > HOUR:
            calendar = cls._by_clock(stamps, clock, given._replace(local=True))
        frequency = calendar.frequency
        if frequency.clock.guessed and frequency.clock.zone in ZONES and not zone:
            note(f"The times jump as the clocks do in {frequency.clock.zone}, and later ones will too.")
        if calendar.binned:
            alias = {"month": "MS", "day": "D", "weekday": "B"}.get(frequency.unit, "")
        else:
            alias = getattr(calendar._day, "freqstr", "")
        calendar.frequency = frequency._replace(alias=frequency.alias or alias)
        return calendar

    @classmethod
    def _by_clock(cls, stamps: Timestamps, clock: Clock, given: Frequency | None) -> Self:
        stamps = stamps.on(clock)
        if given and given.unit == "monthday":
            with suppress(UsageError):  # twice a month, on the file's own two days
                own = infer_frequency(stamps)
                given = own if (own.unit, len(own.slots), given.every) == ("monthday", 2, 1) else given
        return cls(stamps, (given or infer_frequency(stamps))._replace(clock=clock))

    @classmethod
    def like(cls, trained: Frequency, stamps: Timestamps, source: str, may_bin: bool) -> Self:
        """For data that is new to a finished run. Another frequency is refused."""
        are_dates = not (stamps.wall % DAY).any() and trained.unit != "microsecond"
        stamps = stamps if are_dates and not trained.clock.guessed else stamps.on(trained.clock)
        calendar, own = cls(stamps, trained), None
        with suppress(UsageError):
            own = infer_frequency(stamps)
        gaps = np.diff(calendar.held)
        coarser = len(gaps) > 1 and gaps.min() > 1 and (own or not may_bin)
        other = calendar.binned
        if trained.slots and trained.unit != "monthday":
            units = stamps.count(trained.unit, trained.local) % SLOT_CYCLES[trained.unit]
            other = other or not np.isin(units, trained.slots).all()
        if own and len(gaps) > 3 and trained.unit in ("month", "monthday"):
            other = (
                other or own.unit != trained.unit or (own.unit == "monthday" and own.slots != trained.slots)
            )
        if coarser or (other and not may_bin):
            found = f"steps of {own}" if own else "uneven steps"
            key = f"task.frequency={str(trained).replace(' ', '')}"
            hint = "" if own or trained.slots else f" {key} puts each time in the step that holds it."
            apart = f", {int(np.median(gaps))} such steps apart" if coarser else ""
            raise UsageError(
                f"The run was trained on steps of {trained}, but {source} has {found}{apart}. Give data of "
                f"the same frequency, or train again.{hint}"
            )
        if (
            own
            and not calendar.binned
            and (own.slots or own.unit == "weekday")
            and gaps.max() > 1
            and own[:3] != trained[:3]
        ):
            note(f"{source} has steps of {own}, and the run has {trained}. The others count as missing.")
        return calendar

    @property
    def on_instants(self) -> bool:
        return self.frequency.unit in ("number", "microsecond") and not self.frequency.local

    def ticks(self, steps: np.ndarray) -> np.ndarray:
        """The steps as ticks since 1970, by the local clock."""
        ticks = self.first + steps * self.frequency.every
        since, shifts = self._clock_shift
        return ticks + shifts[(np.searchsorted(since, ticks, "right") - 1).clip(0)]

    def time(self, step: int) -> Any:
        """The time of any step, of the kind that the file has."""
        stamps, frequency = self.stamps, self.frequency
        tick = self.first + int(step) * frequency.every
        if frequency.unit == "number":
            return tick
        if self.on_instants:
            return stamps.times[self._last] + timedelta(microseconds=tick - self._last_tick)
        if frequency.unit == "microsecond":
            return stamps.at(self._start(tick))
        if self.binned and frequency.alias and not frequency.slots:  # as pandas labels the periods
            offset = offset_named(frequency.alias).base
            wall = self._start(tick + (frequency.every - 1) * _marks_the_end(offset))
            return stamps.at(self._on_day(wall, offset) if frequency.unit == "month" else wall)
        wall = self._on_day(self._start(tick), self._day) if self._day else self._start(tick)
        if frequency.roll:
            wall = int(np.busday_offset(np.datetime64(wall // DAY, "D"), 0, frequency.roll).astype(int)) * DAY
        return stamps.at(wall + (0 if self.binned and frequency.slots else stamps.wall[self._last] % DAY))

    def name(self, step: int) -> str:
        time, unit = str(self.time(step)), self.frequency.unit
        return time if unit in ("number", "microsecond") else time[: 7 if unit == "month" else 10]

    def span(self, steps: range) -> str:
        return f"{self.name(steps[0])} to {self.name(steps[-1])}"

    def longest_gap(self) -> tuple[int, str]:
        """The most steps in a row that the file lacks, and a phrase that places them."""
        held = self.held
        if len(held) == self.length:
            return 0, "no gaps"
        i = int(np.diff(held).argmax())
        size = int(held[i + 1] - held[i] - 1)
        return (
            size,
            f"no data for the {size:,} steps between {self.name(held[i])} and {self.name(held[i + 1])}",
        )

    def drop_part_periods(self) -> list[str]:
        """Leave out a first or last step that the file's finer times do not cover. Returns their names."""
        if not self.binned or len(self.held) < 3:
            return []
        edges = self.held[[0, -1]][self._uncovered_edges()]
        names = [self.name(step) for step in edges]
        self.held = self.held[~np.isin(self.held, edges)]
        start = int(self.held[0])
        self.steps = np.where(np.isin(self.steps, edges), -1, self.steps - start)
        self.first, self.held = self.first + start * self.frequency.every, self.held - start
        self.length = int(self.held[-1]) + 1
        return names

    def _uncovered_edges(self) -> list[bool]:
        stamps, every = self.stamps, self.frequency.every
        with suppress(UsageError):
            fine = Calendar(stamps, infer_frequency(stamps))
            if len(fine.held) == fine.length:  # then the times before and after the file are known
                beyond = (
                    Timestamps.of(pd.Index([fine.time(step)])).on(stamps.clock) for step in (-1, fine.length)
                )
                before, after = ((self.frequency.ticks(edge)[0] - self.first) // every for edge in beyond)
                return [before == 0, after == self.length - 1]
        # Otherwise an edge is cut if it has a longer stretch without data than the steps between have.
        spans = (
            pd.Series(stamps.instants if self.on_instants else stamps.wall)
            .groupby(self.steps)
            .agg(["min", "max"])
        )
        spans = spans.iloc[np.unique(np.linspace(0, len(spans) - 1, STEPS_COMPARED).astype(int))]
        start, stop = (
            np.array([self._start(self.first + (step + i) * every) for step in spans.index]) for i in (0, 1)
        )
        late, early = spans["min"].to_numpy() - start, stop - spans["max"].to_numpy()
        usual = np.quantile(np.concatenate([late[1:], early[:-1]]), 0.97, method="higher")
        return [late[0] > usual, early[-1] > usual]

    def _start(self, tick: int) -> int:
        """When a tick begins, in microseconds."""
        unit, count = self.frequency.unit, self.frequency.units_of_tick(int(tick))
        if unit in ("number", "microsecond"):
            return count
        if unit == "weekday":
            return int(np.busday_offset(np.datetime64(0, "D"), count).astype(np.int64)) * DAY
        if unit == "day":
            return count * DAY
        month, day = divmod(count, 31) if unit == "monthday" else (count, 0)
        first = self.stamps.date(0).replace(year=1970 + month // 12, month=month % 12 + 1)
        return self._on_day(self.stamps.wall_of(first), day + 1)

    def _on_day(self, month_start: int, day: int | pd.DateOffset) -> int:
        date = self.stamps.date(month_start)
        if not isinstance(day, int):
            if self.stamps.in_pandas:
                return self.stamps.wall_of(day.rollforward(date))
            day = 31 if _marks_the_end(day) else 1  # other calendars have no working days
        return (
            month_start
            + (min(day, date.days_in_month if self.stamps.in_pandas else date.daysinmonth) - 1) * DAY
        )

    def _day_of_month(self) -> int | pd.DateOffset:
        """The offset that most of the dates are on, or else the last date's day."""
        stamps, kinds = self.stamps, pd.offsets
        days, lengths = np.asarray(stamps.dates.day), np.asarray(stamps.dates.days_in_month)
        last = stamps.dates[self._last]
        day = int(days.max() if (days == np.minimum(days.max(), lengths)).all() else last.day)
        shares: dict[int | pd.DateOffset, float] = {}
        if stamps.in_pandas and self.frequency.alias:  # a few dates may fit several, and training saw more
            trained = offset_named(self.frequency.alias).base
            shares[trained] = stamps.share_on(trained)
        shares[kinds.MonthEnd()] = (days == lengths).mean()
        shares[day] = (days == np.minimum(day, lengths)).mean()
        if stamps.in_pandas:
            weekday = last.weekday()
            nth = kinds.WeekOfMonth(week=min((last.day - 1) // 7, 3), weekday=weekday)
            for offset in (
                kinds.BMonthEnd(),
                kinds.BMonthBegin(),
                nth,
                kinds.LastWeekOfMonth(weekday=weekday),
            ):
                shares[offset] = stamps.share_on(offset)
        best = max(shares, key=shares.__getitem__)
        return best if shares[best] > 0.7 else day  # holidays move some

    def _phase(self) -> int:
        """A tick on which a step begins, when uneven times fall into steps."""
        frequency = self.frequency
        offset = offset_named(frequency.alias or "D")
        if frequency.slots or not (frequency.unit == "month" or isinstance(offset, pd.offsets.Week)):
            return MONDAY * (frequency.unit == "day")
        marked = Timestamps.of(pd.date_range("1970-01-01", periods=1, freq=offset.base))
        return (int(marked.count(frequency.unit)[0]) + _marks_the_end(offset)) % (frequency.every // offset.n)


def _marks_the_end(offset: pd.DateOffset) -> bool:
    return isinstance(offset, pd.offsets.Week) or type(offset).__name__.endswith("End")


def _is_local(stamps: Timestamps, frequency: Frequency) -> bool:
    """Whether steps of several hours keep to the local clock, being uneven or not round in UTC."""
    every = frequency.every
    if frequency.local or frequency.unit != "microsecond" or every <= HOUR or local_step(stamps) % every:
        return frequency.local
    utc_phases = np.unique(stamps.instants % every)
    is_round = DAY % every == 0 and stamps.wall[0] % every == 0 and utc_phases[0] != 0
    return bool(len(utc_phases) > 1 or is_round)
