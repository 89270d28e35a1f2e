"""Tables that list only what was sold."""

import numpy as np

from tdtrain.errors import note

from .observations import forward_fill
from .pivot import LongTable
from .series import SeriesIndex


def fill_absent_rows(
    values: np.ndarray, rows: LongTable, index: SeriesIndex, trained: SeriesIndex | None
) -> None:
    """Put 0 where a series has no row, up to the last step with a target. A blank in a row stays missing.

    A series that is new to a finished run starts at its first row.
    """
    n_targets, keys = len(index.targets), rows.keys(index)
    used = (keys >= 0) & (rows.steps >= 0)
    listed = np.zeros(values.shape[:2], bool)
    listed[rows.steps[used], keys[used]] = True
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
