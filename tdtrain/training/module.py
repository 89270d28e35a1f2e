"""The LightningModule."""

import copy
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tdtrain.config.architecture import Architecture
from tdtrain.config.build import build_each, build_loss, with_task_defaults
from tdtrain.config.keys import is_object
from tdtrain.config.request import Request
from tdtrain.config.schema import Config
from tdtrain.data.batch import MaskedPair, Pair
from tdtrain.data.calling import Caller, output_and_loss, zero_where_absent
from tdtrain.data.datamodule import MASK_INDEX, LatticeDataModule, lattice_group
from tdtrain.data.evaluator import Evaluator, Score
from tdtrain.data.objectives import Objective
from tdtrain.data.own_loaders import as_batch
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.data.task import Task
from tdtrain.errors import UsageError, require_choice
from tdtrain.models.lattice_model import LatticeModel
from tdtrain.ops.library import kernels_in_use
from tdtrain.parallel.shards import local, total_norm
from tdtrain.runs.migrate.checkpoint import upgraded_hyperparameters
from tdtrain.runs.transfer import choose_architecture, new_config, starting_model
from tdtrain.training import hyperparameters
from tdtrain.training.compiling import compile_in_place, graph_input, serves_all_masks, suits_cuda_graphs
from tdtrain.training.losses import StepLoss, inferred_objective, is_pointwise, loss_sum, mean_of
from tdtrain.training.optim import (
    NEVER,
    WarmupSchedule,
    build_optimizer,
    build_scheduler,
    clock_of,
    total_steps,
)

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
    """Trains a model that maps channels-last `x` to `y`, on `(x, y)`, `(x, y, present)` or dicts.

    It logs `train/loss`, `val/loss`, `val/METRIC` and `test/METRIC`. A target of NaN or -1 (for
    classes) is not scored. A subclass may replace any step or hook, and need not call this class's.

    Args:
        model: any `nn.Module`. It gets `present` and a dict's other entries if its `forward` takes them.
            It may return a loss of its own beside its output, which is added.
        loss: a function of (prediction, target). By default the task's; without a task, the squared error
            of numbers or the cross-entropy of classes.
        metrics: torchmetrics metrics by name, beside the task's own.
        optim, scheduler: as in `tdtrain.train`: a preset's name, a dict of keys, or a class.
        trust_code: for `load_from_checkpoint`, lets the checkpoint name the user's own classes.
        stored: what a checkpoint keeps of all these. Leave it to `load_from_checkpoint`.
    """

    average: nn.Module | None
    loss: Any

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
        request = Request({key: value for key, value in given.items() if value is not None})
        self.own_keys = set(request.given)
        """Those that `tdtrain.train` must leave as they are."""
        self._stored = upgraded_hyperparameters(stored or {})
        self.model = hyperparameters.restored_model(model, self._stored, trust_code)
        self.objective: Objective | None = None
        self.scores: Score | None = None
        """Of the last validation or test, in full precision."""
        self.loss_count: Tensor | None = None
        """The number of terms that this class's `training_step` last took the mean of."""
        self.grad_norm: Tensor | None = None
        """Of the last step, before any clipping."""
        self.main_group = 0
        """The optimiser's group that learns at `lr`."""
        self._caller, self._compiled, self._step_loss = Caller(self.model), False, StepLoss()
        self._replays = False
        self._evaluators: dict[int, Evaluator] = {}
        self._lacking: list[str] = []
        self.loss, self.average, self._metrics = None, None, dict[str, Any]()
        if request.given or stored:
            self._config, self._lacking = hyperparameters.restored_config(request, self._stored, trust_code)
            self.loss = None if "loss" in self._lacking else build_loss(self._config)
            self._metrics = build_each("metrics", self._config.metrics)
            self._start_average()

    @cached_property
    def _config(self) -> Config:
        """Composed only if no run gives it one."""
        return hyperparameters.restored_config(Request({}), {}, trust_code=False)[0]

    @cached_property
    def lr(self) -> float:
        """The peak learning rate. Lightning's finder sets it."""
        return self._config.optim.lr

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
        architecture.require_obeyed(config, model)
        module = cls(model).join_run(config, task.objective, architecture)
        module.own_keys |= {"optim", "scheduler", *(["loss"] if config.loss else [])}
        return module

    def join_run(
        self, config: Config, objective: Objective | None, architecture: Architecture | None
    ) -> Self:
        """Take a run's settings, but for those that this module was built with."""
        kept = {key: getattr(self._config, key) for key in self.own_keys - {"metrics"}}
        for key in kept.keys() & {name.partition(".")[0] for name in config._given}:
            raise UsageError(f"The module has its own {key}. Leave out {key}= and its keys.")
        if config.loss:
            self.loss = build_loss(config)
        self._metrics |= build_each("metrics", config.metrics)
        unused = {key: getattr(self._config, key) for key in ("optim", "scheduler") if not config.uses(key)}
        self._config, self.objective = config.changed(**unused | kept), objective
        self._config._unused = config._unused - {"optim", "scheduler"}
        if architecture and isinstance(self.model, ScaledModel):
            self._stored = hyperparameters.stored_model(architecture, self.model.description)
        self._start_average()
        return self

    @property
    def evaluated(self) -> Any:
        """The weights that are validated, tested and used: the running average, if `optim.ema` keeps one."""
        return self.model if self.average is None else self.average

    def adopt_average(self) -> None:
        """After training, the running average becomes the model."""
        if self.average is not None:
            self.model.load_state_dict(self.average.state_dict())
            self.average = None

    def forward(self, x: Tensor, present: Any = None, **inputs: Tensor) -> Any:
        if self.training and self._config.compile:
            if not self._compiled:
                self._replays = self._has_usual_steps and suits_cuda_graphs(self.model, self._trainer)
                compile_in_place(self.model, present is not None, self._replays)
                self._compiled = True
            present = graph_input(self.model, present, x)
        if present is not None and not isinstance(self.model, ScaledModel | LatticeModel):
            x = zero_where_absent(x, present)
        y = self._caller(self.model if self.training else self.evaluated, x, present, **inputs)
        return y.clone() if self._replays else y  # the next replay of a CUDA graph writes over its output

    def output(self, batch: Any) -> tuple[Tensor, Tensor | float]:
        """The output for a batch, for which a task may call the model often, and the model's own loss."""
        batch, call, own_losses = as_batch(batch, needs_y=False), self._own_forward, []

        def forward(x: Tensor, present: Any) -> Tensor:
            output, loss = output_and_loss(call(self, x, present, **batch.inputs or {}))
            own_losses.extend([] if loss is None else [loss])
            return output

        output = self.objective.output(forward, batch) if self.objective else forward(batch.x, batch.present)
        return output, torch.stack(own_losses).mean() if own_losses else 0.0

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
        parts = [part for part in self.children() if part is not self.average]
        trained = nn.ModuleList([*parts, nn.ParameterList(self.parameters(recurse=False))])
        config, pretrained = self._config, set()
        if getattr(config.model, "pretrained", None) and not config.init_from:
            pretrained = {
                weight for name, weight in self.model.named_parameters() if not name.startswith("model.head.")
            }
        # Lightning leaves a fused optimiser's float16 gradients scaled, so they could not be clipped.
        fused = self.trainer.precision != "16-mixed"
        optimizer = build_optimizer(
            trained, config.optim.model_copy(update={"lr": self.lr}), pretrained, fused
        )
        self.main_group = next(
            (i for i, group in enumerate(optimizer.param_groups) if group.get("lr") == self.lr), 0
        )
        if self.average is not None:
            optimizer.register_step_post_hook(self._update_average)
        steps = total_steps(self.trainer)
        scheduler = build_scheduler(
            optimizer, config.scheduler, config.optim.warmup, steps, clock_of(self.trainer)
        )
        if not self.automatic_optimization and isinstance(schedule := scheduler["scheduler"], WarmupSchedule):
            # Lightning steps no schedule then, which would leave the rate at the start of the warm-up.
            optimizer.register_step_pre_hook(lambda *_: schedule.move_to(self.global_step))
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def _on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        """A subclass's steps find `x`, `y` and `present` by name in a loader's plain batches too.

        Not the public hook, which a DataModule's would replace, and of which Lightning warns in any case.
        """
        batch = super()._on_before_batch_transfer(batch, dataloader_idx)
        if type(batch) in (list, tuple) and len(batch) in (2, 3) and not self._has_usual_steps:
            return Pair(*batch) if len(batch) == 2 else MaskedPair(*batch)
        return batch

    def on_train_start(self) -> None:
        self._step_loss = StepLoss()
        if isinstance(schedule := self.lr_schedulers(), WarmupSchedule):
            schedule.move_to(self.global_step)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch = as_batch(batch)
        if self._replays:
            torch.compiler.cudagraph_mark_step_begin()
        output, own_loss = self.output(
            batch._replace(present=(batch.extra or {}).get(MASK_INDEX, batch.present))
        )
        total, self.loss_count = loss_sum(self.loss, self.objective, output, batch)
        loss = mean_of(total, self.loss_count)
        loss = loss + own_loss if isinstance(own_loss, Tensor) else loss
        self._step_loss.add(loss, self.loss_count)
        return loss

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self._step_loss.end_step()
        step, every = self.global_step + 1, self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_logged = step in (1, self.trainer.max_steps) or (
            every and step % every == 0
        )  # reading waits for a GPU
        if is_logged and (loss := self._step_loss.mean(self.device)) is not None:
            self.log("train/loss", _logged(loss, self.device), prog_bar=True)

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
        gradients = [grad._values() if grad.is_sparse else grad for grad in gradients]
        self.grad_norm, gradients = total_norm(gradients), local(gradients)
        if gradient_clip_val and gradient_clip_algorithm == "value":
            for gradient in gradients:
                gradient.clamp_(-gradient_clip_val, gradient_clip_val)
        elif gradient_clip_val:
            torch._foreach_mul_(gradients, (gradient_clip_val / self.grad_norm).clamp(max=1))

    def on_validation_epoch_start(self) -> None:
        self._evaluators, self.scores = {}, None

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Scores use the weights' own precision, never half, and are added up on the CPU."""
        batch = as_batch(batch)
        if not batch_idx:
            self._evaluators.pop(dataloader_idx, None)
        with torch.autocast(self.device.type, enabled=False), torch.compiler.set_stance("force_eager"):
            output, own_loss = self.output(batch)
            total, count = loss_sum(self.loss, self.objective, output, batch)
            loss = total + own_loss * count, count
            output, batch = output.cpu(), batch.to(torch.device("cpu"))
            objective = self.objective
            if objective is None:
                objective, output, batch = inferred_objective(output, batch)
            if dataloader_idx not in self._evaluators:
                self._evaluators[dataloader_idx] = Evaluator(
                    objective, self._metrics, self.device, lattice_group(self._trainer)
                )
            prediction = objective.predict(output, batch) if objective else output
            self._evaluators[dataloader_idx].update(prediction, batch, loss)
        return prediction

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_validation_end(self) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            for schedule in self.trainer.lr_scheduler_configs:
                if schedule.frequency == NEVER and isinstance(schedule.scheduler, ReduceLROnPlateau):
                    require_choice("scheduler.monitor", schedule.monitor, self.trainer.callback_metrics)
                    schedule.scheduler.step(self.trainer.callback_metrics[str(schedule.monitor)])

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Values in the task's units, or the logits of classes. A batch may also be `x` alone."""
        batch = as_batch(batch, needs_y=False)
        if self.objective and batch.y is not None:
            return self.objective.predict(self.output(batch)[0], batch)
        return output_and_loss(self._own_forward(self, batch.x, batch.present, **batch.inputs or {}))[0]

    @property
    def takes_mask_on_cpu(self) -> bool:
        """A subclass's own steps get it on the device, with the rest of the batch."""
        return self._has_usual_steps and isinstance(self.model, ScaledModel)

    @property
    def takes_slabs(self) -> bool:
        """A subclass's own steps, and a loss that may look at more than one cell, get whole samples."""
        if not (self.takes_mask_on_cpu and type(self).output is LatticeModule.output):
            return False
        return self.loss is None or is_pointwise(self.loss) or bool(self.model.description.pooled)  # type: ignore[union-attr]

    def mask_indexer(self) -> Callable[[Tensor], Any] | None:
        """With it, a loader's workers build the index tables of each batch's mask."""
        is_bucketed = self.device.type != "cpu" or (self._config.compile and serves_all_masks(self.model))
        packs = self.takes_mask_on_cpu and self.model.packs and is_bucketed
        packs = packs and lattice_group(self._trainer) is None  # a split model builds its own
        return self.model.model.mask_indexer(bucketed=True) if packs else None  # type: ignore[union-attr, operator]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        keys = hyperparameters.stored_config(self._config.changed(optim={"lr": self.lr}), self.loss)
        subclass = {key: value for key, value in self.hparams.items() if not is_object(value)}
        checkpoint["hyper_parameters"] = subclass | {"stored": self._stored | keys}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if {value.dtype for value in checkpoint["state_dict"].values() if value.is_floating_point()} == {
            torch.float64
        }:
            self.double()  # before the weights are copied in

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        """DDP reads this, and would broadcast any other buffer at each step."""
        stored = self.state_dict().keys()
        return [name for name, _ in self.named_buffers() if name not in stored]

    @property
    def _has_usual_steps(self) -> bool:
        steps = ("training_step", "validation_step", "test_step", "forward")
        return all(getattr(type(self), name) is getattr(LatticeModule, name) for name in steps)

    @cached_property
    def _own_forward(self) -> Caller:
        """A subclass's `forward` may take less than this class's."""
        return Caller(self)

    def _start_average(self) -> None:
        self.average = (
            copy.deepcopy(self.model).requires_grad_(False).eval() if self._config.optim.ema else None
        )
        state = self.model.state_dict().keys()
        self._state_buffers = [name for name, _ in self.model.named_buffers() if name in state]

    @torch.no_grad()
    def _update_average(self, *step_arguments: Any) -> None:
        if self.average is None:
            return
        step = self.global_step + 1  # Lightning counts it once this returns
        decay = min(self._config.optim.ema, step / (step + 9))  # forgets the start
        torch._foreach_lerp_(
            local([*self.average.parameters()]), local([*self.model.parameters()]), 1 - decay
        )
        for name in self._state_buffers:
            self.average.get_buffer(name).copy_(self.model.get_buffer(name))

    def _log_scores(self, split: str) -> None:
        for index, evaluator in sorted(self._evaluators.items(), reverse=True):
            self.scores = evaluator.compute()
            suffix = f"/dataloader_idx_{index}" if len(self._evaluators) > 1 else ""
            values = {"loss": self.scores.loss} | self.scores.metrics
            logged = {f"{split}/{name}{suffix}": float(value) for name, value in values.items()}
            # All processes have the same values.
            self.log_dict(logged, sync_dist=True, reduce_fx="max", add_dataloader_idx=False)


def scoring_metrics(config: Config, module: LightningModule) -> dict[str, Any]:
    return module._metrics if isinstance(module, LatticeModule) else build_each("metrics", config.metrics)


def _logged(value: float, device: torch.device) -> Tensor:
    """Lightning would round a plain number to float32."""
    return torch.tensor(value, dtype=torch.float32 if device.type == "mps" else torch.float64)
