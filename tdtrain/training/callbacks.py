"""tdtrain's guarantees as callbacks and a plugin, for any Lightning Trainer."""

import io
import os
import pickle
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import CheckpointIO
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

from tdtrain.config.keys import is_object
from tdtrain.data.draws import mix_seed, seed_all
from tdtrain.errors import Diverged, Interrupted, UsageError
from tdtrain.files import write_bytes
from tdtrain.parallel.shards import local
from tdtrain.processes import SignalFlag
from tdtrain.runs.migrate.checkpoint import upgraded
from tdtrain.training.losses import loss_count, mean_of

BATCH_PROGRESS = "epoch_loop.batch_progress"


class AtomicCheckpointIO(CheckpointIO):
    """A plugin for checkpoints that a kill or a full disk cannot spoil, and that run no code when read."""

    def __init__(self, trust_code: bool = False) -> None:
        self.trust_code = trust_code

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        buffer = io.BytesIO()  # torch reports a full disk as an internal error; Python, as what it is
        torch.save(checkpoint, buffer)
        write_bytes(Path(path), buffer.getbuffer())

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        try:
            return upgraded(torch.load(path, map_location="cpu", weights_only=not self.trust_code))
        except FileNotFoundError:
            raise
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
            raise UsageError(
                f"{path} is damaged, or holds more than plain data. Remove it to train from the start, or if "
                "a callback of your own stored objects in it, add trust_code=true."
            ) from None

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class ExactResume(Callback):
    """Saves to `path` so that `trainer.fit(..., ckpt_path=path)` ends with the bits of an unbroken run.

    It saves between steps, after any validation: every `every_n_steps`, at the end, and when `StopOnSignal`
    stops the run. The noise of torch, NumPy and `random` becomes a function of `seed` and the step. Batches
    must be one too, as those of `LatticeDataModule` are. List it before callbacks that keep state in
    `on_train_batch_start`.
    """

    def __init__(self, path: str | os.PathLike[str] | None, every_n_steps: int = 200, seed: int = 0) -> None:
        self.path, self.every_n_steps, self.seed = path, every_n_steps, seed
        self._ended: list[int | None] | None = None
        """The limits under which training ended, if it has."""
        self._between_steps = self._resumed = self._is_saving = False
        self._logged: dict[str, Tensor] = {}
        """The last values, which a callback or a scheduler may ask for before they are logged again."""
        self._trainable: dict[str, bool] = {}
        """A fine-tuning callback would freeze again what it had thawed."""
        self._saved_step = 0

    def state_dict(self) -> dict[str, Any]:
        return {"ended": self._ended, "logged": self._logged, "trainable": self._trainable}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._ended, self._resumed = state_dict["ended"], True
        self._logged, self._trainable = state_dict.get("logged", {}), state_dict.get("trainable", {})

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.should_stop |= self._resumed and self._ended == [trainer.max_steps, trainer.max_epochs]

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._ended, self._saved_step, self._is_first = None, trainer.global_step, True
        for name, weight in module.named_parameters() if self._resumed else ():
            weight.requires_grad_(self._trainable.get(name, weight.requires_grad))

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        step, part, loop = trainer.global_step, index % trainer.accumulate_grad_batches, trainer.fit_loop
        # Under manual optimisation, a batch may take any number of steps.
        count = step if module.automatic_optimization else loop.epoch_loop.batch_progress.total.completed
        if self._is_first:
            self._is_first = False
            loop.epoch_loop._batches_that_stepped = count  # a resume may count one twice
            loop._restarting = False  # or this epoch would not step a scheduler that waits for a plateau
            trainer.callback_metrics.update(self._logged | trainer.callback_metrics)
            has_buckets = isinstance(trainer.strategy.model, DistributedDataParallel)
            if has_buckets and trainer.world_size > 2 and module.automatic_optimization:
                _settle_buckets(trainer, module, batch)
        if not part and step // self.every_n_steps > self._saved_step // self.every_n_steps:
            self._save(trainer, between_steps=True)
        # The processes that share a sample share its seed.
        group = (trainer.distributed_sampler_kwargs or {}).get("rank", trainer.global_rank)
        noise = ("dropout", self.seed, count, part, group)
        seed_all(*noise)
        if module.device.type == "cuda":
            torch.cuda.manual_seed(mix_seed(*noise))

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._ended, self._saved_step = [trainer.max_steps, trainer.max_epochs], -1
        self._save(trainer, between_steps=False)

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._between_steps:  # Lightning has counted the next batch as begun
            _count_only(checkpoint["loops"]["fit_loop"][BATCH_PROGRESS], "completed")
        elif self._is_saving and trainer.max_steps >= 0:
            _leave_extendable(trainer, checkpoint["loops"]["fit_loop"])
        if self._is_saving:
            _drop_objects_from_hyperparameters(checkpoint)

    def _save(self, trainer: Trainer, between_steps: bool) -> None:
        if trainer.global_step == self._saved_step or (between_steps and self._ended):
            return
        weights = dict(trainer.lightning_module.named_parameters())
        are_finite = torch.stack([weight.isfinite().all() for weight in local([*weights.values()])]).all()
        if not trainer.strategy.reduce_boolean_decision(bool(are_finite)):
            raise diverged(trainer)
        self._saved_step, self._between_steps, self._is_saving = trainer.global_step, between_steps, True
        self._logged = {name: value.cpu() for name, value in trainer.callback_metrics.items()}
        self._trainable = {name: weight.requires_grad for name, weight in weights.items()}
        try:
            if self.path is not None:
                trainer.save_checkpoint(Path(self.path), weights_only=False)
        finally:
            self._between_steps = self._is_saving = False


class StopOnSignal(Callback):
    """On SIGTERM or Ctrl-C, all processes finish the step and raise `tdtrain.Interrupted`.

    Any `ExactResume` saves first. Lightning's own handling exits with status 0, or hangs under DDP.
    """

    def __init__(self) -> None:
        self._flag: SignalFlag | None = None
        self._group: Any = None

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._flag = SignalFlag().__enter__()
            # On the CPU, so that no step waits for its GPU. Lightning's own broadcast of SIGTERM does wait.
            self._group = distributed.new_group(backend="gloo") if distributed.is_initialized() else None
            trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        assert self._flag
        self._flag.install()  # over Lightning's handler

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        if index % trainer.accumulate_grad_batches == 0:
            self._stop_if_signalled(trainer)

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._stop_if_signalled(trainer)

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        # Lightning is about to put back the handlers that it found, which are these.
        trainer._signal_connector._original_handlers = {}
        self.teardown(trainer, module, "fit")

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        flag, self._flag, self._group = self._flag, None, None
        if flag:
            flag.__exit__()

    def _stop_if_signalled(self, trainer: Trainer) -> None:
        assert self._flag
        number = self._flag.signal
        if self._group is not None:
            distributed.all_reduce(shared := torch.tensor(number), distributed.ReduceOp.MAX, self._group)
            number = int(shared)
        if number:
            savers = [own for own in trainer.callbacks if isinstance(own, ExactResume) and own.path]  # type: ignore[attr-defined]
            for saver in savers:
                saver._save(trainer, between_steps=True)
            message = f"{'Saved' if savers else 'Stopped'} at step {trainer.global_step}."
            raise Interrupted(number, message, is_agreed=True)


class GlobalLossCount(Callback):
    """Weighs each batch by its number of scored targets, so that a step is that of one large batch.

    Without it, Lightning averages the means of processes and of accumulated batches, which is wrong once
    masks differ. The module gives that number as `loss_count`, as `LatticeModule` does. Without one, a task's
    batches are weighed by their samples.
    """

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._counts: list[Tensor] = []

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        self._batch = batch

    def on_before_backward(self, trainer: Trainer, module: Any, loss: Tensor) -> None:
        count = loss_count(module, getattr(self, "_batch", None))
        if trainer.world_size * trainer.accumulate_grad_batches == 1 or count is None:
            return
        own = torch.as_tensor(count).to(loss.device, torch.promote_types(loss.dtype, torch.float32))
        self._counts.append(trainer.strategy.reduce(own.clone(), reduce_op="sum"))
        # The step's whole count is not known yet. Its first batch's is near it, which float16 needs.
        weight = mean_of(own * trainer.world_size, self._counts[0])
        loss.register_hook(lambda gradient: gradient * weight.to(gradient.dtype))

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Any) -> None:
        counts, self._counts = self._counts, []
        if trainer.accumulate_grad_batches > 1 and counts:
            first = torch.where(counts[0] > 0, counts[0], 1)
            scale = mean_of(trainer.accumulate_grad_batches * first, torch.stack(counts).sum())
            gradients = local([weight.grad for weight in module.parameters() if weight.grad is not None])
            torch._foreach_mul_(gradients, scale.to(gradients[0].real.dtype))


def diverged(trainer: Trainer) -> Diverged:
    module = trainer.lightning_module
    rate = f"optim.lr (now {module.lr:g})" if hasattr(module, "main_group") else "the learning rate"
    return Diverged(
        f"The loss became NaN or infinite by step {trainer.global_step}. "
        f"Lower {rate}, or look for infinity in the data."
    )


def _settle_buckets(trainer: Trainer, module: LightningModule, batch: Any) -> None:
    """DDP regroups gradients after its first pass, which changes how sums of three or more round.

    A discarded pass makes the first step after a resume round as it would have without one.
    """
    buffers = [buffer.clone() for buffer in module.buffers()]
    output: Any = trainer.strategy.training_step(batch, 0)
    (output["loss"] if isinstance(output, dict) else output).backward()
    module.zero_grad()
    if hasattr(module, "_step_loss"):
        module.on_train_start()  # forgets that loss
    for buffer, kept in zip(module.buffers(), buffers, strict=True):
        buffer.copy_(kept)


def _drop_objects_from_hyperparameters(checkpoint: dict[str, Any]) -> None:
    """A resume needs none of them, and they would keep the checkpoint from loading as plain data."""
    for key in checkpoint.keys() & {"hparams_type", "datamodule_hparams_type"}:
        del checkpoint[key]
    for key in checkpoint.keys() & {"hyper_parameters", "datamodule_hyper_parameters"}:
        checkpoint[key] = {name: value for name, value in checkpoint[key].items() if not is_object(value)}


def ended_within_epoch(trainer: Trainer) -> bool:
    """When an epoch ends: whether the run's end has cut it short."""
    done = trainer.fit_loop.epoch_loop.batch_progress.current.completed
    return 0 <= trainer.max_steps <= trainer.global_step and not (
        trainer.is_last_batch or done == trainer.num_training_batches
    )


def _leave_extendable(trainer: Trainer, loop: dict[str, Any]) -> None:
    """Lightning counts the last epoch as over, and with `max_steps` would go on from its last batch."""
    if ended_within_epoch(trainer):
        for counts in loop["epoch_progress"].values():
            counts["processed"] = counts["completed"] = max(counts["started"] - 1, 0)
    else:
        batches = loop[BATCH_PROGRESS]
        batches |= {"current": dict.fromkeys(batches["current"], 0), "is_last_batch": False}


def _count_only(progress: dict[str, Any], stage: str) -> None:
    """Make Lightning count the batches that reached `stage` as complete, and no other as begun."""
    for scope in ("total", "current"):
        progress[scope] = dict.fromkeys(progress[scope], progress[scope][stage])
    progress["is_last_batch"] = False
