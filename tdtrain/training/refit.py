"""Training once more after the test, on all of a task's data."""

import math

from tdtrain.config.architecture import Architecture
from tdtrain.config.schema import Config
from tdtrain.data.task import Task
from tdtrain.runs.folder import RunFolder
from tdtrain.terminal import say
from tdtrain.training import build
from tdtrain.training.attempt import guarantees
from tdtrain.training.trainer import build_trainer


def refit(config: Config, tested: Task, architecture: Architecture, best_step: int, steps: int) -> int | None:
    """Write the weights that `predict` uses, and return their number of steps. None if the task wants none.

    Nothing is left to validate on, so it takes the steps that were best, in proportion to the data.
    """
    if (task := tested.for_refit()) is None:
        return None
    folder = RunFolder(str(config.out)).refit_folder
    steps = min(math.ceil(best_step * task.size("train") / tested.size("train")), steps)
    say(f"Training again on all the data, for {steps:,} steps")
    length = {"max_steps": steps, "max_epochs": None, "min_epochs": None, "min_steps": None}
    quiet = {"limit_val_batches": 0, "val_check_interval": 1, "enable_progress_bar": False, "profiler": None}
    config = config.changed(trainer=length | quiet)
    module = build.for_refit(config, task, architecture)
    trainer = build_trainer(config, guarantees(config, folder), [], module)
    if steps:
        checkpoint = folder.checkpoint if folder.checkpoint.exists() else None
        trainer.fit(module, build.datamodule(config, task), ckpt_path=checkpoint)
    if trainer.is_global_zero:
        folder.write_description(task.description)
        folder.write_weights(module.evaluated.weights())
    return steps
