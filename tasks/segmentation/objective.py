"""Cross-entropy plus soft Dice on crops, and Dice and IoU on whole samples."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tdtrain.data import Batch
from tdtrain.data.objectives import Objective, Tally, require_shape
from tdtrain.data.task import Forward
from tdtrain.ops.precision import full_precision

from .windows import SlidingWindows

WHOLE = "whole"
"""In the `extra` of a batch that is one whole sample, rather than crops."""
SMOOTHING = 1.0  # cells, so that a class which a crop lacks has a soft Dice too
CELLS_AT_ONCE = 2**22


class Overlap(Objective):
    """A sample's Dice is the mean over the foreground classes that its mask or the prediction has."""

    metric = "dice"
    higher_is_better = True

    def __init__(self, windows: SlidingWindows, labels: Sequence[int]) -> None:
        self.windows, self.labels = windows, labels
        self.names = ("dice", "iou", *(f"{kind}_{label}" for kind in ("dice", "iou") for label in labels[1:]))

    @property
    def takes_slabs(self) -> bool:
        """Of crops. The samples that are scored come whole."""
        return type(self) is Overlap

    def output(self, forward: Forward, batch: Batch) -> Tensor:
        if WHOLE not in (batch.extra or {}):
            return forward(batch.x, None)
        logits, done = batch.x.new_empty(*batch.y.shape, len(self.labels)), 0
        for slab in self.windows.logits(forward, batch.x[0], batch.y.shape[1:]):
            logits[0, done : (done := done + len(slab))] = slab
        return logits

    def loss(self, output: Tensor, batch: Batch) -> Tally:
        """Each sample has its own Dice, so that the loss does not depend on how a batch is shared out."""
        require_shape(output, (*batch.y.shape, len(self.labels)))
        pieces = (values.split(CELLS_AT_ONCE, 1) for values in (output.flatten(1, -2), batch.y.flatten(1)))
        surprise, both, predicted, true = batch.slabs.summed(sum(map(_soft_counts, *pieces)))  # type: ignore[arg-type]
        cells = true.sum(1)
        dice = (2 * both + SMOOTHING) / (predicted + true + SMOOTHING)
        return Tally.per_sample(surprise.sum(1) / cells.clamp(min=1) + 1 - dice[:, 1:].mean(1), cells > 0)

    def tally(self, prediction: Tensor, batch: Batch) -> dict[str, Tally]:
        both, predicted, true = self.counts(prediction, batch.y)[..., 1:].double()
        seen = predicted + true > 0
        tallies = {}
        for kind, scores in {
            "dice": 2 * both / (predicted + true),
            "iou": both / (predicted + true - both),
        }.items():
            # A sample with no foreground has a full score if none is predicted.
            mean = torch.where(seen.any(1), scores.nanmean(1), 1)
            tallies[kind] = Tally.per_sample(mean, (batch.y >= 0).flatten(1).any(1))
            for c, label in enumerate(self.labels[1:]):
                tallies[f"{kind}_{label}"] = Tally.per_sample(scores[:, c], seen[:, c])
        return tallies

    def counts(self, prediction: Tensor, y: Tensor) -> Tensor:
        """`(3, B, classes)`: the scored cells that are rightly predicted, predicted, and true."""
        require_shape(prediction, (*y.shape, count := len(self.labels)))
        pairs = (prediction.argmax(-1) + (y + 1) * count).flatten(1)
        tables = torch.stack([own.bincount(minlength=(count + 1) * count) for own in pairs])
        confusion = tables.view(len(y), count + 1, count)[:, 1:]  # without the cells that are ignored
        return torch.stack([confusion.diagonal(0, 1, 2), confusion.sum(1), confusion.sum(2)])


def _soft_counts(logits: Tensor, y: Tensor) -> Tensor:
    """`(4, B, classes)`. Classes go first, since a softmax along a short last dimension is slow."""
    logs = full_precision(logits).mT.contiguous().log_softmax(1)
    true = (y.unsqueeze(1) == torch.arange(logs.shape[1], device=y.device).unsqueeze(1)).to(logs.dtype)
    shares = logs.exp() * (y >= 0).unsqueeze(1)
    return torch.stack([-(logs * true).sum(2), (shares * true).sum(2), shares.sum(2), true.sum(2)])
