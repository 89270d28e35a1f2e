"""Scoring a split so that every sample counts once, on any number of processes."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from tdtrain.data.batch import Batch
from tdtrain.data.objectives import Objective, Tally
from tdtrain.data.task import Predict, Split, Task
from tdtrain.training.predictor import Predictor

CACHE_BYTES = 2**28  # of validation batches, which are scored again and again


class Score(NamedTuple):
    metrics: dict[str, float]
    per_sample: Tally
    """Each sample's share of the objective's own metric."""


class Place(NamedTuple):
    """This process among all."""

    rank: int = 0
    world: int = 1
    device: torch.device = torch.device("cpu")


class SampleSums(Metric):
    """A slot per sample. The sum is taken last and in order, so the sharding cannot change its rounding."""

    sums: Tensor
    full_state_update = False

    def __init__(self, objective: Objective, n_samples: int, shared: bool) -> None:
        super().__init__(sync_on_compute=shared)
        self.objective = objective
        self.add_state("sums", torch.zeros(len(objective.names), 2, n_samples, dtype=torch.float64), "sum")
        self.update()  # a process may have no samples, and must still take part

    def update(self, samples: Tensor | None = None, tallies: dict[str, Tally] | None = None) -> None:
        if samples is not None and tallies is not None:
            rows = [torch.stack([part.double() for part in tallies[name]]) for name in self.objective.names]
            self.sums[:, :, samples.to(self.device)] = torch.stack(rows).to(self.device)

    def compute(self) -> Tensor:
        return self.sums.cpu()

    def score(self) -> Score:
        names, sums = self.objective.names, self.compute().view_as(self.sums)
        totals, counts = sums.sum(2).unbind(1)
        means = dict(zip(names, (totals / counts).tolist(), strict=True))
        metrics = self.objective.summarise(means, dict(zip(names, counts.long().tolist(), strict=True)))
        return Score(metrics | {"count": int(counts[0])}, Tally(*sums[names.index(self.objective.metric)]))


class Scorer:
    """Scores predictors on one split. All processes must call `score` together."""

    def __init__(self, task: Task, split: Split, batch_size: int, place: Place | None = None) -> None:
        self.task, self.split, self.place = task, split, place or Place()
        own = torch.arange(task.size(split))[self.place.rank :: self.place.world]
        self.samples = own.split(-(-batch_size // self.place.world)) if len(own) else ()
        self._cache: list[Batch] = []
        self._room = CACHE_BYTES if split == "val" else 0

    def score(self, predictors: dict[str, Predict]) -> dict[str, Score]:
        objective, size = self.task.objective, self.task.size(self.split)
        sums = {
            name: SampleSums(objective, size, self.place.world > 1).to(self.place.device)
            for name in predictors
        }
        for samples, batch in zip(self.samples, self._batches(), strict=True):
            for name, predict in predictors.items():
                sums[name].update(samples, objective.tally(predict(batch), batch))
        return {name: each.score() for name, each in sums.items()}

    def _batches(self) -> Iterator[Batch]:
        yield from self._cache
        for samples in self.samples[len(self._cache) :]:
            batch = self.task.batch(self.split, samples)
            self._room -= sum(tensor.nbytes for tensor in (batch.x, batch.y, *(batch.extra or {}).values()))
            if self._room > 0:
                self._cache.append(batch)
            yield batch


def predicting(predictor: Predictor, objective: Objective) -> Predict:
    return lambda batch: objective.predict(predictor.infer(batch.x, batch.present), batch)
