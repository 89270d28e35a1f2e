"""The LightningDataModule."""

import itertools
import math
import signal
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning import LightningDataModule, Trainer
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils.data import DataLoader, Dataset, DistributedSampler, SequentialSampler

from tdtrain.data.batch import Batch, MaskedPair, Pair
from tdtrain.data.calling import zero_where_absent
from tdtrain.data.draws import Draw
from tdtrain.data.evaluator import SAMPLE, SplitBatches
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.data.share import SlabShare
from tdtrain.data.task import Split, Task
from tdtrain.errors import UsageError, note, require_count
from tdtrain.processes import REQUEUE_SIGNALS, STOP_SIGNALS

GENERATED_EPOCH = 100  # steps, for a task whose samples never run out
MASK_INDEX = "mask_index"
"""In a training batch's `extra`: `present` as index tables, if the module has asked for those."""


class LatticeDataModule(LightningDataModule):
    """A task's splits as loaders of `Batch`.

    `batch_size` counts the samples of all processes together. A training batch is a function of `seed` and
    the trainer's step, so a resumed run replays nothing. An epoch is one pass over the training samples, or
    100 steps of a generated task. A Trainer with no `max_epochs` and a whole `val_check_interval` gets one
    endless epoch instead. `predict` runs on the test split.

    Under a strategy that splits the lattice, a batch has this process's slab of `x` and `y`, if the task and
    the module can work on slabs. Otherwise the processes of a group get the same whole samples.
    """

    def __init__(self, task: Task, batch_size: int = 16, *, seed: int = 0, num_workers: int = 0) -> None:
        super().__init__()
        if not isinstance(task, Task):
            raise UsageError(f"LatticeDataModule takes a task, such as Datasets(train, val), not {task!r}.")
        require_count("batch_size", batch_size)
        task.require_targets()
        self.task, self.batch_size, self.seed, self.num_workers = task, batch_size, seed, num_workers
        self._splits: dict[tuple[Any, ...], SplitBatches] = {}
        self._shared: tuple[Task, ProcessGroup, Task] | None = None
        self._restored_step, self._passes = 0, itertools.count()

    def steps_per_epoch(self, accumulate: int = 1) -> int:
        if self.task.is_generated:
            limit = self.trainer and self.trainer.limit_train_batches
            return math.ceil(limit / accumulate) if isinstance(limit, int) and limit else GENERATED_EPOCH
        return math.ceil(self.task.size("train") / (self.batch_size * accumulate))

    def train_dataloader(self) -> DataLoader[Batch]:
        trainer = self.trainer
        per_step = trainer.accumulate_grad_batches if trainer else 1
        length = self.steps_per_epoch(per_step) * per_step
        indexer = getattr(trainer and trainer.lightning_module, "mask_indexer", lambda: None)()
        batches = ShardedBatches(
            self.own_task, self.seed, self.batch_size, per_step, length, *self._rank_and_world, indexer
        )

        def start() -> int:
            if not trainer:
                return next(self._passes) * length
            if trainer.overfit_batches:  # type: ignore[attr-defined]
                return trainer.fit_loop.epoch_loop.batch_progress.current.completed
            # A module that asks for the run's length starts the loader before the trainer has its step back.
            return max(trainer.global_step, self._restored_step) * per_step

        return self._loader(
            batches, _From(start) if self._is_endless() else _Epoch(start, length), self.num_workers
        )

    def val_dataloader(self) -> DataLoader[Batch]:
        return self._in_order("val")

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._in_order("test")

    def predict_dataloader(self) -> DataLoader[Batch]:
        return self._in_order("test")

    def split_batches(self, split: Split) -> SplitBatches:
        key, task = (
            (split, self.batch_size, *self._rank_and_world, lattice_group(self.trainer)),
            self.own_task,
        )
        if key not in self._splits or self._splits[key].task is not task:
            self._splits[key] = SplitBatches(task, *key)
        return self._splits[key]

    @property
    def own_task(self) -> Task:
        """The task as this process reads it."""
        group = lattice_group(self.trainer)
        if group is None or self._why_whole():
            return self.task
        if self._shared is None or self._shared[:2] != (self.task, group):
            share = SlabShare(self.task.description.lattice.shape, group, self.trainer.strategy.root_device)  # type: ignore[union-attr]
            self._shared = self.task, group, self.task.shared(share)
        return self._shared[2]

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Any:
        module, batch = self.trainer and self.trainer.lightning_module, self.own_task.in_share(batch)
        if not isinstance(getattr(module, "model", None), ScaledModel):
            batch = self._without_absent_values(batch)
        if device.type == "mps":  # which has no float64
            batch = batch.map(lambda field: field.float() if _is_double(field) else field)
        if not hasattr(module, "mask_indexer"):
            return _for_unpacking(batch.to(device))
        if device.type == "cpu" or not module.takes_mask_on_cpu:  # type: ignore[union-attr]
            return batch.to(device)
        extra = dict(batch.extra or {})  # there, index tables need no wait for the device
        kept = {MASK_INDEX: extra.pop(MASK_INDEX)} if MASK_INDEX in extra else {}
        moved = batch._replace(present=None, extra=extra).to(device)
        return moved._replace(present=batch.present, extra=(moved.extra or {}) | kept)

    def setup(self, stage: str) -> None:
        self._restored_step = 0
        if stage == "fit" and lattice_group(self.trainer) is not None and (reason := self._why_whole()):
            note(f"The model is split, but each process holds whole samples and their outputs: {reason}.")

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.trainer.global_step if self.trainer else 0}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored_step = state_dict["step"]

    @property
    def _rank_and_world(self) -> tuple[int, int]:
        """Among those that have samples of their own."""
        if not self.trainer:
            return 0, 1
        group = lattice_group(self.trainer)
        size = 1 if group is None else group.size()
        return self.trainer.global_rank // size, self.trainer.world_size // size

    def _why_whole(self) -> str | None:
        module: Any = self.trainer and self.trainer.lightning_module
        if not self.task.makes_slabs:
            return f"{type(self.task).__name__} does not read this data in slabs"
        if not getattr(module, "takes_slabs", False):
            return "your own steps or loss may need them"
        objective = module.objective or self.task.objective
        return None if objective.takes_slabs else f"{type(objective).__name__} may need them"

    def _without_absent_values(self, batch: Batch) -> Batch:
        """For a network that knows nothing of the lattice: a mask, and 0 at absent cells."""
        lattice, present = self.task.description.lattice, batch.present
        if not lattice.is_dense:
            present = lattice.mask.expand(batch.x.shape[:-1]) & (True if present is None else present)
        return (
            batch
            if present is None
            else batch._replace(x=zero_where_absent(batch.x, present), present=present)
        )

    def _is_endless(self) -> bool:
        trainer = self.trainer
        return bool(
            trainer
            and trainer.max_steps >= 0
            and trainer.max_epochs in (None, -1)
            and not trainer.min_epochs
            and trainer.check_val_every_n_epoch in (None, 1)
            and isinstance(trainer.val_check_interval, int)
            and isinstance(trainer.limit_train_batches, float)
            and trainer.limit_train_batches == 1
            and all(schedule.interval == "step" for schedule in trainer.lr_scheduler_configs)
        )

    def _in_order(self, split: Split) -> DataLoader[Batch]:
        batches = self.split_batches(split)
        return self._loader(batches, _Epoch(lambda: 0, len(batches)), workers=0)

    def _loader(self, batches: Dataset[Batch], sampler: Any, workers: int) -> DataLoader[Batch]:
        return DataLoader(
            batches,
            batch_size=None,
            sampler=sampler,
            collate_fn=_contiguous,
            num_workers=workers,
            worker_init_fn=_leave_signals_to_the_trainer,
            multiprocessing_context="fork" if workers else None,  # shares the data, and users' classes
            pin_memory=bool(self.trainer and self.trainer.strategy.root_device.type == "cuda"),
            generator=torch.Generator(),  # or starting the loader would advance the global one
        )


def lattice_group(trainer: Trainer | None) -> ProcessGroup | None:
    """The processes that share this one's samples, if its strategy splits the lattice."""
    return getattr(trainer and trainer.strategy, "lattice_group", None)


class ShardedBatches(Dataset[Batch]):
    """Item i is one process's share of batch i. A step takes `per_step` batches, cut from one draw."""

    def __init__(
        self,
        task: Task,
        seed: int,
        batch_size: int,
        per_step: int,
        length: int,
        rank: int,
        world: int,
        indexer: Callable[[Tensor], Any] | None,
    ) -> None:
        self.task, self.seed, self.batch_size, self.per_step = task, seed, batch_size, per_step
        self.length, self.rank, self.world, self.indexer = length, rank, world, indexer

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Batch:
        step, part = divmod(index, self.per_step)
        start = part * self.batch_size
        share = slice(start + self.rank % self.batch_size, start + self.batch_size, self.world)
        batch = self.task.train_batch(Draw(self.seed, step, self.per_step * self.batch_size, share))
        if self.rank >= self.batch_size:  # a process with no sample of its own repeats one, unscored
            batch = batch._replace(
                y=torch.full_like(batch.y, torch.nan if batch.y.is_floating_point() else -1)
            )
        if self.indexer and batch.present is not None:
            batch = batch._replace(extra=(batch.extra or {}) | {MASK_INDEX: self.indexer(batch.present)})
        return batch._replace(share=None)  # a worker cannot send its process group


class _From(DistributedSampler[int], SequentialSampler):
    """Counts on from where the trainer is. Its base classes keep Lightning from replacing it."""

    __len__ = None  # type: ignore[assignment]

    def __init__(self, start: Callable[[], int]) -> None:
        self.start, self.shuffle = start, False

    def __iter__(self) -> Iterator[int]:
        return itertools.count(self.start())


class _Epoch(_From):
    def __init__(self, start: Callable[[], int], length: int) -> None:
        super().__init__(start)
        self.length = length

    def __len__(self) -> int:  # type: ignore[override]
        return self.length

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(super().__iter__(), self.length)


def _contiguous(batch: Any) -> Batch:
    """Pinning keeps a tensor's strides, and so fails on one that is expanded."""
    return batch.map(lambda field: field.contiguous() if isinstance(field, Tensor) else field)


def _for_unpacking(batch: Batch) -> Batch | Pair | MaskedPair:
    if batch.inputs or (batch.extra or {}).keys() - {SAMPLE}:
        return batch
    return Pair(batch.x, batch.y) if batch.present is None else MaskedPair(batch.x, batch.y, batch.present)


def _is_double(field: Any) -> bool:
    return isinstance(field, Tensor) and field.dtype == torch.float64


def _leave_signals_to_the_trainer(worker: int) -> None:
    """A terminal or scheduler signals every process, and the trainer needs its workers until it has saved."""
    for number in (*STOP_SIGNALS, *REQUEUE_SIGNALS):
        signal.signal(number, signal.SIG_IGN)
