"""Objectives for a model whose output may lack an axis of length 1, or be flat."""

import math

from torch import Tensor

from tdtrain.data import Batch, Classification, Regression
from tdtrain.data.objectives import Tally
from tdtrain.errors import UsageError


def shaped(output: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Never by broadcasting, which would compare each sample's output with every sample's target."""
    given, wanted = ([size for size in sizes[1:] if size != 1] for sizes in (output.shape, shape))
    if given not in (wanted, [math.prod(wanted)]) or output.numel() != math.prod(shape):
        raise UsageError(
            f"The model's output has shape {tuple(output.shape)}, and the targets need {tuple(shape)}, with "
            "channels or classes last. If the targets are misread, set task.kind or task.n_classes."
        )
    return output.reshape(shape)


def logits(output: Tensor, labels: tuple[int, ...], n_classes: int) -> Tensor:
    """`(*labels, classes)`. A model may know more classes than the data shows."""
    wider = output.ndim > len(labels) and output.shape[-1] > n_classes
    return shaped(output, (*labels, output.shape[-1] if wider else n_classes))


class ShapedRegression(Regression):
    def predict(self, output: Tensor, batch: Batch) -> Tensor:
        return shaped(output, batch.y.shape)

    def loss(self, output: Tensor, batch: Batch) -> Tally:
        return super().loss(self.predict(output, batch), batch)


class ShapedClassification(Classification):
    def __init__(self, n_classes: int) -> None:
        super().__init__()
        self.n_classes = n_classes

    def predict(self, output: Tensor, batch: Batch) -> Tensor:
        return logits(output, batch.y.shape, self.n_classes)

    def loss(self, output: Tensor, batch: Batch) -> Tally:
        return super().loss(self.predict(output, batch), batch)
