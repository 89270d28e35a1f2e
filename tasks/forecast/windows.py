"""Cutting a panel at a forecast's origin: the steps before it are context, the rest are targets."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .history import History
from .scales import Scales


class Framing(NamedTuple):
    """The lengths, in steps, that shape a window."""

    context: int
    horizon: int
    season: int
    time_tokens: int


@dataclass(frozen=True)
class Windows:
    """Contexts as `(windows, keys, channels, steps)`. Nothing here has seen the origin or a later step."""

    observed: np.ndarray
    filled: np.ndarray
    """Without gaps: the last value, or the first where a series starts late. 0 if it has not started."""
    started: np.ndarray
    """Whether there is any observation before the origin."""
    seasonal: np.ndarray
    """The last season, repeated over the horizon."""
    level: np.ndarray
    spread: np.ndarray
    """`level` and `spread` are the window's own mean and standard deviation."""
    mean: np.ndarray
    std: np.ndarray
    """`mean` and `std` are those of training; the window's stand in for a new or constant series."""

    @classmethod
    def cut(cls, history: History, origins: np.ndarray, framing: Framing, scales: Scales) -> "Windows":
        observed, filled = history.read(origins - framing.context, framing.context)
        started = ~np.isnan(filled[..., -1:])
        seasonal = _last_season(history, origins, framing, filled)
        if (leading := np.isnan(filled)).any():
            first = np.take_along_axis(filled, leading.argmin(-1, keepdims=True), -1)
            filled = np.where(leading, np.nan_to_num(first), filled)
        last = filled[..., -1:]
        offsets = filled - last  # exactly 0 in a flat window, where a mean would round
        level, spread = last + offsets.mean(-1, keepdims=True), offsets.std(-1, keepdims=True)
        known = ~np.isnan(scales.std[..., None])
        mean, std = (
            np.where(known, scales.mean[..., None], level),
            np.where(known, scales.std[..., None], spread),
        )
        return cls(
            observed, filled, started, np.where(np.isnan(seasonal), last, seasonal), level, spread, mean, std
        )

    def channels(self, which: slice) -> "Windows":
        return Windows(*(array[:, :, which] for array in vars(self).values()))

    def targets(self, history: History, origins: np.ndarray) -> np.ndarray:
        """The observed horizon of these channels, NaN where it is missing or its series has no past."""
        future = history.observed(origins, self.seasonal.shape[-1])
        return np.where(self.started, future[:, :, : self.filled.shape[2]], np.nan)


def _last_season(history: History, origins: np.ndarray, framing: Framing, filled: np.ndarray) -> np.ndarray:
    context, horizon, season, _ = framing
    phases = np.arange(horizon) % season
    if season <= context:
        return filled[..., context - season + phases]
    seasonal = np.full((*filled.shape[:-1], horizon), np.nan)
    if (reach := origins >= season).any():
        seasonal[reach] = history.read(origins[reach] - season, min(season, horizon))[1][..., phases]
    return seasonal


def usual_context(season: int, horizon: int, training_steps: int) -> int:
    """Whole seasons that cover 24 steps and two horizons, within a third of the training steps."""
    wanted = math.ceil(max(24, 2 * horizon) / season) * season
    room = max(training_steps // 3, 1)
    return min(wanted, room // season * season or room)
