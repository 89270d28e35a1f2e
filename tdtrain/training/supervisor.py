"""What happens between steps: logging, validation, early stopping and checkpoints."""

import math
import time
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from tdtrain.errors import Diverged, UsageError
from tdtrain.training.display import ProgressBar
from tdtrain.training.folder import FORMAT, RunFolder
from tdtrain.training.history import History, MetricsFile
from tdtrain.training.learner import Learner
from tdtrain.training.scoring import Scorer, predicting
from tdtrain.training.tracking import Tracker


class Supervisor(Callback):
    """One callback, because the order matters: a step is validated and logged before it is saved."""

    def __init__(self, learner: Learner, validation: Scorer, folder: RunFolder, tracker: Tracker) -> None:
        self.learner, self.validation, self.folder, self.tracker = learner, validation, folder, tracker
        self.settings, self.history = learner.settings, History()
        self.metrics_file: MetricsFile | None = None
        self.bar = ProgressBar(self.settings.trainer.max_steps, learner.objective.metric)
        self.interrupted = 0

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["tdtrain"] = {"format": FORMAT, "history": vars(self.history)}

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.history = History(**checkpoint["tdtrain"]["history"])
        trainer.should_stop = self._out_of_patience()

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not self.history.rows:  # the starting weights compete too: they may be a baseline, or pretrained
            self.history.rows.append({"step": 0} | self._validate(0))
            self.tracker.log(self.history.rows[0])
        if trainer.is_global_zero:
            self.metrics_file = MetricsFile(self.folder.metrics, self.history.rows)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.learner.interrupts.install()  # over Lightning's handler, which hangs with several processes
        self._step = self._timed_step = self._saved_step = trainer.global_step
        self._clock = time.perf_counter()
        if trainer.is_global_zero and self.settings.trainer.enable_progress_bar:
            self.bar.start(trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *batch: Any) -> None:
        if trainer.global_step == self._step:  # gradients are still being accumulated
            return
        self._step = step = trainer.global_step
        self.learner.update_average()
        validate = step % self.settings.trainer.validate_every == 0 or step == self.settings.trainer.max_steps
        if validate or step % self.settings.trainer.log_every_n_steps == 0:
            self._log(trainer, validate)
        self.bar.advance(step)
        self.interrupted = self.learner.signal
        trainer.should_stop |= bool(self.interrupted) or self._out_of_patience()
        if self.interrupted or step % self.settings.checkpoint.every_n_steps == 0:
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not self.interrupted and self.history.validated_step < self._step:  # trainer.max_time ended it
            self._log(trainer, validate=True)
            self._save(trainer)
        elif self._saved_step < self._step:
            self._save(trainer)
        self.bar.stop()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self.bar.stop()

    def _log(self, trainer: Trainer, validate: bool) -> None:
        learner, step, rows = self.learner, self._step, self.history.rows
        loss = learner.loss.item()
        self._require_finite(math.isfinite(loss))
        samples = (step - self._timed_step) * self.settings.batch_size * trainer.accumulate_grad_batches
        row = {"step": step, "train/loss": loss, "lr": learner.lr, "grad_norm": learner.grad_norm.item()}
        row["samples_per_second"] = round(samples / self._lap(), 1)
        if validate:
            row |= self._validate(step)
            self._lap()
        self._timed_step = step
        if rows[-1]["step"] == step:
            rows[-1] = row | rows[-1]
            self.metrics_file = self.metrics_file and MetricsFile(self.folder.metrics, rows)
        else:
            rows.append(row)
            if self.metrics_file:
                self.metrics_file.append(row)
        self.tracker.log(row)
        self.bar.show(row)

    def _validate(self, step: int) -> dict[str, float]:
        candidate, objective, history = self.learner.candidate, self.learner.objective, self.history
        with torch.compiler.set_stance("force_eager"):
            metrics = self.validation.score({"model": predicting(candidate, objective)})["model"].metrics
        if not metrics["count"]:
            raise UsageError(
                "The validation split has no target to score. Change task.split, or use more data."
            )
        error = -metrics[objective.metric] if objective.higher_is_better else metrics[objective.metric]
        if step == 0 and not math.isfinite(error):
            raise UsageError(
                f"The validation {objective.metric} is {error} before any training. "
                "Look for infinity in the data, or NaN at present cells."
            )
        self._require_finite(math.isfinite(error))
        history.validated_step, history.stale = step, history.stale + 1
        if error < history.best_error:
            history.best_error, history.best_step, history.stale = error, step, 0
            history.best_weights = candidate.weights()
        return {f"val/{name}": value for name, value in metrics.items()}

    def _save(self, trainer: Trainer) -> None:
        self._require_finite(bool(torch.stack([p.isfinite().all() for p in self.learner.parameters()]).all()))
        trainer.save_checkpoint(self.folder.checkpoint, weights_only=False)
        self._saved_step = self._step

    def _out_of_patience(self) -> bool:
        patience = self.settings.early_stopping.patience
        return patience is not None and self.history.stale >= patience

    def _lap(self) -> float:
        previous, self._clock = self._clock, time.perf_counter()
        self.history.seconds += self._clock - previous
        return self._clock - previous

    def _require_finite(self, finite: bool) -> None:
        if not finite:
            raise Diverged(
                f"The loss became NaN or infinite by step {self.learner.global_step}. "
                f"Lower optim.lr (now {self.settings.optim.lr:g}), or look for infinity in the data."
            )
