"""The forecasts of earlier releases.

Those of `task.method=1`, which was all that 0.1 had, are today's with nothing added: the series are forecast
together, with no floor, smoothing, fallback or calibration.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from tdtrain.data import Description

from ..forecast.baselines import BASELINES
from ..forecast.settings import TRAINING_KEYS
from ..forecast.smoothing import USUAL
from ..panels.bounds import Bounds
from ..panels.panel import Schema
from ..panels.periods import Period, series_ids, stored_periods

LONG_AGO = -(2**60)  # ticks. A run kept the end of what it had seen, but not the start
ADDED_KEYS = {"bounds": "auto", "refit": False}
FIRST_METHOD_KEYS = {"mix": True, "smoothing": False, "fallback": False, "bounds": [None, None]}
DECIDED_BY_DATA = ("context", "season", "recency", "metric", "max_forecasts")


def upgrade(
    name: str, format: int, options: dict[str, Any], description: Description
) -> tuple[dict[str, Any], Description]:
    options = ADDED_KEYS | options
    options.pop("method", None)
    if name == "table":
        options.setdefault("absent_rows", "missing")
    else:
        options |= {"periodic": [], "weights": None}
    if "method" not in description.facts:
        options, description = options | FIRST_METHOD_KEYS, _with_nothing_added(description)
    if description.facts["chosen"]["mix"]:  # these had no effect
        options |= {"recency": None, "max_forecasts": None}
    decided = {key: "auto" for key in DECIDED_BY_DATA if options.get(key) is None}
    return options | decided, _described(description, options)


def _with_nothing_added(description: Description) -> Description:
    """The first method's description as the second's."""
    exists = description.lattice.mask.numpy().reshape(-1, len(description.facts["targets"]))
    keys = np.flatnonzero(exists.any(1))
    shape = exists[keys].shape
    facts = {
        "chosen": {"mix": True},
        "typical": {"change": 0.0, "share": 0.0},
        "smoothers": [],
        "splits_blank_end": True,
    }
    arrays = {
        "keys": keys,
        "exists": exists[keys],
        "negative": np.ones(shape, bool),
        "constants": np.tile(USUAL, (*shape, 1)),
        **dict.fromkeys(("static_mean", "static_std"), np.zeros(0)),
        "pooled": np.zeros((2, 0)),
    }
    return replace(description, facts=description.facts | facts, arrays=description.arrays | arrays)


def _described(description: Description, options: dict[str, Any]) -> Description:
    """The second method's description as today's. Its one bound was 0, and it hid no covariate."""
    facts, arrays, schema = dict(description.facts), dict(description.arrays), Schema.restore(description)
    index, negative, pooled = schema.series, arrays.pop("negative"), arrays.pop("pooled")
    bounds = Bounds.given(None, negative.shape)._replace(slack=np.zeros((*negative.shape, 3)))
    bounds.floors[~negative, 0] = 0
    standards = dict(
        zip(index.future, pooled.T[len(index.channels) - len(index.future) :].tolist(), strict=True)
    )
    seen_facts, seen_arrays = stored_periods(
        [Period(schema.frequency, LONG_AGO, facts.pop("first_unseen"), series_ids(index))]
    )
    facts.pop("method", None)
    if (following := facts.pop("following", {})).get("weight"):
        facts["volatility"] = following
    facts["inputs"], profiles = dict(facts["inputs"]), arrays.pop("profile", None)
    if facts["inputs"].pop("profile", False) and profiles is not None:
        arrays["profiles"] = profiles
    arrays |= {"periods": np.zeros(0), "departures": np.zeros((*negative.shape, 0))}
    mix, smoothers = facts.pop("chosen")["mix"], facts.pop("smoothers")
    facts |= seen_facts | {
        "mix": mix,
        "metric": options.get("metric") or options["loss"].removeprefix("z_"),
        "baselines": [*BASELINES, *smoothers],
        "of_covariates": {"standards": standards, "constant": [], "unseen": {}},
        "training_keys": {key: options[key] for key in TRAINING_KEYS},
        "splits_blank_end": facts.get("splits_blank_end", False),
    }
    labels = index.labels_on(description.lattice) if mix else {}
    return replace(description, labels=labels, facts=facts, arrays=arrays | seen_arrays | bounds._asdict())
