"""Covariates that would give a hidden value away, and so are hidden with it.

Targets are `(steps, keys, targets)`, and covariates `(steps, keys, covariates)`.
"""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

ALWAYS = 0.98
CHANCE = 1e-4  # below which a pattern in the gaps is no accident
LEAST_GAPS = 3
LEAST_SWITCHES, CONSISTENT = 20, 0.9


class Telltales(NamedTuple):
    blanks: np.ndarray
    """What each covariate holds in a gap: NaN, or a value such as 0 or a flag."""
    shares: np.ndarray
    """`(lags, covariates, targets)`: how often it is blank because of a gap. The middle lag is 0."""

    @classmethod
    def none(cls, n_covariates: int, n_targets: int) -> Self:
        return cls(np.full(n_covariates, np.nan), np.zeros((1, n_covariates, n_targets)))

    @classmethod
    def fit(cls, targets: np.ndarray, covariates: np.ndarray, gaps: np.ndarray, reach: int) -> Self:
        """From the real `gaps`. A lagged copy or a moving mean of a target lacks values near them too."""
        blanks = np.full(covariates.shape[-1], np.nan)
        shares = np.zeros((2 * reach + 1, covariates.shape[-1], targets.shape[-1]))
        for c, covariate in enumerate(np.moveaxis(covariates, -1, 0)):
            blanks[c] = _stand_in(covariate, np.logical_or.reduce(gaps, -1))
            is_blank = np.isnan(covariate) | (covariate == blanks[c])
            for j in range(targets.shape[-1]):
                shares[:, c, j] = _excess(is_blank, gaps[..., j], reach)
                if _presence_tells(covariate, targets[..., j]):
                    shares[reach, c, j] = 1
        return cls(blanks, shares)

    @property
    def certain(self) -> Self:
        """Those that the model never saw at a hidden value, and so must not see at a real gap."""
        return self._replace(shares=np.floor(self.shares))

    def hide(
        self, covariates: np.ndarray, hidden: np.ndarray, run: int, rng: np.random.Generator
    ) -> np.ndarray:
        """As they would be if the `hidden` targets were gaps. One draw holds for `run` steps."""
        if not self.shares.any():
            return covariates
        covariates, (n_steps, n_keys, _) = covariates.copy(), hidden.shape
        chance = rng.random((n_steps // run + 1, n_keys))
        steps, keys, targets = np.nonzero(hidden)
        for place, c in np.argwhere(self.shares.any(-1)):
            at = steps + place - len(self.shares) // 2
            taken = (chance[steps // run, keys] < self.shares[place, c, targets]) & (at >= 0) & (at < n_steps)
            covariates[at[taken], keys[taken], c] = self.blanks[c]
        return covariates


def _stand_in(covariate: np.ndarray, gaps: np.ndarray) -> float:
    """The value that it has in nearly every gap, if that is no accident; else NaN."""
    counts = pd.Series(covariate[gaps]).value_counts()
    if counts.empty or counts.iloc[0] < CONSISTENT * gaps.sum():
        return np.nan
    return counts.index[0] if _is_no_accident(covariate == counts.index[0], gaps) else np.nan


def _excess(is_blank: np.ndarray, gaps: np.ndarray, reach: int) -> np.ndarray:
    """For each lag. Away from the gap's own step, only a covariate that is always blank there counts."""
    steps, keys = np.nonzero(gaps)
    excess, elsewhere = np.zeros(2 * reach + 1), is_blank[~gaps].mean() if not gaps.all() else 1
    if not len(steps) or elsewhere == 1:
        return excess
    if _is_no_accident(is_blank, gaps):
        for place, lag in enumerate(range(-reach, reach + 1)):
            inside = (steps + lag >= 0) & (steps + lag < len(gaps))
            excess[place] = is_blank[steps[inside] + lag, keys[inside]].sum() > ALWAYS * inside.sum()
    own = (is_blank[steps, keys].mean() - elsewhere) / (1 - elsewhere)
    excess[reach] = 1 if own > ALWAYS else max(own, 0)
    return excess


def _is_no_accident(marks: np.ndarray, gaps: np.ndarray) -> bool:
    """Whether there are too many separate gaps for all to fall on `marks` by chance."""
    separate = (gaps[1:] > gaps[:-1]).sum()
    return bool(separate >= LEAST_GAPS and not gaps.all() and marks[~gaps].mean() ** separate < CHANCE)


def _presence_tells(covariate: np.ndarray, target: np.ndarray) -> bool:
    """Whether the target moves one way when the covariate appears, and back when it goes, as at a sale."""
    switches, moves = np.diff(np.isnan(covariate).astype(np.int8), axis=0), np.diff(target, axis=0)
    agreement = (switches * np.sign(moves))[(switches != 0) & ~np.isnan(moves)]
    return bool(len(agreement) >= LEAST_SWITCHES and abs(agreement.mean()) > CONSISTENT)
