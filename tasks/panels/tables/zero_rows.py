"""Tables that list only what was sold."""

import numpy as np

from ..observations import forward_fill
from ..series import SeriesIndex
from .pivot import LongTable


def fill_absent_rows(
    values: np.ndarray, listed: np.ndarray, index: SeriesIndex, trained: SeriesIndex | None
) -> None:
    """Put 0 where a series has no row, up to the last step with a target. A blank in a row stays missing.

    A series that is new to a finished run starts at its first row.
    """
    n_targets = len(index.targets)
    absent = ~listed & listed.any(0)
    absent[np.flatnonzero(~np.isnan(values[..., :n_targets]).all((1, 2)))[-1] + 1 :] = False
    if trained:
        is_new = ~np.isin(np.arange(len(index.keys)), trained.keys_in(index))
        absent[:, is_new] &= np.maximum.accumulate(listed[:, is_new])
    values[..., :n_targets][absent[..., None] & index.exists] = 0
    for channel in range(n_targets, len(index.channels)):
        column = values[..., channel]
        low, high = np.fmin.reduce(column, 1, keepdims=True), np.fmax.reduce(column, 1, keepdims=True)
        differs = bool((low < high).any())
        last = forward_fill(column[..., None], np.full((len(index.keys), 1), np.nan))[..., 0]
        np.copyto(column, last if differs else np.where(np.isnan(low), last, low), where=absent)


def listed_steps(rows: LongTable, index: SeriesIndex) -> np.ndarray:
    """`(steps, keys)`: where the table has a row."""
    keys, listed = rows.keys(index), np.zeros((rows.calendar.length, len(index.keys)), bool)
    used = (keys >= 0) & (rows.steps >= 0)
    listed[rows.steps[used], keys[used]] = True
    return listed
