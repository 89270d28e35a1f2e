"""The classical ways to fill gaps. All take `(steps, series)` standardised values, NaN where missing."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np
from scipy.signal import fftconvolve

from ..panels.series import SeriesIndex

Method = Literal["linear", "climatology", "mean", "neighbours", "seasonal_neighbours", "eof", "regression"]
Smoother = Callable[[np.ndarray], np.ndarray]
"""For each series, a weighted sum of the other series at the same step."""
MOST_PAIRED = 2048  # series, past which a table's neighbours are all the others alike
POWERS = (2, 6)  # how steeply a neighbour's weight falls: a wide and a narrow view
REACH = 12  # cells of a grid
EOF_RANKS = (1, 2, 3, 5, 8, 12, 18, 26)
EOF_ROUNDS = 15
REGRESSORS = 12  # other series in a regression
BLOCKS = 64  # stretches of time, each with its own regression weights


class Nearest(NamedTuple):
    """The steps of the observations at or before, and at or after, each value; -1 and the length if none."""

    before: np.ndarray
    after: np.ndarray

    @classmethod
    def find(cls, seen: np.ndarray) -> "Nearest":
        steps = np.arange(len(seen), dtype=np.int32)[:, None]
        after = np.minimum.accumulate(np.where(seen, steps, len(seen))[::-1])[::-1]
        return cls(np.maximum.accumulate(np.where(seen, steps, -1)), after)


def interpolate(values: np.ndarray) -> np.ndarray:
    """Linearly in time, and flat beyond the ends. A series with no value is 0."""
    steps = np.arange(len(values))
    if values.shape[1] <= 4 * len(values):  # whichever way has the shorter loop
        lines = values.T.copy()
        for line in lines:
            gaps = np.isnan(line)
            line[gaps] = 0 if gaps.all() else np.interp(steps[gaps], steps[~gaps], line[~gaps])
        return lines.T
    before, after = Nearest.find(~np.isnan(values))
    before, after = np.where(before < 0, after, before), np.where(after == len(values), before, after)
    low, high = (np.take_along_axis(values, side.clip(0, len(values) - 1), 0) for side in (before, after))
    share = ((steps[:, None] - before) / np.maximum(after - before, 1)).astype(values.dtype)
    return np.nan_to_num(low + share * (high - low))


def climatology(values: np.ndarray, season: int, prior: float = 0) -> np.ndarray:
    """Each series' mean at each phase of the season. `prior` counts as so many values of its overall mean."""
    season = min(season, len(values))
    cycles = np.pad(values, [(0, -len(values) % season), (0, 0)], constant_values=np.nan)
    cycles = cycles.reshape(-1, season, values.shape[1])
    totals, counts = np.nansum(cycles, 0), (~np.isnan(cycles)).sum(0, dtype=values.dtype)
    overall = totals.sum(0) / np.maximum(counts.sum(0), 1)
    means = (totals + prior * overall) / np.where(counts + prior > 0, counts + prior, np.nan)
    means = interpolate(np.tile(means, (3, 1)))[season : 2 * season]  # a phase never seen, round the cycle
    return means[np.arange(len(values)) % season]


def around(values: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """The guess, plus each series' interpolated deviation from it."""
    return guess + interpolate(values - guess)


def weighted_mean(values: np.ndarray, smoother: Smoother) -> tuple[np.ndarray, np.ndarray]:
    """The mean of each series' observed neighbours, and the share of their weight that is observed."""
    weight = smoother((~np.isnan(values)).astype(float))
    whole = smoother(np.ones((1, values.shape[1])))
    share = weight / np.where(whole > 0, whole, np.inf)
    mean = smoother(np.nan_to_num(values).astype(float)) / np.where(share > 1e-9, weight, np.nan)
    return interpolate(mean.astype(values.dtype)), share.clip(0).astype(values.dtype)


def all_others(n_targets: int) -> Smoother:
    """Every other series of the same target alike."""

    def smoother(values: np.ndarray) -> np.ndarray:
        keyed = values.reshape(len(values), -1, n_targets)
        return (keyed.sum(1, keepdims=True) - keyed).reshape(values.shape)

    return smoother


def likeness(values: np.ndarray) -> np.ndarray:
    """`(series, series)`: the inverse of two series' mean squared difference; a column's best is 1."""
    seen, known = (~np.isnan(values)).astype(float), np.nan_to_num(values).astype(float)
    squares, shared = (known**2).T @ seen, seen.T @ seen
    # Unrelated series differ by 2. One such step keeps a pair that shares few from seeming alike.
    alike = (shared + 1) / ((squares + squares.T - 2 * known.T @ known).clip(0) + 2) * (shared > 0)
    np.fill_diagonal(alike, 0)
    return (alike / np.maximum(alike.max(0), 1e-30)).astype(np.float32)


def by_likeness(alike: np.ndarray, power: float) -> Smoother:
    weights = alike.astype(float) ** power
    return lambda values: values @ weights


def by_distance(index: SeriesIndex, power: float) -> Smoother:
    """On a grid, where a cell's neighbours are those near it."""
    shape = list(index.sizes.values())
    offsets = np.ogrid[tuple(slice(-min(size - 1, REACH), min(size - 1, REACH) + 1) for size in shape)]
    squares = sum(offset.astype(float) ** 2 for offset in offsets)
    kernel = np.where(squares > 0, np.maximum(squares, 1) ** -(1 + power / 3), 0)[None, ..., None]

    def smoother(values: np.ndarray) -> np.ndarray:
        frames = np.zeros((len(values), np.prod(shape), len(index.targets)))
        frames[:, index.keys] = values.reshape(len(values), len(index.keys), -1)
        frames = fftconvolve(
            frames.reshape(len(values), *shape, -1), kernel, "same", range(1, 1 + len(shape))
        )
        return frames.reshape(len(values), -1, len(index.targets))[:, index.keys].reshape(values.shape)

    return smoother


def regression(values: np.ndarray, filled: np.ndarray) -> np.ndarray:
    """Each series from those most correlated with it that its gaps leave in view. `filled` has no gaps.

    Nearer times count more in each block's ridge regression, since sensors drift.
    """
    (n_steps, n_series), missing = values.shape, np.isnan(values).astype(np.float32)
    filled, length = filled.astype(float), max(-(-n_steps // BLOCKS), 8 * REGRESSORS)
    shares_gaps = missing.T @ missing > missing.sum(0)[:, None] / 2
    merit = np.abs(filled.T @ filled) / np.linalg.norm(filled, axis=0).clip(1e-9)
    merit[shares_gaps | np.eye(n_series, dtype=bool)] = -1
    padding = [(0, 0), (0, -n_steps % length)]
    lines, seen = (
        np.pad(own, padding).reshape(len(own), -1, length)
        for own in (np.vstack([filled.T, np.ones(n_steps)]), 1 - missing.T)
    )
    places = np.arange(lines.shape[1])
    nearness, guess = np.exp(-np.abs(places[:, None] - places)) + 0.005, np.empty_like(values)
    for series, own in enumerate(merit):
        best = np.argsort(-own, kind="stable")[: min(REGRESSORS, (own >= 0).sum())]
        both = lines[[*best, -1, series]].swapaxes(0, 1)
        x = both[:, :-1]
        products = np.tensordot(nearness, (x * seen[series][:, None]) @ both.mT, 1)
        penalty = (1 + 0.003 * products[:, -1:, -2:-1]) * np.eye(len(best) + 1)
        weights = np.linalg.solve(products[..., :-1] + penalty, products[..., -1:])
        guess[:, series] = (weights.mT @ x).ravel()[:n_steps]
    return guess


def fills_by_eofs(values: np.ndarray, most: int = EOF_RANKS[-1]) -> Iterator[tuple[int, np.ndarray]]:
    """DINEOF: fill from the leading EOFs again and again, with more and more of them. Yields each rank's."""
    missing, known = np.isnan(values).astype(values.dtype), np.nan_to_num(values)
    filled = known
    basis = np.zeros((values.shape[1], 0), values.dtype)
    yield 0, filled
    for rank in (rank for rank in EOF_RANKS if rank <= most and rank < min(values.shape)):
        added = np.random.default_rng(rank).normal(size=(len(basis), rank - basis.shape[1]))
        basis = np.hstack([basis, added.astype(values.dtype)])
        for _ in range(EOF_ROUNDS):  # each takes one step of subspace iteration, in place of an SVD
            basis = np.linalg.qr(filled.T @ (filled @ basis))[0]
            filled = filled @ basis @ basis.T
            filled *= missing
            filled += known
        yield rank, filled
