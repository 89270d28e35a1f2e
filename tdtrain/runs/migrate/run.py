"""A run folder's record, config and description."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from tdtrain.data.description import Description
from tdtrain.files import write_bytes
from tdtrain.runs.migrate import FORMAT, architecture, config, digests


def upgraded_record(record: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
    """All but its description, which is upgraded with the config."""
    kept = {key: value for key, value in record.items() if key != "first_format"}
    if "architecture" in record:  # a refit's has none
        kept["architecture"] = architecture.upgraded(record["architecture"])
    return kept | {"format": FORMAT, "module": None, digests.EARLIER: digests.earlier_keys(record, keys)}


def upgraded_settings(
    record: dict[str, Any], keys: dict[str, Any], description: Description
) -> tuple[dict[str, Any], Description]:
    """The config and the description, together because a task may move a fact from one to the other."""
    keys = config.upgraded(keys, record["format"])
    options = dict(keys["task"])
    if name := options.pop("name", None):
        upgrade = import_module("tdtrain.tasks.migrate").upgrade
        options, description = upgrade(name, _began_as(record), options, description)
        keys = keys | {"task": {"name": name} | options}
    return keys, description


def original(file: Path) -> Path:
    """Where a file of an old folder is to be read, even if a kill cut `rewriting` short."""
    return _copy_of(file) if _copy_of(file).exists() else file


@contextmanager
def rewriting(*files: Path) -> Iterator[None]:
    """Keeps copies of an old folder's files while they are replaced. Its record must be replaced last."""
    for file in files:
        if not _copy_of(file).exists():
            write_bytes(_copy_of(file), file.read_bytes())
    yield
    for file in files:
        _copy_of(file).unlink()


def _began_as(record: dict[str, Any]) -> int:
    """When 0.2 resumed a run of 0.1, it rewrote only the config."""
    return int(record.get("first_format", record["format"]))


def _copy_of(file: Path) -> Path:
    return file.with_name(f".{file.name}.original")
