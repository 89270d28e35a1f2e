"""Training once more after the test, on all of a task's data."""

import copy
import math
from dataclasses import replace

from tdtrain.config.architecture import Architecture
from tdtrain.config.schema import Config
from tdtrain.data.datamodule import LatticeDataModule
from tdtrain.data.task import Task
from tdtrain.runs.folder import RunFolder
from tdtrain.runs.transfer import starting_model
from tdtrain.terminal import say
from tdtrain.training.callbacks import ExactResume, GlobalLossCount, StopOnSignal
from tdtrain.training.module import LatticeModule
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
    quiet = {"limit_val_batches": 0, "val_check_interval": 1, "enable_progress_bar": False}
    config = config.changed(trainer=length | quiet)
    architecture = replace(architecture, model=copy.deepcopy(architecture.model))  # the tested one stays
    model = starting_model(config, task.description, architecture)
    if config.trainer.precision == "64-true":
        model.double()
    module = LatticeModule._for_config(config, model.train(), architecture, task.objective)
    saves = config.trainer.options.get("enable_checkpointing", True)
    resume = ExactResume(folder.checkpoint if saves else None, config.checkpoint.every_n_steps, config.seed)
    trainer = build_trainer(config, [StopOnSignal(), resume, GlobalLossCount()], [])
    if steps:
        data = LatticeDataModule(task, config.batch_size, seed=config.seed, num_workers=config.num_workers)
        trainer.fit(module, data, ckpt_path=folder.checkpoint if folder.checkpoint.exists() else None)
    if trainer.is_global_zero:
        folder.write_description(task.description)
        folder.write_weights(module.evaluated.weights())
    return steps
