"""The keys that a user gave, kept apart from the defaults, because only they bind a stored run."""

import inspect
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tdtrain.config import presets
from tdtrain.config.keys import RIVALS, TARGET, flatten, is_whole_model, merge, plain, simplified, unflatten
from tdtrain.config.schema import Config
from tdtrain.config.targets import FileTarget, import_path, is_target, locate, parameters_of
from tdtrain.errors import UsageError, require_choice

OWN_KEYS = {"model": ("d_model",), "optim": ("lr", "warmup", "ema", "state_space_lr", "pretrained_scale")}
"""The defaults that still apply when a part is the user's own."""


class Request:
    """From `tdtrain.train`'s keywords: a string names a preset, a dict sets keys, and an object is used."""

    def __init__(self, keywords: Mapping[str, Any]) -> None:
        given = {key: simplified(value) for key, value in keywords.items()}
        if dotted := [key for key in given if "." in key]:
            group, _, key = dotted[0].partition(".")
            raise UsageError(f"In Python, write {dotted[0]} as {group}={{{key!r}: ...}}.")
        self.task = (
            given["task"]
            if hasattr(given.get("task"), "train_batch") and not inspect.isclass(given["task"])
            else None
        )
        if self.task is not None:
            given["task"] = {TARGET: type(self.task)} | task_arguments(self.task)
        self.given: dict[str, Any] = {}
        self.sets_tf32 = isinstance(given.get("trainer"), dict) and "tf32" in given["trainer"]
        for key in sorted(given, key=lambda key: key != "debug"):  # any other key overrides it
            if given[key] is not None or key not in presets.GROUPS or key == "loss":
                self.given = merge(self.given, _expanded(key, given[key]))

    def config(self, inherited: Mapping[str, Any] | None = None, allow_missing: bool = False) -> Config:
        """The presets, then what is `inherited`, then what was given."""
        stated = self._over(inherited or {})
        config = self._checked(merge(_defaults(stated), stated), allow_missing)
        tuned = presets.preset("experiment", config.experiment) if config.experiment else {}
        settled = flatten(merge(tuned, stated)).keys() | _implied(stated).keys()
        config._open = frozenset(flatten(config.values()).keys() - settled)
        return config

    def continuing(self, stored: Mapping[str, Any]) -> Config:
        """A stored config with what was given. Today's presets fill only a part that is replaced."""
        stated = self._over(stored)
        if not self.sets_tf32:  # the GPU presets have not always set it
            stated["trainer"] = stated["trainer"] | {"tf32": stored["trainer"]["tf32"]}
        fresh = _defaults(self.given)
        replaced = {key: each for key, each in fresh.items() if self._replaces(key, stored.get(key))}
        config = self._checked(merge(replaced, stated))
        as_built = merge(fresh["task"], self.given.get("task", {}))
        if any(plain(as_built.get(key)) != plain(each) for key, each in config.task.values().items()):
            config._task = None  # it was built with other defaults than the stored run's
        return config

    def _over(self, base: Mapping[str, Any]) -> dict[str, Any]:
        return merge({key: each for key, each in base.items() if not self._replaces(key, each)}, self.given)

    def _replaces(self, key: str, section: Any) -> bool:
        own = identity(key, self.given.get(key))
        return own is not None and _same_file(own) != _same_file(identity(key, section))

    def _checked(self, values: dict[str, Any], allow_missing: bool = False) -> Config:
        missing = [
            f"{key}=..." for key, each in flatten(values).items() if isinstance(each, str) and each == "???"
        ]
        if missing and not allow_missing:
            raise UsageError(f"This task needs {' and '.join(missing)}")
        if is_whole_model(values["model"]) and self.given.get("mixer"):
            whole = (
                "A whole model of your own"
                if TARGET in values["model"]
                else f"model={values['model']['name']}"
            )
            raise UsageError(f"{whole} has no mixer. Leave out mixer= and mixer.*.")
        if TARGET in values.get("scheduler", {}) and "warmup" in self.given.get("optim", {}):
            raise UsageError("optim.warmup belongs to the built-in schedulers. Leave it out.")
        config = Config.check(values | {"task": absolute_paths(values["task"])})
        config._task, config._given = self.task, frozenset(flatten(self.given))
        return config


def identity(key: str, section: Any) -> Any:
    """Which part a section chooses, if it does."""
    if key not in (*presets.PARTS, "loss", "logger") or not isinstance(section, dict):
        return None
    return plain(section.get(TARGET, section.get("kind" if key == "logger" else "name")))


def absolute_paths(task: dict[str, Any]) -> dict[str, Any]:
    """So that the run can be evaluated from any folder. What is no file or glob may be a hub id."""
    paths = {
        key: Path(task[key]).expanduser() for key in ("path", "test_path") if isinstance(task.get(key), str)
    }
    return task | {
        key: str(path.absolute()) for key, path in paths.items() if path.exists() or "*" in str(path)
    }


def task_arguments(task: Any) -> dict[str, Any]:
    """By name, what a task object was built with."""
    arguments, options = task.given
    signature = inspect.signature(type(task).__init__)
    named = signature.bind_partial(task, *arguments, **options).arguments
    keys: dict[str, Any] = {}
    for name, value in list(named.items())[1:]:
        kind = signature.parameters[name].kind
        keys |= (
            value
            if kind is inspect.Parameter.VAR_KEYWORD
            else {"_args_" if kind is inspect.Parameter.VAR_POSITIONAL else name: value}
        )
    return simplified(keys)


def _same_file(spec: Any) -> Any:
    """A file may move. Its digest says whether it is the same."""
    return "a file" if FileTarget.parse(spec) else spec


def _expanded(key: str, value: Any) -> dict[str, Any]:
    """One keyword as config."""
    if key in ("callbacks", "metrics"):
        return {key: _named_parts(key, value)}
    if key == "debug":
        return presets.preset(key, value)
    if key == "experiment":
        require_choice(key, value, presets.choices(key))
    if key not in presets.GROUPS or key == "experiment" or value is None:
        return {key: value}
    if key == "logger" and isinstance(value, bool):
        value = "csv"
    section = section_of(value)
    if key in presets.PARTS:
        return {key: _part(key, section)}
    name = None if TARGET in section else section.get("name")
    if key == "logger" and (
        "kind" in section or not (isinstance(value, str) or name in presets.choices(key))
    ):
        name = section.get("kind")  # its own `name` is that of the W&B run
    elif name:
        del section["name"]
    if key == "trainer" and TARGET in section:
        raise UsageError(
            "trainer takes Lightning's arguments. For a Trainer of your own, use tdtrain.LatticeModule."
        )
    return merge(presets.preset(key, name) if name else {}, {key: section})


def section_of(value: Any) -> dict[str, Any]:
    if isinstance(value, partial):
        value = {TARGET: value.func, **simplified(value.keywords)} | (
            {"_args_": list(value.args)} if value.args else {}
        )
    section = dict(value) if type(value) is dict else {TARGET if is_target(value) else "name": value}
    return section | ({TARGET: import_path(section[TARGET])} if TARGET in section else {})


def _named_parts(key: str, value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping) or hasattr(value, "items"):  # a MetricCollection too
        return {name: None if each is None else section_of(each) for name, each in value.items()}
    parts: dict[str, Any] = {}
    for each in value if isinstance(value, list | tuple) else [] if value is None else [value]:
        if key == "callbacks" and isinstance(each, str) and not is_target(each):
            parts |= presets.preset(key, each)[key]
            continue
        section = section_of(each)
        name = re.sub(
            r"(?<=[a-z0-9])(?=[A-Z])", "_", re.findall(r"\w+", str(plain(section.get(TARGET))))[-1]
        ).lower()
        parts[f"{name}_{len(parts)}" if name in parts else name] = section
    return parts


def _part(group: str, section: dict[str, Any]) -> dict[str, Any]:
    """One spelling for each choice: a built-in and a file go by `name`, and other code by `_target_`."""
    chooser = TARGET if TARGET in section else "name"
    spec, rest = section.get(chooser), {key: each for key, each in section.items() if key != chooser}
    if spec is None:
        return rest
    if not is_target(spec):
        if not (group == "model" and chooser == "name" and "composition" in rest):  # there, a label will do
            require_choice(group, spec, presets.choices(group))
        return {"name": spec} | rest
    if group == "task" and str(plain(spec)).startswith("tdtrain.tasks."):
        return {"name": str(spec).rpartition(".")[2].lower()} | rest
    if group == "model":
        from torch import nn

        from tdtrain.compose import Composition

        found = locate(spec, Composition, nn.Module)
        if inspect.isclass(found) and issubclass(found, Composition):
            return {"name": spec, "composition": spec} | rest
    by_name = group in ("mixer", "task") and FileTarget.parse(spec)
    return {"name" if by_name else TARGET: spec} | rest


def _defaults(stated: Mapping[str, Any]) -> dict[str, Any]:
    chosen, own = {"experiment": stated.get("experiment")}, {}
    for group in presets.PARTS:
        section = stated.get(group, {})
        name = identity(group, section)
        is_label = group == "model" and name in RIVALS and "composition" in section
        if name in presets.choices(group) and not is_label:
            chosen[group] = name
        elif name is not None and group == "model" and TARGET not in section:
            composition = plain(section["composition"])
            chosen[group] = composition if composition in presets.choices(group) else "axial"
        elif name is not None:
            own[group] = section.get(TARGET)
    config = presets.defaults(chosen | ({"task": None} if "task" in own else {}))
    for group in own:
        config[group] = {key: config[group][key] for key in OWN_KEYS.get(group, ())}
    if "model" in own and not takes(own["model"], "d_model"):
        config["model"] = {}
    if TARGET in stated.get("logger", {}):
        config["logger"] = {}
    return merge(config, unflatten(_implied(stated)))


def _implied(stated: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that follow from stated keys."""
    trainer = stated.get("trainer", {})
    if trainer.get("max_epochs") not in (None, -1):
        return {"trainer.max_steps": -1, "trainer.val_check_interval": 1.0}
    if trainer.get("check_val_every_n_epoch"):
        return {"trainer.val_check_interval": 1.0}
    is_share = isinstance(trainer.get("val_check_interval"), float)  # of a number of steps
    return {"trainer.max_steps": -1} if trainer.get("max_time") and not is_share else {}


def takes(target: Any, name: str) -> bool:
    from torch import nn

    found = locate(target, nn.Module)
    return not isinstance(found, nn.Module) and name in parameters_of(found)
