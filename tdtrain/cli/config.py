"""From arguments to one plain, resolved config. Needs Hydra, and not torch."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tdtrain.cli.overrides import parse, single
from tdtrain.cli.usage import GROUPS, choices
from tdtrain.errors import UsageError, require_choice, suggestion
from tdtrain.training.keys import flatten
from tdtrain.training.parts import UserPart

OPEN = ("trainer.", "model.mixers.", "model.directions.")  # any key may follow; what takes it checks it


def resolve(arguments: Sequence[str], allow_missing: bool = False) -> dict[str, Any]:
    """`arguments` are overrides, and `--config-dir DIR`."""
    arguments, folder = split_config_dir(arguments)
    overrides = parse(arguments)
    values = {override.key_or_group: single(override) for override in overrides}
    own = {
        g: values[g]
        for g in ("model", "mixer", "task")
        if isinstance(values.get(g), str) and UserPart.parse(values[g])
    }
    groups, keys, additions = [f"hydra.searchpath=['file://{folder}']"] if folder else [], [], {}
    for override in overrides:
        key, line = override.key_or_group, str(override.input_line)
        if key in own:
            groups.append({"model": "model=axial", "mixer": "mixer=attention", "task": "~task"}[key])
        elif key in (*GROUPS, "optim") and not isinstance(values[key], dict):
            if not folder and values[key] is not None:
                require_choice(key, values[key], choices(key))
            groups.append(
                f"~{key}" if values[key] is None and key in ("experiment", "debug") else line.lstrip("+")
            )
        elif key.startswith((*OPEN, *(f"{group}." for group in own))) and not override.is_delete():
            additions[key] = values[key]
        else:
            keys.append(override)

    lines = [re.sub(r"^\+(?!\+)", "++", str(override.input_line)) for override in keys]
    additions |= {f"{group}.name": spec for group, spec in own.items()}
    additions |= {"model.composition": own["model"]} if "model" in own else {}
    try:
        config = _compose([*groups, *lines], resolve=True, additions=additions)
    except UsageError:
        _require_known(keys, groups)
        raise
    if not allow_missing and (
        missing := [f"{key}=..." for key, value in flatten(config).items() if value == "???"]
    ):
        raise UsageError(f"This task needs {' and '.join(missing)}")
    config["task"] = absolute_paths(config["task"])
    return config


def split_config_dir(arguments: Sequence[str]) -> tuple[list[str], Path | None]:
    """The overrides, and the folder of `--config-dir DIR`."""
    words = [
        word for given in arguments for word in (given.split("=", 1) if given.startswith("--") else [given])
    ]
    if "--config-dir" not in words:
        return list(arguments), None
    at = words.index("--config-dir")
    folder = Path(*words[at + 1 : at + 2])
    if at + 1 == len(words) or not folder.is_dir():
        raise UsageError(f"--config-dir needs a folder, not {folder}.")
    return words[:at] + words[at + 2 :], folder.resolve()


def absolute_paths(task: dict[str, Any]) -> dict[str, Any]:
    """So that the run can be evaluated from any folder. What is no file may be a hub id, and stays."""
    paths = {
        key: Path(task[key]).expanduser() for key in ("path", "test_path") if isinstance(task.get(key), str)
    }
    return task | {key: str(path.absolute()) for key, path in paths.items() if path.exists()}


def _require_known(overrides: list[Override], groups: list[str]) -> None:
    """Hydra's own advice on a mistyped key is to add it with +."""
    known = flatten(_compose(groups, resolve=False))
    for override in overrides:
        key, added = override.key_or_group, override.is_add() or override.is_force_add()
        if not added and not any(f"{each}.".startswith(f"{key}.") for each in known):
            hint = suggestion(key, [*known, *GROUPS])
            raise UsageError(f"There is no key {key}.{hint} Use --cfg to list the keys.")


def _compose(overrides: list[str], resolve: bool, additions: dict[str, Any] | None = None) -> Any:
    try:
        with initialize_config_module("tdtrain.conf", version_base="1.3"):
            config = compose("train", overrides)
        for key, value in (additions or {}).items():
            OmegaConf.update(config, key, value, force_add=True)
        return OmegaConf.to_container(config, resolve=resolve)
    except MissingConfigException as error:
        raise UsageError(
            f"There is no config {error.missing_cfg_file}. Choose from: {', '.join(error.options or [])}."
        ) from None
    except (HydraException, OmegaConfBaseException) as error:
        raise UsageError("\n".join(str(error).strip().splitlines()[:2])) from None
