"""From a path to its files, and from files to splits of whole trajectories."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tdtrain.data import Split, Task
from tdtrain.errors import UsageError, note, require_choice

from ..samples.split_names import SplitNames, split_named
from .arrays import LONE, array_source, read_arrays
from .pdebench import pdebench_source
from .source import Source, open_hdf5
from .well import is_well, well_source

HDF5, ARRAYS = (".hdf5", ".h5", ".hdf"), (".npy", ".npz")


class Trajectory(NamedTuple):
    source: Source
    number: int

    def __str__(self) -> str:
        return f"trajectory {self.number} of {self.source}"


class Reader(NamedTuple):
    rank: int | None
    ignore: Sequence[str]
    split_names: SplitNames

    def source(self, data: Any) -> Source:
        """Of one file, or of an array in memory."""
        if isinstance(data, np.ndarray | torch.Tensor):
            array = data.detach().cpu().numpy() if isinstance(data, torch.Tensor) else data
            source = array_source(None, {LONE: array}, self.rank)
        elif not isinstance(data, str | Path):
            raise UsageError(
                f"Trajectories come as a path, an array or a tensor, not a {type(data).__name__}."
            )
        elif not (path := Path(data).expanduser()).is_file() or not is_readable(path):
            raise UsageError(f"{path} is not a file that ends in {', '.join(HDF5 + ARRAYS)}.")
        elif path.suffix.lower() in ARRAYS:
            source = array_source(path, read_arrays(path), self.rank)
        else:
            with open_hdf5(path) as file:
                source = (well_source if is_well(file) else pdebench_source)(path, file)
        return source

    def by_split(self, data: Any, key: str) -> dict[Split, Sequence[Trajectory]]:
        """By the split whose folder they lie in. Without such folders, all are under `train`."""
        if not isinstance(data, str | Path):
            return {"train": every_trajectory([self.source(data)])}
        root = Path(data).expanduser()
        found = Task.data_files(root)
        files = [file for file in found if is_readable(file)]
        if not files:
            raise UsageError(f"{key}={data}: there is no file there that ends in {', '.join(HDF5 + ARRAYS)}.")
        if others := [file for file in found if not is_readable(file)]:
            note(f"{len(others):,} file(s) in {root} are not trajectories, such as {others[0].name}.")
        splits = {file: _split_of(file, root, self.split_names) for file in files}
        if any(splits.values()) and (stray := [file for file in files if not splits[file]]):
            raise UsageError(f"{stray[0]} lies outside the train, valid and test folders. Move it into one.")
        by_split: dict[Split, list[Source]] = {}
        for file, split in splits.items():
            by_split.setdefault(split or "train", []).append(self.source(file))
        return {split: every_trajectory(sources) for split, sources in by_split.items()}

    def narrow(self, sources: Sequence[Source], check: bool) -> None:
        """Check the rank, take out what `ignore` names, and say what else is not read."""
        known = {name for each in sources for name in (*_names(each), *each.unused)}
        for name in self.ignore if check else ():
            require_choice("name in task.ignore", name, sorted(known))
        for each in sources:
            each.constants = [variable for variable in each.constants if variable.name not in self.ignore]
            each.ignored = [variable for variable in each.fields if variable.name in self.ignore]
            each.fields = [variable for variable in each.fields if variable.name not in self.ignore]
            each.parameters = {
                name: values for name, values in each.parameters.items() if name not in self.ignore
            }
            if self.rank not in (None, len(each.shape)):
                raise UsageError(f"{each} has {len(each.shape)} axes, and {self.rank} are needed.")
            if not each.fields:
                raise UsageError(f"{each} has no field that changes in time, so there is nothing to predict.")
        if unused := sorted({name for each in sources for name in each.unused} - set(self.ignore)):
            note(f"Not used, being neither fields nor steady parameters: {', '.join(unused[:12])}.")


def every_trajectory(sources: Sequence[Source]) -> list[Trajectory]:
    return [Trajectory(source, number) for source in sources for number in range(source.count)]


def sources_of(trajectories: Sequence[Trajectory]) -> list[Source]:
    return list({id(each.source): each.source for each in trajectories}.values())


def is_readable(file: Path) -> bool:
    return file.suffix.lower() in HDF5 + ARRAYS


def _split_of(file: Path, root: Path, names: SplitNames) -> Split | None:
    folders = file.relative_to(root).parts[:-1] if root.is_dir() else ()
    return next(filter(None, (split_named(folder, names) for folder in folders)), None)


def _names(source: Source) -> list[str]:
    return [*(each.name for each in source.fields + source.constants), *source.parameters]
