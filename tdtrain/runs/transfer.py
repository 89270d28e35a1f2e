"""Starting from weights that were trained elsewhere: their settings, and then the weights themselves."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tdtrain.config.architecture import Architecture
from tdtrain.config.build import task_class
from tdtrain.config.keys import AUTO, TARGET, flatten, is_placeholder, merge
from tdtrain.config.request import Request, absolute_paths, identity
from tdtrain.config.schema import Config, ModelConfig
from tdtrain.config.targets import FileTarget, is_target, require_trust, targets_in
from tdtrain.data.arguments import key_types
from tdtrain.data.description import Description
from tdtrain.data.draws import mix_seed
from tdtrain.data.pretraining import MaskedTask
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.data.task import Task
from tdtrain.errors import UsageError
from tdtrain.models.autoencoder import MaskedAutoencoder
from tdtrain.models.lattice_model import LatticeModel
from tdtrain.models.positions import LEARNED
from tdtrain.models.rival import Rival
from tdtrain.runs.folder import RunFolder
from tdtrain.terminal import say

Labels = dict[str, list[Any]]
Weights = dict[str, Tensor]
ENDS = {"stem", "embed", "head"}
"""The parts that depend on a task's inputs or outputs."""
READOUTS = {"head", "decoder", "refinement", "to_steps", "class_token"}
"""What pretraining and a task do not share."""


def new_config(request: Request) -> Config:
    """For a new run, with what `init_from` or `model.pretrained` brings. Neither replaces a given key."""
    config = request.config(allow_missing=True)
    if config.init_from and config.uses("model") and RunFolder(config.init_from).record()["description"]:
        inherited, task_keys = _from_run(request, RunFolder(config.init_from), config)
    elif getattr(config.model, "pretrained", None):
        inherited, task_keys = _from_pretrained(request, config)
    else:
        return request.config()
    config = request.config(inherited)
    if "task" in inherited:
        config._task = None  # it was built without those keys
    return with_task_keys(config, request, task_keys)


def with_task_keys(config: Config, request: Request, task_keys: dict[str, Any]) -> Config:
    """Those that the weights depend on, if the task has them all."""
    if (
        not (task_keys and config.uses("task"))
        or not task_keys.keys() <= key_types(task_class(config.task.spec)).keys()
    ):
        return config
    options, given = config.task.options, request.given.get("task", {})
    unset = [
        key
        for key in task_keys
        if options.get(key) in (None, AUTO) or (options[key] is False and key not in given)
    ]
    config = config.changed(task={key: task_keys[key] for key in unset})
    config._task = None
    return config


def fairly_split(task: Task, config: Config) -> Task:
    """With no test sample that `init_from` or `unseen_by` was trained on."""
    if others := _descriptions(config.unseen_by or ()):
        task = task.unseen_by(others)
    for source in _descriptions(filter(None, [config.init_from])):
        task = task.starting_from(source)
    return task


def _descriptions(runs: Iterable[str]) -> list[Description]:
    return [folder.description() for folder in map(RunFolder, runs) if folder.record()["task"]]


def as_learned(task: Task, config: Config) -> Task:
    """The task itself, or with `pretrain` that of restoring its inputs."""
    masking = config.pretrain and Architecture.choose(config, task.description).masking(task.description)
    return MaskedTask(task, masking) if masking else task


def choose_architecture(config: Config, description: Description) -> Architecture:
    architecture = Architecture.choose(config, description)
    if not config.init_from or not architecture.is_built_in:
        return architecture
    source = RunFolder(config.init_from)
    trained, lattice = source.description(), description.lattice
    if (trained.lattice.rank, trained.lattice.time) != (lattice.rank, lattice.time):
        raise UsageError(
            f"init_from={source.path} was trained on {trained.lattice}, and this task has {lattice}."
        )
    theirs, options = source.record()["architecture"]["options"], dict(architecture.options)
    if theirs.get("mask_channel") and "mask_channel" in options:
        options["mask_channel"] = True
    # Cells that are new get learned positions of their own.
    grows = options["other_shape"] == "larger" and options.get("positions") in LEARNED
    if "trained_shape" in theirs and not (grows or _has_other_labels(description, trained)):
        options["trained_shape"] = theirs["trained_shape"]
    return replace(architecture, options=options)


def starting_model(
    config: Config, description: Description, architecture: Architecture, resumed: bool = False
) -> ScaledModel:
    """The model before its first step. A `resumed` one is about to get its checkpoint's weights."""
    torch.manual_seed(mix_seed("weights", config.seed))
    scaled, fresh = architecture.build(description), set()
    if config.init_from and not resumed:
        fresh = _copy_weights(scaled, RunFolder(config.init_from))
    if not isinstance(config.model, ModelConfig) or not isinstance(model := scaled.model, LatticeModel):
        return scaled
    if config.model.pretrained and not (resumed or config.init_from):
        from tdtrain.models.pretrained import Pretrained

        source, lattice = Pretrained(config.model.pretrained), description.lattice
        if (lattice.rank, lattice.time, model.d_input) != (2, False, source.channels):
            raise UsageError(
                f"model.pretrained takes 2-D images with {source.channels} channels, "
                f"and this task has {model.d_input} on {lattice}."
            )
        source.load_into(model, with_head=False)
        torch.nn.init.zeros_(model.head.weight)  # a random head's gradients would spoil the features
    if config.model.freeze:
        if not (config.init_from or config.model.pretrained):
            raise UsageError(
                "model.freeze=true would keep random weights. Add model.pretrained= or init_from=."
            )
        for name, weight in model.named_parameters():
            weight.requires_grad_(name.partition(".")[0] in {"head", "decoder", *fresh})
    return scaled


def _from_run(request: Request, source: RunFolder, config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its model's keys, and its task's too unless `task` chooses one."""
    source.read_weights()  # an unfinished run is refused by name
    trust_code = config.trust_code
    stored, description = source.config(), source.description()
    inherited: dict[str, Any] = {"standardize": stored["standardize"]}
    own_model = request.given.get("model", {}).get(TARGET)
    if own_model is None:
        built = source.architecture(trust_code)
        if built.model is not None and built.is_built_in:
            inherited["model"] = stored["model"]
        elif built.model is not None:
            inherited["model"] = {TARGET: built.model} | built.options
            inherited |= {"mixer": _chosen(built.mixer) | built.mixer_options} if built.mixer else {}
        else:
            name = "vit" if stored["model"]["name"] == "vit" else built.composition
            as_built = {key: built.options[key] for key in ("patch", "n_layers", "directions")}
            inherited["model"] = stored["model"] | as_built
            inherited["model"] |= {
                "name": name,
                "composition": built.composition,
                "mixers": built.mixers or None,
            }
            inherited["model"] |= {"pretrained": None, "freeze": False}
            inherited["mixer"] = _chosen(built.mixer) | built.mixer_options
        if built.is_built_in and stored["model"]["other_shape"] == description.other_shape:
            inherited["model"] = inherited["model"] | {"other_shape": AUTO}  # it was the task's choice
    elif identity("model", request.given["model"]) == identity("model", stored["model"]):
        inherited["model"] = stored["model"]
        if stored["mixer"] and identity("mixer", request.given.get("mixer")) is None:
            require_trust(filter(is_target, [identity("mixer", stored["mixer"])]), trust_code)
            inherited["mixer"] = stored["mixer"]
    if config.uses("task") and stored["task"] and identity("task", request.given.get("task")) is None:
        # Pretraining may have said with a null that there are no targets.
        keys = {
            key: value for key, value in stored["task"].items() if value is not None or not stored["pretrain"]
        }
        inherited["task"] = _inherited_task(source.task(trust_code), keys, request.given.get("task", {}))
    given = flatten(request.given)
    for key, value in flatten(inherited).items():
        if key not in given and is_placeholder(value):
            raise UsageError(f"In init_from={source.path}, {key} was an object in Python. Give it again.")
    require_trust(
        [spec for spec in targets_in(inherited) if spec is not own_model and spec != own_model], trust_code
    )
    return inherited, description.inherited_keys


def _inherited_task(spec: Any, stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    has_other_data = any(
        key.endswith("path") and value != stored.get(key) for key, value in absolute_paths(given).items()
    )
    left_out = (
        "name",
        TARGET,
        *(getattr(task_class(spec), "keys_of_its_data", ()) if has_other_data else ()),
    )
    return _chosen(spec) | {key: value for key, value in stored.items() if key not in left_out}


def _chosen(spec: Any) -> dict[str, Any]:
    return {TARGET if is_target(spec) and not FileTarget.parse(spec) else "name": spec}


def _from_pretrained(request: Request, config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    from tdtrain.models.pretrained import Pretrained

    assert isinstance(config.model, ModelConfig) and config.model.pretrained
    source = Pretrained(config.model.pretrained)
    keys = {key: value for key, value in source.architecture.items() if key != "mixer"}
    for key, given in request.given["model"].items():
        if keys.get(key, given) != given:
            raise UsageError(
                f"model.{key}={given} conflicts with model.pretrained, which has {keys[key]}. Leave it out."
            )
    if config.mixer.spec != "attention" or config.model.composition != "flatten":
        raise UsageError(
            "model.pretrained holds flattened attention. Leave out mixer= and model.composition=."
        )
    model = merge(keys, {"name": config.model.name})
    return {"model": model}, source.preprocessing


def _has_other_labels(description: Description, trained: Description) -> bool:
    labels, known = list(description.labels.items()), list(trained.labels.items())
    return bool(labels and known) and labels != known


def _copy_weights(scaled: ScaledModel, source: RunFolder) -> set[str]:
    """Returns the parts that start anew. Only the ends may: a new task may have other inputs or outputs."""
    own, theirs = scaled.model.state_dict(), source.read_weights()
    model, description, trained = scaled.model, scaled.description, source.description()
    if _has_other_labels(description, trained):
        theirs |= _positions_by_label(own, theirs, description.labels, trained.labels)
        say("The labels differ from init_from's. Known ones keep their positions, and new ones start anew.")
    elif isinstance(model, LatticeModel) and model.positions and model.other_shape == "larger":
        theirs |= model.positions.extended(theirs, model.tokens.wraps, "positions.")
    was_restoring, restores = bool(source.config()["pretrain"]), isinstance(model, MaskedAutoencoder)
    if was_restoring and isinstance(model, LatticeModel) and model.stack.coarser and model.pool:
        way_up = tuple(f"stack.branches.{i}." for i in range(len(model.stack.branches), len(theirs)))
        theirs = {name: value for name, value in theirs.items() if not name.startswith(way_up)}
    if isinstance(model, Rival) and description.d_input == trained.d_input:
        model.add_mask_channel(theirs)
    unfit = {
        name
        for name in own | theirs
        if name not in own or name not in theirs or own[name].shape != theirs[name].shape
    }
    has_other_outputs = was_restoring != restores or (not restores and trained.classes != description.classes)
    if has_other_outputs and "head.weight" in own:
        unfit.add("head.weight")
    fresh = {name.partition(".")[0] for name in unfit} & (
        ENDS | READOUTS if was_restoring or restores else ENDS
    )
    if inner := sorted(name for name in unfit if name.partition(".")[0] not in fresh):
        raise UsageError(
            f"The weights in init_from={source.path} do not fit this model, first at {inner[0]}. "
            "Leave out model=, mixer= and model.* sizes: they are taken from that run."
        )
    scaled.load_weights(
        {name: value for name, value in theirs.items() if name.partition(".")[0] not in fresh}, strict=False
    )
    fresh &= {name.partition(".")[0] for name in own}
    if was_restoring and not restores:
        say(f"The encoder is taken from {source.path}. These start anew: {', '.join(sorted(fresh))}.")
    elif fresh:
        say(f"This task has other inputs or outputs, so these start anew: {', '.join(sorted(fresh))}.")
    has_new_cells = _has_other_labels(description, trained) or _grows(model, trained)
    return fresh | ({"positions"} if has_new_cells else set())


def _grows(model: Any, trained: Description) -> bool:
    return getattr(model, "other_shape", None) == "larger" and model.lattice.shape != trained.lattice.shape


def _positions_by_label(own: Weights, theirs: Weights, labels: Labels, known: Labels) -> Weights:
    """The fresh tables, one for each axis or one for all, with the trained rows of the known labels."""
    tables = {name: own[name] for name in own if name.startswith("positions.tables.") and name in theirs}
    groups = [[axis] for axis in labels] if len(tables) == len(labels) else [list(labels)]
    for (name, fresh), axes in zip(tables.items(), groups, strict=False):
        sizes = [[len(side.get(axis, ())) for axis in axes] for side in (labels, known)]
        shapes = [list(table.shape[:-1]) for table in (fresh, theirs[name])]
        if shapes == sizes and list(labels) == list(known):  # with patches, a row has no one label
            places = torch.meshgrid(*(_places(labels[axis], known[axis]) for axis in axes), indexing="ij")
            is_new = torch.stack(places).lt(0).any(0).unsqueeze(-1)
            tables[name] = torch.where(is_new, fresh, theirs[name][places])
    return tables


def _places(labels: list[Any], known: list[Any]) -> Tensor:
    """Each label's place among `known`, or -1."""
    place = {label: i for i, label in enumerate(known)}
    return torch.tensor([place.get(label, -1) for label in labels])
