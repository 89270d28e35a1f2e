"""The keys of `config.yaml` but the task's. A key that a run lacks gets the value for what it did."""

from typing import Any

from tdtrain.config.keys import RIVALS, TARGET, is_whole_model, merge
from tdtrain.runs.migrate.architecture import OTHER_SHAPE, as_flags

ADDED: dict[int, dict[str, Any]] = {
    2: {
        "optim": {"name": "adamw"},
        "scheduler": {"name": "cosine", "fit_time": False},
        "trainer": {"tf32": False},
        "loss": None,
        "metrics": {},
        "callbacks": {},
        "standardize": None,
        "experiment": None,
    },
    3: {"keep_weights": "best", "monitor": None, "monitor_mode": None, "trainer": {"lattice_parallel": 1}},
}
"""By the format that brought them."""
ADDED_TO_MODEL: dict[int, dict[str, Any]] = {
    2: {
        "overlap": 0,
        "d_cell": 0,
        "position_scale": 1.0,
        "regrid": None,
        "pretrained": None,
        "freeze": False,
    },
    3: {
        "norm": "layer",
        "other_shape": OTHER_SHAPE[None],
        "stages": None,
        "mlp": "gelu",
        "drop_path": 0.0,
        "time_patch": 1,
        "d_condition": 0,
    },
}
"""The same for a `LatticeModel`."""


def upgraded(config: dict[str, Any], format: int) -> dict[str, Any]:
    if format == 1 and config["logger"]["kind"] == "csv":  # it had W&B's keys too
        config = config | {"logger": {"kind": "csv"}}
    if config["logger"].get("kind") == "wandb":
        config = merge({"logger": {"job_type": "train", "config": {}}}, config)
    if not is_whole_model(config["model"]):
        config = merge(config, {"model": as_flags(config["model"])})
        if config["model"]["name"] == config["model"]["composition"] == "flatten":
            config = merge({"model": {"scan": "raster"}}, config)
    elif (rival := config["model"].get("name")) in RIVALS and TARGET not in config["model"]:
        config = merge({"model": {"other_shape": OTHER_SHAPE[rival]}}, config)
    if TARGET in config["model"]:  # it was never given one
        config = config | {"mixer": None}
    for newer, keys in ADDED.items():
        if format < newer:
            model = {} if is_whole_model(config["model"]) else ADDED_TO_MODEL[newer]
            config = merge(keys | {"model": model}, config)
    return config
