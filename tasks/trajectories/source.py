"""One file of trajectories, read a few frames at a time."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tdtrain.errors import UsageError
from tdtrain.lattice.slab import Slab

from ..arrays.files import open_hdf5
from ..values import CODE_TAGS, SCALE_TAGS, ValueRules, needs_double
from .axes import AXES, Dimensions


class Variable(NamedTuple):
    """A named quantity, and where a file keeps it."""

    name: str
    keys: tuple[str, ...]
    """Its datasets, whose channels lie side by side. `{}` stands for the trajectory's own group."""
    channels: int = 1
    order: int = 0
    """0 for scalars, 1 for a vector with a component along each axis, and 2 for a tensor."""
    by_trajectory: bool = True
    """Whether the first dimension counts trajectories."""
    varies: tuple[bool, ...] | None = None
    """For each axis, whether values are stored along it. By default, along all."""

    def channel_names(self, axes: tuple[str, ...]) -> list[str]:
        if self.order:
            return [f"{self.name}_{''.join(along)}" for along in itertools.product(axes, repeat=self.order)]
        return [self.name] if self.channels == 1 else [f"{self.name}_{i}" for i in range(self.channels)]


class Window(NamedTuple):
    frames: np.ndarray
    """`(frames, *shape, channels)`."""
    constants: np.ndarray
    """`(*shape, channels)`."""


@dataclass
class Source:
    """Holds no open file, so that each worker and process reads through a handle of its own."""

    path: Path | None
    count: int
    length: int
    """The frames of each trajectory."""
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    fields: list[Variable]
    constants: list[Variable] = field(default_factory=list)
    parameters: dict[str, np.ndarray] = field(default_factory=dict)
    """A number for each trajectory."""
    periodic: tuple[str, ...] | None = None
    """None if the file does not say."""
    groups: list[str] = field(default_factory=list)
    """The group of each trajectory, where each has one."""
    clocks: list[str] = field(default_factory=list)
    """The datasets of times, which lie along their last dimension."""
    unused: list[str] = field(default_factory=list)
    ignored: list[Variable] = field(default_factory=list)
    """Fields that vary in time, and that the user has left out."""
    arrays: Mapping[str, Any] | None = None
    """In place of an HDF5 file."""
    is_stacked: bool = True
    """Whether a dataset of frames holds several trajectories."""
    rules: ValueRules = field(default_factory=ValueRules)
    precision: str = "float32"
    tags: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Those of each dataset that has been read, since HDF5 is slow to look them up."""

    @classmethod
    def of(cls, path: Path | None, found: Dimensions, fields: list[Variable]) -> "Source":
        axes = AXES[: len(found.shape)]
        return cls(path, found.count, found.length, found.shape, axes, fields, is_stacked=found.is_stacked)

    def __str__(self) -> str:
        return str(self.path or "the array")

    def read(self, trajectory: int, start: int, stop: int, slab: Slab | None = None) -> Window:
        slab, span = slab or Slab(self.shape), slice(start, stop)
        with self.opened() as store:
            frames = [self._values(store, variable, trajectory, span, slab) for variable in self.fields]
            constants = [
                self._values(store, variable, trajectory, None, slab)[0] for variable in self.constants
            ]
        nothing = np.empty((*slab.own_shape, 0), self.precision)
        return Window(np.concatenate(frames, -1), np.concatenate([nothing, *constants], -1))

    def survey(self, most_values: int) -> None:
        """Read some trajectories, to refuse an unnamed code and to find the precision that they need."""
        in_frame = math.prod(self.shape) * sum(variable.channels for variable in self.fields)
        frames = min(max(most_values // in_frame, 2), self.length)
        stride = math.ceil(self.count * frames * in_frame / max(most_values, 1))
        self.precision = "float64"
        windows = [
            self.read(number, self.length - frames, self.length) for number in range(0, self.count, stride)
        ]
        fields, constants = map(np.stack, zip(*windows, strict=True))
        for values, kind in ((fields, "field"), (constants, "constant field")):
            self.rules.refuse_codes([values], values.dtype, f"A {kind} of {self}")
        is_double = (
            needs_double(fields) or needs_double(fields, np.diff(fields, axis=1)) or needs_double(constants)
        )
        self.precision = "float64" if is_double else "float32"

    def interval(self) -> float | None:
        """The time from one frame to the next, if the file says."""
        with self.opened() as store:
            times = np.atleast_2d(store[self.clocks[0]][()])[0] if self.clocks else np.empty(0)
        return float((times[-1] - times[0]) / (len(times) - 1)) if len(times) > 1 else None

    def key(self, pattern: str, trajectory: int) -> str:
        return pattern.replace("{}", self.groups[trajectory]) if self.groups else pattern

    @contextmanager
    def opened(self) -> Iterator[Any]:
        if self.arrays is not None:
            yield self.arrays
        else:
            assert self.path
            with open_hdf5(self.path) as file:
                yield file

    def _values(
        self, store: Any, variable: Variable, trajectory: int, frames: slice | None, slab: Slab
    ) -> np.ndarray:
        parts = [self._part(store, variable, key, trajectory, frames, slab) for key in variable.keys]
        values = np.concatenate(parts, -1, dtype=self.precision)
        return np.broadcast_to(values, (len(values), *slab.own_shape, variable.channels))

    def _part(
        self, store: Any, variable: Variable, pattern: str, trajectory: int, frames: slice | None, slab: Slab
    ) -> np.ndarray:
        """`(frames, *shape, channels)` of one dataset, with length 1 along an axis that it lacks."""
        dataset = store[key := self.key(pattern, trajectory)]
        if key not in self.tags:
            attrs = getattr(dataset, "attrs", {})
            self.tags[key] = {tag: attrs[tag] for tag in attrs if tag in CODE_TAGS + SCALE_TAGS}
        index: list[Any] = [*[trajectory] * variable.by_trajectory, *([frames] if frames else [])]
        shape, found = list(self.stored_shape(variable)), dataset.shape[len(index) :]
        if (
            slab.count > 1
            and shape[slab.axis] > 1
            and (dim := _dimension_of(slab.axis, shape, found)) is not None
        ):
            index += [*[slice(None)] * dim, slice(slab.start, slab.stop)]
            shape[slab.axis] = slab.stop - slab.start
        values = self.rules.numbers(dataset[(*index, ...)], f"{variable.name} in {self}", self.tags[key])
        stored = frames.stop - frames.start if frames else 1, *shape, variable.channels // len(variable.keys)
        if values.size != math.prod(stored):
            raise UsageError(
                f"{variable.name} of trajectory {trajectory} in {self} does not have {self.length} frames "
                f"on {self.shape}, as the rest of the file has."
            )
        values = values.reshape(stored)
        return slab.cut(values, 1) if shape[slab.axis] > slab.stop - slab.start else values

    def stored_shape(self, variable: Variable) -> tuple[int, ...]:
        varies = variable.varies or (True,) * len(self.shape)
        return tuple(length if own else 1 for length, own in zip(self.shape, varies, strict=True))


def _dimension_of(axis: int, shape: Sequence[int], stored: Sequence[int]) -> int | None:
    """A dataset may lack dimensions of length 1, or have more of them. None if it is laid out otherwise."""
    for dim, length in enumerate(stored):
        if length == shape[axis] and math.prod(stored[:dim]) == math.prod(shape[:axis]):
            return dim
    return None


def texts(values: Any) -> list[str]:
    """An attribute's names. HDF5 keeps them as bytes or as text, and one name may stand alone."""
    return [name.decode() if isinstance(name, bytes) else str(name) for name in np.atleast_1d(values)]


def numbers(attributes: Mapping[str, Any], count: int) -> dict[str, np.ndarray]:
    """Those attributes that are a single number, repeated for each trajectory."""
    values = {name: np.asarray(value) for name, value in attributes.items()}
    return {
        name: np.full(count, value.item(), np.float64)
        for name, value in values.items()
        if value.size == 1 and value.dtype.kind in "biuf"
    }
