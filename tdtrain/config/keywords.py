"""Python's keywords as config: a string names a preset, a dict sets keys, and an object is used as it is."""

import inspect
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from tdtrain.config import presets
from tdtrain.config.keys import TARGET, merge, plain, simplified
from tdtrain.config.targets import FileTarget, import_path, is_target, locate
from tdtrain.errors import UsageError, require_choice


def expanded(key: str, value: Any) -> dict[str, Any]:
    """One keyword as config."""
    if key in ("callbacks", "metrics"):
        return {key: _named_parts(key, value)}
    if key == "debug":
        return presets.preset(key, value)
    if key == "mixer" and isinstance(value, list | tuple):
        return {"model": {"mixers": [import_path(mixer) for mixer in value]}}
    if key == "experiment":
        require_choice(key, value, presets.choices(key))
    if key not in (*presets.GROUPS, *presets.OWN_CODE) or key == "experiment" or value is None:
        return {key: value}
    section = section_of("csv" if key == "logger" and isinstance(value, bool) else value)
    if key in presets.OWN_CODE:
        return {key: section}
    if key == "pretrain":
        require_choice(key, name := section.get("name", section.get(TARGET, "masked")), presets.choices(key))
        return {key: {"name": name} | section}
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


def _named_parts(key: str, value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping) or hasattr(value, "items"):  # a MetricCollection too
        return {name: None if part is None else section_of(part) for name, part in value.items()}
    parts: dict[str, Any] = {}
    for part in value if isinstance(value, list | tuple) else [] if value is None else [value]:
        if key == "callbacks" and isinstance(part, str) and not is_target(part):
            parts |= presets.preset(key, part)[key]
            continue
        section = section_of(part)
        name = re.sub(
            r"(?<=[a-z0-9])(?=[A-Z])", "_", re.findall(r"\w+", str(plain(section.get(TARGET))))[-1]
        ).lower()
        parts[f"{name}_{len(parts)}" if name in parts else name] = section
    return parts


def _part(group: str, section: dict[str, Any]) -> dict[str, Any]:
    """One spelling for each choice: a built-in and a file go by `name`, and other code by `_target_`."""
    chooser = TARGET if TARGET in section else "name"
    spec, rest = section.get(chooser), {key: value for key, value in section.items() if key != chooser}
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
        if hasattr(found, "training_step") and "lightning." not in found.training_step.__module__:
            raise UsageError("model= is a network, so its training_step would not run. Give it as module=.")
        if inspect.isclass(found) and issubclass(found, Composition):
            return {"name": spec, "composition": spec} | rest
    by_name = group in ("mixer", "task") and FileTarget.parse(spec)
    return {"name" if by_name else TARGET: spec} | rest
