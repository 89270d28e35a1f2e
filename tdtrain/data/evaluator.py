"""Scoring a split so that every sample counts once, on any number of processes."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup
from torch.utils.data import Dataset
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from tdtrain.data.batch import Batch
from tdtrain.data.draws import Draw
from tdtrain.data.objectives import Objective, Tally, scored_pairs
from tdtrain.data.task import Predict, Split, Task
from tdtrain.errors import UsageError

CACHE_BYTES = 2**28  # of validation batches, which are scored again and again
SAMPLE = "sample_index"
"""In a batch's `extra`: each sample's place in its split, or -1 for one that only keeps a process in step."""


class SplitBatches(Dataset[Batch]):
    """A split in order. Item i is this process's share of batch i, so no sample is scored twice.

    The processes of a `group` have the same samples, and count as one in `rank` and `world`.
    """

    def __init__(
        self,
        task: Task,
        split: Split,
        batch_size: int,
        rank: int = 0,
        world: int = 1,
        group: ProcessGroup | None = None,
    ) -> None:
        self.task, self.split, self.rank, self.world, self.group = task, split, rank, world, group
        self.batch_size = 1 if task.mixed_sizes else task.scoring_batch_size(batch_size)
        self._cache: dict[int, Batch] = {}
        self._room = CACHE_BYTES if split == "val" else 0

    def __len__(self) -> int:
        return -(-self.task.size(self.split) // self.batch_size)

    def __getitem__(self, index: int) -> Batch:
        if index in self._cache:
            return _copied(self._cache[index])
        start = range(len(self))[index] * self.batch_size
        samples = torch.arange(start, min(start + self.batch_size, self.task.size(self.split)))
        if self.task.mixed_sizes:  # the processes take turns, and mark time with one small training sample
            own = samples[samples % self.world == self.rank]
            batch = self.task.batch(self.split, own) if len(own) else self.task.train_batch(Draw(0, 0, 1))
        else:
            own = samples[self.rank :: self.world]
            batch = self.task.batch(self.split, own if len(own) else samples[:1])
        extra = (batch.extra or {}) | {SAMPLE: own if len(own) else torch.tensor([-1])}
        batch = batch._replace(extra=extra)
        self._room -= sum(tensor.nbytes for tensor in (batch.x, batch.y, *extra.values()))
        if self._room > 0:
            self._cache[index] = _copied(batch)
        return batch


def _copied(batch: Batch) -> Batch:
    """A user's module may write into its batch."""
    return batch._replace(x=batch.x.clone(), y=batch.y.clone())


class Score(NamedTuple):
    metrics: dict[str, float]
    per_sample: Tally
    """Each sample's share of the objective's own metric, which paired comparisons need."""
    loss: float


class Evaluator:
    """Adds up one predictor's scores. All processes must call `compute` together.

    The objective's metrics keep a slot for each sample and are summed last, in order, so that the number of
    processes cannot change their rounding. The user's `metrics` are torchmetrics' own. The processes of a
    `group` have the same samples, whole or as slabs, and only the first of them keeps the scores.
    """

    def __init__(
        self,
        objective: Objective | None,
        metrics: Mapping[str, Any],
        device: torch.device,
        group: ProcessGroup | None = None,
    ) -> None:
        self.objective, self.device = objective, device
        self._is_first = group is None or group.rank() == 0
        self.metrics = {name: _fresh(name, metric).to(device) for name, metric in metrics.items()}
        self._samples: list[Tensor] = []
        self._sums: list[Tensor] = []
        self._loss = torch.zeros(2, dtype=torch.float64)

    def update(self, prediction: Tensor, batch: Batch, loss: tuple[Tensor, Tensor] | None = None) -> None:
        """`prediction` and `batch` are on the CPU, and `loss` is a sum and its number of terms."""
        samples = (batch.extra or {}).get(SAMPLE, torch.zeros(batch.size, dtype=torch.long))
        if samples[0] < 0 or not (self._is_first or batch.share):
            return
        if loss:
            self._loss = self._loss + torch.tensor([float(part) for part in loss], dtype=torch.float64)
        pairs = prediction, batch.y
        if self.objective:
            tallies = self.objective.tally(prediction, batch)
            parts = [part.double() for name in self.objective.names for part in tallies[name]]
            sums = batch.slabs.summed(torch.stack(parts))
            if self._is_first:
                self._samples.append(samples)
                self._sums.append(sums)
            pairs = scored_pairs(*pairs) if self.metrics else pairs
        for metric in self.metrics.values() if len(pairs[1]) else ():
            metric.update(*(tensor.to(self.device) for tensor in _as_taken(metric, *pairs)))

    def compute(self) -> Score:
        shares: list[Any] = [(self._samples, self._sums, self._loss)]
        if distributed.is_initialized():
            own, shares = shares[0], [None] * distributed.get_world_size()
            distributed.all_gather_object(shares, own)
        total, count = sum(loss for *_, loss in shares)  # type: ignore[misc]
        samples, sums = ([entry for share in shares for entry in share[part]] for part in (0, 1))
        metrics, per_sample = dict[str, float](), Tally(torch.zeros(0), torch.zeros(0))
        if self.objective and sums:
            names = self.objective.names
            slots = torch.cat(sums, 1)[:, torch.cat(samples).argsort(stable=True)].view(len(names), 2, -1)
            totals, counts = slots.sum(2).unbind(1)
            means = dict(zip(names, (totals / counts).tolist(), strict=True))
            metrics = self.objective.summarise(means, dict(zip(names, counts.long().tolist(), strict=True)))
            metrics = metrics | self._own_metrics() | {"count": int(counts[0])}
            per_sample = Tally(*slots[names.index(self.objective.metric)])
        elif self.objective:
            metrics = {self.objective.metric: float("nan"), "count": 0}
        else:
            metrics = self._own_metrics()
        return Score(metrics, per_sample, float(total / count))

    def _own_metrics(self) -> dict[str, float]:
        """A metric with several values gives a number for each."""
        scores: dict[str, float] = {}
        for name, metric in self.metrics.items():
            with warnings.catch_warnings():  # the other processes may have had all the targets
                warnings.filterwarnings("ignore", ".*was called before the ``update``")
                value = metric.compute()
            if not isinstance(value, Mapping):
                values = torch.as_tensor(value).flatten()
                value = dict(enumerate(values)) if len(values) > 1 else {None: values}
            scores |= {
                name if key is None else f"{name}_{key}": float(number) for key, number in value.items()
            }
        return scores


def score_split(
    batches: SplitBatches,
    predictors: dict[str, Predict],
    metrics: Mapping[str, Any],
    device: torch.device,
    limit: int | None = None,
) -> dict[str, Score]:
    """Each predictor's scores on the same targets: those of the first `limit` batches, or of all."""
    objective = batches.task.objective
    evaluators = {name: Evaluator(objective, metrics, device, batches.group) for name in predictors}
    with torch.compiler.set_stance("force_eager"):
        for index in range(len(batches))[:limit]:
            batch = batches[index]
            for name, predict in predictors.items():
                evaluators[name].update(predict(batch), batch)
    return {name: evaluator.compute() for name, evaluator in evaluators.items()}


def predicting(model: Any, objective: Objective) -> Predict:
    """A `ScaledModel`, or its `infer`, in the form that baselines have."""
    forward = getattr(model, "infer", model)

    def predict(batch: Batch) -> Tensor:
        return objective.predict(objective.output(partial(forward, **batch.inputs or {}), batch), batch)

    return predict


class _OfWholeSplit(Metric):
    """A function of all predictions and all targets. It gets them on the CPU, where NumPy can read them."""

    predictions: list[Tensor]
    targets: list[Tensor]
    full_state_update = False

    def __init__(self, function: Callable[[Tensor, Tensor], Any]) -> None:
        super().__init__()
        self.function = function
        self.add_state("predictions", [], "cat")
        self.add_state("targets", [], "cat")

    def update(self, prediction: Tensor, target: Tensor) -> None:
        self.predictions.append(prediction)
        self.targets.append(target)

    def compute(self) -> Any:
        return self.function(dim_zero_cat(self.predictions).cpu(), dim_zero_cat(self.targets).cpu())


def _as_taken(metric: Metric, prediction: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """torchmetrics' binary metrics take the second class's probability, in place of two logits."""
    is_binary = any(kind.__name__.startswith("Binary") for kind in type(metric).mro())
    return prediction.softmax(-1)[..., 1] if is_binary and prediction.shape == (
        *y.shape,
        2,
    ) else prediction, y


def _fresh(name: str, metric: Any) -> Metric:
    if not callable(metric):
        raise UsageError(
            f"metrics.{name} must be a torchmetrics Metric, or a function of (prediction, target)."
        )
    metric = metric.clone() if isinstance(metric, Metric) else _OfWholeSplit(metric)
    metric.reset()
    for part in metric.modules():
        if isinstance(part, Metric) and part.dist_sync_fn is None:
            part.dist_sync_fn = _gathered
    return metric


def _gathered(state: Tensor, group: Any = None) -> list[Tensor]:
    """A process that has had no target gives a state of another type, which would abort torchmetrics' own."""
    states: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(states, state.cpu(), group)
    return [own.to(state.device) for own in states if own.numel()] or [state]
