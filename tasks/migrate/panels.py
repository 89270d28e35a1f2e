"""How earlier releases read tables and grids, and filled their gaps."""

import re
from typing import Any

from tdtrain.data import Description

from ..missing_codes import SPIKES
from ..panels.task import listed

IDLE_KEYS = {
    "sheet": (None, r"DataFrame>$|\.(csv|tsv|txt|tsf|parquet|pq)\b"),
    "encoding": ("utf-8", r"DataFrame>$|\.(xls[xm]|parquet|pq)$"),
}
"""Keys that were passed over and are now refused: the default, and the paths that have no use for them."""


def upgrade(
    name: str, format: int, options: dict[str, Any], description: Description
) -> tuple[dict[str, Any], Description]:
    options = options | {"not_missing": [*map(float, listed(options.get("not_missing"))), SPIKES]}
    for key, (default, paths) in IDLE_KEYS.items():
        if key in options and re.search(paths, str(options.get("path")), re.IGNORECASE):
            options[key] = default
    return options, description
