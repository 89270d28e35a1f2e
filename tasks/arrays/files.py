"""Reading `.npz`, `.npy` and HDF5 files."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from tdtrain.errors import UsageError

from ..values import CODE_TAGS, SCALE_TAGS, ValueRules

HDF5 = (".hdf5", ".h5", ".hdf")


class ArrayFile:
    """Named arrays: an `.npz`, an HDF5 file, a folder of `.npy` files, or one `.npy`.

    What lies plainly on disk is memory-mapped.
    """

    def __init__(self, path: str | Path, key: str, rules: ValueRules | None = None) -> None:
        self.path = Path(path).expanduser()
        if not self.path.exists():
            raise UsageError(f"{key}={path}: there is no such file.")
        self.files = {file.stem: file for file in sorted(self.path.glob("*.npy"))}
        self.read: set[str] = set()
        self.opened: Any = None
        if self.path.is_file():
            is_hdf5 = self.path.suffix.lower() in HDF5
            self.opened = Hdf5Arrays(self.path, rules or ValueRules()) if is_hdf5 else self._load(self.path)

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
        name = getattr(self.opened, "aliases", {}).get(name, name)
        matches = [name] if name in names else [own for own in names if own.lower() == name.lower()]
        if len(matches) != 1:
            return None
        self.read.add(matches[0])
        if self.opened is None:
            return self._load(self.files[matches[0]])
        try:
            return np.asarray(self.opened[matches[0]])
        except UsageError:
            raise
        except MemoryError:
            raise UsageError(
                f"{name!r} in {self.path} does not fit in memory. Save each array as an .npy file, and give "
                "their folder: those are read as needed."
            ) from None
        except (ValueError, BadZipFile, EOFError, zlib.error) as error:
            raise UsageError(
                f"Cannot read {name!r} in {self.path}: {error}. Save it as plain numbers."
            ) from None

    def inputs(self, name: str) -> np.ndarray:
        return self.opened if isinstance(self.opened, np.ndarray) else self.find(name, "task.x")

    def unread(self) -> list[str]:
        return [name for name in self._names() if name not in self.read]

    def _names(self) -> list[str]:
        return list(self.files if self.opened is None else getattr(self.opened, "files", []))

    def _load(self, path: Path) -> np.ndarray:
        try:
            return np.load(path, mmap_mode="r", allow_pickle=False)
        except (ValueError, BadZipFile, EOFError):
            raise UsageError(
                f"{path} is not a whole .npz or .npy file of plain numbers, as np.savez writes."
            ) from None


class Hdf5Arrays:
    """An HDF5 file's datasets by their paths, as an `.npz` has its arrays."""

    def __init__(self, path: Path, rules: ValueRules) -> None:
        self.path, self.rules, shapes = path, rules, dict[str, Any]()
        with open_hdf5(path) as file:
            file.visititems(lambda name, item: shapes.update({name: getattr(item, "shape", None)}))
        self.files = [name for name, shape in shapes.items() if shape and not name.endswith("-coordinate")]
        # PDEBench keeps Darcy flow's permeability as nu, and its pressure as a trajectory of one frame.
        count, *cells = shapes.get("nu") or (0,)
        self.aliases = {"x": "nu", "y": "tensor"} if shapes.get("tensor") == (count, 1, *cells) else {}

    def __getitem__(self, name: str) -> np.ndarray:
        with open_hdf5(self.path) as file:
            dataset = file[name]
            if dataset.dtype.kind in "OS":
                return dataset.asstr()[()].astype(str)
            if any(tag in dataset.attrs for tag in CODE_TAGS + SCALE_TAGS):
                values = self.rules.numbers(dataset, f"{name} in {self.path}")
            elif (offset := dataset.id.get_offset()) and dataset.dtype.kind in "iuf":
                values = np.memmap(self.path, dataset.dtype, "r", offset, dataset.shape)
            else:
                values = dataset[()]
        return values[:, 0] if name == self.aliases.get("y") else values


@contextmanager
def open_hdf5(path: Path) -> Iterator[Any]:
    try:
        import h5py
    except ImportError:
        raise UsageError(f"ArrayReader {path} needs h5py: pip install 'tdtrain[hdf5]'.") from None
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, KeyError) as error:
        raise UsageError(f"Cannot read {path}, which may be cut short or lack a part: {error}") from None


def portable(value: Any) -> Any:
    """`value`, or if it is a view of a memory-mapped file, a stand-in that is unpickled as that view."""
    root = value
    while isinstance(root, np.ndarray) and isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or root.filename is None or root.mode == "c":
        return value
    offset = root.offset + value.ctypes.data - root.ctypes.data
    return _MappedView(str(root.filename), value.shape, value.dtype, offset, value.strides)


class _MappedView:
    def __init__(self, *place: Any) -> None:
        self.place = place

    def __reduce__(self) -> tuple[Any, ...]:
        return _map, self.place


def _map(file: str, shape: tuple[int, ...], dtype: np.dtype, offset: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(file, mode="r"), offset, strides)
