"""From settings to a task and a model."""

import inspect
import math
from collections.abc import Callable
from importlib import import_module
from typing import Any, get_type_hints

import torch
from pydantic import ConfigDict, Field, create_model

from tdtrain.data.description import Description
from tdtrain.data.draws import mix_seed
from tdtrain.data.task import Task
from tdtrain.errors import UsageError, require_choice
from tdtrain.training.architecture import Architecture
from tdtrain.training.folder import RunFolder
from tdtrain.training.parts import UserPart
from tdtrain.training.predictor import Predictor
from tdtrain.training.settings import Part, Settings, naming_keys
from tdtrain.training.transfer import copy_weights, has_other_labels

TASKS = [name.lower() for name in import_module("tdtrain.tasks").__all__]
VIT_TOKENS = 256  # the most that `patch=auto` leaves a ViT


def task_class(name: str) -> Any:
    if part := UserPart.parse(name):
        return part.load(Task)
    require_choice("task", name, TASKS)
    return getattr(import_module("tdtrain.tasks"), name.capitalize())


def task_options(kind: type[Task], given: dict[str, Any]) -> dict[str, Any]:
    """`given`, checked against the constructor's annotations, and its parents' if it hands on `**options`."""
    fields: dict[str, Any] = {}
    for constructor in (vars(each)["__init__"] for each in kind.mro()[:-1] if "__init__" in vars(each)):
        hints, parameters = get_type_hints(constructor, include_extras=True), _parameters(constructor)
        for p in parameters:
            if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and not p.name.startswith("_"):
                required = p.default is p.empty and constructor is kind.__init__
                fields.setdefault(p.name, (hints.get(p.name, Any), ... if required else None))
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    # Aliases, because a key such as `copy` or `json` would clash with pydantic's own names.
    aliased = {f"key_{name}": (hint, Field(default, alias=name)) for name, (hint, default) in fields.items()}
    rules = ConfigDict(extra="forbid", coerce_numbers_to_str=True, arbitrary_types_allowed=True)
    with naming_keys(given, "task."):
        checked = create_model("Options", __config__=rules, **aliased).model_validate(given)  # type: ignore[call-overload]
    return {name: getattr(checked, f"key_{name}") for name in given}


def build_task(part: Part) -> Task:
    kind = task_class(part.name)
    return kind(**task_options(kind, part.others))


def build_architecture(settings: Settings, description: Description) -> Architecture:
    """Every automatic choice is settled here, so that a stored run does not depend on later defaults."""
    model, lattice = settings.model, description.lattice
    if "time" in (model.mixers or ()) and not lattice.time and "time_tokens" in settings.task.others:
        raise UsageError(
            "model.mixers.time has no time axis to mix, because a series' whole context is one token. "
            "Cut it into several with task.time_tokens."
        )
    options = model.model_dump(mode="json", exclude={"name", "composition", "mixers", "pretrained", "freeze"})
    options["pool"] = model.pool if description.pooled else None
    options["n_layers"] = model.n_layers or max(4, 2 * len(model.order or lattice.long_axes))
    options["trained_shape"] = list(lattice.shape)
    if model.patch == "auto":
        options["patch"] = description.patch
        while (
            model.name == "vit"
            and math.prod(-(-size // options["patch"]) for size in lattice.shape) > VIT_TOKENS
        ):
            options["patch"] *= 2
    if settings.init_from:
        source = RunFolder.finished(settings.init_from)
        trained = source.description().lattice
        if (trained.rank, trained.time) != (lattice.rank, lattice.time):
            raise UsageError(
                f"init_from={source.path} was trained on {trained}, and this task has {lattice}."
            )
        if not has_other_labels(description, source.description()):
            options["trained_shape"] = source.record()["architecture"]["options"]["trained_shape"]
    return Architecture(
        model.composition, settings.mixer.name, settings.mixer.others, model.mixers or {}, options
    )


def starting_model(
    settings: Settings, description: Description, architecture: Architecture
) -> tuple[Predictor, set[str]]:
    """The model before its first step, and the names of its pretrained parameters."""
    torch.manual_seed(mix_seed("weights", settings.seed))
    predictor, pretrained = architecture.build(description), set[str]()
    model = predictor.model
    if settings.init_from:
        copy_weights(predictor, RunFolder.finished(settings.init_from))
    elif settings.model.pretrained:
        from tdtrain.models.pretrained import Pretrained

        source = Pretrained(settings.model.pretrained)
        if (description.lattice.rank, description.lattice.time, model.d_input) != (2, False, source.channels):
            raise UsageError(
                f"model.pretrained takes 2-D images with {source.channels} channels, "
                f"and this task has {model.d_input} on {description.lattice}."
            )
        source.load_into(model, with_head=False)
        torch.nn.init.zeros_(model.head.weight)  # a random head's gradients would spoil the features
        pretrained = {name for name, _ in model.named_parameters() if not name.startswith("head.")}
    if settings.model.freeze:
        if not (settings.init_from or pretrained):
            raise UsageError(
                "model.freeze=true would keep random weights. Add model.pretrained= or init_from=."
            )
        model.requires_grad_(False).head.requires_grad_(True)
    return predictor, pretrained


def _parameters(method: Callable[..., None]) -> list[inspect.Parameter]:
    return list(inspect.signature(method).parameters.values())[1:]
