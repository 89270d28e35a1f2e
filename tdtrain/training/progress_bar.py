"""The progress bar."""

import math
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from tdtrain.terminal import console, number, say
from tdtrain.training.best_weights import BestWeights
from tdtrain.training.optim import total_steps


class StepBar(ProgressBar):
    """One bar for the whole run, in a terminal or a notebook. Elsewhere, each validation is a message."""

    def __init__(self, best: BestWeights) -> None:
        super().__init__()
        self.best, self.enabled = best, True
        self.progress: Progress | None = None

    def disable(self) -> None:
        self.enabled = False

    def enable(self) -> None:
        self.enabled = True

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.total, terminal = total_steps(trainer), console()
        if not module.automatic_optimization and trainer.max_steps < 0:  # a batch may take several steps
            self.total = math.inf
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
        if self.progress:
            self.progress.update(self.task, description=self._text())
        elif self.enabled and trainer.state.fn == "fit" and not trainer.sanity_checking:
            total = f"/{self.total}" if math.isfinite(self.total) else ""
            say(f"step {trainer.global_step}{total}  {self._text()}")

    def on_train_end(self, *arguments: Any) -> None:
        if self.progress:
            self.progress.stop()
            self.progress = None

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self.on_train_end()

    def _text(self) -> str:
        loss = next(
            (row["train/loss"] for row in self.best.history.rows[:-3:-1] if "train/loss" in row), None
        )
        return f"loss {number(loss)}  {self.best.latest}".strip()
