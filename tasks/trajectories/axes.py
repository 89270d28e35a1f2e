"""Which dimensions of a dataset are its trajectories, frames, axes and channels, by its coordinates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tdtrain.errors import UsageError

AXES = ("x", "y", "z")


@dataclass(frozen=True)
class Dimensions:
    """One way to read a dataset's shape."""

    count: int
    length: int
    shape: tuple[int, ...]
    is_stacked: bool
    """Whether its first dimension counts trajectories. Otherwise it holds one."""


def ways_to_read(stored: tuple[int, ...], is_stacked: bool, channels: Sequence[bool]) -> list[Dimensions]:
    """With or without a last dimension of `channels`, in that order, as far as 1 to 3 axes remain."""
    lengths = stored if is_stacked else (1, *stored)
    shapes = (lengths[2 : -1 if has_channels else None] for has_channels in channels)
    return [Dimensions(lengths[0], lengths[1], shape, is_stacked) for shape in shapes if 1 <= len(shape) <= 3]


def by_coordinates(
    what: str, ways: Sequence[Dimensions], coordinates: Mapping[str, int], *, in_order: bool = True
) -> Dimensions:
    """The first of `ways` that agrees with the lengths of the `coordinates` x, y, z and t that are given."""
    space = {AXES.index(name): length for name, length in coordinates.items() if name in AXES and length > 1}
    times = coordinates.get("t")

    def has_the_cells(shape: tuple[int, ...]) -> bool:
        if 1 < len(space) < len(shape):  # a file that has two coordinates has them all
            return False
        if in_order:
            return all(shape[axis : axis + 1] == (length,) for axis, length in space.items())
        return all(shape.count(length) >= [*space.values()].count(length) for length in space.values())

    fitting = [way for way in ways if has_the_cells(way.shape)]
    if times is not None:
        # PDEBench keeps one time more than it has frames, and users cut frames off without the times.
        exact = [way for way in fitting if times - way.length in (0, 1)]
        usual = [way for way in fitting if way.is_stacked == ways[0].is_stacked]
        fitting = exact or [way for way in usual if way.length < times and times - way.count not in (0, 1)]
    if not fitting:
        lengths = ", ".join(f"{length} of {name}" for name, length in coordinates.items())
        raise UsageError(
            f"{what} does not agree with the file's own coordinates, which have {lengths}. Its dimensions "
            "must be (trajectories, frames, *axes[, channels]). Reorder them, or mend the coordinates."
        )
    return fitting[0]
