"""The presets in `conf/`.

They are merged here in the order of Hydra's defaults list, but without Hydra: its compose API keeps global
state, and refuses to run inside a user's own Hydra application.
"""

from copy import deepcopy
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from tdtrain.config.keys import RIVALS, merge
from tdtrain.errors import require_choice

FOLDER = Path(str(import_module("tdtrain.conf").__file__)).parent
PARTS = ("model", "mixer", "task", "optim", "scheduler")
"""Groups whose presets choose a part, and bring defaults that a later release may improve."""
BUNDLES = ("trainer", "logger", "callbacks", "loss", "debug")
"""Groups whose presets are shorthand for some keys, which count as given."""
GROUPS = (*PARTS, "experiment", *BUNDLES)


def choices(group: str) -> dict[str, str]:
    """Each preset of a group, with the comment on its file's second line."""
    files = sorted((FOLDER / group).glob("*.yaml"))
    return {file.stem: file.read_text(encoding="utf-8").splitlines()[1].removeprefix("# ") for file in files}


def preset(group: str, name: Any) -> dict[str, Any]:
    require_choice(group, name, choices(group))
    return _read(FOLDER / group / f"{name}.yaml")


def former(task: Any) -> dict[str, Any]:
    """The values of a task's newer keys that mean what runs did before those keys existed."""
    return _read(FOLDER / "former.yaml").get(task, {})


def usual(group: str, task: Any = None) -> Any:
    """The preset that `train.yaml` chooses, unless that of a built-in `task` chooses another."""
    own = _listed_by("task", task if task in choices("task") else None)
    return (_listed(_read(FOLDER / "train.yaml")) | own).get(group)


def defaults(chosen: dict[str, str | None]) -> dict[str, Any]:
    """The config that Hydra composes when these presets are chosen. None leaves a group out."""
    config = _read(FOLDER / "train.yaml")
    usual, experiment = _listed(config), _listed_by("experiment", chosen.get("experiment"))
    task = _listed_by("task", (usual | experiment | chosen)["task"])
    named = usual | task | experiment | chosen
    for group, name in named.items():
        if group in GROUPS and name:
            config = merge(config, preset(group, name))
    if named["model"] in RIVALS:  # the other presets' model keys are those of a composition
        config["model"] = preset("model", named["model"])["model"]
    return {key: value for key, value in config.items() if key != "defaults"}


def _listed_by(group: str, name: str | None) -> dict[str, Any]:
    return _listed(preset(group, name)) if name else {}


def _listed(config: dict[str, Any]) -> dict[str, Any]:
    """The preset that a file's defaults list chooses for each group."""
    entries = (each for each in config.get("defaults", ()) if each != "_self_")
    return {group.split("/")[-1]: name for each in entries for group, name in each.items()}


def _read(file: Path) -> Any:
    return deepcopy(_parsed(file))


@cache
def _parsed(file: Path) -> Any:
    from omegaconf import OmegaConf

    config: Any = OmegaConf.load(file)
    config.pop("hydra", None)
    return OmegaConf.to_container(config, resolve=True)
