"""How earlier releases read tables and grids, and filled their gaps."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from tdtrain.data import Description

from ..missing_codes import SPIKES
from ..panels.bounds import Bounds
from ..panels.series import SeriesIndex
from ..panels.task import listed

IDLE_KEYS = {
    "sheet": (None, r"DataFrame>$|\.(csv|tsv|txt|tsf|parquet|pq)\b"),
    "encoding": ("utf-8", r"DataFrame>$|\.(xls[xm]|parquet|pq)$"),
}
"""Keys that were passed over and are now refused: the default, and the paths that have no use for them."""
IMPUTE_SETTINGS = {
    "seed": 0,
    "split": [0.8, 0.1, 0.1],
    "hide_together": False,
    "calendar_features": True,
    "loss": "z_mae",
}


def upgrade(
    name: str, format: int, options: dict[str, Any], description: Description
) -> tuple[dict[str, Any], Description]:
    options = options | {"not_missing": [*map(float, listed(options.get("not_missing"))), SPIKES]}
    for key, (default, paths) in IDLE_KEYS.items():
        if key in options and re.search(paths, str(options.get("path")), re.IGNORECASE):
            options[key] = default
    if name == "impute":
        return _upgrade_impute(options, description)
    return options | ({"seed": 0} if options.get("path") else {}), description


def _upgrade_impute(options: dict[str, Any], description: Description) -> tuple[dict[str, Any], Description]:
    """It hid each series by itself, left covariates in view, and knew no bound but a floor at 0."""
    options = {"metric": "mae"} | options | {"hide_together": False, "bounds": "auto"}
    index, arrays = SeriesIndex.restore(description), dict(description.arrays)
    bounds = Bounds.given(None, index.exists.shape)
    bounds.floors[..., 0], bounds.slack[:] = arrays.pop("floor").reshape(index.exists.shape), 0
    n_covariates = len(index.channels) - len(index.targets)
    arrays["blanks"], arrays["blank_shares"] = np.full(n_covariates, np.nan), np.zeros((1, n_covariates, 1))
    settings = {key: options.get(key, default) for key, default in IMPUTE_SETTINGS.items()}
    return options, replace(
        description,
        labels=index.labels_on(description.lattice),
        facts=description.facts | {"settings": settings},
        arrays=arrays | {"bounds": np.stack(bounds)},
    )
