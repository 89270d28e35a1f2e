"""The keys that a user gave, and the config that they come to.

There are three layers: the presets, then what is inherited from a stored run, then what was given. The given
keys are kept apart, because only they bind a stored run.
"""

import inspect
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

from tdtrain.config import presets
from tdtrain.config.keys import (
    AUTO,
    MISSING,
    RIVALS,
    TARGET,
    flatten,
    is_auto,
    merge,
    plain,
    simplified,
    unflatten,
)
from tdtrain.config.keywords import expanded, section_of, task_arguments
from tdtrain.config.own_module import brings_data, implied_keys, unused_keys
from tdtrain.config.schema import HARDWARE, OPTIONAL, Config
from tdtrain.config.targets import FileTarget, locate, parameters_of
from tdtrain.errors import UsageError

__all__ = ["Request", "absolute_paths", "identity", "section_of", "takes", "task_arguments"]

OWN_KEYS = {"model": ("d_model",), "optim": ("lr", "warmup", "ema", "state_space_lr", "pretrained_scale")}
"""The defaults that still apply when a part is the user's own."""
MACHINE_KEYS = {f"trainer.{key}" for key in (*HARDWARE, "precision")}
"""For these, `auto` is a value like any other."""


class Request:
    """From `tdtrain.train`'s keywords."""

    def __init__(self, keywords: Mapping[str, Any]) -> None:
        given = {key: simplified(value) for key, value in keywords.items()}
        if dotted := [key for key in given if "." in key]:
            group, _, key = dotted[0].partition(".")
            raise UsageError(f"In Python, write {dotted[0]} as {group}={{{key!r}: ...}}.")
        task = given.get("task")
        self.task = task if hasattr(task, "train_batch") and not inspect.isclass(task) else None
        if self.task is not None:
            given["task"] = {TARGET: type(self.task)} | task_arguments(self.task)
        self.given: dict[str, Any] = {}
        unset = {*presets.GROUPS, *presets.OWN_CODE, *OPTIONAL, "monitor", "monitor_mode"} - {"loss"}
        for key in sorted(given, key=lambda key: key != "debug"):  # any other key overrides it
            if given[key] is not None or key not in unset:
                self.given = merge(self.given, expanded(key, given[key]))

    def config(self, inherited: Mapping[str, Any] | None = None, allow_missing: bool = False) -> Config:
        """For a new run."""
        stated = self._over(inherited or {})
        for key in presets.OWN_CODE:
            if stated.get(key) and TARGET not in stated[key]:
                if not allow_missing:
                    raise UsageError(f"{key} needs a class: {key}=package.Class, or {key}=file.py:Class.")
                del stated[key]  # a stored run may have it
        unused, (usual, automatic) = unused_keys(stated), _defaults(stated)
        self._refuse_given(unused)
        stated = _without_auto(stated, automatic - MACHINE_KEYS)
        values = merge(usual, stated) | {key: None for key in unused if key in OPTIONAL}
        config = self._checked(values, allow_missing)
        keys, settled = flatten(config.values()), flatten(stated).keys() | _implied(stated).keys()
        if config.uses("task") and config.task.spec not in presets.choices(
            "task"
        ):  # its `defaults` may have any key
            tuned = presets.preset("experiment", config.experiment) if config.experiment else {}
            tuned = (
                merge(presets.preset("pretrain", config.pretrain.name), tuned) if config.pretrain else tuned
            )
            config._open = frozenset(keys.keys() - settled - flatten(tuned).keys())
        automatic = (automatic - settled) | {key for key, value in keys.items() if is_auto(value)}
        config._automatic = frozenset(automatic & keys.keys())
        return config

    def continuing(self, stored: Mapping[str, Any]) -> Config:
        """A stored config with what was given. Today's presets fill only a part that is replaced."""
        lacking = {
            key for key in OPTIONAL if stored[key] is None and not self._replaces("model", stored["model"])
        }
        self._refuse_given(dict.fromkeys(lacking, "the stored run has none"))
        stated = self._over(stored, _without_auto(self.given, flatten(stored).keys() - MACHINE_KEYS))
        fresh, _ = _defaults(self.given)
        replaced = {key: section for key, section in fresh.items() if self._replaces(key, stored.get(key))}
        config = self._checked(merge(replaced, stated))
        as_built = merge(fresh["task"], self.given.get("task", {}))
        differing = (
            key for key, value in config.task.values().items() if plain(as_built.get(key)) != plain(value)
        )
        if any(differing):
            config._task = None  # it was built with other defaults than the stored run's
        return config

    def _over(self, base: Mapping[str, Any], given: Mapping[str, Any] | None = None) -> dict[str, Any]:
        kept = {key: section for key, section in base.items() if not self._replaces(key, section)}
        return merge(kept, self.given if given is None else given)

    def _replaces(self, key: str, section: Any) -> bool:
        own = identity(key, self.given.get(key))
        return own is not None and _same_file(own) != _same_file(identity(key, section))

    def _refuse_given(self, unused: Mapping[str, str]) -> None:
        for key, reason in unused.items():
            if self.given.get(key) not in (None, {}, AUTO) and self.given[key] is not False:
                raise UsageError(f"{key} has no effect, because {reason}. Leave out {key}= and its keys.")

    def _checked(self, values: dict[str, Any], allow_missing: bool = False) -> Config:
        missing = [
            f"{key}=..."
            for key, value in flatten(values).items()
            if isinstance(value, str) and value == MISSING
        ]
        if missing and not allow_missing:
            raise UsageError(f"This task needs {' and '.join(missing)}")
        if TARGET in (values["scheduler"] or {}) and "warmup" in self.given.get("optim", {}):
            raise UsageError("optim.warmup belongs to the built-in schedulers. Leave it out.")
        if values["monitor_mode"] and not values["monitor"] and not allow_missing:
            raise UsageError("monitor_mode needs monitor=, the logged name that picks the best weights.")
        config = Config.check(values | {"task": values["task"] and absolute_paths(values["task"])})
        config._task, config._given = self.task, frozenset(flatten(self.given))
        return config


def identity(key: str, section: Any) -> Any:
    """Which part a section chooses, if it does."""
    if key not in (*presets.PARTS, *presets.OWN_CODE, "loss", "logger") or not isinstance(section, dict):
        return None
    by_name = None if key in presets.OWN_CODE else section.get("kind" if key == "logger" else "name")
    return plain(section.get(TARGET, by_name))


def absolute_paths(task: dict[str, Any]) -> dict[str, Any]:
    """So that the run can be evaluated from any folder. What is no file or glob may be a hub id."""
    paths = {
        key: Path(value).expanduser()
        for key, value in task.items()
        if key.endswith("path") and isinstance(value, str) and value
    }
    return task | {
        key: str(path.absolute()) for key, path in paths.items() if path.exists() or "*" in str(path)
    }


def takes(target: Any, name: str) -> bool:
    from torch import nn

    found = locate(target, nn.Module)
    return not isinstance(found, nn.Module) and name in parameters_of(found)


def _same_file(spec: Any) -> Any:
    """A file may move. Its digest says whether it is the same."""
    return "a file" if FileTarget.parse(spec) else spec


def _without_auto(section: Mapping[str, Any], keys: Set[str], prefix: str = "") -> dict[str, Any]:
    """To give `auto` for one of `keys` is to leave it to the layers below."""
    return {
        key: _without_auto(value, keys, f"{prefix}{key}.") if type(value) is dict else value
        for key, value in section.items()
        if not (is_auto(value) and f"{prefix}{key}" in keys)
    }


def _defaults(stated: Mapping[str, Any]) -> tuple[dict[str, Any], frozenset[str]]:
    """The presets that the stated parts choose, and their keys that are automatic."""
    chosen, own = {"experiment": stated.get("experiment")}, {}
    chosen["pretrain"] = (stated.get("pretrain") or {}).get("name")
    for group in presets.PARTS:
        section = stated.get(group) or {}
        name = identity(group, section)
        is_label = group == "model" and name in RIVALS and "composition" in section
        if name in presets.choices(group) and not is_label:
            chosen[group] = name
        elif name is not None and group == "model" and TARGET not in section:
            composition = plain(section["composition"])
            chosen[group] = composition if composition in presets.choices(group) else "axial"
        elif name not in (None, AUTO):
            own[group] = section.get(TARGET)
    has_no_preset = "task" in own or brings_data(stated)
    config, automatic, named = presets.composed(chosen | ({"task": None} if has_no_preset else {}))
    config.setdefault("task", {})
    optimiser_keys = presets.preset("optim", named["optim"])["optim"]  # a task may tune one that it lacks
    config["optim"] = {key: config["optim"][key] for key in optimiser_keys}
    for group in own:
        config[group] = {key: config[group][key] for key in OWN_KEYS.get(group, ())}
    if "model" in own and not takes(own["model"], "d_model"):
        config["model"] = {}
    if TARGET in stated.get("logger", {}):
        config["logger"] = {}
    if TARGET in (stated.get("module") or {}):  # under manual optimisation, Lightning cannot clip
        automatic |= {"trainer.gradient_clip_val"}
    return merge(config, unflatten(_implied(stated))), automatic


def _implied(stated: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that follow from stated keys."""
    trainer = stated.get("trainer", {})
    keys = implied_keys(stated)
    match (stated.get("model") or {}).get("stages"):
        case [*stages] if stages and all(type(n) is int for n in stages) and TARGET not in stated["model"]:
            keys["model.n_layers"] = sum(stages)
    if trainer.get("max_epochs") not in (None, -1):
        return keys | {"trainer.max_steps": -1, "trainer.val_check_interval": 1.0}
    if trainer.get("check_val_every_n_epoch"):
        return keys | {"trainer.val_check_interval": 1.0}
    is_share = isinstance(trainer.get("val_check_interval"), float)  # of a number of steps
    return keys | ({"trainer.max_steps": -1} if trainer.get("max_time") and not is_share else {})
