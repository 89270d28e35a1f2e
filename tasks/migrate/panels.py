"""How earlier releases read tables and grids, and filled their gaps."""

from pathlib import Path
from typing import Any

from tdtrain.data import Description

from ..missing_codes import SPIKES
from ..panels.task import listed


def upgrade(
    name: str, format: int, options: dict[str, Any], description: Description
) -> tuple[dict[str, Any], Description]:
    options = options | {"not_missing": [*map(float, listed(options.get("not_missing"))), SPIKES]}
    return _without_idle_keys(options), description


def _without_idle_keys(options: dict[str, Any]) -> dict[str, Any]:
    """A sheet or an encoding that the source had no use for was passed over, and is now refused."""
    path, kind = options.get("path"), "frame"
    if isinstance(path, str) and not is_placeholder(path):
        try:
            kind = TableSource(path).survey()[0]
        except UsageError:
            return options
    usual = {"sheet": None, "encoding": "utf-8"}
    return options | {key: usual[key] for key in usual.keys() & options.keys() if kind not in KEYS_OF_KINDS[key]}
