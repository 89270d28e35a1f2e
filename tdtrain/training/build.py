"""From a config to the parts of a run: its task, DataModule, model and module."""

import copy
from dataclasses import replace
from typing import Any

import torch
from lightning import LightningDataModule, LightningModule
from torch import nn

from tdtrain.config.architecture import Architecture
from tdtrain.config.build import build_task, with_task_defaults
from tdtrain.config.devices import own_device, shards_weights
from tdtrain.config.keys import TARGET, is_object
from tdtrain.config.own_module import OwnModule, bare_model, needs_sizes
from tdtrain.config.schema import Config
from tdtrain.config.targets import instantiate, locate
from tdtrain.costs.estimate import check_memory
from tdtrain.costs.probe import Probe
from tdtrain.costs.slab_probe import with_parts
from tdtrain.costs.weights import Processes
from tdtrain.data.datamodule import LatticeDataModule
from tdtrain.data.description import Description
from tdtrain.data.draws import seed_all
from tdtrain.data.evaluator import SplitBatches, predicting
from tdtrain.data.own_loaders import describe
from tdtrain.data.scaled_model import ScaledModel, load_weights
from tdtrain.data.task import Task
from tdtrain.distributed import DistInfo
from tdtrain.errors import UsageError
from tdtrain.parallel import check_splittable
from tdtrain.runs.folder import RunFolder
from tdtrain.runs.transfer import as_learned, choose_architecture, fairly_split, starting_model
from tdtrain.terminal import say_facts
from tdtrain.training.advice import advise, say_choices
from tdtrain.training.module import LatticeModule

CHANGE_NO_RESULT = ("checkpoint", "chunk")  # of a model's options


def task(config: Config, folder: RunFolder) -> tuple[Config, Task | None]:
    """With the config whose automatic keys the task has filled."""
    if not config.uses("task"):
        return config, None
    built = build_task(config)
    built = built.resuming(folder.description()) if folder.has_work else fairly_split(built, config)
    config = with_task_defaults(config, built)
    built = as_learned(built, config)
    say_facts(built.summary())
    return config, built


def datamodule(config: Config, task: Task | None) -> LightningDataModule | None:
    """None, if the module has loaders of its own."""
    if task is not None:
        return LatticeDataModule(task, config.batch_size, seed=config.seed, num_workers=config.num_workers)
    if config.datamodule is None:
        return None
    seed_all("data", config.seed)
    section = config.datamodule.values()
    built = instantiate(section | {TARGET: locate(section[TARGET], LightningDataModule)}, "datamodule")
    if not isinstance(built, LightningDataModule):
        raise UsageError(f"datamodule must be a LightningDataModule, not {built!r}.")
    return built


def model(config: Config, data: Any, folder: RunFolder) -> tuple[Architecture | None, nn.Module | None]:
    """For a task or a DataModule. None, if the module has its own."""
    if not config.uses("model"):
        return None, None
    if not isinstance(data, Task) and not needs_sizes(config):
        seed_all("weights", config.seed)
        architecture = Architecture.of_own_model(config, standardize=False)
        return architecture, _from_source(
            config, bare_model(architecture.model, architecture.own_arguments()), folder
        )
    if folder.has_work:
        description = folder.description()
        architecture = _stored_architecture(config, description, folder)
    else:
        description = data.description if isinstance(data, Task) else describe(data, config.seed)
        architecture = choose_architecture(config, description)
    if config.trainer.lattice_parallel > 1 and architecture.is_built_in:
        skeleton = Probe(description, architecture, torch.device("cpu")).skeleton()
        check_splittable(skeleton.model, config.trainer.lattice_parallel)
    if isinstance(data, Task):
        _check_memory(config, description, architecture)
    scaled = fresh_model(config, description, architecture, resumed=folder.checkpoint.exists())
    if not folder.has_work:
        architecture.require_obeyed(config, scaled)
    elif unfrozen := folder.record().get("unfrozen"):
        for name, weight in scaled.named_parameters():
            weight.requires_grad_(name in unfrozen)
    if isinstance(data, Task) and not architecture.is_built_in:  # gives lazy layers their sizes
        predicting(scaled, data.objective)(SplitBatches(data, "val", 2)[0])
    advise(config, architecture, scaled)
    return architecture, scaled


def fresh_model(
    config: Config, description: Description, architecture: Architecture, resumed: bool
) -> ScaledModel:
    seed_all("weights", config.seed)
    scaled = starting_model(config, description, architecture, resumed)
    if not scaled.model.training:
        scaled.train()
    return scaled.double() if config.trainer.precision == "64-true" else scaled


def module(
    config: Config,
    task: Task | None,
    architecture: Architecture | None,
    model: nn.Module | None,
    folder: RunFolder,
) -> LightningModule:
    own = OwnModule.of(config)
    seed_all("module", config.seed)
    built = own.build(model) if config.module else LatticeModule(model)
    if isinstance(built, LatticeModule):
        built.join_run(config, task.objective if task else None, architecture)
    elif config.compile:
        for part in built.children():
            part.compile()
    if config.module and task:
        _require_fit(config, own, task)
    if own.is_built and not built.training:
        built.train()
    if model is None:
        return _from_source(config, built, folder)
    if config.module and config.init_from and (source := RunFolder(config.init_from)).module_weights.exists():
        ours, theirs = built.state_dict(), source.read_weights(source.module_weights)
        beside_model = (name for name in ours.keys() & theirs.keys() if not name.startswith("model."))
        built.load_state_dict(
            {name: theirs[name] for name in beside_model if ours[name].shape == theirs[name].shape},
            strict=False,
        )
    return built


def as_built(
    config: Config,
    task: Task | None,
    architecture: Architecture | None,
    module: LightningModule,
    folder: RunFolder,
) -> Config:
    """A new run's config as `config.yaml` will have it. Each automatic choice is said."""
    if folder.has_work:
        return config
    config = architecture.recorded_in(config) if architecture else config
    if isinstance(module, LatticeModule):
        config = config.without(*module.own_keys - {"metrics"})
        if config.uses("optim") and module.lr != config.optim.lr:
            if "optim.lr" in config._given:
                raise UsageError(
                    "optim.lr has no effect, because the module sets its own `lr`. Leave it out."
                )
            config = config.changed(optim={"lr": module.lr})
    if not module.automatic_optimization and "trainer.gradient_clip_val" not in config._given:
        config = config.changed(trainer={"gradient_clip_val": None})  # Lightning cannot clip for it
    say_choices(config, task, architecture)
    return config


def for_refit(config: Config, task: Task, architecture: Architecture) -> LatticeModule:
    architecture = replace(architecture, model=copy.deepcopy(architecture.model))  # the tested one stays
    built = LatticeModule(fresh_model(config, task.description, architecture, resumed=False).train())
    return built.join_run(config, task.objective, architecture)


def _stored_architecture(config: Config, description: Description, folder: RunFolder) -> Architecture:
    """With the choices that the run began with, and the user's code and objects as they are given now."""
    given, stored = Architecture.choose(config, description), folder.record()["architecture"]["options"]
    live = {key: value for key, value in given.options.items() if key in CHANGE_NO_RESULT or is_object(value)}
    return replace(given, options=stored | live) if given.is_built_in else given


def _check_memory(config: Config, description: Description, architecture: Architecture) -> None:
    # The estimate counts every activation as kept, and needs a model that it can build at any size.
    if config.check_memory and architecture.is_built_in and not getattr(config.model, "freeze", False):
        keys, ranks = config.trainer, DistInfo.detect()
        probe = Probe(description, architecture, device := own_device(keys), keys.precision)
        check_memory(
            with_parts(probe, keys.lattice_parallel),
            -(-config.batch_size // _groups(config)),
            Processes(ranks.world, shards_weights(keys)),
            ranks.per_node if device.type == "cpu" else 1,
        )


def _groups(config: Config) -> int:
    """The number of shares that a batch is dealt into."""
    return DistInfo.detect().world // config.trainer.lattice_parallel


def _from_source(config: Config, network: Any, folder: RunFolder) -> Any:
    """With the weights of `init_from`, for a network that tdtrain knows nothing of."""
    if config.init_from and not folder.has_work:
        try:
            load_weights(network, RunFolder(config.init_from).read_weights())
        except RuntimeError as error:
            raise UsageError(f"The weights in init_from={config.init_from} do not fit: {error}") from None
    return network


def _require_fit(config: Config, own: OwnModule, task: Task) -> None:
    if own.replaces("training_step") and config.batch_size < (groups := _groups(config)):
        raise UsageError(f"Your training_step needs a sample on each process. Raise batch_size to {groups}.")
    if task.for_refit() is not None:
        raise UsageError(
            "A second training on all the data needs tdtrain's own module. Leave out task.refit."
        )
