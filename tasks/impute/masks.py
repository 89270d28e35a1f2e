"""Hiding observed values in patterns like the data's own gaps."""

import numpy as np

LEAST_HIDDEN = 0.1  # of the observed values
MOST_HIDDEN = 0.5
MOST_COPIES = 4
BLOCKS = 80


def like_the_gaps(seen: np.ndarray, longest: int, rng: np.random.Generator) -> np.ndarray:
    """Which of the `(steps, series)` observed values to hide: those under the gaps of other times.

    Data with few gaps gets several copies of them, and then runs of up to `longest` steps.
    """
    gaps, hidden, total = ~seen & seen.any(0), np.zeros_like(seen), seen.sum()
    for _ in range(MOST_COPIES):
        hidden |= seen & np.roll(gaps, rng.integers(1, len(seen)), 0)
        if hidden.sum() >= LEAST_HIDDEN * total:
            break
    if (share := hidden.sum() / total) > MOST_HIDDEN:  # mostly gaps: leave something to fill them from
        hidden &= rng.random(seen.shape[1]) < MOST_HIDDEN / share
    elif share < LEAST_HIDDEN:
        hidden |= seen & _runs(seen.shape, LEAST_HIDDEN - share, longest, rng)
    return hidden


def hold_out(
    seen: np.ndarray, shares: tuple[float, ...], longest: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """The values to validate and to test on. Each split has gaps copied into its share of blocks of time."""
    hidden = like_the_gaps(seen, longest, rng)
    block = np.arange(len(seen)) * min(BLOCKS, len(seen)) // len(seen)
    usable = rng.permutation(np.unique(block[hidden.any(1)]))
    ends = np.cumsum([max(round(share * len(usable)), 1) for share in shares])
    return [hidden & np.isin(block, chosen)[:, None] for chosen in np.split(usable, ends)[:-1]]


def _runs(shape: tuple[int, ...], share: float, longest: int, rng: np.random.Generator) -> np.ndarray:
    """Short runs are the commoner: their lengths are even on a log scale."""
    mean_length = max((longest + 1) / np.log(longest + 2) - 0.5, 1)
    count = int(np.ceil(share * np.prod(shape) / mean_length))
    starts, series = rng.integers(shape[0], size=count), rng.integers(shape[1], size=count)
    lengths = ((longest + 1) ** rng.random(count)).astype(int)
    edges = np.zeros((shape[0] + 1, shape[1]), np.int32)
    np.add.at(edges, (starts, series), 1)
    np.add.at(edges, (np.minimum(starts + lengths, shape[0]), series), -1)
    return edges.cumsum(0)[:-1] > 0
