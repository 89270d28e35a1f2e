"""Cutting a panel at each forecast's origin into context and targets."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ..panels.observations import Observations, Values, chunks
from ..panels.panel import Panel

LONG_CONTEXT = 336
BATCH_TOKENS, BATCH_VALUES = 2**12, 2**20  # at once, outside training
FITTED_VALUES = 2**26  # of windows, for what is fitted without gradients. Past these, windows are sampled
ROUNDING = 1e-13  # of a value's size


class Scales(NamedTuple):
    """Each is `(keys, channels)`, and NaN where the training steps cannot tell."""

    mean: np.ndarray
    std: np.ndarray
    """NaN for a constant series too."""
    naive_error: np.ndarray
    """The mean absolute change over one season, which MASE divides by."""

    @classmethod
    def fit(cls, values: Values, stop: int, season: int) -> Self:
        count, total, squares, changes, change = np.zeros((5, *values.shape[1:]))
        shift = np.full(values.shape[1:], np.nan)
        in_single = np.ones(values.shape[1:], bool)
        for steps in chunks(values, 0, stop):
            chunk = values[steps]
            with np.errstate(over="ignore"):
                in_single &= ((chunk.astype(np.float32) == chunk) | np.isnan(chunk)).all(0)
            # Sums are taken about one of the series' own values, so a constant has a spread of exactly 0.
            shift = np.where(np.isnan(shift), np.fmax.reduce(chunk), shift)
            count += (~np.isnan(chunk)).sum(0)
            total += np.nansum(chunk - shift, 0)
            squares += np.nansum((chunk - shift) ** 2, 0)
            if steps.stop > season:
                earlier = values[max(steps.start - season, 0) : steps.stop - season]
                moves = np.abs(chunk[-len(earlier) :] - earlier)
                changes += (~np.isnan(moves)).sum(0)
                change += np.nansum(moves, 0)
        with np.errstate(invalid="ignore"):
            mean = total / count
            std, naive_error = np.sqrt(squares / count - mean**2), change / changes
        # Values that differ by rounding alone are a constant, whose errors have no unit to be measured in.
        size = np.abs(shift + mean)
        single = in_single & (std < 1e-3) & (std < np.spacing(size.astype(np.float32)))
        noise = np.where(
            single, std, ROUNDING * np.fmax(size, np.nan_to_num(pd.DataFrame(std).median().to_numpy()))
        )
        varies = std > noise
        return cls(
            shift + mean,
            np.where(varies, std, np.nan),
            np.where((naive_error > noise) & varies, naive_error, np.nan),
        )


def divide(values: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Values in units of `size`. A size of 0 belongs to a flat window, which has nothing to scale."""
    return values / np.where(size > 0, size, np.inf)


def totals(values: np.ndarray) -> np.ndarray:
    """Along the last axis, which is kept. On short rows this is several times as fast as `sum`."""
    return np.einsum("...i->...", values, dtype=float)[..., None]


class WindowSpec(NamedTuple):
    """The lengths, in steps, that shape a window."""

    context: int
    horizon: int
    season: int
    time_tokens: int


class Picks(NamedTuple):
    """Some windows: each one's first target step, and its series unless it has them all."""

    origins: np.ndarray
    series: np.ndarray | None = None
    since: np.ndarray | None = None
    """Where above 0, the window is shown no earlier step, as if its series were new."""
    peers: np.ndarray | None = None
    """The series whose past stands in for the window's own."""

    @property
    def histories(self) -> Any:
        return self.series if self.peers is None else self.peers

    @property
    def is_cut(self) -> np.ndarray:
        return np.zeros(len(self.origins), bool) if self.since is None else self.since > 0

    def take(self, which: np.ndarray | slice) -> "Picks":
        return Picks._make(None if field is None else field[which] for field in self)


class PickedSeries:
    """Reads as `Observations` do, but one series for each window: its target, then its covariates."""

    def __init__(self, panel: Panel, picks: Picks) -> None:
        self.observations, self.picks, self.n_targets = panel.observations, picks, len(panel.index.targets)

    def observed(self, starts: np.ndarray, length: int) -> np.ndarray:
        return self._gather(self.observations.values[:], self.picks.series, starts, length)

    def read(self, starts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        observed = self._gather(self.observations.values[:], self.picks.histories, starts, length)
        if not self.observations.has_gaps:
            return observed, observed
        return observed, self._gather(self.observations.filled, self.picks.histories, starts, length)

    def scales(self, scales: Scales) -> Scales:
        is_cut, places = self.picks.is_cut[:, None], self._places(self.picks.histories)
        return Scales(*(np.where(is_cut, np.nan, scale.ravel()[places])[:, None] for scale in scales))

    def _places(self, series: Any) -> np.ndarray:
        """`(windows, channels)` within one step's flattened values."""
        width, (keys, targets) = self.observations.values.shape[2], np.divmod(series, self.n_targets)
        channels = np.tile(np.arange(self.n_targets - 1, width), (len(keys), 1))
        channels[:, 0] = targets
        return keys[:, None] * width + channels

    def _gather(self, values: np.ndarray, series: Any, starts: np.ndarray, length: int) -> np.ndarray:
        firsts, steps = starts[:, None] * values[0].size + self._places(series), np.arange(length)
        found = values.take(firsts[..., None] + steps * values[0].size, mode="clip")
        since = 0 if self.picks.since is None else self.picks.since
        low, high = since - starts, len(values) - starts
        cut = np.flatnonzero((low > 0) | (high < length))
        inside = (steps >= low[cut, None, None]) & (steps < high[cut, None, None])
        found[cut] = np.where(inside, found[cut], np.nan)
        return found[:, None]


@dataclass(frozen=True)
class Windows:
    """Contexts as `(windows, keys, channels, steps)`. Nothing here has seen the origin or a later step."""

    observed: np.ndarray
    filled: np.ndarray
    """Without gaps, which take the last value. A series that starts late is extended back, or else is 0."""
    begun: np.ndarray
    """For each step, whether there is an observation at it or before it."""
    seasonal: np.ndarray
    """The last season, repeated over the horizon."""
    level: np.ndarray
    spread: np.ndarray
    """`level` and `spread` are the window's own mean and standard deviation."""
    mean: np.ndarray
    std: np.ndarray
    """`mean` and `std` are those of training; the window's stand in for a new or constant series."""

    @classmethod
    def cut(
        cls, observations: Observations | PickedSeries, origins: np.ndarray, spec: WindowSpec, scales: Scales
    ) -> "Windows":
        observed, filled = observations.read(origins - spec.context, spec.context)
        seasonal = _last_season(observations, origins, spec, filled)
        if (leading := np.isnan(filled)).any():
            filled = _extended_back(
                filled, leading, spec.season if isinstance(observations, PickedSeries) else 1
            )
        last = filled[..., -1:]
        offsets = filled - last  # exactly 0 in a flat window, where a mean would round
        shift = totals(offsets) / spec.context
        offsets -= shift
        level, spread = last + shift, np.sqrt(np.vecdot(offsets, offsets)[..., None] / spec.context)
        known = ~np.isnan(scales.std[..., None])
        spread = np.where(known | (spread > ROUNDING * np.abs(level)), spread, 0)
        mean, std = (
            np.where(known, scales.mean[..., None], level),
            np.where(known, scales.std[..., None], spread),
        )
        return cls(
            observed, filled, ~leading, np.where(np.isnan(seasonal), last, seasonal), level, spread, mean, std
        )

    @property
    def started(self) -> np.ndarray:
        return self.begun[..., -1:]

    def channels(self, which: slice | list[int]) -> "Windows":
        return Windows(*(array[:, :, which] for array in vars(self).values()))

    def targets(
        self, observations: Observations | PickedSeries, origins: np.ndarray, stop: int
    ) -> np.ndarray:
        """The horizon of these channels up to `stop`, NaN where it is missing or its series has no past."""
        horizon = self.seasonal.shape[-1]
        future = observations.observed(origins, horizon)[:, :, : self.filled.shape[2]]
        is_inside = origins[:, None, None, None] + np.arange(horizon) < stop
        return np.where(self.started & is_inside, future, np.nan)


def _extended_back(filled: np.ndarray, leading: np.ndarray, steps: int) -> np.ndarray:
    """Before a late start, the mean of the first `steps`. The first value alone may be an odd one."""
    late, extended = leading.any(-1), filled.copy()
    filled, leading = filled[late], leading[late]
    start = leading.argmin(-1, keepdims=True)
    first = np.nan_to_num(np.take_along_axis(filled, start, -1))
    early = ~leading & (np.arange(filled.shape[-1]) < start + steps)
    offset = divide(totals(np.where(early, filled - first, 0)), totals(early))
    extended[late] = np.where(leading, first + offset, filled)
    return extended


def _last_season(
    observations: Observations | PickedSeries, origins: np.ndarray, spec: WindowSpec, filled: np.ndarray
) -> np.ndarray:
    context, horizon, season, _ = spec
    phases = np.arange(horizon) % season
    if season <= context:
        return filled[..., context - season + phases]
    seasonal = observations.read((origins - season).clip(0), min(season, horizon))[1][..., phases]
    return np.where((origins >= season)[:, None, None, None], seasonal, np.nan)


def usual_context(season: int, horizon: int, training_steps: int) -> int:
    """Whole seasons that cover 24 steps and two horizons, within a third of the training steps."""
    return _within(max(24, 2 * horizon), season, training_steps // 3)


def long_context(season: int, horizon: int, training_steps: int) -> int:
    """For series that are forecast alone, whose windows may reach back before their start.

    Five seasons, or seven where they are days, so that last week's is among them.
    """
    seasons = 7 if season in (24, 48) else 5
    wanted = max(min(seasons * season, max(LONG_CONTEXT, 2 * season)), 48 if season > 1 else 24, 2 * horizon)
    return _within(wanted, season, training_steps * 3 // 4)


def _within(wanted: int, season: int, room: int) -> int:
    room = max(room, 1)
    return min(math.ceil(wanted / season) * season, room // season * season or room)
