"""From `trainer.*` to a Lightning Trainer."""

import inspect
import logging
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch import callbacks as stock
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn

from tdtrain.config.build import build_each
from tdtrain.config.devices import own_device
from tdtrain.config.schema import Config, TrainerConfig
from tdtrain.config.targets import instantiate, require_keys
from tdtrain.distributed import DistInfo
from tdtrain.errors import UsageError, note
from tdtrain.parallel.process_group import Peers, joined
from tdtrain.terminal import say
from tdtrain.training.placement import build_strategy, placement

PASSED_ON = {
    *("max_steps", "accumulate_grad_batches", "gradient_clip_val"),
    *("log_every_n_steps", "enable_progress_bar"),
}
UNSUITABLE = {
    stock.BatchSizeFinder: "would make config.yaml untrue; `tdtrain cost` tells what fits",
    stock.LearningRateFinder: "would make config.yaml untrue; `tdtrain compare` searches the rate",
    stock.GradientAccumulationScheduler: "would change what a step is, and forgets that on a resume",
    stock.ModelPruning: "renames the weights, so that neither a checkpoint nor the best weights would load",
    stock.SpikeDetection: "cannot load its own state, so the run could not resume",
}
"""Those of Lightning's callbacks with which a run could not keep its guarantees."""
QUIET = (
    "does not have many workers",
    "GPU available but not used",
    "resuming from a checkpoint that ended",
    "module.s. in eval mode",
    "LeafSpec",
    "The `srun` command is available",
    "is smaller than the logging interval",
    "but have no `validation_step`",
    "but have no `val_dataloader`",
    "ReduceLROnPlateau conditioned on",
    "it is recommended to use `Trainer.devices=1",
    "Detected call of `lr_scheduler.step",
)


def own_callbacks(config: Config) -> list[Callback]:
    more = instantiate(config.trainer.options.get("callbacks"), "trainer.callbacks")
    callbacks = [*build_each("callbacks", config.callbacks).values(), *_listed(more)]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise UsageError(f"callbacks must be Lightning Callbacks, not {callback!r}.")
        for kind, reason in UNSUITABLE.items():
            if isinstance(callback, kind):
                raise UsageError(
                    f"{kind.__name__} {reason}. Use it under a Trainer of your own, with LatticeModule."
                )
    return callbacks


def build_trainer(
    config: Config, callbacks: list[Callback], loggers: list[Logger], module: LightningModule | None = None
) -> Trainer:
    """`config.trainer` has no `auto` left."""
    keys = config.trainer
    require_keys("trainer", keys.options, inspect.signature(Trainer).parameters)
    options: dict[str, Any] = {
        "default_root_dir": config.out,
        "enable_model_summary": False,
        "enable_autolog_hparams": False,
        "num_sanity_val_steps": 0,
        "use_distributed_sampler": not config.uses("task"),
        "inference_mode": False,  # what a model caches in the test may be needed to train it again
        "sync_batchnorm": _syncs_batchnorm(keys, module),
    }
    options |= instantiate(
        {key: value for key, value in keys.options.items() if key not in ("callbacks", "logger")}, "trainer"
    )
    options |= keys.model_dump(include=PASSED_ON)
    options |= _intervals(config, options) | placement(config, _listed(options.get("plugins")))
    for key, kind in {"enable_checkpointing": Checkpoint, "enable_progress_bar": ProgressBar}.items():
        options[key] = options.get(key, True) and any(isinstance(callback, kind) for callback in callbacks)
    if (
        module
        and not module.automatic_optimization
        and (keys.gradient_clip_val or keys.accumulate_grad_batches > 1)
    ):
        raise UsageError(
            "Under manual optimisation the module clips and accumulates for itself. "
            "Leave out trainer.gradient_clip_val and trainer.accumulate_grad_batches."
        )
    try:
        trainer = Trainer(**options, callbacks=callbacks, logger=loggers)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UsageError(f"Lightning refuses these trainer.* settings: {error}") from None
    if options.get("profiler") and not trainer.profiler.filename:  # type: ignore[attr-defined]
        trainer.profiler.dirpath, trainer.profiler.filename = config.out, "profile"  # type: ignore[attr-defined]
        say(f"The profiler's report will be in {config.out}/fit-profile*.txt")
    return trainer


def _intervals(config: Config, options: dict[str, Any]) -> dict[str, Any]:
    """tdtrain's count steps, where Lightning's count batches."""
    keys, limit, epochs = config.trainer, options.get("max_time"), options.get("max_epochs")
    if keys.max_steps < 0 and not (limit or (epochs is not None and epochs >= 0)):
        raise UsageError("trainer.max_steps=-1 needs another end: trainer.max_epochs or trainer.max_time.")
    intervals = {"max_time": {"seconds": limit}} if isinstance(limit, int | float) else {}
    if isinstance(keys.val_check_interval, float):
        if config.has_epochs:
            return intervals | {"val_check_interval": keys.val_check_interval}
        if keys.max_steps < 0:
            raise UsageError("A run that is not counted in steps needs a whole trainer.val_check_interval.")
    return intervals | {
        "val_check_interval": keys.validate_every * keys.accumulate_grad_batches,
        "check_val_every_n_epoch": options.get("check_val_every_n_epoch"),
    }


def _syncs_batchnorm(keys: TrainerConfig, module: LightningModule | None) -> bool:
    parts = module.modules() if module and DistInfo.detect().world > 1 else ()
    if not any(isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d) for part in parts):
        return False
    if keys.accelerator != "cuda":
        note(
            "BatchNorm can be synchronised only on GPUs. Here each process normalises its own share of a "
            "batch, so the weights depend on the number of processes."
        )
    return keys.accelerator == "cuda"


@contextmanager
def run_scope(config: Config) -> Iterator[Peers]:
    """Join the run's processes, and afterwards leave this one's global state as it was found."""
    require_keys("trainer", config.trainer.options, inspect.signature(Trainer).parameters)
    generators = np.random.get_state(), random.getstate()
    try:
        with (
            trainer_globals(config.trainer.tf32),
            torch.random.fork_rng(devices=[]),
            torch.enable_grad(),
            joined(own_device(config.trainer), build_strategy(config.trainer)) as peers,
        ):
            os.environ |= {
                "PL_GLOBAL_SEED": str(config.seed % 2**32),
                "PL_SEED_WORKERS": "1",
            }  # for users' loaders
            yield peers
    finally:
        np.random.set_state(generators[0])
        random.setstate(generators[1])


@contextmanager
def trainer_globals(tf32: bool) -> Iterator[None]:
    """Set what Lightning and torch keep for the whole process, and put it back afterwards.

    Lightning's banners and tips are about choices that are made here on purpose.
    """
    loggers = {
        logger: logger.level for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric"))
    }
    exact = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    matmul, benchmark = torch.backends.cuda.matmul, torch.backends.cudnn.benchmark
    products = matmul.fp32_precision
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", f".*({'|'.join(QUIET)})")
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            if tf32 and products != "tf32":
                matmul.allow_tf32 = True  # after `fp32_precision` alone, Lightning cannot read the setting
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
        if torch.are_deterministic_algorithms_enabled() != exact[0]:
            torch.use_deterministic_algorithms(exact[0], warn_only=exact[1])
        if tf32 and products != "tf32":
            matmul.allow_tf32 = False
            matmul.fp32_precision = products
        torch.backends.cudnn.benchmark = benchmark


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
