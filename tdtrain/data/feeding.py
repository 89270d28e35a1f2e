"""The endless stream of training batches."""

import itertools
import signal
from collections.abc import Iterator
from typing import Any

import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from tdtrain.data.batch import Batch
from tdtrain.data.draws import Draw
from tdtrain.data.task import Task


class Shares(Dataset[Batch]):
    """Item i is one process's share of batch i. A step takes `per_step` batches, cut from one draw."""

    def __init__(self, task: Task, seed: int, batch_size: int, per_step: int, rank: int, world: int) -> None:
        self.task, self.seed, self.batch_size, self.per_step = task, seed, batch_size, per_step
        # A process with no sample of its own repeats another's, and the loss leaves it out.
        self.first, self.world = rank % batch_size, world

    def __getitem__(self, index: int) -> Batch:
        step, part = divmod(index, self.per_step)
        start = part * self.batch_size
        share = slice(start + self.first, start + self.batch_size, self.world)
        return self.task.train_batch(Draw(self.seed, step, self.per_step * self.batch_size, share))


class TaskData(LightningDataModule):
    """Starts at the trainer's step, so a resumed run replays nothing."""

    def __init__(self, task: Task, seed: int, batch_size: int, num_workers: int) -> None:
        super().__init__()
        self.task, self.seed, self.batch_size, self.num_workers = task, seed, batch_size, num_workers

    def train_dataloader(self) -> DataLoader[Batch]:
        trainer = self.trainer
        assert trainer is not None
        per_step = trainer.accumulate_grad_batches
        return DataLoader(
            Shares(self.task, self.seed, self.batch_size, per_step, trainer.global_rank, trainer.world_size),
            batch_size=None,
            sampler=_From(trainer.global_step * per_step),
            collate_fn=_unchanged,
            num_workers=self.num_workers,
            worker_init_fn=_leave_signals_to_the_trainer,
            # Forking shares the data and users' classes.
            multiprocessing_context="fork" if self.num_workers else None,
            pin_memory=trainer.strategy.root_device.type == "cuda",
            generator=torch.Generator(),  # or starting the loader would advance the global one
        )

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch if device.type == "cpu" else batch.to(device)


class _From:
    def __init__(self, start: int) -> None:
        self.start = start

    def __iter__(self) -> Iterator[int]:
        return itertools.count(self.start)


def _unchanged(batch: Any) -> Batch:
    return batch


def _leave_signals_to_the_trainer(worker: int) -> None:
    """A terminal or scheduler signals every process, and the trainer needs its workers until it has saved."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
