"""The size of each series, measured on the training steps alone."""

from typing import NamedTuple, Self

import numpy as np

from .history import Values, chunks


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
        for steps in chunks(values, 0, stop):
            chunk = values[steps]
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
        return cls(
            shift + mean, np.where(std > 0, std, np.nan), np.where(naive_error > 0, naive_error, np.nan)
        )


def divide(values: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Values in units of `size`. A size of 0 belongs to a flat window, which has nothing to scale."""
    return values / np.where(size > 0, size, np.inf)
