"""Following a run: `metrics.csv`, the best weights, early stopping and the progress bar."""

import csv
import io
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor

from tdtrain.data.evaluator import Score, predicting, score_split
from tdtrain.errors import UsageError
from tdtrain.files import write_text
from tdtrain.runs.folder import FORMAT
from tdtrain.terminal import console, number, say
from tdtrain.training.callbacks import diverged
from tdtrain.training.module import LatticeModule

TRAINING_COLUMNS = ("step", "train/loss", "lr", "grad_norm", "samples_per_second")


@dataclass
class History:
    """It travels in the checkpoint, so that it cannot disagree with the weights after a kill."""

    rows: list[dict[str, float]] = field(default_factory=list)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    best_step: int = 0
    best_error: float = math.inf
    """The validation metric, negated if higher is better."""
    stale: int = 0
    """Validations since the best one."""
    validated_step: int = -1
    seconds: float = 0.0


class MetricsCSV(Logger):
    """One row for each logged step. Lightning's CSVLogger loses rows to a kill, and cannot resume."""

    name, version = "lightning", ""  # a ModelCheckpoint writes under these

    def __init__(self, file: Path, history: History) -> None:
        self.file, self.history, self.trainer = file, history, None
        self._columns: list[str] = []
        self._last_row_at = 0

    @property
    def save_dir(self) -> str:
        return str(self.file.parent)

    def log_hyperparams(self, *parameters: Any, **options: Any) -> None:
        """They are in `config.yaml`."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        trainer: Any = self.trainer
        rows, values = self.history.rows, dict(metrics)
        if trainer.num_training_batches == math.inf:
            values.pop("epoch", None)
        self.add(trainer.global_step if rows else 0, values)

    def add(self, step: int, values: dict[str, float]) -> None:
        rows = self.history.rows
        is_new = not rows or rows[-1]["step"] != step
        rows[len(rows) - (not is_new) :] = [({"step": step} if is_new else rows[-1]) | values]
        if not self.trainer.is_global_zero:  # type: ignore[attr-defined]
            return None
        if not self._columns or values.keys() - self._columns:
            return self.rewrite()
        with self.file.open("r+b") as file:
            self._last_row_at = file.seek(0, io.SEEK_END) if is_new else file.seek(self._last_row_at)
            file.write(self._lines(rows[-1:]).encode())
            file.truncate()
        return None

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


class BestWeights(Callback):
    """Logs each step's figures, keeps the weights with the best validation score, and stops early.

    The starting weights compete too, which Lightning's own callbacks cannot offer: they may be a baseline.
    """

    def __init__(self, log: MetricsCSV, patience: int | None, batch_size: int, val_batches: int) -> None:
        self.csv, self.history, self.patience = log, log.history, patience
        self.batch_size, self.val_batches = batch_size, val_batches

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["tdtrain"] = {"format": FORMAT, "history": vars(self.history)}

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        vars(self.history).update(checkpoint["tdtrain"]["history"])
        trainer.should_stop = self._is_out_of_patience()

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        self.csv.trainer = trainer  # type: ignore[assignment]
        if not self.history.rows:
            self._validate(trainer, module)
        elif trainer.is_global_zero:
            self.csv.rewrite()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._step = self._logged_step = trainer.global_step
        self._clock = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *batch: Any) -> None:
        if trainer.global_step == self._step:  # gradients are still being accumulated
            return
        self._step = trainer.global_step
        if self._step % trainer.log_every_n_steps == 0:  # type: ignore[attr-defined]
            self._log_step(trainer, module)
        trainer.should_stop |= self._step == trainer.max_steps  # which makes Lightning validate

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        if not trainer.sanity_checking:
            self._log_step(trainer, module)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if not trainer.sanity_checking:
            self._judge(trainer, module, module.scores, forward=False)
            self._lap()
            trainer.should_stop |= self._is_out_of_patience()

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._log_step(trainer, module)
        if self.history.validated_step < trainer.global_step:
            self._validate(trainer, module)

    def _log_step(self, trainer: Trainer, module: Any) -> None:
        steps, self._logged_step = trainer.global_step - self._logged_step, trainer.global_step
        if not steps:
            return
        if not math.isfinite(loss := module.step_loss().item()):
            raise diverged(trainer)
        speed = steps * self.batch_size * trainer.accumulate_grad_batches / self._lap()
        row = {
            "lr": module.step_lr,
            "grad_norm": module.grad_norm.item(),
            "samples_per_second": round(speed, 1),
        }
        self._forward(trainer, row, trainer.global_step - 1)
        self.csv.add(trainer.global_step, {"train/loss": loss} | row)

    def _validate(self, trainer: Trainer, module: LatticeModule) -> None:
        """Outside Lightning's loop, so that the user's callbacks see no validation before the first step."""
        data: Any = trainer.datamodule  # type: ignore[attr-defined]
        predict = {"model": predicting(module.evaluated, data.task.objective)}
        scores = score_split(
            data.split_batches("val"), predict, module.metrics, module.device, self.val_batches
        )
        self._judge(trainer, module, scores["model"], forward=True)

    def _judge(self, trainer: Trainer, module: Any, score: Score, forward: bool) -> None:
        history, objective, step = self.history, module.objective, trainer.global_step
        error = score.metrics[objective.metric] * (-1 if objective.higher_is_better else 1)
        if self.val_batches and not score.metrics["count"]:
            raise UsageError(
                "The validation split has no target to score. Change task.split, or use more data."
            )
        if self.val_batches and not math.isfinite(error):
            raise (
                diverged(trainer)
                if step
                else UsageError(
                    f"The validation {objective.metric} is {error} before any training. "
                    "Look for infinity in the data, or NaN at present cells."
                )
            )
        history.validated_step, history.stale = step, history.stale + 1
        if error < history.best_error or not self.val_batches:  # without validation, the last weights
            history.best_error, history.best_step, history.stale = error, step, 0
            history.best_weights = module.evaluated.weights()
        values = score.metrics | ({} if math.isnan(score.loss) else {"loss": score.loss})
        row = {f"val/{name}": value for name, value in values.items()} if self.val_batches else {}
        if forward:
            self._forward(trainer, row, step)
        self.csv.add(step, row)

    def _forward(self, trainer: Trainer, row: dict[str, float], step: int) -> None:
        """To the user's loggers, which get the module's own values from Lightning."""
        for logger in trainer.loggers:
            if logger is not self.csv and row:
                logger.log_metrics(row, step)

    def _is_out_of_patience(self) -> bool:
        return self.patience is not None and self.history.stale >= self.patience

    def _lap(self) -> float:
        previous, self._clock = self._clock, time.perf_counter()
        self.history.seconds += self._clock - previous
        return self._clock - previous


class StepBar(ProgressBar):
    """One bar for the whole run, in a terminal or a notebook. Elsewhere, each validation is a message."""

    def __init__(self, history: History) -> None:
        super().__init__()
        self.history, self.enabled = history, True
        self.progress: Progress | None = None

    def disable(self) -> None:
        self.enabled = False

    def enable(self) -> None:
        self.enabled = True

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.total, self.validated, terminal = module.total_steps, "", console()
        if self.enabled and (terminal.is_terminal or terminal.is_jupyter):
            columns = BarColumn(30), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
            text = TextColumn("{task.description}", markup=False)
            self.progress = Progress(*columns, text, console=terminal, refresh_per_second=2)
            total = self.total if math.isfinite(self.total) else None
            self.task = self.progress.add_task("", total=total, completed=trainer.global_step)
            self.progress.start()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *batch: Any) -> None:
        if self.progress:
            self.progress.update(self.task, completed=trainer.global_step, description=self._text())

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking:
            return
        metric = module.objective.metric
        self.validated = f"  val {metric} {number(module.scores.metrics[metric])}"
        if self.progress:
            self.progress.update(self.task, description=self._text())
        elif self.enabled:
            total = f"/{self.total}" if math.isfinite(self.total) else ""
            say(f"step {trainer.global_step}{total}  {self._text()}")

    def on_train_end(self, *arguments: Any) -> None:
        if self.progress:
            self.progress.stop()
            self.progress = None

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self.on_train_end()

    def _text(self) -> str:
        return f"loss {number(self.history.rows[-1].get('train/loss'))}{self.validated}"
