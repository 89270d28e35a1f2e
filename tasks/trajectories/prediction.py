"""Rolling a trained model out from a file's frames, and writing the result in that file's own layout."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdtrain.data.task import Forward
from tdtrain.errors import UsageError, note
from tdtrain.files import replacing
from tdtrain.lattice.geometry import Lattice

from ..arrays.files import HDF5
from ..values import SCALE_TAGS
from .features import Features
from .reading import ARRAYS, every_trajectory
from .rollouts import rolled_out
from .source import Source, Variable

CELLS_AT_ONCE = 2**15
IN_MEMORY = 2**32  # bytes of a rollout that is returned, or saved as .npz


@dataclass(frozen=True)
class Rollout:
    """`steps` frames of each trajectory, the first of which stands for frame `start`."""

    source: Source
    features: Features
    lattice: Lattice
    forward: Forward
    start: int
    steps: int

    def arrays(self) -> dict[str, np.ndarray]:
        """By the name of each dataset."""
        self._require_room(IN_MEMORY, "in memory. Write it to an HDF5 or .npy file")
        with self.source.opened() as store:
            forms = self._forms(store, self.source.fields)
        arrays = {key: np.empty(*form) for key, form in forms.items()}
        self._fill(arrays)
        return arrays

    def write(self, target: Path) -> None:
        assert self.source.path
        suffix = self.source.path.suffix.lower()
        suffixes = (suffix,) if suffix in ARRAYS else HDF5
        if target.suffix.lower() not in suffixes:
            raise UsageError(f"output={target} must end in {suffix}: a rollout has the format of its input.")
        with replacing(target) as partial:
            self._require_room(
                shutil.disk_usage(target.parent).free, f"on the disk of {target.parent}. Free some"
            )
            {".npy": self._write_npy, ".npz": self._write_npz}.get(suffix, self._write_hdf5)(partial)

    def _write_npy(self, path: Path) -> None:
        ((key, (shape, dtype)),) = self._forms(self.source.arrays, self.source.fields).items()
        self._fill({key: (array := np.lib.format.open_memmap(path, "w+", dtype, shape))})
        array.flush()

    def _write_npz(self, path: Path) -> None:
        given = dict(self.source.arrays or {})
        arrays: dict[str, Any] = (
            given | {key: self._times(given[key]) for key in self.source.clocks} | self.arrays()
        )
        for key, (shape, dtype) in self._forms(given, self.source.ignored).items():
            arrays[key] = np.full(shape, np.nan, dtype)
        with path.open("wb") as stream:
            np.savez(stream, **arrays)

    def _write_hdf5(self, path: Path) -> None:
        import h5py

        with h5py.File(self.source.path, "r") as old, h5py.File(path, "w") as new:
            forms = self._forms(old, self.source.fields + self.source.ignored)

            def copy(name: str, item: Any) -> None:
                if isinstance(item, h5py.Group):
                    new.require_group(name)
                elif name in forms:
                    new.create_dataset(name, *forms[name], fillvalue=np.nan)
                elif name in self.source.clocks:
                    new[name] = self._times(item[()])
                elif item.attrs.get("time_varying", False):  # not predicted, so it is unknown
                    dim = int(item.attrs.get("sample_varying", False))
                    shape = (*item.shape[:dim], self.steps, *item.shape[dim + 1 :])
                    new.create_dataset(name, shape, np.float32, fillvalue=np.nan)
                else:
                    old.copy(item, new, name)
                unpacked = SCALE_TAGS if name in forms and self.source.rules.mask_and_scale else ()
                new[name].attrs.update({tag: item.attrs[tag] for tag in item.attrs if tag not in unpacked})
                if name in forms and "dim_varying" in item.attrs:
                    new[name].attrs.update(sample_varying=True, dim_varying=[True] * self.lattice.rank)

            new.attrs.update(old.attrs)
            old.visititems(copy)
            self._fill(new)

    def _forms(self, store: Any, variables: list[Variable]) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and type of each of their datasets. Channels are laid out as they were."""
        source, forms = self.source, {}
        for variable in variables:
            for key in {source.key(key, number) for key in variable.keys for number in range(source.count)}:
                old = store[key]
                lead = (source.count, self.steps) if source.is_stacked else (self.steps,)
                dtype = old.dtype if old.dtype.kind == "f" else np.dtype(source.precision)
                forms[key] = (*lead, *source.shape, *self._channel_shape(variable, old.shape)), dtype
        return forms

    def _channel_shape(self, variable: Variable, old: tuple[int, ...]) -> tuple[int, ...]:
        if variable.varies is None:
            return old[variable.by_trajectory + 1 + self.lattice.rank :]
        is_flat = variable.order == 2 and old[-1] == variable.channels > 1
        return (variable.channels,) if is_flat else (self.lattice.rank,) * variable.order

    def _fill(self, store: Any) -> None:
        source = self.source
        for number, step, frame in self._frames():
            offset = 0
            for variable in source.fields:
                for key in variable.keys:
                    dataset, at = (
                        store[source.key(key, number)],
                        (number, step) if source.is_stacked else (step,),
                    )
                    part = frame[..., offset : (offset := offset + variable.channels // len(variable.keys))]
                    dataset[at] = part.reshape(dataset.shape[len(at) :])

    def _frames(self) -> Iterator[tuple[int, int, np.ndarray]]:
        features, trajectories = self.features, every_trajectory([self.source])
        at_once, exists = max(CELLS_AT_ONCE // self.lattice.n_cells, 1), self.lattice.mask.unsqueeze(-1)
        blown_up: dict[int, int] = {}

        def step(x: Tensor) -> Tensor:
            return features.last_frame(x) + self.forward(x, None)

        for first in range(0, len(trajectories), at_once):
            own = trajectories[first : first + at_once]
            x = torch.stack([features.read(trajectory, self.start, 0, self.lattice)[0] for trajectory in own])
            for lead, frames in enumerate(rolled_out(step, features, x, self.steps)):
                for trajectory, frame in zip(own, frames, strict=True):
                    if not frame.isfinite().all():
                        blown_up.setdefault(trajectory.number, lead + 1)
                    yield trajectory.number, lead, torch.where(exists, frame, torch.nan).numpy()
        if blown_up:
            note(
                f"{len(blown_up):,} rollout(s) blew up, and hold NaN or infinity from step "
                f"{min(blown_up.values())} on."
            )

    def _times(self, times: np.ndarray) -> np.ndarray:
        """They go on from the last frame seen, at the file's own interval."""
        last = times[..., self.start - 1 : self.start]
        interval = (
            (times[..., -1:] - times[..., :1]) / max(times.shape[-1] - 1, 1) if times.shape[-1] > 1 else 1
        )
        return (last + interval * np.arange(1, self.steps + 1)).astype(times.dtype)

    def _require_room(self, room: int, where: str) -> None:
        size = 4 * math.prod((self.source.count, self.steps, *self.source.shape, self.features.n_channels))
        if size > room:
            raise UsageError(
                f"The rollout takes {size / 2**30:,.1f} GiB, too much to hold {where}, or lower task.rollout."
            )
