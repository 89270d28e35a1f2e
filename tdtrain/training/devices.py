"""From `trainer.*` to a Lightning trainer."""

import inspect
import logging
import warnings
from typing import Any

from lightning import Trainer
from lightning.pytorch.plugins.environments import (
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from tdtrain.errors import UsageError, suggestion
from tdtrain.training.checkpoints import AtomicCheckpoints
from tdtrain.training.cluster import Cluster
from tdtrain.training.settings import TrainerSettings

_IN_STEPS = "training is counted in steps: set trainer.max_steps and trainer.val_check_interval"
_WHOLE_SPLITS = "every sample is scored: make the task's splits smaller, or use debug=fast"
REFUSED = (
    dict.fromkeys(
        ("max_epochs", "min_epochs", "min_steps", "check_val_every_n_epoch", "limit_train_batches"), _IN_STEPS
    )
    | dict.fromkeys(
        ("limit_val_batches", "limit_test_batches", "fast_dev_run", "overfit_batches"), _WHOLE_SPLITS
    )
    | dict.fromkeys(("logger", "callbacks", "plugins", "barebones"), "tdtrain sets it")
    | dict.fromkeys(("enable_checkpointing", "use_distributed_sampler"), "exact resume depends on it")
    | {"gradient_clip_algorithm": "gradients are clipped by norm", "default_root_dir": "use out="}
)


def build_trainer(settings: TrainerSettings) -> Trainer:
    known = inspect.signature(Trainer).parameters
    for key in settings.others:
        if key in REFUSED:
            raise UsageError(f"trainer.{key} cannot be set, because {REFUSED[key]}.")
        if key not in known:
            raise UsageError(f"Lightning has no trainer.{key}.{suggestion(key, known)}")
    _quieten_lightning()
    options: dict[str, Any] = {"enable_model_summary": False} | settings.others | _processes(settings)
    if isinstance(options.get("max_time"), int | float):
        options["max_time"] = {"seconds": options["max_time"]}
    try:
        return Trainer(
            **options,
            precision=settings.precision,  # type: ignore[arg-type]
            max_steps=settings.max_steps,
            accumulate_grad_batches=settings.accumulate_grad_batches,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            use_distributed_sampler=False,
        )
    except (MisconfigurationException, ValueError) as error:
        raise UsageError(f"Lightning refuses these trainer.* settings: {error}") from None


def _processes(settings: TrainerSettings) -> dict[str, Any]:
    cluster, devices = Cluster.detect(), settings.devices
    chosen = {"accelerator": settings.accelerator, "devices": devices}
    if cluster.nodes * cluster.per_node == 1:
        return chosen | {"plugins": [AtomicCheckpoints(), LightningEnvironment()]}
    environment = (
        SLURMEnvironment(auto_requeue=False) if cluster.launcher == "slurm" else TorchElasticEnvironment()
    )
    strategy = DDPStrategy(
        cluster_environment=environment,
        checkpoint_io=AtomicCheckpoints(),
        find_unused_parameters=settings.strategy == "ddp_find_unused_parameters_true",
    )
    return chosen | {"strategy": strategy, "num_nodes": cluster.nodes}


def _quieten_lightning() -> None:
    """Its banners and tips are about choices that are made here on purpose."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for message in (
        ".*does not have many workers",
        ".*GPU available but not used",
        ".*resuming from a checkpoint that ended",
        ".*module.s. in eval mode",
        ".*LeafSpec",
        ".*The `srun` command is available",
    ):
        warnings.filterwarnings("ignore", message)
