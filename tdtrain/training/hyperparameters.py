"""What a checkpoint keeps of a `LatticeModule`: plain data and tensors, which load with `weights_only`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from tdtrain.config.architecture import Architecture
from tdtrain.config.keys import TARGET, flatten, is_placeholder, plain
from tdtrain.config.request import Request, identity
from tdtrain.config.schema import Config
from tdtrain.config.targets import FileTarget, require_trust, targets_in
from tdtrain.data.description import Description
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.errors import UsageError
from tdtrain.runs.migrate import FORMAT

KEYS = ("optim", "scheduler", "loss", "metrics")
WITHOUT_A_TASK = {"optim": {"name": "adamw", "ema": 0.0}, "scheduler": {"name": "cosine"}}


def stored_model(architecture: Architecture, description: Description) -> dict[str, Any]:
    def anywhere(spec: Any) -> Any:
        return str(file._replace(file=Path.absolute(file.file))) if (file := FileTarget.parse(spec)) else spec

    values, arrays = description.stored()
    return {
        "format": FORMAT,
        "architecture": plain(vars(architecture.with_parts(anywhere))),
        "description": json.dumps(values),
        "arrays": {name: torch.from_numpy(np.array(array)) for name, array in arrays.items()},
    }


def restored_model(model: nn.Module | None, stored: Mapping[str, Any], trust_code: bool) -> nn.Module:
    """A model that is given takes the place of the checkpoint's network, inside the same scaling."""
    if model is not None and not isinstance(model, nn.Module):
        raise UsageError(
            f"model must be a torch.nn.Module, not {model!r}. LatticeModule.for_task takes names."
        )
    if model is not None and "architecture" not in stored:
        return model
    architecture = Architecture(**stored.get("architecture", {"model": "<a.Module>"}))
    if model is None and any(map(is_placeholder, flatten(vars(architecture)).values())):
        raise UsageError(
            "Give the model. A checkpoint of your own loads with load_from_checkpoint(path, model=MyNet())."
        )
    arrays = {name: array.cpu().numpy() for name, array in stored["arrays"].items()}
    description = Description.restore(json.loads(stored["description"]), arrays)
    if model is not None:
        return ScaledModel(model, description, architecture.standardize)
    require_trust(architecture.targets, trust_code)
    with torch.random.fork_rng(devices=[]):
        return architecture.build(description)


def stored_config(config: Config, loss: Any) -> dict[str, Any]:
    """One of torch's own losses is stored by its name and constants, and so needs no trust."""
    values = config.plain()
    if getattr(nn, type(loss).__name__, None) is type(loss) and not loss.state_dict():
        constants = {key: getattr(loss, key) for key in getattr(loss, "__constants__", ())}
        return {
            "keys": {key: values[key] for key in KEYS} | {"loss": None},
            "loss": (type(loss).__name__, constants),
        }
    return {"keys": {key: values[key] for key in KEYS}, "loss": None}


def restored_config(
    request: Request, stored: Mapping[str, Any], trust_code: bool
) -> tuple[Config, list[str]]:
    """The config, and those of its keys that cannot be restored: objects, and code that is not trusted."""

    def usable(section: Any) -> bool:
        has_objects = any(map(is_placeholder, flatten(section or {}).values()))
        return not has_objects and (trust_code or not targets_in(section))

    keys, lacking = dict(stored.get("keys", WITHOUT_A_TASK)), []
    keys["metrics"] = {name: metric for name, metric in keys.get("metrics", {}).items() if usable(metric)}
    for key, section in list(keys.items()):
        if not usable(section) or identity(key, request.given.get(key)) is not None:
            lacking += [] if key in request.given else [key]
            keys[key] = {"ema": section["ema"]} if key == "optim" else None
    if stored.get("loss") and "loss" not in request.given and stored["loss"][0].endswith("Loss"):
        keys["loss"] = {TARGET: getattr(nn, stored["loss"][0])(**stored["loss"][1])}
    return request.config({key: section for key, section in keys.items() if section is not None}), lacking
