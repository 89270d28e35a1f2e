"""Intervals for scores that vary with the seed and with the draw of the test set."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import stdtrit

RISK = 0.05
ROUNDING = 1e-6  # a relative gap that float32 cannot vouch for
FAR_APART = 50  # the ratio from which logarithms are compared too; at 10, a second look breaks the RISK
WINDOW_BLOCKS = 3  # a window of one block would miss a third of the variance of overlapping forecasts
FREEDOMS = np.array([1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 10, 20, 50, 1000])

Critical = Callable[[float], float]
"""From degrees of freedom to the number of standard errors that an interval reaches."""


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

    def logarithmic(self) -> "Scores":
        """Each seed's score becomes its logarithm, and each sample pulls that to first order."""
        by_seed = self.by_seed[:, None]
        return Scores(self.totals / by_seed + (np.log(by_seed) - 1) * self.counts, self.counts)


class Variance(NamedTuple):
    size: float
    freedom: float


def for_claims(count: int) -> Critical:
    """`count` intervals all hold, but for the `RISK` (Bonferroni)."""
    return lambda freedom: -stdtrit(freedom, RISK / 2 / max(count, 1))


def for_all_pairs(count: int) -> Critical:
    """The same for all differences among `count` candidates (Tukey), interpolated since it is slow."""

    def critical(freedom: float) -> float:
        at = np.clip(FREEDOMS.searchsorted(freedom), 1, len(FREEDOMS) - 1)
        ends = FREEDOMS[at - 1 : at + 1]
        logs = [math.log(_tukey(count, end)) for end in ends]
        return math.exp(np.interp(-1 / freedom, -1 / ends, logs))

    return critical if count > 2 else for_claims(1)


@cache
def _tukey(count: int, freedom: float) -> float:
    return stats.studentized_range.isf(RISK, count, freedom) / math.sqrt(2)


def interval(scores: Scores, block: int | None, critical: Critical) -> Interval:
    """For the score that endless seeds would have on endless test data."""
    reach = _reach([_of_seeds(scores), _of_samples(scores.influence, scores.counts, block)], critical)
    return Interval(scores.mean, scores.mean - reach, scores.mean + reach)


def difference(first: Scores, second: Scores, block: int | None, critical: Critical) -> Interval:
    """The same for `first` minus `second`. Samples are paired, so what makes one hard for both cancels."""
    gap = first.mean - second.mean
    if gap < 0:
        _, low, high = difference(second, first, block, critical)
        return Interval(gap, -high, -low)
    reach = max(_paired_reach(first, second, block, critical), ROUNDING * abs(second.mean))
    low = gap - reach
    if first.mean > FAR_APART * second.mean and min(*first.by_seed, *second.by_seed) > 0:
        # Luck multiplies an error. Seeds of 0.08, 0.15 and 0.26 are too spread to be told from 0.0002 by
        # their difference, but not by their ratio.
        larger, smaller = first.logarithmic(), second.logarithmic()
        least = larger.mean - smaller.mean - _paired_reach(larger, smaller, block, critical)
        low = max(low, min(second.mean * math.expm1(least), gap)) if least > 0 else low
    return Interval(gap, low, gap + reach)


def to_separate(
    first: Scores, second: Scores, block: int | None, critical: Critical, most_seeds: int
) -> tuple[float, float]:
    """The seeds, and the multiple of the test samples, with which a gap of this size would be clear."""
    gap, seeds, has = (first.mean - second.mean) ** 2, _of_seeds(first, second), len(first.totals)
    samples = _reach([_of_samples(first.influence - second.influence, first.counts, block)], critical) ** 2

    def of_seeds(n: int) -> float:
        return seeds.size * has / n * critical(seeds.freedom * (n - 1) / (has - 1)) ** 2

    if not gap:
        return math.inf, math.inf
    room = gap - samples if samples < gap / 2 else gap / 2  # the seeds get at least half
    needed = next((n for n in range(has, max(most_seeds, has) + 1) if of_seeds(n) < room), math.inf)
    return needed, max(samples / (gap - of_seeds(int(needed))), 1) if math.isfinite(needed) else math.inf


def _paired_reach(first: Scores, second: Scores, block: int | None, critical: Critical) -> float:
    paired = _of_samples(first.influence - second.influence, first.counts, block)
    return _reach([_of_seeds(first, second), paired], critical)


def _of_seeds(*predictors: Scores) -> Variance:
    """Of the sum or difference of their means, with Welch's degrees of freedom."""
    runs = [scores.by_seed for scores in predictors if len(scores.totals) > 1]
    parts = [Variance(scores.var(ddof=1) / len(scores), len(scores) - 1) for scores in runs]
    if not (total := sum(part.size for part in parts)):
        return Variance(0, 1)
    return Variance(total, 1 / sum((part.size / total) ** 2 / part.freedom for part in parts))


def _of_samples(influence: np.ndarray, counts: np.ndarray, block: int | None) -> Variance:
    """What a circular block bootstrap would give with endless resamples, corrected for its bias."""
    if block is None:  # only each split's mean is known, so the test set is taken as it is
        return Variance(0, 1)
    n, scored = len(influence), int(np.count_nonzero(counts))
    if scored < 2 or n < 2 * block:
        return Variance(math.inf, 1)
    if block == 1:
        return Variance(np.square(influence).sum() * scored / (scored - 1), scored - 1)
    window = min(WINDOW_BLOCKS * block, n // 2)
    sums = np.convolve(np.concatenate([influence, influence[: window - 1]]), np.ones(window), "valid")
    return Variance(np.square(sums).sum() / window * n / (n - window), min(n / window, scored) - 1)


def _reach(parts: list[Variance], critical: Critical) -> float:
    """Each source with its own critical value (Banerjee's rule).

    Pooling their degrees of freedom would trust a few seeds that agree by luck: with two seeds, identical
    candidates would be told apart in up to a tenth of comparisons.
    """
    return math.sqrt(sum(part.size * critical(part.freedom) ** 2 for part in parts))
