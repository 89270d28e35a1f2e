"""The loss as a sum and a count, for a task's objective or a user's function, on anybody's batches."""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.utils._pytree import tree_leaves

from tdtrain.data.batch import Batch, MaskedPair, Pair
from tdtrain.data.datamodule import LatticeDataModule, lattice_group
from tdtrain.data.description import Scaling
from tdtrain.data.objectives import Classification, Objective, Regression, scored_pairs
from tdtrain.errors import UsageError

POINTWISE = (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss, nn.CrossEntropyLoss, nn.BCEWithLogitsLoss)


class StepLoss:
    """The mean loss of a step, over all its batches and processes. Only `mean` waits for a GPU."""

    def __init__(self) -> None:
        self._pending: list[tuple[Tensor, Tensor | int]] = []
        self._finished = self._pending

    def add(self, mean: Tensor, count: Tensor | int | None) -> None:
        self._pending.append((mean.detach(), 1 if count is None else count))

    def end_step(self) -> None:
        self._finished, self._pending = self._pending, []

    def mean(self, device: torch.device) -> float | None:
        """None if no batch had a loss. All processes must call it."""
        pairs = [(float(mean), float(count)) for mean, count in self._finished]
        tally = [sum(mean * count for mean, count in pairs), sum(count for _, count in pairs), len(pairs)]
        if distributed.is_initialized():
            distributed.all_reduce(shared := torch.tensor(tally, dtype=torch.float64, device=device))
            tally = shared.tolist()
        return tally[0] / (tally[1] or 1) if tally[2] else None


def loss_count(module: Any, batch: Any) -> Tensor | int | None:
    """What the module's last loss is the mean of: its own count, or else the samples of a task's batch."""
    if (count := getattr(module, "loss_count", None)) is not None:
        return count
    return len(batch.x) if isinstance(batch, Batch | Pair | MaskedPair) else None


def sample_count(trainer: Any, batch: Any) -> int:
    """Over all processes."""
    if isinstance(trainer.datamodule, LatticeDataModule):
        return trainer.datamodule.batch_size
    first = next((leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim), ())
    group = lattice_group(trainer)
    return len(first) * trainer.world_size // (1 if group is None else group.size())


def is_pointwise(loss: Any) -> bool:
    """Whether it is sure to be a sum over cells, and so over slabs."""
    return type(loss) in POINTWISE


def mean_of(total: Tensor, count: Tensor) -> Tensor:
    """0 if nothing was scored. A count of class weights may lie below 1."""
    return total / torch.where(count > 0, count, 1)


def inferred_objective(output: Tensor, batch: Batch) -> tuple[Objective | None, Tensor, Batch]:
    """Without a task: what the shapes suggest, if anything, with the tensors as it takes them."""
    y = batch.y
    if not y.is_floating_point():
        return Classification() if y.shape == output.shape[:-1] else None, output, batch
    if y.shape not in (output.shape, output.shape[:-1] if output.shape[-1:] == (1,) else None):
        return None, output, batch
    y = y.view(-1, 1) if y.ndim == 1 else y.view_as(output)
    channels = y.shape[-1]
    return Regression(Scaling([0.0] * channels, [1.0] * channels)), output.view_as(y), batch._replace(y=y)


def loss_sum(loss: Any, objective: Objective | None, output: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The sum over scored targets, and their number."""
    if loss is not None:
        return _own_loss(
            loss, objective.predict(output, batch) if objective else output, batch.y, bool(objective)
        )
    if objective is None:
        objective, output, batch = inferred_objective(output, batch)
    if objective is None:
        raise UsageError(
            f"No default loss fits outputs of shape {tuple(output.shape)} and targets of shape "
            f"{tuple(batch.y.shape)}. Put channels or classes last, or give loss=."
        )
    tally = objective.loss(output, batch)
    return tally.total.sum(), tally.n.sum()


def _own_loss(loss: Any, prediction: Tensor, y: Tensor, has_task: bool) -> tuple[Tensor, Tensor]:
    """Numbers keep their shape if all are scored, for a loss that needs it. Otherwise they come flat."""
    is_number = y.is_floating_point()
    if is_number and prediction.shape == (*y.shape, 1):  # broadcasting would compare every pair of samples
        prediction = prediction.squeeze(-1)
    if is_number and has_task and prediction.shape != y.shape:
        raise UsageError(
            f"Predictions have shape {tuple(prediction.shape)} and targets {tuple(y.shape)}, so loss= "
            "cannot compare them. With task.quantiles, choose the loss with task.loss."
        )
    if prediction.shape == y.shape and is_number:
        prediction, y = (
            scored_pairs(prediction, y) if y.isnan().any() else (prediction, y.to(prediction.dtype))
        )
    elif not is_number and prediction.shape[:-1] == y.shape:
        prediction, y = scored_pairs(prediction, y)
    count = torch.full((), y.numel(), device=y.device)
    if not y.numel():
        return prediction.sum() * 0, count
    if isinstance(loss, nn.BCEWithLogitsLoss) and prediction.shape == (
        *y.shape,
        2,
    ):  # two classes, as one logit
        prediction, y = prediction[..., 1] - prediction[..., 0], y.to(prediction.dtype)
    value, reduction = loss(prediction, y), getattr(loss, "reduction", None)
    if reduction == "mean" and not y.is_floating_point():
        count = _class_weights(loss, y).sum()
        value = torch.where(count > 0, value, 0)  # NaN, if all are ignored
    return value if reduction == "sum" else value.mean() * count, count


def _class_weights(loss: Any, y: Tensor) -> Tensor:
    """torch's losses of classes divide by the weights of the targets that they do not ignore."""
    counted, weight = y != getattr(loss, "ignore_index", -1), getattr(loss, "weight", None)
    is_by_class = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and weight is not None
    return weight[y * counted] * counted if is_by_class else counted  # type: ignore[index]
