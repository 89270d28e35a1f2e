"""The loss as a sum and a count, for a task's objective or a user's function, on anybody's batches."""

from typing import Any, cast

import torch
from torch import Tensor

from tdtrain.data.batch import Batch
from tdtrain.data.description import Scaling
from tdtrain.data.objectives import Classification, Objective, Regression, scored_pairs
from tdtrain.errors import UsageError


def as_batch(batch: Any, needs_y: bool = True) -> Batch:
    """From a loader's `(x, y)` or `(x, y, present)`. Targets at absent cells are not scored."""
    if isinstance(batch, Batch):
        return batch
    fields = [batch] if isinstance(batch, Tensor) else list(batch) if isinstance(batch, tuple | list) else []
    if not 1 + needs_y <= len(fields) <= 3:
        raise UsageError(f"A batch is (x, y) or (x, y, present), not this {type(batch).__name__}.")
    x, y, present = cast(tuple[Tensor, Tensor, Tensor | None], (*fields, None, None)[:3])
    if present is not None and y.shape[: present.ndim] == present.shape:
        exists = present.bool().view(*present.shape, *[1] * (y.ndim - present.ndim))
        y = torch.where(exists, y, torch.nan if y.is_floating_point() else -1)
    return Batch(x, y, None if present is None else present.bool())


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
    value = loss(prediction, y)
    return value if getattr(loss, "reduction", None) == "sum" else value.mean() * y.numel(), count
