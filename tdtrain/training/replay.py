"""An exact resume for loaders of the user's, which Lightning would start again from their first batch."""

from collections.abc import Iterator, Sized
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from tdtrain.data.draws import seed_all
from tdtrain.training.callbacks import ended_within_epoch


class ReplayLoaders(Callback):
    """Makes each epoch's order a function of the seed, and on a resume passes over the batches that are done.

    A loader with a `state_dict` of its own is left to Lightning.
    """

    def __init__(self, seed: int) -> None:
        self.seed, self.epoch, self.done = seed, 0, 0

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "done": self.done}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        def replayed(loader: Any) -> Any:
            if not trainer.training or hasattr(loader, "state_dict"):
                return loader
            return (_SizedReplay if _has_length(loader) else _Replay)(loader, self, trainer.global_rank)

        # The one hook that sees a loader after Lightning has given it a distributed sampler.
        trainer.strategy.process_dataloader = replayed  # type: ignore[method-assign, assignment]

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self.done = index + 1

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not ended_within_epoch(trainer):
            self.epoch, self.done = self.epoch + 1, 0


class _Replay:
    def __init__(self, loader: Any, progress: ReplayLoaders, rank: int) -> None:
        self.loader, self.progress, self.rank = loader, progress, rank
        self._epoch, self._drawn, self._to_skip = -1, 0, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[Any]:
        """Beside a longer loader, it is asked for several passes in one epoch."""
        if self._epoch != self.progress.epoch:
            self._epoch, self._drawn, self._to_skip = self.progress.epoch, 0, self.progress.done
        before = -1
        while before < self._drawn <= self._to_skip or before < 0:
            before = self._drawn
            for batch in self._one_pass():
                if self._drawn > self._to_skip:
                    yield batch

    def _one_pass(self) -> Iterator[Any]:
        seed, sampler = self.progress.seed, getattr(self.loader, "sampler", None)
        owners = (self.loader, sampler)
        generators = {
            own for owner in owners if isinstance(own := getattr(owner, "generator", None), torch.Generator)
        }
        first_seeds = {generator: generator.initial_seed() for generator in generators}
        for generator, first in first_seeds.items():
            generator.manual_seed(first + self._epoch + self._drawn * 2**32)
        seed_all("order", seed, self._epoch, self._drawn)
        try:
            for batch in self.loader:
                self._drawn += 1
                yield batch
                seed_all("batch", seed, self._epoch, self._drawn, self.rank)
        finally:
            for generator, first in first_seeds.items():
                generator.manual_seed(first)


class _SizedReplay(_Replay):
    def __len__(self) -> int:
        return len(self.loader)


def _has_length(loader: Any) -> bool:
    try:
        return isinstance(loader, Sized) and len(loader) >= 0
    except (TypeError, NotImplementedError):  # a DataLoader has a length only if its data has
        return False
