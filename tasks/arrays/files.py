"""Reading `.npz` and `.npy` files, and telling a lattice from its channels."""

from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from tdtrain.errors import UsageError

MAX_GUESSED_CHANNELS = 4
PRESENT = "present"


class ArrayFile:
    """Named arrays: an `.npz`, a folder of `.npy` files, or one `.npy`. The last two are memory-mapped."""

    def __init__(self, path: str | Path, key: str) -> None:
        self.path = Path(path).expanduser()
        if not self.path.exists():
            raise UsageError(f"{key}={path}: there is no such file.")
        self.files = {file.stem: file for file in sorted(self.path.glob("*.npy"))}
        self.opened = None if self.path.is_dir() else self._load(self.path)

    def find(self, name: str, key: str) -> np.ndarray:
        found = self.get(name)
        if found is not None:
            return found
        if isinstance(self.opened, np.ndarray):
            raise UsageError(
                f"{self.path} is a single array. Give the folder that holds x.npy and y.npy instead."
            )
        has = ", ".join(self._names()) or "none"
        raise UsageError(f"{self.path} has no array {name!r}. It has: {has}. Name the right one with {key}=.")

    def get(self, name: str) -> np.ndarray | None:
        """Letter case matters only if it tells two arrays apart."""
        names = self._names()
        matches = [name] if name in names else [each for each in names if each.lower() == name.lower()]
        if len(matches) != 1:
            return None
        if self.opened is None:
            return self._load(self.files[matches[0]])
        try:
            return self.opened[matches[0]]
        except (ValueError, BadZipFile) as error:
            raise UsageError(
                f"Cannot read {name!r} in {self.path}: {error}. Save it as plain numbers."
            ) from None

    def inputs(self, name: str) -> np.ndarray:
        return self.opened if isinstance(self.opened, np.ndarray) else self.find(name, "task.x")

    def _names(self) -> list[str]:
        return list(self.files if self.opened is None else getattr(self.opened, "files", []))

    def _load(self, path: Path) -> np.ndarray:
        try:
            return np.load(path, mmap_mode="r", allow_pickle=False)
        except (ValueError, BadZipFile, EOFError):
            raise UsageError(
                f"{path} is not a whole .npz or .npy file of plain numbers, as np.savez writes."
            ) from None


class Samples(NamedTuple):
    """`x` is `(N, *cells, C)`. `y` is as stored. `present` is `(N, *cells)`."""

    source: Path
    x: np.ndarray
    y: np.ndarray | None
    present: np.ndarray | None

    @classmethod
    def read(cls, file: ArrayFile, x: np.ndarray, y: np.ndarray | None, rank: int) -> "Samples":
        if x.dtype.kind not in "biuf":
            raise UsageError(f"x in {file.path} holds {x.dtype}, and must hold real numbers.")
        if not x.size or rank < 1 or x.ndim - 1 not in (rank, rank + 1):
            raise UsageError(
                f"x in {file.path} has shape {x.shape}, not (samples, {max(rank, 1)} axes[, channels])."
            )
        if y is not None and y.shape[:1] != x.shape[:1]:
            raise UsageError(
                f"In {file.path}, x has shape {x.shape} and y has {y.shape}: their samples differ in number."
            )
        x = x[..., None] if x.ndim == rank + 1 else x
        present = file.get(PRESENT)
        if present is not None and (
            present.shape not in (x.shape[:-1], x.shape[1:-1]) or present.dtype.kind not in "biu"
        ):
            raise UsageError(
                f"{PRESENT} in {file.path} must be boolean with shape {x.shape[:-1]} or {x.shape[1:-1]}."
            )
        if present is not None and not present.any():
            raise UsageError(f"{PRESENT} in {file.path} is an empty mask: no cell exists.")
        return cls(file.path, x, y, None if present is None else np.broadcast_to(present, x.shape[:-1]))

    def is_per_cell(self) -> bool:
        assert self.y is not None
        cells = self.x.shape[:-1]
        if cells in (self.y.shape, self.y.shape[:-1]):
            return True
        if self.y.ndim > 2:
            raise UsageError(
                f"In {self.source}, x lies on {cells[1:]} and y has shape {self.y.shape}. y needs values "
                "for each sample or cell, with channels last. If the axes are miscounted, set task.rank."
            )
        return False


def guess_rank(x: np.ndarray, y: np.ndarray) -> int:
    """The number of axes between the samples and the channels. A short last axis is taken for channels."""
    if y.ndim > 1 and y.shape != x.shape:
        if y.shape == x.shape[:-1] or (y.ndim > 2 and y.shape[:-1] == x.shape[:-1]):
            return x.ndim - 2
        if y.shape[:-1] == x.shape:
            return x.ndim - 1
    return x.ndim - 1 - (x.ndim > 2 and x.shape[-1] <= MAX_GUESSED_CHANNELS)
