"""What the model sees of a window: numbers near 1, whatever the size or trend of the series."""

from typing import NamedTuple

import numpy as np

from ..panels.calendars import Calendar
from .windows import Windows, WindowSpec, divide

FLOOR = 0.1  # of the training std: a calm window may still be followed by a jump
RECENT_CHANGES = 12
RECENT_STEPS = 3


class Inputs(NamedTuple):
    """The features that a run has besides each window's own shape."""

    cycles: list[float]
    weekdays: bool
    gaps: bool
    """Only if training has missing inputs: without them a model cannot learn what their flags mean."""
    levels: bool
    """Where targets lie in their training range. It misleads a model once they leave that range."""

    def width(self, spec: WindowSpec, n_covariates: int) -> int:
        steps = spec.context // spec.time_tokens
        recent = min(steps, RECENT_STEPS)
        each = steps + min(steps - 1, RECENT_CHANGES) + 2 + self.gaps * (recent + 1)
        of_series = each * (1 + n_covariates) + (recent + 1) * (self.levels + n_covariates)
        return of_series + 2 * HARMONICS * len(self.cycles) + 7 * self.weekdays

    def of_cells(
        self, targets: Windows, covariates: Windows, calendar: Calendar, ends: np.ndarray
    ) -> np.ndarray:
        """`(windows, tokens, series, features)`. A key's covariates are shown to each of its targets."""
        n_windows, n_tokens = ends.shape
        parts = [
            self._tokens(targets, n_tokens, self.levels),
            cycle_features(calendar, self.cycles, ends)[:, :, None, None],
        ]
        cells = parts[0].shape[:-1]
        if self.weekdays:
            parts.append(weekday_surplus(calendar, ends)[:, :, None, None])
        if covariates.filled.size:
            parts.append(self._tokens(covariates, n_tokens, levels=True).reshape(*cells[:-1], 1, -1))
        whole = [np.broadcast_to(part, (*cells, part.shape[-1])) for part in parts]
        features = np.concatenate(whole, -1, dtype=np.float32)
        return features.reshape(n_windows, n_tokens, -1, features.shape[-1])

    def _tokens(self, windows: Windows, n_tokens: int, levels: bool) -> np.ndarray:
        """`(windows, tokens, keys, channels, features)`. Ratios without a bound go through arcsinh."""

        def pieces(values: np.ndarray) -> np.ndarray:
            return values.reshape(*values.shape[:-1], n_tokens, -1)

        def squashed(values: np.ndarray, size: np.ndarray) -> np.ndarray:
            return np.arcsinh(divide(values, size[..., None]).astype(np.float32))

        scale, level, mean = correction_scale(windows), windows.level[..., None], windows.mean[..., None]
        shape = pieces(divide(windows.filled - windows.level, scale).astype(np.float32))
        parts = [
            shape,
            np.arcsinh(2 * np.diff(shape[..., -RECENT_CHANGES - 1 :])),
            squashed(windows.spread[..., None], windows.std).repeat(n_tokens, -2),
            squashed(level, scale).repeat(n_tokens, -2)
            / 2,  # how far off 0 is, for series that move in proportion
        ]
        if self.gaps:
            missing = pieces(np.isnan(windows.observed))
            parts += [missing[..., -RECENT_STEPS:], missing.mean(-1, keepdims=True)]
        if levels:
            latest = np.concatenate(
                [pieces(windows.filled)[..., -RECENT_STEPS:], level.repeat(n_tokens, -2)], -1
            )
            parts.append(squashed(latest - mean, windows.std))
        return np.moveaxis(np.concatenate(parts, -1, dtype=np.float32), -2, 1)


def correction_scale(windows: Windows) -> np.ndarray:
    """The unit of a window's inputs, and of the model's correction. It is 0 for a constant series."""
    return np.hypot(windows.spread, FLOOR * windows.std)


def token_ends(origins: np.ndarray, spec: WindowSpec) -> np.ndarray:
    """`(windows, tokens)`: the step that follows each token. The last is the origin."""
    return origins[:, None] + np.arange(1 - spec.time_tokens, 1) * (spec.context // spec.time_tokens)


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
    phases = calendar.ticks(steps)[..., None] % np.array(lengths) / lengths
    angles = (2 * np.pi * phases[..., None] * np.arange(1, HARMONICS + 1)).reshape(*steps.shape, -1)
    return np.concatenate([np.sin(angles), np.cos(angles)], -1)


def has_weekday_effects(calendar: Calendar, training_steps: int) -> bool:
    """Monthly totals depend on which weekdays a month holds five times, but it takes years to learn how."""
    return (
        calendar.frequency[:3] == ("month", 1, ())
        and calendar.year_days % 1 > 0
        and training_steps >= WEEKDAY_MONTHS
    )


def weekday_surplus(calendar: Calendar, steps: np.ndarray) -> np.ndarray:
    """`(*steps.shape, 7)`: how many more of each weekday a month has than it had a year before."""
    months = calendar.ticks(steps).astype("datetime64[M]")

    def counts(months: np.ndarray) -> np.ndarray:
        first, after = (each.astype("datetime64[D]") for each in (months, months + 1))
        return np.stack([np.busday_count(first, after, weekmask=day) for day in np.eye(7, dtype=bool)], -1)

    return counts(months) - counts(months - 12)
