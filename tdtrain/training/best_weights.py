"""Choosing the weights to test, by the task's metric or by a value that the module logs."""

import math
import re
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, distributed, nn

from tdtrain.config.own_module import USUAL_MONITOR, OwnModule
from tdtrain.config.schema import Config
from tdtrain.data.evaluator import Score, SplitBatches, predicting, score_split
from tdtrain.data.scaled_model import ScaledModel, predictor_of, weights_of
from tdtrain.data.task import Split, Task
from tdtrain.errors import UsageError, note, suggestion
from tdtrain.runs.folder import FORMAT
from tdtrain.terminal import number
from tdtrain.training.callbacks import diverged
from tdtrain.training.metrics_csv import History, MetricsCSV
from tdtrain.training.module import LatticeModule, scoring_metrics
from tdtrain.training.strategies import whole_weights

FIRST_LOADER = "/dataloader_idx_0"
SPLIT_IN_NAME = re.compile(r"^(val|valid|validation|test)[/_]|[/_](val|valid|validation|test)$")
VALIDATION_IN_NAME = re.compile(SPLIT_IN_NAME.pattern.replace("|test", ""))


class BestWeights(Callback):
    """Keeps the weights with the best validation score, or the last ones, and stops early.

    Under a task's metric the starting weights compete too, which Lightning's own callbacks cannot offer:
    they may be a baseline.
    """

    csv: MetricsCSV

    def __init__(
        self, config: Config, task: Task | None, model: nn.Module | None, module: LightningModule
    ) -> None:
        self.config, self.task, self.model, self.module, self.history = config, task, model, module, History()
        own = OwnModule.of(config)
        self.scores_itself = own.replaces("validation_step") or self.predictor is None
        """Or else the task scores it, beside its baselines."""
        self.metrics = scoring_metrics(config, module)
        self.latest = ""
        """The last validation's score, for the progress bar."""
        self._validated: dict[str, Tensor] = {}

    @property
    def predictor(self) -> ScaledModel | None:
        return predictor_of(self.module, self.model, self.task.description) if self.task else None

    @property
    def network(self) -> nn.Module:
        """What the best weights are those of. A module of the user's may have more than its model."""
        if self.config.module:
            return self.module
        evaluated: Any = self.module.evaluated
        return evaluated.model if isinstance(evaluated, ScaledModel) else evaluated

    def require_batches(self, trainer: Trainer) -> None:
        """Note how many batches of each of the task's splits are scored."""
        limits: dict[Split, Any] = {"val": trainer.limit_val_batches, "test": trainer.limit_test_batches}
        for split, limit in limits.items() if self.task else ():
            whole = len(SplitBatches(self.task, split, self.config.batch_size))  # type: ignore[arg-type]
            limits[split] = min(limit, whole) if isinstance(limit, int) else int(limit * whole)
            if limit and not limits[split]:
                raise UsageError(
                    f"trainer.limit_{split}_batches={limit} leaves none of the {whole} batches. Raise it."
                )
        self.limits = limits

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["tdtrain"] = {"format": FORMAT, "history": vars(self.history)}

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        vars(self.history).update(checkpoint.get("tdtrain", {}).get("history", {}))
        trainer.should_stop |= self._is_out_of_patience()

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        config = self.config
        needs_logs = config.monitor not in (None, USUAL_MONITOR) or (
            self.scores_itself and config.early_stopping.patience
        )
        if needs_logs and not trainer.enable_validation:
            raise UsageError(
                "monitor and early_stopping.patience need validation: a validation_step and its loader."
            )
        if self.history.validated_step < 0 and not (self.scores_itself or self.config.monitor):
            self._validate(trainer)

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        trainer.should_stop |= 0 <= trainer.max_steps <= trainer.global_step  # which makes Lightning validate
        if not (self.scores_itself or trainer.enable_validation) and self.limits["val"]:
            done = index + 1 if trainer.check_val_every_n_epoch else trainer.fit_loop.total_batch_idx + 1
            if done % trainer.val_check_batch == 0:  # type: ignore[operator]
                self._validate(trainer)

    def on_validation_batch_start(
        self, trainer: Trainer, module: Any, batch: Any, index: int, dataloader_idx: int = 0
    ) -> None:
        if not (index or dataloader_idx):  # a callback that averages weights has swapped its own in by now
            self._validated = weights_of(self.network)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking or not self._validated:
            return
        if self.config.monitor:
            logged = logged_values(trainer.callback_metrics)
            if name := self._monitored(logged):
                self.csv.add(self.of_validation(logged))
                self._judge(trainer, name, logged[name], self.config.monitor_mode == "max")
        elif not self.scores_itself:
            score = module.scores if isinstance(module, LatticeModule) else None
            if score:
                self._judge_score(trainer, score)
            else:
                self._validate(trainer)

    def of_validation(self, logged: Mapping[str, float]) -> dict[str, float]:
        """The values that are named for it, and the monitored one."""
        return {
            name: value
            for name, value in logged.items()
            if VALIDATION_IN_NAME.search(stem := name.removesuffix(FIRST_LOADER))
            or self.config.monitor in (name, stem)
        }

    def has_unjudged_weights(self, trainer: Trainer) -> bool:
        """After training: the last step may have had no validation, or a callback may have averaged since."""
        were_changed = bool(self._validated) and not _are_equal(weights_of(self.network), self._validated)
        history = self.history
        return were_changed or history.validated_step < trainer.global_step or not history.best_weights

    def judge_last(self, trainer: Trainer, checkpoint: Path) -> None:
        if self.config.monitor and trainer.enable_validation:
            trainer.validate(self.module, datamodule=trainer.datamodule, verbose=False)  # type: ignore[attr-defined]
            if not self.history.best_weights:
                note(f"Validation gave no number as {self.config.monitor}, so the last weights are tested.")
                self._keep(trainer, weights_of(self.network), math.inf)
        elif self.scores_itself:
            self._keep(trainer, weights_of(self.network), math.inf)
        else:
            self.module.to(trainer.strategy.root_device)
            self._validate(trainer)
        if trainer.is_global_zero and checkpoint.exists():  # it was taken before
            stored = trainer.strategy.checkpoint_io.load_checkpoint(checkpoint)
            self.on_save_checkpoint(trainer, self.module, stored)
            trainer.strategy.checkpoint_io.save_checkpoint(stored, checkpoint)

    def stopped_early(self, trainer: Trainer) -> bool:
        epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else math.inf
        steps = trainer.max_steps if trainer.max_steps >= 0 else math.inf
        return trainer.global_step < steps and trainer.current_epoch < epochs

    def _validate(self, trainer: Trainer) -> None:
        """By the task, outside Lightning's loop: users' callbacks expect none before the first step."""
        data: Any = trainer.datamodule  # type: ignore[attr-defined]
        predict = {"model": predicting(self.predictor, data.task.objective)}
        with whole_weights(trainer):
            self._validated = weights_of(self.network)
            if self.limits["val"]:
                batches = data.split_batches("val")
                scores = score_split(batches, predict, self.metrics, self.module.device, self.limits["val"])
        if not self.limits["val"]:
            self.csv.add({})
            return self._keep(trainer, self._validated, math.inf)
        return self.csv.pass_on(self._judge_score(trainer, scores["model"]), trainer.global_step)

    def _judge_score(self, trainer: Trainer, score: Score) -> dict[str, float]:
        assert self.task
        if not score.metrics["count"]:
            raise UsageError(
                "The validation split has no target to score. Change task.split, or use more data."
            )
        values = score.metrics | ({} if math.isnan(score.loss) else {"loss": score.loss})
        row, objective = {f"val/{name}": value for name, value in values.items()}, self.task.objective
        self._judge(trainer, f"val/{objective.metric}", values[objective.metric], objective.higher_is_better)
        self.csv.add(row)
        return row

    def _judge(self, trainer: Trainer, name: str, value: float, higher_is_better: bool) -> None:
        may_be_undefined = self.config.monitor and "loss" not in name  # as a correlation is, early on
        if not (math.isfinite(value) or may_be_undefined):
            if trainer.global_step:
                raise diverged(trainer)
            raise UsageError(
                f"The validation {bare_name(name)} is {value} before any training. "
                "Look for infinity in the data, or NaN at present cells."
            )
        history, error = self.history, -value if higher_is_better else value
        history.validated_step, history.stale = trainer.global_step, history.stale + 1
        if error < history.best_error:
            self._keep(trainer, self._validated, error)
        elif self.config.keep_weights == "last":
            history.best_weights, history.best_step = self._validated, trainer.global_step
        self.latest = f"val {bare_name(name)} {number(value)}"
        trainer.should_stop |= self._is_out_of_patience()

    def _keep(self, trainer: Trainer, weights: dict[str, Tensor], error: float) -> None:
        history = self.history
        history.best_weights, history.best_error, history.stale = weights, error, 0
        history.best_step = history.validated_step = trainer.global_step

    def _monitored(self, logged: dict[str, float]) -> str | None:
        """With several loaders, the first one's. Any spelling will do for the default, such as `val_loss`."""
        monitor, scores = str(self.config.monitor), self.of_validation(logged)
        for name in sorted(scores, key=lambda name: not name.startswith(monitor)):
            stem = name.removesuffix(FIRST_LOADER)
            if monitor in (name, stem) or (monitor == USUAL_MONITOR and bare_name(stem) == "loss"):
                return name
        if scores or "monitor" in self.config._given or self.config.early_stopping.patience:
            raise UsageError(
                f"The module logs no {monitor}.{suggestion(monitor, logged)} "
                f"Set monitor= to a name that it logs: {', '.join(logged) or 'there is none'}."
            )
        return None

    def _is_out_of_patience(self) -> bool:
        patience = self.config.early_stopping.patience
        return patience is not None and self.history.stale >= patience


def logged_values(logged: Mapping[str, Any]) -> dict[str, float]:
    """Each one's mean over the processes that logged it, so that all decide alike. All must call it."""
    shares = [{name: float(value) for name, value in logged.items() if torch.as_tensor(value).numel() == 1}]
    if distributed.is_initialized():
        own, shares = shares[0], shares * distributed.get_world_size()
        distributed.all_gather_object(shares, own)
    names = dict.fromkeys(name for share in shares for name in share)
    return {name: statistics.fmean(share[name] for share in shares if name in share) for name in names}


def _are_equal(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def bare_name(name: str) -> str:
    """`val/loss`, `test_loss` and `loss/valid` are all `loss`."""
    return SPLIT_IN_NAME.sub("", name, count=1)
