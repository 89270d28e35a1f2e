"""Writing files so that a kill or a full disk never leaves half of one."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tdtrain.errors import UsageError

if TYPE_CHECKING:
    import pandas as pd

_FORMULA = re.compile(r"(?![+-][\d.,]*([eE][+-]?\d+)?%?\Z)\s*[=+\-@]")  # but for a number, or a lone sign


def is_output_folder(path: Path) -> bool:
    """Whether it holds a run or a comparison, which is never data, even if it lies among the data."""
    return (path / ".lock").exists() or ((path / "run.json").exists() and (path / "task.npz").exists())


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tdtrain" / name


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a sibling path to write to; once that is on disk, it takes the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def output_file(path: Path, kept: Iterable[Path] = (), overwrite: bool = False) -> Iterator[None]:
    """Guard the writing of a user's output, which must not replace one of `kept` or a file of the user's.

    To know its own outputs again, tdtrain notes the digest of each in the user's cache folder.
    """
    receipt = cache_folder("outputs") / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    if path.is_dir():
        raise UsageError(f"output={path} is a folder. Name a file.")
    if any(
        path.resolve() == other.resolve() or (path.exists() and other.exists() and path.samefile(other))
        for other in kept
    ):
        raise UsageError(f"output={path} would overwrite an input or a part of the run. Choose another name.")
    taken = path.exists() and (path.stat().st_size or not path.is_file())
    if taken and not (
        path.is_file() and (overwrite or (receipt.exists() and receipt.read_text() == _digest(path)))
    ):
        raise UsageError(
            f"output={path} exists, and is not as tdtrain wrote it. Choose another, or add overwrite=true."
        )
    yield
    with suppress(OSError):  # without a receipt, the next command asks before it overwrites
        write_text(receipt, _digest(path))


def write_folder(
    folder: Path, writers: Mapping[str, Callable[[Path], None]], kept: Iterable[Path], overwrite: bool
) -> None:
    """Guard each file as `output_file` does, and refuse before any is written."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"output={folder} is a file. Name a folder.")
    inputs = {other.resolve() for other in kept}
    with ExitStack() as unwritten:
        guards = {name: unwritten.enter_context(ExitStack()) for name in writers}
        for name, guard in guards.items():
            guard.enter_context(output_file(folder / name, inputs & {(folder / name).resolve()}, overwrite))
        for name, write in writers.items():
            with guards[name]:
                write(folder / name)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, data: Any) -> None:
    """Strict JSON: a number that is not finite is written as null."""
    write_text(path, json.dumps(_finite(data), indent=2, ensure_ascii=False) + "\n")


def _finite(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data


def write_csv(path: Path, table: "pd.DataFrame") -> None:
    """A table for a spreadsheet, in which text that looks like a formula stays text."""
    table = table.set_axis(_as_text(table.columns), axis=1)
    for place, (_, column) in enumerate(list(table.items())):
        if column.dtype.kind in "OU":
            table.isetitem(place, _as_text(column))
    with replacing(path) as partial:
        table.to_csv(partial, index=False)


def _as_text(cells: "pd.Index | pd.Series") -> Any:
    guarded = cells.to_numpy(object, copy=True)
    for i, cell in enumerate(guarded):
        if isinstance(cell, str) and _FORMULA.match(cell):
            guarded[i] = f"'{cell}"
    return guarded
