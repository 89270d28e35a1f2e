"""The digests that earlier releases took of data and objects. They cannot be turned into today's."""

import hashlib
import random
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from tdtrain.compose import Composition
from tdtrain.config.keys import flatten, is_object, is_placeholder, plain
from tdtrain.lattice.layout import Layout, RaggedIndex
from tdtrain.models.lattice_model import LatticeModel
from tdtrain.runs.file_digests import files_digest

HASHED_BYTES, HASHED_SAMPLES = 2**30, 64
EARLIER = "earlier_digests"
"""In a record: for each key whose digest is an earlier release's, the class of its object, if any."""


def earlier_keys(record: dict[str, Any], config: dict[str, Any]) -> dict[str, str | None]:
    values = flatten(config)
    return {key: _class_name(values.get(key)) for key in record.get("digests", ())}


def matches(record: dict[str, Any], key: str, value: Any) -> bool:
    """Whether the run's digest at `key` is an earlier release's, of this value."""
    if key not in record.get(EARLIER, ()) or record[EARLIER][key] != _class_name(plain(value)):
        return False
    with suppress(Exception):  # they could not read every object
        if is_object(value):
            return bool(record["digests"][key] == _object_digest(value))
        return record["digests"][key] in _file_digests(Path(value).expanduser())
    return False


def _class_name(value: Any) -> str | None:
    """The digests left it out."""
    return str(value).rpartition(".")[2].removesuffix(">") if is_placeholder(value) else None


def _file_digests(path: Path) -> Iterator[str]:
    """For each way in which a task chose the files at a path."""

    def files(path: Path, arrays_alone: bool) -> list[Path]:
        if not path.is_dir():
            return [path] if path.is_file() else []
        arrays = sorted(path.glob("*.npy")) if arrays_alone else []
        if arrays or (path / "run.json").exists():
            return arrays
        children = (child for child in sorted(path.iterdir()) if not child.name.startswith("."))
        return [file for child in children for file in files(child, arrays_alone)]

    for arrays_alone in (True, False):
        yield files_digest(path, files(path, arrays_alone))


def _object_digest(value: Any) -> str:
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
        for name, part in _named_modules(value, "", set()):
            constants = [getattr(part, key, None) for key in getattr(part, "__constants__", ())]
            if not isinstance(part, nn.modules.lazy.LazyModuleMixin):
                shapes = [tuple(entry.shape) for entry in part.parameters(recurse=False)]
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
        for entry in value:
            yield from _contents(entry, True)
    elif isinstance(value, int | float | str):
        yield value
    elif hasattr(value, "__getitem__") and hasattr(value, "__len__") and not is_sample:
        yield len(value)
        for index in sorted({i * len(value) // HASHED_SAMPLES for i in range(HASHED_SAMPLES)})[: len(value)]:
            yield from _contents(_seeded_item(value, index), True)


def _named_modules(module: nn.Module, name: str, seen: set[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """With the layouts of a fixed mask where those releases kept them."""
    seen.add(module)
    yield name, module
    children: dict[str, Any] = dict(module.named_children())
    if isinstance(module, Composition):
        children = {"layout": module.layouts[0]} | children | {"tables": None}
    if isinstance(module, LatticeModel) and not module.tokens.is_dense:
        children = {"patches": None, "layout": Layout(module.tokens.mask)} | children
    for key, child in children.items():
        if child is not None and child not in seen and not isinstance(child, RaggedIndex):
            yield from _named_modules(child, f"{name}.{key}" if name else key, seen)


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
