"""One attempt at a run: the callbacks and loggers that keep its guarantees, and its hold on the folder."""

import os
import secrets
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback, ProgressBar
from lightning.pytorch.loggers import Logger

from tdtrain.config.architecture import Architecture
from tdtrain.config.keys import flatten
from tdtrain.config.schema import Config, WandbConfig
from tdtrain.data.draws import seed_all
from tdtrain.data.scaled_model import has_own_forward
from tdtrain.errors import Interrupted, note
from tdtrain.ops.library import kernels_in_use
from tdtrain.parallel.process_group import Peers
from tdtrain.processes import SignalFlag
from tdtrain.runs.digests import data_digest
from tdtrain.runs.folder import RunFolder, locked
from tdtrain.runs.provenance import environment
from tdtrain.runs.resume import Status, keep_result, run_status
from tdtrain.terminal import say
from tdtrain.training.best_weights import BestWeights
from tdtrain.training.callbacks import ExactResume, GlobalLossCount, StopOnSignal
from tdtrain.training.loggers import SafeWandbLogger, build_loggers
from tdtrain.training.metrics_csv import MetricsCSV, StepLog
from tdtrain.training.progress_bar import StepBar
from tdtrain.training.replay import ReplayLoaders
from tdtrain.training.route_record import RouteRecord
from tdtrain.training.throughput import Throughput
from tdtrain.training.trainer import own_callbacks

OPENINGS = {"new": "Writing to", "unfinished": "Resuming", "extended": "Extending"}


class Attempt:
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        peers: Peers,
        architecture: Architecture | None,
        best: BestWeights,
    ) -> None:
        self.config, self.folder, self.peers = config, folder, peers
        self.architecture, self.best = architecture, best
        self.checkpoint: Path | None = None
        """The one to go on from, once the folder is opened."""
        self.wandb = (
            SafeWandbLogger(config.logger, folder.path) if isinstance(config.logger, WandbConfig) else None
        )
        self.own_loggers = build_loggers(config, folder.path)
        chosen: list[Logger] = [*self.own_loggers, *filter(None, [self.wandb])]
        self.loggers = [*chosen, csv := MetricsCSV(folder.metrics, best.history)]
        best.csv, users = csv, own_callbacks(config)
        self.callbacks = [*guarantees(config, folder), StepLog(csv), RouteRecord(folder), *users, best]
        if config.datamodule:
            self.callbacks.append(LambdaCallback(on_train_start=self._record_prepared_data))
        if chosen:
            self.callbacks.append(Throughput(chosen))
        if config.trainer.enable_progress_bar and not any(isinstance(own, ProgressBar) for own in users):
            self.callbacks.append(StepBar(best))

    @contextmanager
    def opened(self, trainer: Trainer, digests: dict[str, str]) -> Iterator[bool]:
        """Lock the folder and start the loggers. Yields False if another attempt has finished the run."""
        self.best.require_batches(trainer)
        on_cpu = self.architecture and trainer.strategy.root_device.type == "cpu"
        kernels = kernels_in_use() if on_cpu else None  # compiling them now takes nothing from `max_time`
        self.peers.meet()  # all have read the folder, before the first one changes it
        with ExitStack() as stack:
            status = None
            if self.peers.is_first:
                stack.enter_context(locked(self.folder.path))
                status = self._begin(digests, kernels)
            if (status := self.peers.from_first(status)) == "finished":
                yield False
                return
            if status != "new" and self.folder.checkpoint.exists():
                self.checkpoint = self.folder.checkpoint
            # From here on, a signal waits for W&B and for the result.
            flag = stack.enter_context(SignalFlag())
            if self.wandb and self.peers.is_first:
                self.wandb.trainer = trainer  # type: ignore[assignment]
                stack.enter_context(self.wandb.open(self.folder.record()["id"], self.config.plain()))
            for logger in self.own_loggers:
                logger.log_hyperparams(self.config.plain())
            if flag.signal and trainer.world_size == 1:
                raise Interrupted(flag.signal)
            self.seed_data()
            with _advising_resume(self.folder):
                yield True

    def seed_data(self) -> None:
        """Before each `setup` of a DataModule, so that an unseeded split is the same in training and test."""
        seed_all("data", self.config.seed)

    def _begin(self, digests: dict[str, str], kernels: str | None) -> Status:
        folder, config = self.folder, self.config
        if (status := run_status(folder, config, digests)) == "finished":
            return status
        if status == "new":
            facts = {"id": self._run_id(), "digests": digests, "cpu_kernels": kernels} | environment()
            task, model, module = self.best.task, self.best.model, self.best.module
            facts |= {"own_forward": has_own_forward(module)} if config.module else {}
            if model is not None and getattr(config.model, "freeze", False):
                facts["unfrozen"] = [
                    name for name, weight in model.named_parameters() if weight.requires_grad
                ]
            description = task.description if task else getattr(model, "description", None)
            folder.begin(facts, config, description, self.architecture)
        if status == "extended":
            keep_result(folder)
        folder.write_config(config)
        if (before := folder.record().get("cpu_kernels", kernels)) != kernels:
            note(
                f"The run began with {before or 'no'} CPU kernels, and goes on with {kernels or 'none'}. "
                "They round differently, so its weights will not be an unbroken run's to the last bit."
            )
            folder.amend({"cpu_kernels": kernels, "earlier_cpu_kernels": before})
        say(f"{OPENINGS[status]} {folder.path}")
        return status

    def _record_prepared_data(self, trainer: Trainer, module: LightningModule) -> None:
        """What a DataModule downloads into a folder that it was given is no change, when the run resumes."""
        if self.peers.is_first and self.checkpoint is None:
            keys = flatten({"datamodule": self.config.values()["datamodule"]})
            files = {key: digest for key, value in keys.items() if (digest := data_digest(None, key, value))}
            self.folder.amend({"digests": self.folder.record()["digests"] | files})

    def _run_id(self) -> str:
        if {"WANDB_SWEEP_ID", "WANDB_RUN_ID"} <= os.environ.keys():  # a sweep's agent has made the run
            return os.environ["WANDB_RUN_ID"]
        folder = self.folder
        killed_before_saving = folder.config_file.exists() and folder.config() == self.config.plain()
        return folder.record()["id"] if killed_before_saving else secrets.token_hex(4)


def guarantees(config: Config, folder: RunFolder) -> list[Callback]:
    """A clean stop, an exact resume, and the same step on any number of processes."""
    saves = config.trainer.options.get("enable_checkpointing", True)
    resume = ExactResume(folder.checkpoint if saves else None, config.checkpoint.every_n_steps, config.seed)
    return [
        StopOnSignal(),
        resume,
        GlobalLossCount(),
        *([] if config.uses("task") else [ReplayLoaders(config.seed)]),
    ]


@contextmanager
def _advising_resume(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Interrupted as stop:
        advice = f"{stop} To continue, run it again with out={folder.path}"
        raise Interrupted(stop.signal, advice, stop.is_agreed) from None
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):  # Lightning's answer to one
            raise Interrupted(signal.SIGINT) from None
        raise
