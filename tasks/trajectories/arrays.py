"""Trajectories as plain arrays: `(N, T, *shape[, C])`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tdtrain.errors import UsageError

from ..arrays.files import ArrayFile
from .pdebench import AXES
from .source import Source, Variable

MOST_CHANNELS = 7  # unless `task.rank` says otherwise, a longer last dimension is an axis
LONE = "u"


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    file = ArrayFile(path, "task.path")
    if isinstance(file.opened, np.ndarray):
        return {LONE: file.opened}
    return {name: file.find(name, "task.path") for name in file.unread()}


def array_source(path: Path | None, arrays: Mapping[str, np.ndarray], rank: int | None) -> Source:
    """The largest array gives the shape. The others are fields, constant fields or parameters by theirs."""
    numeric = {name: array for name, array in arrays.items() if array.dtype.kind in "biuf"}
    main = max(numeric.values(), key=np.size, default=np.empty(0)).shape
    if rank is None:
        rank = len(main) - 2 - (len(main) > 3 and (main[-1] <= MOST_CHANNELS or len(main) == 6))
    if not 1 <= rank <= 3 or len(main) - rank not in (2, 3) or not all(main):
        raise UsageError(
            f"{path or 'The array'} must hold real numbers as (trajectories, frames, *shape[, channels]), "
            f"with 1 to 3 axes in shape, but the largest such array is {main}. task.rank says how many axes "
            "there are."
        )
    count, length, *shape = main[: 2 + rank]
    source = Source(path, count, length, tuple(shape), AXES[:rank], [], arrays=arrays)
    for name, array in arrays.items():
        if name not in numeric:
            source.unused.append(name)
        elif channels := _channels(array, (count, length, *shape)):
            source.fields.append(Variable(name, (name,), channels))
        elif channels := _channels(array, (count, *shape)):
            source.constants.append(Variable(name, (name,), channels))
        elif name.lower() in ("t", "time", "times") and array.shape[-1:] == (length,):
            source.clocks.append(name)
        elif array.shape in ((), (count,), (count, 1)) and name not in AXES:
            source.parameters[name] = np.broadcast_to(array.ravel(), count).astype(np.float64)
        elif array.shape == tuple(shape) and name not in AXES:
            source.constants.append(Variable(name, (name,), by_trajectory=False))
        else:
            source.unused.append(name)
    return source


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
