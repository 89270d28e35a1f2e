"""Splitting time, and cutting a panel at each forecast's origin into context and targets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from tdtrain.data.task import Split
from tdtrain.errors import UsageError

from ..panels.observations import Observations, Values, chunks
from ..panels.panel import Panel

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


class WindowSpec(NamedTuple):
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
    def cut(
        cls, observations: Observations, origins: np.ndarray, spec: WindowSpec, scales: Scales
    ) -> "Windows":
        observed, filled = observations.read(origins - spec.context, spec.context)
        started = ~np.isnan(filled[..., -1:])
        seasonal = _last_season(observations, origins, spec, filled)
        if (leading := np.isnan(filled)).any():
            first = np.take_along_axis(filled, leading.argmin(-1, keepdims=True), -1)
            filled = np.where(leading, np.nan_to_num(first), filled)
        last = filled[..., -1:]
        offsets = filled - last  # exactly 0 in a flat window, where a mean would round
        level, spread = last + offsets.mean(-1, keepdims=True), offsets.std(-1, keepdims=True)
        known = ~np.isnan(scales.std[..., None])
        spread = np.where(known | (spread > ROUNDING * np.abs(level)), spread, 0)
        mean, std = (
            np.where(known, scales.mean[..., None], level),
            np.where(known, scales.std[..., None], spread),
        )
        return cls(
            observed, filled, started, np.where(np.isnan(seasonal), last, seasonal), level, spread, mean, std
        )

    def channels(self, which: slice) -> "Windows":
        return Windows(*(array[:, :, which] for array in vars(self).values()))

    def targets(self, observations: Observations, origins: np.ndarray) -> np.ndarray:
        """The observed horizon of these channels, NaN where it is missing or its series has no past."""
        future = observations.observed(origins, self.seasonal.shape[-1])
        return np.where(self.started, future[:, :, : self.filled.shape[2]], np.nan)


def _last_season(
    observations: Observations, origins: np.ndarray, spec: WindowSpec, filled: np.ndarray
) -> np.ndarray:
    context, horizon, season, _ = spec
    phases = np.arange(horizon) % season
    if season <= context:
        return filled[..., context - season + phases]
    seasonal = np.full((*filled.shape[:-1], horizon), np.nan)
    if (reach := origins >= season).any():
        seasonal[reach] = observations.read(origins[reach] - season, min(season, horizon))[1][..., phases]
    return seasonal


def usual_context(season: int, horizon: int, training_steps: int) -> int:
    """Whole seasons that cover 24 steps and two horizons, within a third of the training steps."""
    wanted = math.ceil(max(24, 2 * horizon) / season) * season
    room = max(training_steps // 3, 1)
    return min(wanted, room // season * season or room)


SPLITS: tuple[Split, ...] = ("train", "val", "test")


def split_steps(split: Sequence[float], length: int) -> dict[Split, range]:
    """From three shares that add up to 1, or three step counts."""
    sizes = [Fraction(str(size)) for size in split]  # as written: in floats, 0.7 + 0.1 is less than 0.8
    if len(sizes) == 3 and min(sizes) >= 0 and math.isclose(sum(sizes), 1, abs_tol=1e-6):
        ends = [math.floor(share * length) for share in accumulate(sizes[:2])] + [length]
    elif len(sizes) == 3 and all(size >= 0 and size.denominator == 1 for size in sizes):
        ends = [int(end) for end in accumulate(sizes)]
        if ends[-1] > length:
            raise UsageError(f"task.split asks for {ends[-1]:,} steps, but the data has {length:,}.")
    else:
        raise UsageError(
            f"task.split={list(split)} must be three shares that add up to 1, such as [0.7,0.1,0.2], "
            "or three step counts."
        )
    return {name: range(*bounds) for name, bounds in zip(SPLITS, pairwise([0, *ends]), strict=True)}


def scorable_steps(panel: Panel) -> np.ndarray:
    """For each step, whether it has an observed target whose series was observed before."""
    values, n_targets = panel.values, len(panel.index.targets)
    started = np.zeros((1, values.shape[1], n_targets), bool)
    scorable = np.zeros(values.shape[0], bool)
    for steps in chunks(values, 0, values.shape[0]):
        seen = ~np.isnan(values[steps][..., :n_targets])
        started = np.logical_or.accumulate(np.concatenate([started[-1:], seen]))
        scorable[steps] = (seen & started[:-1]).any((1, 2))
    return scorable


def split_origins(
    panel: Panel, spec: WindowSpec, split: Split, steps: range, scorable: np.ndarray
) -> np.ndarray:
    """The first target step of each window whose targets all lie in `steps`, and that has one to score."""
    origins = np.arange(max(steps.start, spec.context), steps.stop - spec.horizon + 1)
    calendar = f"{panel.source} spans {panel.calendar.length:,} steps of {panel.calendar.frequency}"
    if not len(origins):
        needed = spec.horizon + max(spec.context - steps.start, 0)
        raise UsageError(
            f"The {split} split has {len(steps):,} steps, but a window needs {needed:,} of them. {calendar}. "
            f"Lower task.context={spec.context} or task.horizon={spec.horizon}, or change task.split."
        )
    if not scorable.any():
        raise UsageError(f"No series of {panel.source} has two values. Is one of task.axes an id of rows?")
    before = np.concatenate([[0], scorable.cumsum()])
    origins = origins[before[origins + spec.horizon] > before[origins]]
    if not len(origins):
        raise UsageError(
            f"The {split} split, {panel.calendar.span(steps)}, has no value to forecast. {calendar}, with "
            f"{panel.calendar.longest_gap()[1]}. Remove any stray date, or change task.split."
        )
    return origins
