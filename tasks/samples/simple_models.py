"""Baselines that are hard to beat: ridge regression and nearest neighbours, on whole samples."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.data import Batch, Task
from tdtrain.data.draws import generator
from tdtrain.data.share import Share
from tdtrain.data.task import Predict

MAX_SAMPLES, MIN_SAMPLES = 5000, 8
MAX_FEATURES = 1024  # a larger input is averaged down to this
MAX_READ, MAX_KEPT = 2**27, 2**24  # values of the inputs that are read, and of the targets that are kept
READ_AT_ONCE = 2**22
PENALTIES = torch.logspace(-6, 2, 17, dtype=torch.float64)  # times the mean eigenvalue
NEIGHBOURS = (1, 3, 5, 9, 15)
QUERIES = 500  # training samples, each predicted from the others, to choose among those


class Examples:
    """A capped sample of a task's training split, with inputs and targets as flat vectors.

    Where processes share the samples, each has all the features, and the targets of its own slab.
    """

    def __init__(self, task: Task, rows: Tensor) -> None:
        self.description, first = task.description, task.batch("train", rows[:1])
        self.n_classes = 0 if first.y.is_floating_point() else self.description.d_output
        self.task, self.rows, self.slabs = task, rows, first.slabs
        self.at_once = max(READ_AT_ONCE // _values(first.x, task.share), 1)
        pairs = [(self.features(batch), batch.y) for batch in self._batches(len(rows))]
        self.x, self.y = (torch.cat(field) for field in zip(*pairs, strict=True))
        targets = self.y.double()
        if self.n_classes:
            targets = F.one_hot(self.y + 1, self.n_classes + 1)[..., 1:].float()
        self.shape, self.mean = targets.shape[1:], targets.flatten(1).nanmean(0).nan_to_num()
        self.targets = (targets.flatten(1) - self.mean).nan_to_num().float()

    @classmethod
    def of(cls, task: Task) -> "Examples | None":
        """None if too few fit, or if a whole sample would show a step its future."""
        described, first = task.description, task.batch("train", torch.arange(1))
        width = _values(first.y, first.slabs) * (1 if first.y.is_floating_point() else described.d_output)
        n = min(task.size("train"), MAX_SAMPLES, MAX_READ // _values(first.x, task.share), MAX_KEPT // width)
        if n < MIN_SAMPLES or (described.lattice.time and not described.pooled):
            return None
        return cls(task, torch.randperm(task.size("train"), generator=generator("examples"))[:n])

    def features(self, batch: Batch) -> Tensor:
        """Standardised by channel. What is missing or absent is the channel's mean."""
        x, scaling = batch.x.double(), self.description.input_scaling
        if scaling and len(scaling.mean) in (1, x.shape[-1]):
            x = (x - torch.tensor(scaling.mean, dtype=x.dtype)) / torch.tensor(scaling.std, dtype=x.dtype)
        share, lead = self.task.share, 1 + self.description.lattice.time
        if batch.present is not None:
            present = share.cut(batch.present, lead)
            x = torch.where(present.view(*present.shape, *[1] * (x.ndim - present.ndim)), x, 0)
        return _averaged_down(x.float().nan_to_num(), share, lead).flatten(1)

    def linear(self, batch: Batch) -> Tensor:
        return self._shaped(reduce(torch.matmul, self._ridge, self.features(batch) - self.x.mean(0)))

    def nearest_neighbours(self, batch: Batch) -> Tensor:
        return self._shaped(self._vote(self._nearest(self.features(batch), self._k)))

    def hits_after(self, move: Callable[[Tensor], Tensor]) -> Tensor:
        """For each class, how many of the first samples their neighbours still get right after `move`."""
        moved = torch.cat(
            [self.features(batch._replace(x=move(batch.x))) for batch in self._batches(QUERIES)]
        )
        guess = self._shaped(self._vote(self._nearest(moved, self._k, leave_out=True))).argmax(-1)
        return guess[guess == self.y[: len(guess)]].bincount(minlength=self.n_classes)

    def _batches(self, n: int) -> Iterator[Batch]:
        return (self.task.batch("train", part) for part in self.rows[:n].split(self.at_once))

    @cached_property
    def _ridge(self) -> list[Tensor]:
        """Its factors. The penalty is chosen by generalised cross-validation."""
        x = (self.x - self.x.mean(0)).double()
        spread, axes = torch.linalg.eigh(x.T @ x)
        if is_wide := len(x) < min(x.shape[1], self.targets.shape[1]):  # their product would be far larger
            along = axes.T @ x.T
            squares = (along @ (self.targets.double() @ self.targets.double().T) * along).sum(1)
        else:
            along = axes.T @ (x.float().T @ self.targets).double()
            squares = along.square().sum(1)
        spread, total = spread.clamp(min=0), self.slabs.summed(self.targets.double().square().sum())
        inverses = 1 / (spread + PENALTIES[:, None] * spread.mean().clamp(min=1e-12))
        explained = (2 * inverses - spread * inverses**2) @ self.slabs.summed(squares)
        freedom = (len(x) - 1 - inverses @ spread).clamp(min=0)
        errors = (total - explained).clamp(min=0) / freedom**2
        best = torch.where(freedom >= 1, errors, math.inf).argmin()
        return [(axes @ (inverses[best, :, None] * along)).float(), *([self.targets] if is_wide else [])]

    @cached_property
    def _k(self) -> int:
        nearest = self._nearest(self.x[:QUERIES], min(max(NEIGHBOURS), len(self.x) - 1), leave_out=True)
        return min(
            (k for k in NEIGHBOURS if k <= nearest.shape[1]), key=lambda k: self._error(nearest[:, :k])
        )

    @cached_property
    def _squares(self) -> Tensor:
        return self.x.square().sum(1)

    def _nearest(self, x: Tensor, k: int, leave_out: bool = False) -> Tensor:
        distances = torch.addmm(self._squares, x, self.x.T, alpha=-2)
        return (distances.fill_diagonal_(math.inf) if leave_out else distances).topk(k, largest=False).indices

    def _vote(self, nearest: Tensor) -> Tensor:
        """The nearer neighbour breaks a tie."""
        weights = (-1e-3 * torch.arange(nearest.shape[1], dtype=torch.float32)).softmax(0)
        return F.embedding_bag(
            nearest, self.targets, mode="sum", per_sample_weights=weights.expand(nearest.shape)
        )

    def _error(self, nearest: Tensor) -> float:
        guess = self._vote(nearest)
        if self.n_classes:
            return -float(self.slabs.summed((self._shaped(guess).argmax(-1) == self.y[: len(guess)]).sum()))
        return float(
            self.slabs.summed((guess - self.targets[: len(guess)]).square().sum(dtype=torch.float64))
        )

    def _shaped(self, centred: Tensor) -> Tensor:
        return (centred + self.mean).view(-1, *self.shape)


def _values(own: Tensor, share: Share) -> int:
    """In the whole samples of which this is the share."""
    slab = share.slab
    return own.numel() // (slab.stop - slab.start) * slab.edges[-1] if slab else own.numel()


def _averaged_down(x: Tensor, share: Share, lead: int) -> Tensor:
    """The longest axis is halved, again and again. In double precision, no order of the sums shows."""
    lengths, cut = list(x.shape), None
    if slab := share.slab:
        lengths[cut := lead + slab.axis] = slab.edges[-1]
    # For each cell along each axis: the place that it ends up in, and its weight there.
    places, weights = (
        [torch.arange(n) for n in lengths],
        [torch.ones(n, dtype=torch.float64) for n in lengths],
    )
    halved = set() if cut is None else {cut}
    while math.prod(lengths[1:]) > MAX_FEATURES:
        halved.add(axis := max(range(1, x.ndim), key=lengths.__getitem__))
        weights[axis][(places[axis] ^ 1) < lengths[axis]] /= 2  # the last of an odd number stands alone
        places[axis], lengths[axis] = places[axis] // 2, -(-lengths[axis] // 2)
    for axis in sorted(halved):
        own = share.span(len(places[axis])) if axis == cut else slice(None)
        lines = x.movedim(axis, 0)
        weighted = lines * weights[axis][own].view(-1, *[1] * (x.ndim - 1))
        totals = weighted.new_zeros(lengths[axis], *lines.shape[1:])
        x = totals.index_add_(0, places[axis][own], weighted).movedim(0, axis)
    return share.summed(x).float()


def simple_models(task: Task) -> dict[str, Predict]:
    """They need the training split, which a run folder does not hold."""
    examples = Examples.of(task)
    return {"linear": examples.linear, "nearest_neighbours": examples.nearest_neighbours} if examples else {}
