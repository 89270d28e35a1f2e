"""Data and code known by their contents, so that moving them is no change and editing them is one."""

import hashlib
import random
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from tdtrain.config.build import task_class
from tdtrain.config.keys import TARGET, flatten, is_object, plain
from tdtrain.config.schema import Config
from tdtrain.config.targets import FileTarget, is_target
from tdtrain.data.task import Task

HASHED_BYTES = 2**30  # past this, files are known by their names and sizes, and objects by their shapes
HASHED_SAMPLES = 64  # of a Dataset
SECTIONS = ("model", "mixer", "task", "loss", "optim", "scheduler")


def config_digests(config: Config) -> dict[str, str]:
    """A digest for each key that names a file or holds an object."""
    digests, values = {}, config.values()
    for key, value in flatten({name: values[name] for name in SECTIONS}).items():
        if file := FileTarget.parse(value):
            digests[key] = f"{hashlib.sha256(file.source()).hexdigest()}:{file.name}"
        elif is_object(value):
            digests[key] = object_digest(value)
        elif key.startswith("task.") and (digest := data_digest(config.task.spec, key, value)):
            digests[key] = digest
    return digests


def data_digest(task: Any, key: str, value: Any) -> str | None:
    """Of the files that a key names. Any key of a user's own task may name some."""
    own = is_target(task) or key.count(".") > 1
    if not (own or key.endswith("path")) or key in ("task.name", f"task.{TARGET}"):
        return None
    if isinstance(value, list):
        return "+".join(filter(None, (data_digest(task, key, each) for each in value))) or None
    if not isinstance(value, str) or value in ("", "/") or len(value.encode()) > 4000 or "\0" in value:
        return None
    path = Path(value).expanduser()
    try:
        files = getattr(task_class(task), "data_files", Task.data_files)(path) or Task.data_files(path)
        return _files_digest(path, files) if files else None
    except OSError:  # too long for a name, say: no file after all. The task reports a real one
        return None


def difference(record: dict[str, Any], key: str, value: Any, digest: str) -> str | None:
    """Why `value`, which has this digest, is not what the run had at `key`. None if it is."""
    known = record["digests"][key]
    is_first = record.get("first_format") == 1 and key.endswith("path")
    if known == digest or (is_first and known == format_1_digest(Path(str(value)))):
        return None
    return f"{key}: the contents of {plain(value)} are not those that it was trained with"


def format_1_digest(path: Path) -> str:
    """Format 1 took a folder with any .npy file in it for those files alone."""

    def files(path: Path) -> list[Path]:
        if not path.is_dir():
            return [path] * path.is_file()
        arrays = sorted(path.glob("*.npy"))
        if arrays or (path / "run.json").exists():
            return arrays
        return [file for child in sorted(path.iterdir()) if child.name[0] != "." for file in files(child)]

    return _files_digest(path, files(path))


def _files_digest(path: Path, files: list[Path]) -> str:
    digest, room = hashlib.sha256(), HASHED_BYTES
    for file in files:
        name = file.relative_to(path).as_posix() if path.is_dir() else ""
        digest.update(repr((name, file.stat().st_size)).encode())
        if room > 0:
            with file.open("rb") as stream:
                while room > 0 and (block := stream.read(2**20)):
                    digest.update(block)
                    room -= len(block)
    return digest.hexdigest()


def object_digest(value: Any) -> str:
    """A Dataset that gives other samples at each reading is known by its length alone."""
    first = _hashed(_contents(value))
    is_dataset = hasattr(value, "__getitem__") and not hasattr(value, "shape") and not hasattr(value, "sizes")
    return f"{len(value)} samples" if is_dataset and first != _hashed(_contents(value)) else first


def _hashed(pieces: Iterable[Any]) -> str:
    digest, room = hashlib.sha256(), HASHED_BYTES
    for piece in pieces:
        data = piece.tobytes() if isinstance(piece, np.ndarray) else repr(piece).encode()
        digest.update(data)
        if (room := room - len(data)) <= 0:
            break
    return digest.hexdigest()


def _contents(value: Any, is_sample: bool = False) -> Iterator[Any]:
    package = type(value).__module__.partition(".")[0]
    if isinstance(value, nn.Module):  # not its weights, which training changes
        for name, part in value.named_modules():
            constants = [getattr(part, key, None) for key in getattr(part, "__constants__", ())]
            if not isinstance(part, nn.modules.lazy.LazyModuleMixin):
                shapes = [tuple(each.shape) for each in part.parameters(recurse=False)]
                yield re.sub("0x[0-9a-f]+", "", repr((name, part.extra_repr(), constants, shapes)))
    elif isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        yield from _contents((value.float() if value.dtype == torch.bfloat16 else value).numpy())
    elif package == "pandas":
        from pandas.util import hash_pandas_object

        yield list(getattr(value, "columns", ()))
        yield hash_pandas_object(value, categorize=False).to_numpy()
    elif package == "xarray":
        dataset = value if hasattr(value, "data_vars") else value.to_dataset(name=value.name or "values")
        for name, variable in dataset.variables.items():
            yield name, variable.dims
            yield from _pieces(variable)
    elif isinstance(value, np.ndarray | np.generic):
        yield from _pieces(value)
    elif is_sample and isinstance(value, tuple | list):
        for each in value:
            yield from _contents(each, True)
    elif isinstance(value, int | float | str):
        yield value
    elif hasattr(value, "__getitem__") and hasattr(value, "__len__") and not is_sample:
        yield len(value)
        for index in sorted({i * len(value) // HASHED_SAMPLES for i in range(HASHED_SAMPLES)})[: len(value)]:
            yield from _contents(_seeded_item(value, index), True)


def _pieces(array: Any) -> Iterator[Any]:
    """A few rows at a time, since it may lie on disk."""
    yield array.shape, str(array.dtype)
    rows = max(2**22 * len(array) // max(array.size, 1), 1) if array.ndim else 1
    for piece in (array[i : i + rows] for i in range(0, len(array), rows)) if array.ndim else [array]:
        values = np.asarray(piece)
        yield values.astype(str) if values.dtype.hasobject else values


def _seeded_item(dataset: Any, index: int) -> Any:
    states = np.random.get_state(), random.getstate()
    with torch.random.fork_rng(devices=[]):
        for seed in (torch.default_generator.manual_seed, np.random.seed, random.seed):
            seed(index)
        try:
            return dataset[index]
        finally:
            np.random.set_state(states[0])
            random.setstate(states[1])
