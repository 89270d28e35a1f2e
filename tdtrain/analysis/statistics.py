"""Intervals for scores that vary with the seed and with the draw of the test set."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

ROUNDING = 1e-6  # a relative gap that float32 cannot vouch for
WINDOW_BLOCKS = 3  # a window of one block would miss a third of the variance of overlapping forecasts


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


class Scores(NamedTuple):
    """One predictor on one split. Its score is the sum of `totals` over the sum of `counts`."""

    totals: np.ndarray
    """`(seeds, samples)`. A baseline has one row."""
    counts: np.ndarray
    """`(samples,)`."""

    @property
    def by_seed(self) -> np.ndarray:
        return self.totals.sum(1) / self.counts.sum()

    @property
    def mean(self) -> float:
        return float(self.by_seed.mean())

    @property
    def influence(self) -> np.ndarray:
        """How far each sample pulls the mean."""
        return (self.totals.mean(0) - self.mean * self.counts) / self.counts.sum()


class Variance(NamedTuple):
    size: float
    freedom: float


def interval(scores: Scores, block: int, risk: float) -> Interval:
    """Holds the score of endless seeds on endless test data, but for a share `risk` of comparisons."""
    reach = _reach([_of_seeds(scores), _of_samples(scores.influence, scores.counts, block)], risk)
    return Interval(scores.mean, scores.mean - reach, scores.mean + reach)


def difference(first: Scores, second: Scores, block: int, risk: float) -> Interval:
    """The same for `first` minus `second`. Samples are paired, so what makes one hard for both cancels."""
    paired = _of_samples(first.influence - second.influence, first.counts, block)
    reach = _reach([_of_seeds(first), _of_seeds(second), paired], risk)
    gap, reach = first.mean - second.mean, max(reach, ROUNDING * abs(second.mean))
    return Interval(gap, gap - reach, gap + reach)


def _of_seeds(scores: Scores) -> Variance:
    seeds = len(scores.totals)
    return Variance(scores.by_seed.var(ddof=1) / seeds, seeds - 1) if seeds > 1 else Variance(0, 1)


def _of_samples(influence: np.ndarray, counts: np.ndarray, block: int) -> Variance:
    """What a circular block bootstrap would give with endless resamples, corrected for its bias."""
    n, scored = len(influence), np.count_nonzero(counts)
    if scored < 2 or n < 2 * block:
        return Variance(math.inf, 1)
    if block == 1:
        return Variance(np.square(influence).sum() * scored / (scored - 1), scored - 1)
    window = min(WINDOW_BLOCKS * block, n // 2)
    sums = np.convolve(np.concatenate([influence, influence[: window - 1]]), np.ones(window), "valid")
    return Variance(np.square(sums).sum() / window * n / (n - window), min(n / window, scored) - 1)


def _reach(parts: list[Variance], risk: float) -> float:
    """Student's t for a sum of variances, with Satterthwaite's degrees of freedom."""
    total = sum(part.size for part in parts)
    if not 0 < total < math.inf:
        return float(total)
    freedom = 1 / sum((part.size / total) ** 2 / part.freedom for part in parts)
    return float(stats.t.isf(risk / 2, freedom) * math.sqrt(total))
