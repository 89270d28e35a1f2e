"""Trajectories as plain arrays: `(N, T, *shape[, C])`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tdtrain.errors import UsageError

from ..arrays.files import ArrayFile
from ..values import require_real
from .axes import AXES, by_coordinates, ways_to_read
from .source import Source, Variable

MOST_CHANNELS = 7  # unless `task.rank` says otherwise, a longer last dimension is an axis
LONE = "u"
CLOCKS = ("t", "time", "times")


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    file = ArrayFile(path, "task.path")
    if isinstance(file.opened, np.ndarray):
        return {LONE: file.opened}
    return {name: file.find(name, "task.path") for name in file.unread()}


def array_source(path: Path | None, arrays: Mapping[str, np.ndarray], rank: int | None) -> Source:
    """The largest array gives the shape. The others are fields, constant fields or parameters by theirs."""
    numeric = {name: array for name, array in arrays.items() if array.dtype.kind in "biufcV"}
    main = max(numeric.values(), key=np.size, default=np.empty(0)).shape
    lengths = {
        "t" if name.lower() in CLOCKS else name: len(array)
        for name, array in numeric.items()
        if (name in AXES or name.lower() in CLOCKS) and _is_coordinate(array)
    }
    order = [True, False] if main and main[-1] <= MOST_CHANNELS else [False, True]
    ways = ways_to_read(main, True, order) + (ways_to_read(main, False, order) if "t" in lengths else [])
    if not (ways := [way for way in ways if rank in (None, len(way.shape))]) or not all(main):
        raise UsageError(
            f"{path or 'The array'} must hold real numbers as (trajectories, frames, *shape[, channels]), "
            f"with 1 to 3 axes in shape, but the largest such array is {main}. task.rank says how many axes "
            "there are."
        )
    found = by_coordinates(f"The array of {main} in {path}", ways, lengths, in_order=False)
    source, count, shape = Source.of(path, found, []), found.count, found.shape
    source.arrays, lead = arrays, (count,) if found.is_stacked else ()
    for name, array in arrays.items():
        if name not in numeric:
            source.unused.append(name)
        elif channels := _channels(array, (*lead, found.length, *shape)):
            source.fields.append(Variable(name, (name,), channels, by_trajectory=found.is_stacked))
        elif lead and (channels := _channels(array, (count, *shape))):
            source.constants.append(Variable(name, (name,), channels))
        elif name.lower() in CLOCKS and array.shape[-1:] == (found.length,):
            source.clocks.append(name)
        elif array.shape in ((), (count,), (count, 1)) and name not in AXES:
            require_real(array.dtype, f"{name} in {path}")
            source.parameters[name] = np.broadcast_to(array.ravel(), count).astype(np.float64)
        elif array.shape == shape and name not in AXES:
            source.constants.append(Variable(name, (name,), by_trajectory=False))
        else:
            source.unused.append(name)
    return source


def _is_coordinate(array: np.ndarray) -> bool:
    return (
        array.ndim == 1 and array.dtype.kind in "iuf" and len({*np.sign(np.diff(array.astype(float)))}) == 1
    )


def _channels(array: np.ndarray, lead: tuple[int, ...]) -> int:
    """0 unless its shape is `lead`, with or without channels."""
    return 1 if array.shape == lead else array.shape[-1] if array.shape[:-1] == lead else 0


def example() -> Source:
    """Smooth patterns that drift and diffuse on a periodic square, each at its own rate. Solved exactly."""
    count, length, size = 40, 16, 16
    rng = np.random.default_rng(0)
    kx, ky = np.fft.fftfreq(size, 1 / size)[:, None], np.fft.rfftfreq(size, 1 / size)
    start = np.fft.rfft2(rng.normal(size=(count, 1, size, size))) * np.exp(-(kx**2 + ky**2) / 16)
    diffusivity = rng.uniform(0.001, 0.008, count)
    rate = -diffusivity[:, None, None, None] * (kx**2 + ky**2) - 0.2j * kx - 0.1j * ky
    frames = np.fft.irfft2(start * np.exp(rate * np.arange(length)[:, None, None]))
    source = array_source(None, {"density": frames.astype(np.float32), "diffusivity": diffusivity}, 2)
    source.periodic = source.axes
    return source
