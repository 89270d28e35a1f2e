"""Hiding observed values in patterns like the data's own gaps. All arrays are `(steps, series)`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from tdtrain.data.draws import mix_seed

LEAST_HIDDEN = 0.1  # of the observed values
MOST_HIDDEN = 0.5
MOST_COPIES = 4
BLOCKS = 80


class Hider(NamedTuple):
    longest: int
    """The most steps in a run that is no copy of a gap."""
    twins: np.ndarray | None = None
    """As from `find_twins`. Without it, series that lack values together may be hidden apart."""

    def hide(self, seen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Which observed values to hide: those under the gaps of other times.

        Data with few gaps gets several copies of them, and then random runs of steps.
        """
        gaps, hidden, total = ~seen & seen.any(0), np.zeros_like(seen), seen.sum()
        for _ in range(MOST_COPIES):
            hidden |= seen & np.roll(gaps, rng.integers(1, len(seen)), 0)
            if hidden.sum() >= LEAST_HIDDEN * total:
                break
        if (share := hidden.sum() / total) > MOST_HIDDEN:  # mostly gaps: leave something to fill them from
            apart = self.twins is None
            chance = rng.random(seen.shape[1]) if apart else rng.random((BLOCKS, 1))[_blocks(len(seen))]
            hidden &= chance < MOST_HIDDEN / share
        elif share < LEAST_HIDDEN:
            hidden |= seen & self._runs(gaps, LEAST_HIDDEN - share, rng)
        return hidden if self.twins is None else seen & hidden[:, self.twins]

    def hold_out(
        self, seen: np.ndarray, allowed: np.ndarray, shares: Sequence[float], seed: int
    ) -> np.ndarray:
        """The values to validate and to test on: for each, those hidden in its share of blocks of time."""
        rng, block = np.random.default_rng(mix_seed("held out", seed)), _blocks(len(seen))
        hidden = self.hide(seen, rng) & allowed if len(seen) > 1 else np.zeros_like(seen)
        usable = rng.permutation(np.unique(block[hidden.any(1)]))
        ends = np.cumsum([max(round(share * len(usable)), 1) for share in shares])
        return np.stack([hidden & np.isin(block, part)[:, None] for part in np.split(usable, ends)[:-1]])

    def _runs(self, gaps: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
        """Short runs are the commoner: their lengths are even on a log scale."""
        n_steps, n_series = gaps.shape
        mean_length = max((self.longest + 1) / np.log(self.longest + 2) - 0.5, 1)
        count = int(np.ceil(share * gaps.size / mean_length))
        starts, series = rng.integers(n_steps, size=count), rng.integers(n_series, size=count)
        lengths = ((self.longest + 1) ** rng.random(count)).astype(int)
        if self.twins is not None and gaps.any():
            runs, series = _with_companions(series, gaps, rng)
            starts, lengths = starts[runs], lengths[runs]
        edges = np.zeros((n_steps + 1, n_series), np.int32)
        np.add.at(edges, (starts, series), 1)
        np.add.at(edges, (np.minimum(starts + lengths, n_steps), series), -1)
        return edges.cumsum(0)[:-1] > 0


def find_twins(values: np.ndarray) -> np.ndarray:
    """For each series, the first that has the same gaps and the same values, in whatever unit."""
    table = pd.DataFrame(values)
    z = ((table - table.mean()) / table.std().replace(0, 1)).to_numpy()
    _, firsts, which = np.unique(fingerprints(np.abs(z).round(3)), return_index=True, return_inverse=True)
    is_constant = ~(np.abs(z) > 0).any(0)
    return np.where(is_constant, np.arange(len(which)), firsts[which])


def fingerprints(values: np.ndarray) -> np.ndarray:
    """A number for each series, which any change of a value or a gap changes."""
    bits = np.nan_to_num(values, nan=np.pi).astype(np.float32).view(np.int32)
    weights = np.random.RandomState(0).randint(2**62, size=len(values), dtype=np.int64)  # a frozen stream
    return weights @ bits


def _blocks(n_steps: int) -> np.ndarray:
    return np.arange(n_steps) * min(BLOCKS, n_steps) // n_steps


def _with_companions(
    series: np.ndarray, gaps: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Each run also takes the series that share one of its own series' gaps. Returns runs and their series.

    Only so many runs are kept that they hide about as much as all of them would have alone.
    """
    by_series = csr_array(gaps.T)
    first, count = by_series.indptr[series], np.diff(by_series.indptr)[series]
    steps = by_series.indices.take(first + (rng.random(len(series)) * count).astype(int), mode="clip")
    widths = np.where(count > 0, gaps.sum(1)[steps], 1)
    kept = np.flatnonzero(widths.cumsum() - widths < len(series))
    shared, alone = kept[count[kept] > 0], kept[count[kept] == 0]
    runs, companions = csr_array(gaps)[steps[shared]].nonzero()
    return np.concatenate([shared[runs], alone]), np.concatenate([companions, series[alone]])
