"""The LightningModule."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import torch
from lightning import LightningModule
from lightning.pytorch.callbacks import Timer
from torch import Tensor, distributed, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tdtrain.compose.stack import MLP
from tdtrain.config.architecture import Architecture
from tdtrain.config.build import build_each, build_loss, with_task_defaults
from tdtrain.config.request import Request
from tdtrain.config.schema import Config
from tdtrain.data.batch import Batch
from tdtrain.data.calling import Caller
from tdtrain.data.datamodule import MASK_INDEX, LatticeDataModule
from tdtrain.data.evaluator import Evaluator, Score
from tdtrain.data.objectives import Objective
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.data.task import Task
from tdtrain.errors import UsageError, require_choice
from tdtrain.mixers.base import Mixer
from tdtrain.ops.library import kernels_in_use
from tdtrain.runs.migrate.checkpoint import upgraded_hyperparameters
from tdtrain.runs.transfer import choose_architecture, new_config, starting_model
from tdtrain.training import hyperparameters
from tdtrain.training.losses import as_batch, inferred_objective, loss_sum
from tdtrain.training.optim import Clock, WarmupSchedule, build_optimizer, build_scheduler

TASK_KEYS = (
    *hyperparameters.KEYS,
    "model",
    "mixer",
    "seed",
    "standardize",
    "compile",
    "init_from",
    "trust_code",
)


class LatticeModule(LightningModule):
    """Trains a model that maps channels-last `x` to `y`, on batches of `(x, y)` or `(x, y, present)`.

    It logs `train/loss`, `val/loss`, `val/METRIC` and `test/METRIC`. A target of NaN or -1 (for
    classes) is not scored.

    Args:
        model: any `nn.Module`. It is given `present` only if its `forward` takes that.
        loss: a function of (prediction, target). By default the task's; without a task, the squared error
            of numbers or the cross-entropy of classes.
        metrics: torchmetrics metrics by name, beside the task's own.
        optim, scheduler: as in `tdtrain.train`: a preset's name, a dict of keys, or a class.
        trust_code: for `load_from_checkpoint`, lets the checkpoint name the user's own classes.
        stored: what a checkpoint keeps of all these. Leave it to `load_from_checkpoint`.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        loss: Any = None,
        *,
        metrics: Any = None,
        optim: Any = None,
        scheduler: Any = None,
        trust_code: bool = False,
        stored: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        given = {"loss": loss, "metrics": metrics, "optim": optim, "scheduler": scheduler}
        request = Request({key: each for key, each in given.items() if each is not None})
        self._stored = upgraded_hyperparameters(stored or {})
        self.model = hyperparameters.restored_model(model, self._stored, trust_code)
        self.objective: Objective | None = None
        self.scores: Score | None = None
        """Of the last validation or test, in full precision."""
        self.grad_norm: Tensor | None = None
        """Of the last step, before any clipping."""
        self._caller, self._compiled = Caller(self.model), False
        self._pending: list[tuple[Tensor, Tensor]] = []
        """The loss's sum and count in each batch of the step under way."""
        config, self._lacking = hyperparameters.restored_config(request, self._stored, trust_code)
        self._configure(config)

    @classmethod
    def for_task(cls, task: Task, **keys: Any) -> Self:
        """The model that `tdtrain.train` would build for `task`, with that task's loss, metrics and defaults.

        The keywords are `model`, `mixer`, `optim`, `scheduler`, `loss`, `metrics`, `seed`, `standardize`,
        `compile`, `init_from` and `trust_code`.
        """
        for key in keys:
            require_choice("keyword", key, TASK_KEYS)
        config = with_task_defaults(new_config(Request({"task": task} | keys)), task)
        architecture = choose_architecture(config, task.description)
        with torch.random.fork_rng(devices=[]):
            model = starting_model(config, task.description, architecture)
        return cls._for_config(config, model, architecture, task.objective)

    @classmethod
    def _for_config(
        cls, config: Config, model: ScaledModel, built: Architecture, objective: Objective
    ) -> Self:
        module = cls(model)
        module.objective, module._stored = objective, hyperparameters.stored_model(built, model.description)
        module._configure(config)
        return module

    def _configure(self, config: Config) -> None:
        self.config, self.lr = config, config.optim.lr
        self.loss = None if "loss" in self._lacking else build_loss(config)
        self.metrics = build_each("metrics", config.metrics)
        self.average = copy.deepcopy(self.model).requires_grad_(False).eval() if config.optim.ema else None
        state = self.model.state_dict().keys()
        self._state_buffers = [name for name, _ in self.model.named_buffers() if name in state]

    @property
    def evaluated(self) -> Any:
        """The weights that are validated, tested and used: the running average, if `optim.ema` keeps one."""
        return self.model if self.average is None else self.average

    def forward(self, x: Tensor, present: Any = None) -> Tensor:
        return self._caller(self.model if self.training else self.evaluated, x, present)

    def setup(self, stage: str) -> None:
        if self.trainer.strategy.root_device.type == "cpu":
            kernels_in_use()  # so that compiling them takes nothing from `max_time`
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if self.objective is None and isinstance(data, LatticeDataModule):
            self.objective = data.task.objective
        if lacking := [
            key for key in self._lacking if stage == "fit" or (key == "loss" and stage != "predict")
        ]:
            raise UsageError(
                f"The checkpoint's {lacking[0]} was your own. Give load_from_checkpoint {lacking[0]}=."
            )

    def configure_optimizers(self) -> Any:
        trained = nn.ModuleList(each for each in (self.model, self.loss) if isinstance(each, nn.Module))
        config, pretrained = self.config, set()
        if getattr(config.model, "pretrained", None) and not config.init_from:
            pretrained = {
                each for name, each in self.model.named_parameters() if not name.startswith("model.head.")
            }
        # Lightning leaves a fused optimiser's float16 gradients scaled, so they could not be clipped.
        fused = self.trainer.precision != "16-mixed"
        optimizer = build_optimizer(
            trained, config.optim.model_copy(update={"lr": self.lr}), pretrained, fused
        )
        self._main_group = next(
            (i for i, group in enumerate(optimizer.param_groups) if group.get("lr") == self.lr), 0
        )
        self.total_steps = self._total_steps()
        scheduler = build_scheduler(
            optimizer, config.scheduler, config.optim.warmup, self.total_steps, self._clock()
        )
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def on_train_start(self) -> None:
        self._pending = []
        if isinstance(schedule := self.lr_schedulers(), WarmupSchedule):
            schedule.move_to(self.global_step)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch = as_batch(batch)
        if self.config.compile and not self._compiled:
            compile_in_place(self.model, varying_mask=batch.present is not None)
            self._compiled = True
        output = self._output(
            self.model, batch._replace(present=(batch.extra or {}).get(MASK_INDEX, batch.present))
        )
        total, count = loss_sum(self.loss, self.objective, output, batch)
        self._pending.append((total.detach(), count))
        return total / count.clamp(min=1)

    @property
    def loss_count(self) -> Tensor:
        """The number of terms that the last `training_step` took the mean of."""
        return self._pending[-1][1]

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self._finished, self._pending = self._pending, []
        self.step_lr = optimizer.param_groups[self._main_group].get("lr", math.nan)
        step, every = self.global_step + 1, self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if step in (1, self.trainer.max_steps) or (every and step % every == 0):  # reading it waits for a GPU
            self.log("train/loss", self.step_loss(), prog_bar=True)

    def step_loss(self) -> Tensor:
        """The last step's mean loss, over all its batches and processes. All of them must call it."""
        tally = torch.stack([torch.stack([total, count.to(total)]) for total, count in self._finished]).sum(0)
        if distributed.is_initialized():
            distributed.all_reduce(tally)
        return tally[0] / tally[1].clamp(min=1)

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Here, because Lightning's mixed precision refuses to clip for a fused optimiser."""
        gradients = [
            p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None
        ]
        gradients = [each._values() if each.is_sparse else each for each in gradients]
        self.grad_norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if gradient_clip_val and gradient_clip_algorithm == "value":
            for gradient in gradients:
                gradient.clamp_(-gradient_clip_val, gradient_clip_val)
        elif gradient_clip_val:
            torch._foreach_mul_(gradients, (gradient_clip_val / self.grad_norm).clamp(max=1))

    def optimizer_step(self, *arguments: Any, **options: Any) -> None:
        super().optimizer_step(*arguments, **options)
        if self.average is None:
            return
        step = self.global_step + 1  # Lightning counts it once this returns
        decay = min(self.config.optim.ema, step / (step + 9))  # forgets the start
        with torch.no_grad():
            torch._foreach_lerp_(list(self.average.parameters()), list(self.model.parameters()), 1 - decay)
            for name in self._state_buffers:
                self.average.get_buffer(name).copy_(self.model.get_buffer(name))

    def on_validation_epoch_start(self) -> None:
        self._evaluators: dict[int, Evaluator] = {}

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Scores use the weights' own precision, never half, and are added up on the CPU."""
        batch = as_batch(batch)
        with torch.autocast(self.device.type, enabled=False), torch.compiler.set_stance("force_eager"):
            output = self._output(self.evaluated, batch)
            loss = loss_sum(self.loss, self.objective, output, batch)
            output, batch = output.cpu(), batch.to(torch.device("cpu"))
            objective = self.objective
            if objective is None:
                objective, output, batch = inferred_objective(output, batch)
            if dataloader_idx not in self._evaluators:
                self._evaluators[dataloader_idx] = Evaluator(objective, self.metrics, self.device)
            prediction = objective.predict(output, batch) if objective else output
            self._evaluators[dataloader_idx].update(prediction, batch, loss)
        return prediction

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_validation_end(self) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            for each in self.trainer.lr_scheduler_configs:
                if isinstance(each.scheduler, ReduceLROnPlateau):
                    require_choice("scheduler.monitor", each.monitor, self.trainer.callback_metrics)
                    each.scheduler.step(self.trainer.callback_metrics[str(each.monitor)])

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Values in the task's units, or the logits of classes. A batch may also be `x` alone."""
        batch = as_batch(batch, needs_y=False)
        if self.objective and batch.y is not None:
            return self.objective.predict(self._output(self.evaluated, batch), batch)
        return self._caller(self.evaluated, batch.x, batch.present)

    def mask_indexer(self) -> Callable[[Tensor], Any] | None:
        """With it, a loader's workers build the index tables of each batch's mask."""
        packs = isinstance(self.model, ScaledModel) and self.model.packs and self.device.type != "cpu"
        return self.model.model.mask_indexer() if packs else None  # type: ignore[union-attr, operator]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        keys = hyperparameters.stored_config(self.config.changed(optim={"lr": self.lr}), self.loss)
        checkpoint["hyper_parameters"] = {"stored": self._stored | keys}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if {each.dtype for each in checkpoint["state_dict"].values() if each.is_floating_point()} == {
            torch.float64
        }:
            self.double()  # before the weights are copied in

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        """DDP reads this, and would broadcast any other buffer at each step."""
        stored = self.state_dict().keys()
        return [name for name, _ in self.named_buffers() if name not in stored]

    def _output(self, model: nn.Module, batch: Batch) -> Tensor:
        forward = partial(self._caller, model)
        return self.objective.output(forward, batch) if self.objective else forward(batch.x, batch.present)

    def _log_scores(self, split: str) -> None:
        for index, evaluator in sorted(self._evaluators.items(), reverse=True):
            self.scores = evaluator.compute()
            suffix = f"/dataloader_idx_{index}" if len(self._evaluators) > 1 else ""
            values = {"loss": self.scores.loss} | self.scores.metrics
            logged = {f"{split}/{name}{suffix}": float(each) for name, each in values.items()}
            self.log_dict(logged, sync_dist=True, reduce_fx="max")  # all processes have the same values

    def _clock(self) -> Clock | None:
        """That of `max_time`, as the first process reads it, so that all use one rate."""
        trainer: Any = self.trainer
        for timer in trainer.callbacks:
            if isinstance(timer, Timer) and (limit := timer._duration):
                return lambda timer=timer: trainer.strategy.broadcast(timer.time_elapsed() / limit)  # type: ignore[misc]
        return None

    def _total_steps(self) -> float:
        trainer = self.trainer
        if trainer.max_epochs in (None, -1):  # Lightning's estimate would start the loaders
            return trainer.max_steps if trainer.max_steps >= 0 else math.inf
        return trainer.estimated_stepping_batches


def compile_in_place(model: nn.Module, varying_mask: bool) -> None:
    """One graph for the whole model. If masks vary, so do the rows, and the packing stays eager."""
    parts: list[nn.Module] = [
        each for each in model.modules() if varying_mask and isinstance(each, Mixer | MLP)
    ]
    for part in parts or [model]:
        part.compile(dynamic=bool(parts))
