"""FLOPs a second, and their share of a GPU's peak."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.throughput import get_available_flops
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn

from tdtrain.costs.estimate import PASSES
from tdtrain.costs.meter import FlopMeter
from tdtrain.data.batch import Batch
from tdtrain.data.calling import output_and_loss
from tdtrain.data.objectives import Objective
from tdtrain.data.own_loaders import as_batch
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.training.module import LatticeModule
from tdtrain.training.strategies import whole_weights

PRODUCT_TYPES = {"bf16": torch.bfloat16, "16": torch.float16, "32": torch.float32, "64": torch.float64}
"""By how the name of a precision begins."""
Call = tuple[nn.Module, Callable[[Any], Any]]
"""A part of the module, and how the training step calls it."""


class Throughput(Callback):
    """Logs `flops_per_second` over all processes, and `mfu`, its share of the peak of a known GPU.

    A module may state `flops_per_batch`, as for Lightning's `ThroughputMonitor`. Otherwise the first batch's
    forward pass is counted on a copy, since counting changes how the model rounds.
    """

    def __init__(self, loggers: Sequence[Logger]) -> None:
        self.loggers = loggers

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._flops: float | None = getattr(module, "flops_per_batch", None)
        self._peak, self._step = _peak_flops(trainer), trainer.global_step
        self._batches, self._since = 0, perf_counter()

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        if self._flops is None:
            self._recording = _Recording(module, batch)

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *batch: Any) -> None:
        self._batches += 1
        if self._flops is None:
            with whole_weights(trainer):
                self._flops = PASSES * self._recording.count_flops()
            self._batches, self._since = 0, perf_counter()  # the first batch also warms up
        step, every = trainer.global_step, trainer.log_every_n_steps  # type: ignore[attr-defined]
        if self._flops and self._batches and step // every > self._step // every:
            self._log(trainer, self._flops * self._batches / (perf_counter() - self._since))
            self._batches, self._since, self._step = 0, perf_counter(), step

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._paused = perf_counter()

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if hasattr(self, "_since"):  # or training has not begun
            self._since += perf_counter() - self._paused

    def _log(self, trainer: Trainer, rate: float) -> None:
        row = {"flops_per_second": rate * trainer.world_size}
        if self._peak:
            row["mfu"] = rate / self._peak
        for logger in self.loggers:
            logger.log_metrics(row, trainer.global_step - 1)


class _Recording:
    """The calls that one training step makes of the module's outermost parts."""

    def __init__(self, module: LightningModule, batch: Any) -> None:
        self.calls: list[Call] = []
        self.hooks, self.depth = [], 0
        if isinstance(module, LatticeModule) and isinstance(module.model, ScaledModel) and module.objective:
            # With a hook, it would be compiled twice.
            self.calls.append((module.model, partial(_output, module.objective, as_batch(batch))))
            return
        for part in _parts(module):
            self.hooks.append(part.register_forward_pre_hook(self._enter, with_kwargs=True))
            self.hooks.append(part.register_forward_hook(self._leave, always_call=True))

    def _enter(self, part: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if not self.depth:
            self.calls.append((part, lambda copied: copied(*arguments, **options)))
        self.depth += 1

    def _leave(self, *call: Any) -> None:
        self.depth -= 1

    def count_flops(self) -> int:
        """0 if the calls cannot be repeated, which must not end the run."""
        for hook in self.hooks:
            hook.remove()
        calls, self.calls = self.calls, []
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        try:
            copies = [(_sharing_weights(part), call) for part, call in calls]
            with (
                torch.random.fork_rng(gpus),
                torch.no_grad(),
                torch.compiler.set_stance("force_eager"),
                FlopMeter() as meter,
            ):
                for part, call in copies:
                    call(part)
        except Exception:
            return 0
        return meter.flops.total()


def _output(objective: Objective, batch: Batch, model: nn.Module) -> Tensor:
    def forward(x: Tensor, present: Any) -> Tensor:
        return output_and_loss(model(x, present, **batch.inputs or {}))[0]

    return objective.output(forward, batch)


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """Not those within tdtrain's own, where a hook would turn the kernels off."""
    for part in module.children():
        yield part
        if not type(part).__module__.startswith("tdtrain."):
            yield from _parts(part)


def _sharing_weights(part: nn.Module) -> nn.Module:
    return copy.deepcopy(part, {id(weight): weight for weight in part.parameters()})


def _peak_flops(trainer: Trainer) -> int | None:
    dtype = PRODUCT_TYPES.get(str(trainer.precision).partition("-")[0])
    with warnings.catch_warnings(action="ignore"):  # of a card that Lightning does not know
        return get_available_flops(trainer.strategy.root_device, dtype) if dtype else None
