"""Making room for the steps that a table's rows, its columns or a grid's frames lack."""

from typing import NamedTuple, Self

import numpy as np

EXACT_INTEGERS = 2**53  # past this, a column or variable that gains blanks cannot become floats


class Arrangement(NamedTuple):
    """For each row of a result, in order. The same serves for columns and frames."""

    source: np.ndarray
    """The given row that it is or, for a new one, the row of its series that comes before it."""
    is_new: np.ndarray
    keys: np.ndarray
    steps: np.ndarray

    @classmethod
    def of(cls, keys: np.ndarray, steps: np.ndarray, fillable: np.ndarray) -> Self:
        """With each of the `(steps, keys)` that are `fillable`, between a series' first row and its last.

        A given row that is not read has -1 for its key or its step, and keeps its place.
        """
        used, last = np.flatnonzero((keys >= 0) & (steps >= 0)), len(fillable) - 1
        if steps[used[0]] > steps[used[-1]]:  # the latest come first
            mirrored = cls.of(keys, np.where(steps < 0, -1, last - steps), fillable[::-1])
            return mirrored._replace(steps=np.where(mirrored.steps < 0, -1, last - mirrored.steps))
        row_at = np.full(fillable.shape, -1)
        row_at[steps[used], keys[used]] = used
        has = row_at >= 0
        inside = np.maximum.accumulate(has) & np.maximum.accumulate(has[::-1])[::-1]
        new_steps, new_keys = np.nonzero(inside & ~has & fillable)
        latest = np.maximum.accumulate(np.where(has, np.arange(len(has))[:, None], 0))
        follows = earlier = row_at[latest[new_steps, new_keys], new_keys]
        if (np.diff(steps[used]) >= 0).all():  # in order of time, which the new rows keep
            follows = used[np.searchsorted(steps[used], new_steps, "right") - 1]
        given = np.arange(len(keys))
        order = np.argsort(np.concatenate([given, follows]), kind="stable")
        source, keys, steps = (
            np.concatenate(parts)[order] for parts in ((given, earlier), (keys, new_keys), (steps, new_steps))
        )
        return cls(source, order >= len(given), keys, steps)

    @classmethod
    def of_steps(cls, steps: np.ndarray, n_steps: int) -> Self:
        """For things that hold all the series at one step."""
        return cls.of(np.zeros_like(steps), steps, np.ones((n_steps, 1), bool))

    @property
    def given(self) -> np.ndarray:
        """`source`, with -1 for a new row."""
        return np.where(self.is_new, -1, self.source)

    @property
    def appended(self) -> np.ndarray:
        """Each row's place, if the new ones came after all the given."""
        return np.where(self.is_new, (~self.is_new).sum() + self.is_new.cumsum() - 1, self.source)
