"""Predictors that ignore their input: the level to beat."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tdtrain.data.batch import Batch
from tdtrain.data.task import Predict


def constant_baseline(values: Tensor) -> Predict:
    """Predicts `values`, which broadcast to one sample's targets."""
    return partial(_repeat_values, values)


def majority_baseline(counts: Sequence[int] | Tensor) -> Predict:
    """Predicts the commonest class, from each class's number of training targets."""
    return partial(_repeat_logits, torch.as_tensor(counts, dtype=torch.float32))


def _repeat_values(values: Tensor, batch: Batch) -> Tensor:
    return values.expand_as(batch.y)


def _repeat_logits(logits: Tensor, batch: Batch) -> Tensor:
    return logits.expand(*batch.y.shape, -1)
