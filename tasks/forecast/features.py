"""What the model sees of a window: numbers near 1, whatever the size or trend of the series."""

from typing import NamedTuple

import numpy as np

from ..panels.time.calendars import Calendar
from ..panels.time.cycles import cycle_features, weekday_surplus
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

    def dates(self, calendar: Calendar, steps: np.ndarray) -> np.ndarray:
        """`(*steps.shape, features)`."""
        cycles = cycle_features(calendar, self.cycles, steps)
        return np.concatenate([cycles, weekday_surplus(calendar, steps)], -1) if self.weekdays else cycles

    def tokens(self, windows: Windows, n_tokens: int, levels: bool) -> np.ndarray:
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
            # How far off 0 is, for series that move in proportion.
            squashed(level, scale).repeat(n_tokens, -2) / 2,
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
