"""Windows of a panel's values, held in memory or read from disk as they are needed."""

from collections.abc import Iterator
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

CHUNK_VALUES = 2**22
CHECKPOINT_VALUES = 2**25


class Values(Protocol):
    """`(steps, keys, channels)` numbers, NaN where missing, that can be sliced along time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, steps: slice, /) -> np.ndarray: ...


def chunks(values: Values, start: int, stop: int) -> Iterator[slice]:
    """Runs of steps that are small enough to hold."""
    size = max(CHUNK_VALUES // (values.shape[1] * values.shape[2]), 1)
    return (slice(i, min(i + size, stop)) for i in range(start, stop, size))


def forward_fill(values: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Along the first axis, each NaN takes the last observed value; `before` precedes them all."""
    if not np.isnan(values).any():
        return values
    rows = np.concatenate([before[None], values])
    latest = np.where(np.isnan(rows), 0, np.arange(len(rows), dtype=np.int32)[:, None, None])
    return np.take_along_axis(rows, np.maximum.accumulate(latest), 0)[1:]


def _windows(values: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    if starts.min() >= 0 and starts.max() + length <= len(values):
        return sliding_window_view(values, length, axis=0)[starts]
    steps = starts[:, None] + np.arange(length)
    inside = ((steps >= 0) & (steps < len(values)))[..., None, None]
    return np.moveaxis(np.where(inside, values.take(steps, 0, mode="clip"), np.nan), 1, -1)


class Observations:
    """Values in memory. All windows are views of one array; only those of a batch are copied."""

    def __init__(self, values: Values) -> None:
        self.values = values

    def observed(self, starts: np.ndarray, length: int) -> np.ndarray:
        """`(windows, keys, channels, length)`, NaN where missing and outside the panel's steps."""
        return _windows(self.values[:], starts, length)

    def read(self, starts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The windows as observed, and with each gap filled by the last value before it, however old."""
        return self.observed(starts, length), _windows(self.filled, starts, length)

    def of_keys(self, keys: np.ndarray) -> "Observations":
        return Observations(self.values[:][:, keys])

    def _filled_chunks(self) -> Iterator[tuple[slice, np.ndarray]]:
        before = np.full(self.values.shape[1:], np.nan)
        for steps in chunks(self.values, 0, self.values.shape[0]):
            filled = forward_fill(self.values[steps], before)
            before = filled[-1]
            yield steps, filled

    @cached_property
    def has_gaps(self) -> bool:
        """Whether any value is missing after an observed one, so that filling would change it."""
        missing = np.isnan(self.values[:])
        return bool((missing[1:] > missing[:-1]).any())

    @cached_property
    def filled(self) -> np.ndarray:
        if not self.has_gaps:
            return self.values[:]
        whole = np.empty(self.values.shape)
        for steps, filled in self._filled_chunks():
            whole[steps] = filled
        return whole


class LazyObservations(Observations):
    """Values on disk. To fill a gap, it reads on from the nearest of a bounded number of kept steps."""

    def observed(self, starts: np.ndarray, length: int) -> np.ndarray:
        windows = np.full((len(starts), length, *self.values.shape[1:]), np.nan)
        for window, start in zip(windows, starts, strict=True):
            part = self.values[max(start, 0) : max(start + length, 0)]
            window[max(-start, 0) :][: len(part)] = part
        return np.moveaxis(windows, 1, -1)

    def read(self, starts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        observed = self.observed(starts, length)
        filled = [
            forward_fill(window, self._last_before(max(start, 0)) if np.isnan(window[0]).any() else window[0])
            for start, window in zip(starts, np.moveaxis(observed, -1, 1), strict=True)
        ]
        return observed, np.moveaxis(np.stack(filled), 1, -1)

    def of_keys(self, keys: np.ndarray) -> Observations:
        return LazyObservations(self.values.of_keys(keys))  # type: ignore[attr-defined]

    def _last_before(self, step: int) -> np.ndarray:
        stride, kept = self._checkpoints
        last = kept[step // stride]
        for steps in chunks(self.values, step - step % stride, step):
            last = forward_fill(self.values[steps], last)[-1]
        return last

    @cached_property
    def _checkpoints(self) -> tuple[int, list[np.ndarray]]:
        """A stride, and the last observed values before each multiple of it."""
        stride = int(np.prod(self.values.shape)) // CHECKPOINT_VALUES + 1
        kept = [np.full(self.values.shape[1:], np.nan)]
        for steps, filled in self._filled_chunks():
            kept.extend(filled[(-steps.start - 1) % stride :: stride].copy())
        return stride, kept
