"""What splitting needs to know of each sample, which is small enough to hold for all."""

import hashlib
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any

import numpy as np

from tdtrain.errors import UsageError

SKETCH = 32  # numbers, whose distances follow those of the inputs
SHORTEST_AXIS, LONGEST_PROFILE = 4, 256
SUMMARISED_TARGETS = 8


@dataclass(frozen=True)
class Catalog:
    """Every field has the samples on its first dimension."""

    digests: np.ndarray
    """Equal for identical inputs."""
    sketches: np.ndarray
    """Close for similar inputs."""
    profiles: list[np.ndarray]
    """For each axis of the input, a number for each slice across it. Overlapping windows share a stretch."""
    classes: np.ndarray
    """A number for each label, the same in any data set. Samples with no class all have 0."""
    targets: np.ndarray
    """A few numbers by which the samples may have been sorted."""
    names: np.ndarray
    """Of their files, or empty."""
    groups: np.ndarray
    """As `task.groups` has them, or empty."""

    @classmethod
    def of(
        cls,
        inputs: Iterable[np.ndarray],
        *,
        digests: Any = None,
        targets: Iterable[np.ndarray] = (),
        names: Sequence[object] = (),
        profiles: list[np.ndarray] | None = None,
    ) -> "Catalog":
        """From chunks of samples, channels last. For `inputs` that are mere likenesses, give `digests`."""
        hashed, sketched, profiled = [], [], []
        for chunk in inputs:
            values = _finite(chunk)
            sketched.append(_sketches(values))
            if digests is None:
                hashed.append(array_digests(chunk))
            if digests is None and profiles is None:
                profiled.append([profile(values, axis) for axis in _long_axes(values)])
        sketches, summaries = np.concatenate(sketched), [*map(_summary, targets)]
        blank = np.full(len(sketches), "")
        return cls(
            np.concatenate(hashed) if digests is None else np.array(digests, np.int64),
            sketches,
            [np.concatenate(parts) for parts in zip(*profiled, strict=True)]
            if profiles is None
            else profiles,
            np.zeros(len(sketches), np.int64),
            np.concatenate(summaries) if summaries else sketches[:, :0],
            np.array([*map(str, names)]) if names else blank,
            blank,
        )

    def __len__(self) -> int:
        return len(self.digests)

    def labelled(self, labels: Any) -> "Catalog":
        if labels is None:
            return self
        kinds, kind_of = np.unique(labels, return_inverse=True)
        return replace(self, classes=np.array([digest(str(kind).encode()) for kind in kinds])[kind_of])

    def grouped(self, values: Any) -> "Catalog":
        if values is None:
            return self
        if (groups := np.asarray(values)).shape not in ((len(self),), (len(self), 1)):
            raise UsageError(
                f"task.groups needs a value for each of {len(self):,} samples, and has shape {groups.shape}."
            )
        return replace(self, groups=np.char.add("group ", groups.ravel().astype(str)))

    def stored_order(self) -> np.ndarray:
        """Files are in the order of their names, in which frame9 comes before frame10."""
        if not self.names[0]:
            return np.arange(len(self))
        padded = [re.sub(r"\d+", lambda number: number[0].zfill(20), name) for name in self.names]
        return np.argsort(padded, kind="stable")

    def take(self, rows: np.ndarray) -> "Catalog":
        taken = {key.name: getattr(self, key.name)[rows] for key in fields(self) if key.name != "profiles"}
        return Catalog(**taken, profiles=[values[rows] for values in self.profiles])


def digest(data: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], signed=True)


def array_digests(chunk: np.ndarray) -> np.ndarray:
    """One for each sample, the same in any type that holds its values."""
    values = chunk.astype(np.float64, order="C")
    values[np.isnan(values)] = np.nan  # NaN has many bit patterns
    return np.array([digest(row.data) for row in values.reshape(len(values), -1)], np.int64)


def profile(values: np.ndarray, axis: int) -> np.ndarray:
    """`(samples, slices)`: a 32-bit hash of each slice across `axis`."""
    slices = np.moveaxis(values.astype(np.float64, copy=False), axis, 1)[:, :LONGEST_PROFILE]
    bits = np.ascontiguousarray(slices).reshape(*slices.shape[:2], -1).view(np.int64)
    return (((bits ^ bits >> 32) @ multipliers(bits.shape[-1])) >> 32).astype(np.int32)


@lru_cache(maxsize=8)
def multipliers(count: int) -> np.ndarray:
    """A product with these, which wraps round, is a hash."""
    return np.random.RandomState(0).randint(2**63, size=count, dtype=np.int64) | 1


def _long_axes(values: np.ndarray) -> list[int]:
    return [axis for axis in range(1, values.ndim) if values.shape[axis] >= SHORTEST_AXIS]


def _sketches(values: np.ndarray) -> np.ndarray:
    """Random sums of cells. No sum mixes channels, so that each can be brought to one scale."""
    cells = values.reshape(len(values), -1, values.shape[-1])[..., :: math.ceil(values.shape[-1] / SKETCH)]
    weights, count = _weights(cells.shape[1]), SKETCH // cells.shape[-1]
    sums = np.concatenate([weights[first::count] @ cells[:, first::count] for first in range(count)], 1)
    return np.pad(sums, [(0, 0), (0, SKETCH - sums.shape[1])])


def _summary(y: np.ndarray) -> np.ndarray:
    """The values for a sample, or the mean and the largest of those for its cells."""
    values = _finite(y[..., :SUMMARISED_TARGETS])
    cells = tuple(range(1, values.ndim - 1))
    return np.concatenate([values.mean(cells), values.max(cells)], 1) if cells else values


def _finite(values: np.ndarray) -> np.ndarray:
    """A copy whose sums stay finite. What is missing is 0."""
    values = values.astype(np.float64).clip(-1e30, 1e30)
    values[np.isnan(values)] = 0
    return values


@lru_cache(maxsize=4)
def _weights(count: int) -> np.ndarray:
    return np.random.RandomState(0).standard_normal(count)  # which no release of NumPy changes
