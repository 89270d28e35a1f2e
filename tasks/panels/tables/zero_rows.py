"""Tables that list only what was sold."""

import numpy as np

from tdtrain.errors import note

from ..observations import forward_fill
from ..series import SeriesIndex
from .pivot import LongTable

MANY_ABSENT = 0.2  # of the steps between a series' first row and its last


def fill_absent_rows(
    values: np.ndarray, rows: LongTable, index: SeriesIndex, trained: SeriesIndex | None
) -> None:
    """Put 0 where a series has no row, up to the last step with a target. A blank in a row stays missing.

    A series that is new to a finished run starts at its first row.
    """
    n_targets, listed = len(index.targets), _listed(values, rows, index)
    absent = ~listed & listed.any(0)
    absent[np.flatnonzero(~np.isnan(values[..., :n_targets]).all((1, 2)))[-1] + 1 :] = False
    if trained:
        is_new = ~np.isin(np.arange(len(index.keys)), trained.keys_in(index))
        absent[:, is_new] &= np.maximum.accumulate(listed[:, is_new])
    values[..., :n_targets][absent[..., None] & index.exists] = 0
    for channel, name in list(enumerate(index.channels))[n_targets:]:
        column = values[..., channel]
        low, high = np.fmin.reduce(column, 1, keepdims=True), np.fmax.reduce(column, 1, keepdims=True)
        differs = bool((low < high).any())
        last = forward_fill(column[..., None], np.full((len(index.keys), 1), np.nan))[..., 0]
        np.copyto(column, last if differs else np.where(np.isnan(low), last, low), where=absent)
        if differs and name in index.future and absent.any() and not trained:
            note(
                f"Where a row is absent, {name!r} keeps its last value. A change in it then gives away a "
                "sale, which flatters the scores. If you can, list the rows without sales too."
            )


def note_likely_zeros(values: np.ndarray, rows: LongTable, index: SeriesIndex) -> None:
    """Counts that go down to 1 and never to 0, with many rows absent, are what a list of sales looks like."""
    if np.fmin.reduce(values[..., 0], None) != 1:
        return
    listed = _listed(values, rows, index)
    spanned = np.maximum.accumulate(listed) & np.maximum.accumulate(listed[::-1])[::-1]
    if (share := 1 - listed.sum() / spanned.sum()) > MANY_ABSENT:
        note(
            f"{share:.0%} of the steps have no row, and {index.targets[0]!r} is never 0. Those steps are "
            "taken as unknown. If they mean that nothing was sold, set task.absent_rows=zero."
        )


def _listed(values: np.ndarray, rows: LongTable, index: SeriesIndex) -> np.ndarray:
    """`(steps, keys)`: where the table has a row."""
    keys, listed = rows.keys(index), np.zeros(values.shape[:2], bool)
    used = (keys >= 0) & (rows.steps >= 0)
    listed[rows.steps[used], keys[used]] = True
    return listed
