"""`metrics.csv`, and the figures of a training step that go into it."""

import csv
import io
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from torch import Tensor
from torch.optim import Optimizer

from tdtrain.files import write_text
from tdtrain.parallel.shards import total_norm
from tdtrain.training.callbacks import diverged
from tdtrain.training.losses import StepLoss, loss_count, sample_count

TRAINING_COLUMNS = ("step", "train/loss", "lr", "grad_norm", "samples_per_second")


@dataclass
class History:
    """It travels in the checkpoint, so that it cannot disagree with the weights after a kill."""

    rows: list[dict[str, float]] = field(default_factory=list)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    best_step: int = 0
    best_error: float = math.inf
    """The validation score, negated if higher is better."""
    stale: int = 0
    """Validations since the best one."""
    validated_step: int = -1
    seconds: float = 0.0


class MetricsCSV(Logger):
    """One row for each logged step. Lightning's CSVLogger loses rows to a kill, and cannot resume."""

    name, version = "lightning", ""  # a ModelCheckpoint writes under these
    trainer: Trainer

    def __init__(self, file: Path, history: History) -> None:
        self.file, self.history = file, history
        self._columns: list[str] = []
        self._last_row_at = 0

    @property
    def save_dir(self) -> str:
        return str(self.file.parent)

    def log_hyperparams(self, *parameters: Any, **options: Any) -> None:
        """They are in `config.yaml`."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.trainer.state.fn != "test":  # those are in `result.json`
            is_endless = self.trainer.num_training_batches == math.inf
            self.add({name: value for name, value in metrics.items() if not (is_endless and name == "epoch")})

    def add(self, values: dict[str, float]) -> None:
        """To the row of the trainer's step."""
        rows, step = self.history.rows, self.trainer.global_step
        is_new = not rows or rows[-1]["step"] != step
        rows[len(rows) - (not is_new) :] = [({} if is_new else rows[-1]) | values | {"step": step}]
        if not self.trainer.is_global_zero:
            return None
        if not self._columns or values.keys() - self._columns:
            return self.rewrite()
        with self.file.open("r+b") as file:
            self._last_row_at = file.seek(0, io.SEEK_END) if is_new else file.seek(self._last_row_at)
            file.write(self._lines(rows[-1:]).encode())
            file.truncate()
        return None

    def pass_on(self, values: dict[str, float], step: int) -> None:
        """To the other loggers, which get the module's own values from Lightning."""
        for logger in self.trainer.loggers:
            if logger is not self and values:
                logger.log_metrics(values, step)

    def rewrite(self) -> None:
        """From the history, which drops the rows that a kill left after the checkpoint."""
        rows = self.history.rows
        self._columns = list(dict.fromkeys([*TRAINING_COLUMNS, *(key for row in rows for key in row)]))
        earlier = self._lines([{key: key for key in self._columns}, *rows[:-1]])
        write_text(self.file, earlier + self._lines(rows[-1:]))
        self._last_row_at = len(earlier.encode())

    def _lines(self, rows: list[Any]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()


class StepLog(Callback):
    """Logs the loss that any module returns, the learning rate, the gradient's norm and the speed."""

    def __init__(self, log: MetricsCSV) -> None:
        self.csv = log

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.csv.trainer = trainer

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.is_global_zero:
            self.csv.rewrite()

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._step = self._logged_step = trainer.global_step
        self._loss, self._samples, self._clock = StepLoss(), 0, time.perf_counter()
        self._figures: dict[str, Any] = {}

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Optimizer) -> None:
        if optimizer is not trainer.optimizers[0]:
            return
        group = optimizer.param_groups[getattr(module, "main_group", 0)]
        self._figures = {"lr": group["lr"]} if "lr" in group else {}
        if not hasattr(module, "grad_norm") and self._is_due(trainer, trainer.global_step + 1):
            gradients = [weight.grad for weight in module.parameters() if weight.grad is not None]
            self._figures["grad_norm"] = total_norm([grad for grad in gradients if not grad.is_sparse])

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):  # Lightning has divided it among the accumulated batches
            self._loss.add(loss.mean() * trainer.accumulate_grad_batches, loss_count(module, batch))
        self._samples += sample_count(trainer, batch)
        if trainer.global_step > self._step:
            self._loss.end_step()
            is_due, self._step = self._is_due(trainer, trainer.global_step), trainer.global_step
            if is_due:
                self._log(trainer, module)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        if _is_between_steps(trainer):
            self._log(trainer, module)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if _is_between_steps(trainer):
            self._lap()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._log(trainer, module)

    def _is_due(self, trainer: Any, step: int) -> bool:
        """Under manual optimisation, a batch may take several steps."""
        return step // trainer.log_every_n_steps > self._step // trainer.log_every_n_steps

    def _log(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.global_step == self._logged_step:
            return
        figures = self._figures | (
            {} if (norm := getattr(module, "grad_norm", None)) is None else {"grad_norm": norm}
        )
        row = {
            name: float(value) for name, value in figures.items() if isinstance(value, Tensor | float | int)
        }
        if (loss := self._loss.mean(module.device)) is not None:
            if not math.isfinite(loss):
                raise diverged(trainer)
            row["train/loss"] = loss
        seconds = self._lap()
        if self._samples:
            row["samples_per_second"] = round(self._samples / seconds, 1)
        self._logged_step, self._samples = trainer.global_step, 0
        self.csv.add(row)
        self.csv.pass_on(
            {name: row[name] for name in row.keys() - trainer.callback_metrics}, trainer.global_step - 1
        )

    def _lap(self) -> float:
        previous, self._clock = self._clock, time.perf_counter()
        self.csv.history.seconds += self._clock - previous
        return self._clock - previous


def _is_between_steps(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking
