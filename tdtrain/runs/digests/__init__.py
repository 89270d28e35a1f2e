"""Data and code known by their contents, so that moving them is no change and editing them is one."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tdtrain.config.build import task_class
from tdtrain.config.keys import TARGET, flatten, is_object, plain
from tdtrain.config.schema import Config
from tdtrain.config.targets import FileTarget, is_target, locate, targets_in
from tdtrain.data.task import Task
from tdtrain.errors import UsageError
from tdtrain.runs.digests.code import is_library
from tdtrain.runs.digests.objects import Walk
from tdtrain.runs.digests.samples import is_dataset, samples_digest
from tdtrain.runs.file_digests import files_digest
from tdtrain.runs.migrate import digests as earlier

SECTIONS = ("model", "mixer", "task", "module", "datamodule", "loss", "optim", "scheduler")
CODE_KEYS = ("model.name", "model.composition", "model.mixers", "mixer.name", "task.name")
UNKNOWN = "unknown: "  # begins the digest of what cannot be compared


def config_digests(config: Config) -> dict[str, str]:
    with using(config) as digests:
        return digests


@contextmanager
def using(config: Config) -> Iterator[dict[str, str]]:
    """Yields a digest for each key that names a file or the user's own code, or holds an object.

    What is done to those objects meanwhile, such as training them, does not make them other objects.
    """
    digests, values = {}, config.values()
    with ExitStack() as stack:
        for key, value in flatten({name: values.get(name) for name in SECTIONS}).items():
            if file := FileTarget.parse(value):
                digests[key] = f"{hashlib.sha256(file.source()).hexdigest()}:{file.name}"
            elif (held := value if is_object(value) else _with_own_code(key, value)) is not None:
                digests[key] = stack.enter_context(_using_object(held))
            elif digest := data_digest(config.task.spec, key, value):
                digests[key] = digest
        yield digests


def object_digest(value: Any) -> str:
    with _using_object(value) as digest:
        return digest


def data_digest(task: Any, key: str, value: Any) -> str | None:
    """Of the files that a key names. Any key of a user's own task or DataModule may name some."""
    section, _, name = key.partition(".")
    is_own = section == "datamodule" or is_target(task) or "." in name
    if (
        section not in ("task", "datamodule")
        or name in ("name", TARGET)
        or not (is_own or key.endswith("path"))
    ):
        return None
    if isinstance(value, list):
        return "+".join(filter(None, (data_digest(task, key, entry) for entry in value))) or None
    if not isinstance(value, str) or value in ("", "/") or len(value.encode()) > 4000 or "\0" in value:
        return None
    path, reader = Path(value).expanduser(), task_class(task) if section == "task" else Task
    try:
        files = getattr(reader, "data_files", Task.data_files)(path) or Task.data_files(path)
        return files_digest(path, files) if files else None
    except OSError:  # too long for a name, say: no file after all. The task reports a real one
        return None


def difference(record: dict[str, Any], key: str, value: Any, digest: str) -> str | None:
    """Why `value`, which has this digest, is not known to be what the run had at `key`. None if it is."""
    known, name = record["digests"][key], key.removesuffix(f".{TARGET}")
    if (known == digest and not known.startswith(UNKNOWN)) or earlier.matches(record, key, value):
        return None
    for reason in (digest, known):
        if reason.startswith(UNKNOWN):
            return f"{name} cannot be compared with the run's, as it holds a {reason.removeprefix(UNKNOWN)}"
    return f"{name}: the contents of {plain(value)} are not those that it was trained with"


@contextmanager
def _using_object(value: Any) -> Iterator[str]:
    walk = Walk(value)
    try:
        # Its samples show what a Dataset reads from disk, or through a part that is opaque.
        samples = samples_digest(value, every_one=bool(walk.opaque)) if is_dataset(value) else None
        yield UNKNOWN + walk.opaque[0] if walk.opaque and not samples else walk.digest + (samples or "")
    finally:
        walk.accept_changes()


def _with_own_code(key: str, value: Any) -> Any:
    """The value with the classes and functions that it names, if any are the user's. Otherwise None."""
    names = targets_in(value)
    if key.endswith(TARGET) or key.startswith(CODE_KEYS):
        names += [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]
    found = []
    for name in filter(is_target, names):
        with suppress(UsageError):  # building it will say so
            found.append(locate(name))
    if all(is_library(getattr(code, "__module__", None) or "builtins") for code in found):
        return None
    return found[0] if isinstance(value, str) else [value, *found]
