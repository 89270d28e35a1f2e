"""From a config to its task, and to the user's own loss, metrics and callbacks."""

import inspect
from functools import partial
from typing import Any

from tdtrain import tasks
from tdtrain.config.keys import (
    AUTO,
    TARGET,
    flatten,
    is_auto,
    is_object,
    is_placeholder,
    merge,
    simplified,
    unflatten,
)
from tdtrain.config.presets import choices, preset
from tdtrain.config.schema import Config
from tdtrain.config.targets import instantiate, is_target, locate, require_arguments
from tdtrain.data.arguments import checked_keys, key_types
from tdtrain.data.task import Task
from tdtrain.errors import UsageError, require_choice


def task_class(spec: Any) -> type[Task]:
    if not is_target(spec):
        require_choice("task", spec, choices("task"))
        return getattr(tasks, spec.capitalize())
    return locate(spec, Task)


def task_options(kind: Any, given: dict[str, Any], whole: bool = True) -> dict[str, Any]:
    """`given`, as the constructor's arguments. Unless they are `whole`, required ones may be lacking."""
    for key, value in given.items():
        if is_placeholder(value):
            raise UsageError(
                f"task.{key} was an object in Python, {value}, and the run does not keep it. Give it again."
            )
    automatic = _automatic_keys(kind)  # the constructor's own default says the same
    given = {
        key: value
        for key, value in instantiate(given, "task").items()
        if key not in automatic or not is_auto(value)
    }
    objects = {key: value for key, value in given.items() if is_object(value) and key in key_types(kind)}
    options = checked_keys(kind, {key: value for key, value in given.items() if key not in objects}) | objects
    if whole:
        require_arguments(partial(_constructor(kind), **options), "task")
    return options


def _constructor(kind: Any) -> Any:
    """`Task.__new__` takes anything, and would hide the signature."""
    return partial(kind.__init__, None) if inspect.isclass(kind) else kind


def _automatic_keys(kind: Any) -> set[str]:
    """Those that are `auto` in the preset of a built-in task, or of the one that it extends."""
    for base in kind.mro() if inspect.isclass(kind) else ():
        if base.__module__.startswith("tdtrain.tasks.") and (name := base.__name__.lower()) in choices(
            "task"
        ):
            return {key for key, value in preset("task", name)["task"].items() if value == AUTO}
    return set()


def build_task(config: Config) -> Task:
    task = _built_task(config)
    if config.pretrain:
        return task.for_pretraining()
    task.require_targets()
    return task


def _built_task(config: Config) -> Task:
    if config._task is not None:
        return config._task.fresh()
    kind = task_class(config.task.spec)
    task = kind(**task_options(kind, config.task.options)) if callable(kind) else kind
    if not isinstance(task, Task):
        raise UsageError(
            f"task must be a tdtrain.data.Task, not {task!r}. "
            "Give a Dataset as Datasets(train, val), and a DataModule as datamodule=."
        )
    return task


def with_task_defaults(config: Config, task: Task) -> Config:
    """A new run's config, with the automatic keys as the task would have them. A stored run has none."""
    is_open = config._automatic | config._open
    if not is_open or getattr(config.model, "pretrained", None):  # the presets are tuned for that
        return config
    if getattr(config.model, "directions", None):  # these would look against the direction
        is_open -= {"model.overlap", "model.d_cell"}
    suggested = flatten(simplified(task.pretraining_defaults() if config.pretrain else task.defaults()))
    chosen = {key: value for key, value in suggested.items() if key in is_open}
    values = merge(config.values(), unflatten(chosen))
    if "optim.name" in chosen:
        values = merge(preset("optim", chosen["optim.name"]), values)
    for key, value in unflatten(chosen).get("task", {}).items():
        setattr(task, key, value)
    settled = Config.check(values)
    settled._task, settled._given = config._task, config._given
    settled._automatic = config._automatic | chosen.keys()
    return settled


def build_each(key: str, parts: dict[str, Any]) -> dict[str, Any]:
    """The `metrics` or `callbacks` of a config. One that is set to null is left out."""
    for name, part in parts.items():
        if part is not None and TARGET not in part:
            raise UsageError(f"{key}.{name} needs a class: {key}.{name}.{TARGET}=package.Class.")
    return {name: instantiate(part, f"{key}.{name}") for name, part in parts.items() if part is not None}


def build_loss(config: Config) -> Any:
    if config.loss is None:
        return None
    if TARGET not in (values := config.loss.values()):
        raise UsageError(f"loss needs a preset, or a class: loss.{TARGET}=package.Class.")
    return instantiate(values, "loss")
