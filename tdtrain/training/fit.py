"""One run, from its folder's lock to its last checkpoint."""

import os
import secrets
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning import Trainer
from torch import distributed

from tdtrain.data.feeding import TaskData
from tdtrain.data.task import Task
from tdtrain.training.architecture import Architecture
from tdtrain.training.conclusion import conclude
from tdtrain.training.display import say
from tdtrain.training.folder import RunFolder, locked
from tdtrain.training.interrupts import Interrupts
from tdtrain.training.learner import Learner
from tdtrain.training.predictor import Predictor
from tdtrain.training.provenance import environment
from tdtrain.training.resume import report_finished, standing
from tdtrain.training.scoring import Place, Scorer
from tdtrain.training.settings import Settings
from tdtrain.training.supervisor import Supervisor
from tdtrain.training.tracking import Tracker


@dataclass
class Job:
    settings: Settings
    digests: dict[str, str]
    task: Task
    architecture: Architecture
    predictor: Predictor
    pretrained: set[str] = field(default_factory=set)
    """The names of the parameters that start from a pretrained model."""


def train(job: Job, trainer: Trainer) -> None:
    """Fit, test and write the run folder, on all processes. If interrupted, save and raise `SystemExit`."""
    settings, tracker = job.settings, Tracker()
    trainer.strategy.setup_environment()  # joins the processes, so that the first can choose for all
    with ExitStack() as stack:
        folder, state = _open_folder(job, stack, tracker) if trainer.is_global_zero else (None, None)
        folder, state = trainer.strategy.broadcast((folder, state))
        assert folder is not None
        if state == "finished":
            return report_finished(folder)
        interrupts = stack.enter_context(Interrupts())
        if settings.trainer.precision == "64-true":
            job.predictor.double()  # before a checkpoint is loaded into it
        learner = Learner(job.predictor, job.task.objective, settings, interrupts, job.pretrained)
        place = Place(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
        supervisor = Supervisor(learner, Scorer(job.task, "val", settings.batch_size, place), folder, tracker)
        trainer.callbacks.append(supervisor)  # type: ignore[attr-defined]
        data = TaskData(job.task, settings.seed, settings.batch_size, settings.num_workers)
        resume_from = folder.checkpoint if state == "unfinished" else None
        trainer.fit(learner, datamodule=data, ckpt_path=resume_from, weights_only=True)
        if supervisor.interrupted:
            say(f"Saved at step {trainer.global_step}. To continue, run it again with out={folder.path}")
        else:
            conclude(job.task, job.predictor, supervisor, trainer.global_step, place)
        if distributed.is_initialized():
            trainer.strategy.barrier()
            distributed.destroy_process_group()
        if supervisor.interrupted:
            raise SystemExit(128 + supervisor.interrupted)
    return None


def _open_folder(job: Job, stack: ExitStack, tracker: Tracker) -> tuple[RunFolder, str]:
    settings = job.settings
    folder = RunFolder(settings.out or _new_path(settings))
    config = settings.plain() | {"out": str(folder.path)}
    stack.enter_context(locked(folder.path))
    state = standing(folder, config, job.digests)
    if state == "finished":
        return folder, state
    if state == "new":
        facts = {"id": _run_id(folder, config), "task": settings.task.name, "digests": job.digests}
        folder.begin(facts | environment(), job.task.description, job.architecture)
    folder.write_config(config)
    say(f"{'Resuming' if state == 'unfinished' else 'Writing to'} {folder.path}")
    stack.enter_context(tracker.open(settings.logger, folder.path, folder.record()["id"], config))
    return folder, state


def _run_id(folder: RunFolder, config: dict[str, Any]) -> str:
    if "WANDB_SWEEP_ID" in os.environ and "WANDB_RUN_ID" in os.environ:  # a sweep's agent has made the run
        return os.environ["WANDB_RUN_ID"]
    killed_before_saving = folder.config_file.exists() and folder.config() == config
    return folder.record()["id"] if killed_before_saving else secrets.token_hex(4)


def _new_path(settings: Settings) -> Path:
    names = (Path(name.rpartition(":")[2]).stem for name in (settings.model.name, settings.task.name))
    return Path("outputs", "_".join([time.strftime("%Y-%m-%d_%H-%M-%S"), *names, secrets.token_hex(2)]))
