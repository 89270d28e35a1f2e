"""How far apart steps are: named by a word or a pandas alias, or inferred from a file's times."""

import re
from dataclasses import replace
from itertools import product
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset
from scipy.special import betaln, xlogy

from tdtrain.errors import UsageError

from .timestamps import DAY, HOUR, MINUTE, SECOND, WEEK, Clock, Timestamps

WORDS = {
    "year": ("month", 12, "y|ys|ye|a|yearly|annual"),
    "quarter": ("month", 3, "q|qs|qe|quarterly"),
    "month": ("month", 1, "m|ms|me|monthly"),
    "week": ("day", 7, "w|weekly"),
    "day": ("day", 1, "d|daily"),
    "weekday": ("weekday", 1, "b"),
    "hour": ("microsecond", HOUR, "h|hourly"),
    "minute": ("microsecond", MINUTE, "min"),
    "second": ("microsecond", SECOND, "s"),
    "millisecond": ("microsecond", 1000, "milli"),
    "microsecond": ("microsecond", 1, "us"),
    "unit": ("number", 1, ""),
}
WEEKDAYS = ("MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN")
SLOT_CYCLES = {"microsecond": WEEK, "day": 7, "monthday": 31, "month": 12}
ROLLS: tuple[Literal["backward", "forward"], ...] = ("backward", "forward")
SLOT_EVIDENCE = 4.0  # the log of the odds against slots that are empty by chance
LONGEST_STEP = 2**56


class Frequency(NamedTuple):
    """A step is `every` ticks. A run folder keeps these fields."""

    unit: str
    every: int
    slots: tuple[int, ...] = ()
    """The units that occur in a week, month or year, if not all do. Ticks then count these alone."""
    local: bool = False
    """Hours are those of the local clock, which daylight saving moves."""
    alias: str = ""
    """The pandas offset whose dates the steps have."""
    clock: Clock = Clock()
    roll: Literal["backward", "forward"] | None = None
    """Which way a day of the month moves to a working day."""

    @classmethod
    def restore(cls, facts: dict[str, Any]) -> Self:
        slots, clock = tuple(facts.get("slots", ())), Clock(*facts.get("clock", ()))
        return cls(**facts)._replace(slots=slots, clock=clock)

    def facts(self) -> dict[str, Any]:
        own = {k: v for k, v in self._asdict().items() if v != self._field_defaults.get(k)}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in own.items()}

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `15min`, `2 weeks`, `monthly` or a pandas alias; a bare number for times that are numbers."""
        count, name = re.findall(r"^(\d*)\s*(.*)$", text.strip().lower(), flags=re.DOTALL)[0]
        try:
            for word, (unit, size, short) in WORDS.items():
                # 15m and 10ms may mean minutes and milliseconds, so only M and MS alone are months
                if re.fullmatch(f"{word}s?|{short}", name) and not (count and name in ("m", "ms")):
                    alias = count + name.upper() if name in ("me", "qe", "ye") else ""
                    frequency = cls(unit, size * int(count or 1), alias=alias)
                    break
            else:
                frequency = cls._of_offset(offset_named(text.strip()))
            if (
                0
                < frequency.every * {"day": DAY, "weekday": DAY, "month": DAY * 31}.get(frequency.unit, 1)
                < LONGEST_STEP
            ):
                return frequency
        except (ValueError, OverflowError):
            pass
        raise UsageError(
            f"task.frequency={text} is not understood. Try 15min, hour, day, weekday, 2weeks or month, or a "
            "pandas alias such as W-WED, SMS or BME."
        )

    @classmethod
    def _of_offset(cls, offset: pd.DateOffset) -> Self:
        kinds, alias = pd.offsets, offset.freqstr
        if isinstance(offset, kinds.Day | kinds.Week):
            return cls("day", offset.n * (7 if isinstance(offset, kinds.Week) else 1), alias=alias)
        if isinstance(offset, kinds.Tick):
            return cls("microsecond", offset.nanos // 1000 * (offset.nanos % 1000 == 0))
        if isinstance(offset, kinds.BusinessDay):
            return cls("weekday", offset.n)
        if isinstance(offset, kinds.BusinessHour | kinds.SemiMonthBegin | kinds.SemiMonthEnd):
            unit = "microsecond" if isinstance(offset, kinds.BusinessHour) else "monthday"
            month = Timestamps.of(pd.date_range("2001-01-01", "2001-01-31", freq=offset.base))
            slots = np.unique(month.count(unit) % SLOT_CYCLES[unit])
            return cls(unit, offset.n, tuple(slots.tolist()), unit == "microsecond", alias)
        dates = pd.date_range("2001-01-01", periods=5, freq=offset.base)
        return cls("month", offset.n * round((dates[-1] - dates[0]).days / 4 / 30.44), alias=alias)

    def ticks(self, stamps: Timestamps) -> np.ndarray:
        """Counted from 1970. A `date_range` would allocate every step between two stray dates."""
        if self.roll == "backward":
            stamps = replace(stamps, wall=stamps.wall + 5 * DAY)  # past a weekend and its holidays
        return self.ticks_of_units(stamps.count(self.unit, self.local))

    def ticks_of_units(self, units: np.ndarray) -> np.ndarray:
        if not self.slots:
            return units
        cycles, within = np.divmod(units, SLOT_CYCLES[self.unit])
        return cycles * len(self.slots) + np.searchsorted(self.slots, within, "right") - 1

    def units_of_tick(self, tick: int) -> int:
        if not self.slots:
            return tick
        cycles, slot = divmod(tick, len(self.slots))
        return cycles * SLOT_CYCLES[self.unit] + self.slots[slot]

    def cycles(self, year_days: float = 365.2425) -> list[float]:
        """The ticks in a day, a week or month, and a year."""
        n, year = len(self.slots), year_days
        if not n:
            weekly = {"microsecond": [DAY, WEEK, year * DAY], "day": [7, year], "weekday": [5, year * 5 / 7]}
            return weekly.get(self.unit, [12] if self.unit == "month" else [])
        if self.unit in ("month", "monthday"):
            return [n] if self.unit == "month" else [n, 12 * n]
        per_day = np.unique(np.unique(np.array(self.slots) // DAY, return_counts=True)[1]).tolist()
        return [*(per_day if len(per_day) == 1 and per_day[0] < n else ()), n, n * year / 7]

    @property
    def season(self) -> int:
        """The steps in the shortest natural cycle, or 1."""
        cycles = self.cycles(364)
        if self.unit == "monthday":
            cycles = cycles[1:]
        elif self.unit == "weekday":
            cycles = cycles[:1]
        elif self.unit == "microsecond" and not self.slots:
            cycles = [DAY if self.every >= MINUTE else MINUTE, WEEK]
        return next((int(n) // self.every for n in cycles if n > self.every and n % self.every == 0), 1)

    def __str__(self) -> str:
        if self.slots:
            what = {"microsecond": "times a week", "day": "days a week", "monthday": "days a month"}
            stride = f"every {self.every} of " if self.every > 1 else ""
            return f"{stride}{len(self.slots):,} {what.get(self.unit, 'months a year')}"
        word, size = next(
            (word, size)
            for word, (unit, size, _) in WORDS.items()
            if unit == self.unit and self.every % size == 0
        )
        return f"{self.every // size} {word}{'s' if self.every > size else ''}"


def offset_named(alias: str) -> pd.DateOffset:
    """pandas 2 writes the alias of a month's last Friday, but cannot read it."""
    if last := re.fullmatch(rf"(\d*)LWOM-({'|'.join(WEEKDAYS)})", alias):
        return pd.offsets.LastWeekOfMonth(int(last[1] or 1), weekday=WEEKDAYS.index(last[2]))
    return to_offset(alias)


def infer_frequency(stamps: Timestamps) -> Frequency:
    """Unlike `pandas.infer_freq`, this allows gaps."""
    if len(np.unique(stamps.instants)) < 2:
        raise UsageError(f"Every row has the time {stamps.times[0]}. Is task.time the right column?")
    unit = _unit_of(stamps)
    ticks, first = np.unique(stamps.count(unit), return_index=True)
    gaps = np.diff(ticks)
    frequency = Frequency(unit, int(np.gcd.reduce(gaps)))
    repeats = len(np.unique(stamps.wall)) < len(np.unique(stamps.instants))  # an hour, as the clocks go back
    if unit == "microsecond" and not repeats and (every := local_step(stamps)) > max(frequency.every, HOUR):
        frequency, gaps = Frequency(unit, every, local=True), np.diff(np.unique(stamps.wall))
    even = (gaps == frequency.every).mean() >= 0.1
    if slotted := (not repeats and _with_slots(frequency, stamps, even)) or (
        not even and _days_of_month(stamps)
    ):
        return slotted
    if even:
        return frequency
    usual = Frequency(unit, int(np.quantile(gaps, 0.5, method="lower")))
    odd = int((np.diff(ticks) % usual.every != 0).argmax())
    days = np.median(np.diff(np.unique(stamps.wall))) / DAY if stamps.calendar else 0
    advice = "month" if 28 < days < 33 else "SMS" if 14 < days < 17 else str(usual).replace(" ", "")
    if (
        usual[:2] == ("day", 7) and stamps.in_pandas
    ):  # a holiday moves a day late in the week to an earlier one
        weekday = pd.Series(stamps.dates.day_of_week).mode()[0]
        advice = pd.offsets.Week(weekday=int(weekday)).freqstr if weekday > 2 else "week"
    other = (
        "regular in another time zone, set task.timezone"
        if stamps.calendar
        else "dates, set task.time_format"
    )
    raise UsageError(
        f"The times are unevenly spaced: typically {usual} apart, but {stamps.times[first[odd]]} is followed "
        f"by {stamps.times[first[odd + 1]]}. Mend that, or set task.frequency={advice} to put each time in "
        f"the step that holds it. If they are {other}."
    )


def local_step(stamps: Timestamps) -> int:
    """By the local clock. The first time after a change may stand in for one that the clock skipped."""
    order = np.argsort(stamps.instants)
    wall, shifts = stamps.wall[order], (stamps.wall - stamps.instants)[order]
    return int(np.gcd.reduce(np.diff(wall[np.diff(shifts, prepend=shifts[0]) <= 0])))


def _unit_of(stamps: Timestamps) -> str:
    if not stamps.calendar:
        return "number"
    wall, first = np.unique(stamps.wall, return_index=True)
    gaps = np.diff(wall)
    if not len(gaps):
        return "microsecond"
    four_weekly = len(gaps) > 1 and not (gaps % (28 * DAY)).any()
    if gaps.min() >= 25 * DAY and np.diff(stamps.count("month")[first]).all() and not four_weekly:
        return "month"
    if not stamps.whole_days_apart:
        return "microsecond"
    days = stamps.count("day")[first]
    working = (
        len(days) >= 15 and np.median(np.diff(days)) == 1 and np.is_busday(days.astype("datetime64[D]")).all()
    )
    return "weekday" if working and stamps.in_pandas else "day"


def _with_slots(regular: Frequency, stamps: Timestamps, even: bool) -> Frequency | None:
    """Without the hours, weekdays or months that never occur, if chance cannot explain that."""
    unit = "day" if regular.unit == "weekday" else regular.unit
    if unit not in SLOT_CYCLES:
        return None
    units, cycle = np.unique(stamps.count(unit, local=True)), SLOT_CYCLES[unit]
    ticks, n = regular.ticks(stamps), len(units)
    steps = int(np.ptp(ticks)) // regular.every + 1
    if unit == "microsecond":  # slots go by the local clock, which lacks the hour that is repeated
        steps = min(steps, int(np.ptp(units)) // regular.every + 1)
    if cycle % regular.every or steps <= n:
        return None
    # Each choice is its slots, how many of them are free to differ, and the cost of saying which they are.
    slots = np.unique(units % cycle)
    choices = [(slots, len(slots), _cost(slots, regular.every, cycle))]
    if unit == "microsecond" and not DAY % regular.every:
        times = np.unique(slots % DAY)
        for days in (np.arange(7), np.unique(slots // DAY)):
            cost = _cost(times, regular.every, DAY) + _cost(days, 1, 7)
            choices.append(((days[:, None] * DAY + times).ravel(), len(times) * (len(days) % 7 or 1), cost))
    best, found = _log_likelihood(n, steps) + SLOT_EVIDENCE, None
    for slots, free, cost in choices:
        if n >= 2 * free:
            frequency = Frequency(unit, 1, tuple(slots.tolist()), local=unit == "microsecond")
            fewer = int(np.ptp(frequency.ticks_of_units(units[[0, -1]]))) + 1
            # Fridays with the odd Thursday are not two days a week.
            if (
                fewer < steps
                and (score := _log_likelihood(n, fewer) - cost) > best
                and (even or n > 0.75 * fewer)
            ):
                best, found = score, frequency
    return found


def _days_of_month(stamps: Timestamps) -> Frequency | None:
    """Such as the 1st and the 15th, or every ten days."""
    if not stamps.calendar or not stamps.whole_days_apart:
        return None
    units = np.unique(stamps.count("monthday"))
    slots = np.unique(units % 31).tolist()
    if len(slots) > 2 and slots[-1] == 30 and slots[-2] >= 27:  # the 30th is the end of some months
        slots.pop()
    frequency = Frequency("monthday", 1, tuple(slots))
    gaps = np.diff(frequency.ticks_of_units(units))
    regular = len(units) >= 2 * len(slots) and gaps.all() and (gaps == 1).mean() > 0.6
    if len(slots) > 3 and stamps.in_pandas and (paydays := _paydays(stamps)):
        return paydays
    return frequency if regular else None


def _paydays(stamps: Timestamps) -> Frequency | None:
    """Twice a month, on the nearest working day before or after."""
    days = stamps.dates.to_numpy().astype("datetime64[D]")
    for alias, roll in product(("SMS", "SME", "SMS-16"), ROLLS):
        nominal = pd.date_range(days.min() - 5, days.max() + 5, freq=alias).to_numpy().astype("datetime64[D]")
        if np.isin(days, np.busday_offset(nominal, 0, roll)).mean() > 0.85:  # holidays move some more
            return Frequency.parse(alias)._replace(roll=roll)
    return None


def _log_likelihood(held: int, steps: int) -> float:
    """Of one pattern of gaps, if each step is missing at random."""
    return float(xlogy(held, held / steps) + xlogy(steps - held, 1 - held / steps))


def _cost(slots: np.ndarray, every: int, cycle: int) -> float:
    """The log of the number of ways to choose as many slots, or as many runs of them."""
    total, runs = cycle // every, (np.diff(slots, append=slots[0] + cycle) > every).sum()
    return min(
        float(-betaln(total - n + 1, n + 1) - np.log(total + 1))
        for n in np.minimum([len(slots), 2 * runs], total)
    )
