"""From a path to its files, and from files to splits of whole trajectories."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tdtrain.data import Split, Task
from tdtrain.errors import UsageError, note, require_choice

from ..arrays.files import HDF5, open_hdf5
from ..samples.split_names import OTHERS, SplitNames, split_named
from ..values import ValueRules, as_array
from .arrays import LONE, array_source, read_arrays
from .pdebench import pdebench_source
from .source import Source
from .well import is_well, well_source

ARRAYS = (".npy", ".npz")
SURVEYED_VALUES = 2**24


class Trajectory(NamedTuple):
    source: Source
    number: int

    def __str__(self) -> str:
        return f"trajectory {self.number} of {self.source}"


class TrajectoryReader(NamedTuple):
    rank: int | None
    ignore: Sequence[str]
    split_names: SplitNames
    rules: ValueRules

    def source(self, data: Any) -> Source:
        """Of one file, or of an array in memory."""
        if isinstance(data, np.ndarray | torch.Tensor):
            source = array_source(None, {LONE: as_array(data)}, self.rank)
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
        source.rules = self.rules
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
        named = (
            {*self.split_names} - {OTHERS}
            if isinstance(self.split_names, dict) and key == "task.path"
            else set()
        )
        if lacking := named.difference(*(file.parent.parts for file in files)):
            raise UsageError(f"task.split_names has {min(lacking)}, which is no folder of {data}.")
        splits = {file: _split_of(file, root, self.split_names) for file in files}
        if any(splits.values()) and (stray := [file for file in files if not splits[file]]):
            raise UsageError(f"{stray[0]} lies outside the train, valid and test folders. Move it into one.")
        by_split: dict[Split, list[Source]] = {}
        for file, split in splits.items():
            by_split.setdefault(split or "train", []).append(self.source(file))
        return {split: every_trajectory(sources) for split, sources in by_split.items()}

    def narrow(self, sources: Sequence[Source], check: bool) -> None:
        """Take out what `ignore` names, check the rank and the values, and say what else is not read."""
        known = {name for source in sources for name in (*_names(source), *source.unused)}
        for name in self.ignore if check else ():
            require_choice("name in task.ignore", name, sorted(known))
        for source in sources:
            source.constants = [variable for variable in source.constants if variable.name not in self.ignore]
            source.ignored = [variable for variable in source.fields if variable.name in self.ignore]
            source.fields = [variable for variable in source.fields if variable.name not in self.ignore]
            source.parameters = {
                name: values for name, values in source.parameters.items() if name not in self.ignore
            }
            if self.rank not in (None, len(source.shape)):
                raise UsageError(f"{source} has {len(source.shape)} axes, and {self.rank} are needed.")
            if not source.fields:
                raise UsageError(
                    f"{source} has no field that changes in time, so there is nothing to predict."
                )
            source.survey(SURVEYED_VALUES // len(sources))
        if unused := sorted({name for source in sources for name in source.unused} - set(self.ignore)):
            note(f"Not used, being neither fields nor steady parameters: {', '.join(unused[:12])}.")


def every_trajectory(sources: Sequence[Source]) -> list[Trajectory]:
    return [Trajectory(source, number) for source in sources for number in range(source.count)]


def sources_of(trajectories: Sequence[Trajectory]) -> list[Source]:
    return list({id(source): source for source, _ in trajectories}.values())


def is_readable(file: Path) -> bool:
    return file.suffix.lower() in HDF5 + ARRAYS


def _split_of(file: Path, root: Path, names: SplitNames) -> Split | None:
    folders = file.relative_to(root).parts[:-1] if root.is_dir() else ()
    return next(filter(None, (split_named(folder, names) for folder in folders)), None)


def _names(source: Source) -> list[str]:
    return [*(variable.name for variable in source.fields + source.constants), *source.parameters]
