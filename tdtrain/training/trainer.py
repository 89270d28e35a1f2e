"""From `trainer.*` to a Lightning Trainer."""

import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from tdtrain.config.build import build_each
from tdtrain.config.devices import device_names
from tdtrain.config.schema import Config
from tdtrain.config.targets import instantiate, require_keys
from tdtrain.distributed import DistInfo
from tdtrain.errors import UsageError
from tdtrain.training.callbacks import AtomicCheckpointIO
from tdtrain.training.process_group import cluster_environment

QUIET = (
    "does not have many workers",
    "GPU available but not used",
    "resuming from a checkpoint that ended",
    "module.s. in eval mode",
    "LeafSpec",
    "The `srun` command is available",
    "is smaller than the logging interval",
    "Detected call of `lr_scheduler.step",
)


def own_callbacks(config: Config) -> list[Callback]:
    more = instantiate(config.trainer.options.get("callbacks"), "trainer.callbacks")
    callbacks = [*build_each("callbacks", config.callbacks).values(), *_listed(more)]
    for each in callbacks:
        if not isinstance(each, Callback):
            raise UsageError(f"callbacks must be Lightning Callbacks, not {each!r}.")
    return callbacks


def build_trainer(config: Config, callbacks: list[Callback], loggers: list[Logger]) -> Trainer:
    """`config.trainer` has no `auto` left. Its intervals count steps, where Lightning's count batches."""
    keys, place = config.trainer, DistInfo.detect()
    require_keys("trainer", keys.options, inspect.signature(Trainer).parameters)
    options: dict[str, Any] = {
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "use_distributed_sampler": False,
    }
    options |= {"default_root_dir": config.out, "enable_autolog_hparams": False}
    options |= instantiate(
        {key: each for key, each in keys.options.items() if key not in ("callbacks", "logger")}, "trainer"
    )
    if isinstance(options.get("max_time"), int | float):
        options["max_time"] = {"seconds": options["max_time"]}
    if keys.max_steps < 0 and not (
        options.get("max_time") or (options.get("max_epochs") or 0) > 0 or options.get("max_epochs") == 0
    ):
        raise UsageError("trainer.max_steps=-1 needs another end: trainer.max_epochs or trainer.max_time.")
    if keys.in_epochs and isinstance(keys.val_check_interval, float):
        options["val_check_interval"] = keys.val_check_interval
    elif keys.max_steps < 0 and isinstance(keys.val_check_interval, float):
        raise UsageError("A run that is not counted in steps needs a whole trainer.val_check_interval.")
    else:
        options = {"check_val_every_n_epoch": None} | options
        options["val_check_interval"] = keys.validate_every * keys.accumulate_grad_batches
    plugins = _listed(options.pop("plugins", None))
    if not any(isinstance(each, CheckpointIO) for each in plugins):
        plugins.append(AtomicCheckpointIO(config.trust_code))
    if place.world == 1:
        plugins.append(cluster_environment())
        options["devices"] = keys.devices
    else:
        options["strategy"] = DDPStrategy(
            parallel_devices=[torch.device(name) for name in device_names(keys)],
            cluster_environment=cluster_environment(),
            find_unused_parameters=keys.strategy == "ddp_find_unused_parameters_true",
        )
        options |= {"devices": 1 if keys.accelerator == "cuda" else place.per_node, "num_nodes": place.nodes}
    options["enable_checkpointing"] = options.get("enable_checkpointing", True) and any(
        isinstance(each, Checkpoint) for each in callbacks
    )
    try:
        return Trainer(
            **options,
            **keys.model_dump(
                include={
                    "accelerator",
                    "precision",
                    "max_steps",
                    "accumulate_grad_batches",
                    "gradient_clip_val",
                    "log_every_n_steps",
                }
            ),
            enable_progress_bar=keys.enable_progress_bar
            and any(isinstance(each, ProgressBar) for each in callbacks),
            callbacks=callbacks,
            logger=loggers,
            plugins=plugins,
        )
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UsageError(f"Lightning refuses these trainer.* settings: {error}") from None


@contextmanager
def trainer_globals(tf32: bool) -> Iterator[None]:
    """Set what Lightning and torch keep for the whole process, and put it back afterwards.

    Lightning's banners and tips are about choices that are made here on purpose.
    """
    loggers = {each: each.level for each in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric"))}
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
