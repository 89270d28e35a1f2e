"""The presets in `conf/`: which there are, and what they compose to."""

from copy import deepcopy
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from tdtrain.config.keys import AUTO, MISSING, RIVALS, flatten, merge, unflatten
from tdtrain.errors import require_choice

FOLDER = Path(str(import_module("tdtrain.conf").__file__)).parent
PARTS = ("model", "mixer", "task", "optim", "scheduler")
"""Groups whose presets choose a part, and bring defaults that a later release may improve."""
BUNDLES = ("trainer", "logger", "callbacks", "loss", "debug")
"""Groups whose presets are shorthand for some keys, which count as given."""
GROUPS = (*PARTS, "pretrain", "experiment", *BUNDLES)
OWN_CODE = ("module", "datamodule")
"""Groups that have no shipped preset."""


class Composed(NamedTuple):
    values: dict[str, Any]
    automatic: frozenset[str]
    """The dotted keys that follow the data or the machine."""
    choices: dict[str, str | None]
    """The preset of each group."""


def choices(group: str) -> dict[str, str]:
    """Each preset of a group, with the comment on its file's second line."""
    files = sorted((FOLDER / group).glob("*.yaml"))
    return {file.stem: file.read_text(encoding="utf-8").splitlines()[1].removeprefix("# ") for file in files}


def preset(group: str, name: Any) -> dict[str, Any]:
    """One file's own keys."""
    require_choice(group, name, choices(group))
    values: Any = OmegaConf.to_container(_loaded(group, name), resolve=True)
    return {key: value for key, value in values.items() if key != "defaults"}


def composed(chosen: dict[str, str | None]) -> Composed:
    """What Hydra makes of `train.yaml` with these presets. None leaves a group out."""
    return deepcopy(_composed(frozenset(chosen.items()) - {("experiment", None), ("pretrain", None)}))


def defaults(chosen: dict[str, str | None]) -> dict[str, Any]:
    return composed(chosen).values


def usual(group: str, task: Any = None) -> Any:
    """The preset that `train.yaml` chooses, unless that of a built-in `task` chooses another."""
    return composed({"task": task if task in choices("task") else None}).choices.get(group)


@cache
def _composed(chosen: frozenset[tuple[str, str | None]]) -> Composed:
    from tdtrain.config.composer import Composer  # `--help` does without Hydra

    config = Composer().compose([f"{group}={name}" if name else f"~{group}" for group, name in chosen])
    named = dict(config.hydra.runtime.choices)
    OmegaConf.set_struct(config, False)
    del config["hydra"]
    if named.get("model") in RIVALS:  # the other presets' model keys are those of a composition
        config.model = _loaded("model", named["model"]).model
    written: Any = OmegaConf.to_container(config)
    values: Any = OmegaConf.to_container(config, resolve=True)
    if experiment := named.get("experiment"):  # Hydra lets the task's null stand in for its ???
        own = flatten(preset("experiment", experiment))
        values = merge(values, unflatten({key: value for key, value in own.items() if value == MISSING}))
    automatic = (key for key, value in flatten(written).items() if str(value).startswith(("${auto:", AUTO)))
    return Composed(values, frozenset(automatic), named)


@cache
def _loaded(group: str, name: str) -> Any:
    return OmegaConf.load(FOLDER / group / f"{name}.yaml")
