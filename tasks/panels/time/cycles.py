"""The time of day, week and year, as inputs of a model."""

import numpy as np

from .calendars import Calendar

HARMONICS = 2
MIN_REPEATS = 2  # a cycle seen less often only tells the model the date, which it would learn by heart
WEEKDAY_MONTHS = 120


def cycle_lengths(calendar: Calendar, season: int, training_steps: int) -> list[float]:
    """The cycles worth showing the model, in the calendar's ticks."""
    every, lengths = calendar.frequency.every, calendar.frequency.cycles(calendar.year_days)
    if not any(abs(season * every / length - 1) < 0.01 for length in lengths):
        lengths.append(season * every)
    return [length for length in lengths if 2 * every <= length <= training_steps * every / MIN_REPEATS]


def cycle_features(calendar: Calendar, lengths: list[float], steps: np.ndarray) -> np.ndarray:
    """`(*steps.shape, features)`: sines and cosines of each cycle."""
    distinct, places = np.unique(steps, return_inverse=True)
    phases = calendar.ticks(distinct)[:, None] % np.array(lengths) / lengths
    angles = (2 * np.pi * phases[..., None] * np.arange(1, HARMONICS + 1)).reshape(len(distinct), -1)
    return np.concatenate([np.sin(angles), np.cos(angles)], -1)[places.reshape(steps.shape)]


def has_weekday_effects(calendar: Calendar, training_steps: int) -> bool:
    """Monthly totals depend on which weekdays a month holds five times, but it takes years to learn how."""
    return (
        calendar.frequency[:3] == ("month", 1, ())
        and calendar.year_days % 1 > 0
        and training_steps >= WEEKDAY_MONTHS
    )


def weekday_surplus(calendar: Calendar, steps: np.ndarray) -> np.ndarray:
    """`(*steps.shape, 7)`: how many more of each weekday a month has than it had a year before."""
    distinct, places = np.unique(steps, return_inverse=True)
    months = calendar.ticks(distinct).astype("datetime64[M]")

    def counts(months: np.ndarray) -> np.ndarray:
        first, after = (edge.astype("datetime64[D]") for edge in (months, months + 1))
        return np.stack([np.busday_count(first, after, weekmask=day) for day in np.eye(7, dtype=bool)], -1)

    return (counts(months) - counts(months - 12))[places.reshape(steps.shape)]
