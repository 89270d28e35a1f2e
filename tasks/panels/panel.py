"""Windows of a panel's values, held in memory or read from disk as they are needed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tdtrain.errors import UsageError, suggestion
from tdtrain.lattice.geometry import TIME, Lattice

from .calendars import Calendar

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


class Observations:
    """Values in memory. All windows are views of one array; only those of a batch are copied."""

    def __init__(self, values: Values) -> None:
        self.values = values

    def observed(self, starts: np.ndarray, length: int) -> np.ndarray:
        """`(windows, keys, channels, length)`, NaN where missing."""
        return sliding_window_view(self.values[:], length, axis=0)[starts]

    def read(self, starts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The windows as observed, and with each gap filled by the last value before it, however old."""
        return self.observed(starts, length), sliding_window_view(self._filled, length, axis=0)[starts]

    def _filled_chunks(self) -> Iterator[tuple[slice, np.ndarray]]:
        before = np.full(self.values.shape[1:], np.nan)
        for steps in chunks(self.values, 0, self.values.shape[0]):
            filled = forward_fill(self.values[steps], before)
            before = filled[-1]
            yield steps, filled

    @cached_property
    def _filled(self) -> np.ndarray:
        whole = np.empty(self.values.shape)
        for steps, filled in self._filled_chunks():
            whole[steps] = filled
        return whole


class LazyObservations(Observations):
    """Values on disk. To fill a gap, it reads on from the nearest of a bounded number of kept steps."""

    def observed(self, starts: np.ndarray, length: int) -> np.ndarray:
        return np.moveaxis(np.stack([self.values[start : start + length] for start in starts]), 1, -1)

    def read(self, starts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        observed = self.observed(starts, length)
        filled = [
            forward_fill(window, self._last_before(start) if np.isnan(window[0]).any() else window[0])
            for start, window in zip(starts, np.moveaxis(observed, -1, 1), strict=True)
        ]
        return observed, np.moveaxis(np.stack(filled), 1, -1)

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


TARGET_AXIS = "target"
VALUES_PER_CELL = 64  # what a small batch of windows holds for each cell, present or not


@dataclass(frozen=True)
class SeriesIndex:
    """Which series exist, and where each lies on the lattice.

    A key is a combination of labels that has data. A series is a key and a target; arrays list them key by
    key, in the lattice's row-major order.
    """

    axes: dict[str, list[Any]]
    targets: list[str]
    covariates: list[str]
    keys: np.ndarray
    """Each key's place among all combinations of labels, ascending."""
    exists: np.ndarray
    """Boolean `(keys, targets)`."""
    units: dict[str, str] = field(default_factory=dict)

    @classmethod
    def restore(cls, facts: dict[str, Any], lattice: Lattice) -> "SeriesIndex":
        mask = lattice.mask.numpy().reshape(-1, len(facts["targets"]))
        keys = np.flatnonzero(mask.any(1))
        return cls(
            dict(facts["axes"]), facts["targets"], facts["covariates"], keys, mask[keys], facts["units"]
        )

    def facts(self) -> dict[str, Any]:
        axes = [[name, labels] for name, labels in self.axes.items()]  # a list: their order matters
        return {"axes": axes, "targets": self.targets, "covariates": self.covariates, "units": self.units}

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(labels) for name, labels in self.axes.items()}

    @property
    def cells(self) -> np.ndarray:
        """Each series' place in the flattened lattice."""
        return (self.keys[:, None] * len(self.targets) + np.arange(len(self.targets))).ravel()

    @property
    def labels(self) -> dict[str, list[Any]]:
        """Every axis of the lattice. Several targets are one more; so is a lone series."""
        if len(self.targets) == 1 and self.axes:
            return self.axes
        return self.axes | {_unused(TARGET_AXIS, self.axes): self.targets}

    def lattice(self, time: bool) -> Lattice:
        shape = [len(labels) for labels in self.labels.values()]
        valid = np.zeros(math.prod(shape), bool)
        valid[self.cells] = self.exists.ravel()
        names = [_unused(name, self.labels) if name == TIME else name for name in self.labels]
        return Lattice(shape, names, None if valid.all() else valid.reshape(shape), time)

    def places(self) -> dict[str, np.ndarray]:
        """For each axis, each series' place along it."""
        shape = [len(labels) for labels in self.labels.values()]
        return dict(zip(self.labels, np.unravel_index(self.cells, shape), strict=True))

    def names(self, series: np.ndarray, most: int = 5) -> str:
        places = self.places()
        shown = [
            " / ".join(str(self.labels[axis][places[axis][i]]) for axis in places) for i in series[:most]
        ]
        return "; ".join(shown) + (f" and {len(series) - most:,} more" if len(series) > most else "")


@dataclass(frozen=True)
class Panel:
    source: str
    index: SeriesIndex
    calendar: Calendar
    observations: Observations
    """Its channels are the targets, then the covariates."""
    dayfirst: bool | None = None
    """The order of day and month in the file's dates, which a few later rows may not reveal."""

    @property
    def values(self) -> Values:
        return self.observations.values

    def summary(self) -> dict[str, str]:
        index, calendar = self.index, self.calendar
        series, cells = index.exists.sum(), math.prod(map(len, index.labels.values()))
        lacking = calendar.length - len(np.unique(calendar.steps))
        gaps = f"{lacking:,} of them missing; {calendar.longest_gap()[1]}" if lacking else "no gaps"
        missing = sum(
            (np.isnan(self.values[steps][..., : len(index.targets)]) & index.exists).sum()
            for steps in chunks(self.values, 0, calendar.length)
        )
        return {
            "data": self.source,
            "axes": " × ".join(f"{name}={len(labels):,}" for name, labels in index.labels.items()),
            "targets": ", ".join(index.targets),
            "covariates": ", ".join(index.covariates),
            "frequency": str(calendar.frequency),
            "time": f"{calendar.length:,} steps, {calendar.span(range(calendar.length))}, {gaps}",
            "occupancy": f"{series:,} series in {cells:,} cells ({series / cells:.1%})",
            "missing": f"{missing / (calendar.length * series):.1%} of the series' values",
        }


def unknown_labels(source: str, axis: str, unknown: list[Any], known: list[Any]) -> UsageError:
    more = f" and {len(unknown) - 5:,} more" if len(unknown) > 5 else ""
    hint = suggestion(unknown[0], map(str, known[:1000])) if isinstance(unknown[0], str) else ""
    return UsageError(
        f"{source} has {axis} {', '.join(map(repr, unknown[:5]))}{more}, which the run was not trained "
        f"on.{hint} Correct or remove that data, or train again with it."
    )


def require_room(source: str, sizes: dict[str, int], calendar: Calendar, per_step: int, limit: int) -> None:
    """Refuse a lattice, or a history of `per_step` values a step, past `limit`. Name the likeliest cause."""
    values = max(math.prod(sizes.values()) * VALUES_PER_CELL, calendar.length * per_step)
    if values <= limit:
        return
    gap, where = calendar.longest_gap()
    cause = "Use fewer series or a coarser task.frequency, or raise the limit."
    if gap > calendar.length / 2:
        cause = f"There is {where}: is one of those dates a mistake?"
    elif sizes:
        axis = max(sizes, key=sizes.__getitem__)
        cause = f"Axis {axis!r} has {sizes[axis]:,} labels: if it is an id, take it out of task.axes. {cause}"
    shape = " × ".join([f"{calendar.length:,} steps", *(f"{name}={size:,}" for name, size in sizes.items())])
    raise UsageError(
        f"{source} makes a lattice of {shape}, too large for memory: it needs {values:,} values at once, "
        f"and the limit is task.max_values={limit}.\n{cause}"
    )


def _unused(name: str, taken: dict[str, Any]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name
