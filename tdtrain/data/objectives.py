"""What is minimised and what is reported, over scored targets only."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.data.batch import Batch
from tdtrain.data.description import Scaling
from tdtrain.data.share import Share
from tdtrain.errors import UsageError

SAME_SPREAD = 1.5  # the widest ratio of standard deviations among targets that count as having one unit
MOST_TARGETS = 64  # that are each given scores of their own


class Tally(NamedTuple):
    """A sum and the number of terms in it. Tallies add up exactly across batches and processes."""

    total: Tensor
    n: Tensor

    @classmethod
    def per_sample(cls, values: Tensor, scored: Tensor) -> "Tally":
        """Add up `values` where `scored`; both are `(B, ...)`, and the result is `(B,)`."""
        kept = torch.where(scored, values, 0).unsqueeze(-1)
        return cls(kept.flatten(1).sum(1), scored.unsqueeze(-1).flatten(1).sum(1))

    def once(self, slabs: Share) -> "Tally":
        """For one that each process has of the whole samples: the slabs' tallies will be added up."""
        return self if slabs.is_first else Tally(*map(torch.zeros_like, self))

    @classmethod
    def per_target(
        cls, metric: str, targets: Iterable[object], values: Tensor, scored: Tensor
    ) -> dict[str, "Tally"]:
        """As `per_sample`, for each of the `targets` on the last dimension, under the key `METRIC_TARGET`."""
        kept = torch.where(scored, values, 0)
        totals, counts = (part.unsqueeze(1).flatten(1, -2).sum(1).T for part in (kept, scored))
        tallies = map(cls, totals, counts)
        return {f"{metric}_{target}": tally for target, tally in zip(targets, tallies, strict=True)}


class Objective(ABC):
    """A task's loss and metrics, as sums and counts for each sample."""

    names: tuple[str, ...]
    """The keys of `tally`. The first one's terms are the run's `count`."""
    metric: str
    """The one of `names` that chooses among weights and among models."""
    higher_is_better = False

    @property
    def takes_slabs(self) -> bool:
        """Whether it is right for batches that hold a slab of each sample. A subclass must say so again.

        A sum over cells is. Anything else needs `batch.slabs.summed`, and then `Tally.once` in `tally`.
        """
        return False

    def output(self, forward: Callable[[Tensor, Tensor | None], Tensor], batch: Batch) -> Tensor:
        """The model's output for a batch. Override it to call the model in a rollout, or window by window."""
        return forward(batch.x, batch.present)

    @abstractmethod
    def loss(self, output: Tensor, batch: Batch) -> Tally:
        """Each sample's loss, from the model's output. Training divides by the global number of terms."""

    def predict(self, output: Tensor, batch: Batch) -> Tensor:
        """The model's output as a prediction in the user's units, the form that baselines have too."""
        return output

    @abstractmethod
    def tally(self, prediction: Tensor, batch: Batch) -> dict[str, Tally]:
        """Each sample's share of each metric."""

    def summarise(self, means: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        """The reported metrics, from each tally's mean and number of terms over a whole split."""
        return means


class Regression(Objective):
    """Squared error of standardised channels, or each sample's relative L2 error.

    Each of several targets also gets its own scores, as `mae_0`. Unless they have the `same_units`, they are
    pooled only after each is divided by its standard deviation, as `z_mse` and `z_mae`.
    """

    def __init__(
        self,
        scaling: Scaling,
        *,
        relative: bool = False,
        loss: Literal["mse", "rel_l2"] = "mse",
        same_units: bool | None = None,
    ) -> None:
        self.mean, self.std = torch.tensor([scaling.mean, scaling.std], dtype=torch.float64)
        self._std_copies: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        self.same_units = have_same_units(scaling.std) if same_units is None else same_units
        self.targets = range(len(scaling.mean))
        pooled = ("mse", "mae") if self.same_units else ("z_mse", "z_mae")
        self.reported = (*pooled, "rel_l2") if relative else pooled
        own = (f"{kind}_{target}" for kind in ("mse", "mae", "offset", "spread") for target in self.targets)
        self.names = (*self.reported, *own)
        self.metric = pooled[0] if loss == "mse" else loss

    @property
    def takes_slabs(self) -> bool:
        return type(self) is Regression

    def loss(self, output: Tensor, batch: Batch) -> Tally:
        require_shape(output, batch.y.shape)
        scored = ~batch.y.isnan()
        error = torch.where(scored, output - batch.y, 0)  # before squaring, or NaN reaches the gradient
        std = self._std_like(error)
        if self.metric != "rel_l2":
            return Tally.per_sample((error / std).square(), scored)
        unit = 1 if self.same_units else std
        return _relative_error(error / unit, batch.y / unit, batch.slabs)

    def tally(self, prediction: Tensor, batch: Batch) -> dict[str, Tally]:
        require_shape(prediction, batch.y.shape)
        y = batch.y.double()
        scored = ~y.isnan()
        error = torch.where(scored, prediction.double() - y, 0)
        offset = y - self.mean.to(y.device)  # centred, so that the variance survives a large mean
        unit = 1 if self.same_units else self.std.to(y.device)
        squared, absolute = self.reported[:2]
        tallies = {
            squared: Tally.per_sample((error / unit).square(), scored),
            absolute: Tally.per_sample((error / unit).abs(), scored),
            "rel_l2": _relative_error(error / unit, y / unit, batch.slabs).once(batch.slabs),
        }
        own = {"mse": error.square(), "mae": error.abs(), "offset": offset, "spread": offset.square()}
        for kind, values in own.items():
            tallies |= Tally.per_target(kind, self.targets, values, scored)
        return tallies

    def summarise(self, means: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        """R² is taken about each target's own mean on the split."""
        error, offset, spread, n = torch.tensor(
            [[means[f"{kind}_{target}"] for target in self.targets] for kind in ("mse", "offset", "spread")]
            + [[counts[f"mse_{target}"] for target in self.targets]],
            dtype=torch.float64,
        )
        variance = spread - offset.square()
        variance = torch.where(variance > 1e-12 * spread, variance, torch.nan)
        r2 = 1 - error / variance
        if self.same_units and not r2.isnan().all():
            pooled_r2 = 1 - (n * error).nansum() / (n * variance).nansum()
        else:
            pooled_r2 = r2.nanmean()
        scores = {name: means[name] for name in self.reported} | {"r2": float(pooled_r2)}
        for target in self.targets if 1 < len(self.targets) <= MOST_TARGETS else ():
            scores |= {f"{kind}_{target}": means[f"{kind}_{target}"] for kind in ("mse", "mae")}
            scores[f"r2_{target}"] = float(r2[target])
        return scores

    def _std_like(self, error: Tensor) -> Tensor:
        """Moved once: a copy at each step would make the host wait for the device."""
        if (kind := (error.device, error.dtype)) not in self._std_copies:
            with torch.inference_mode(False):  # or a first use in validation would spoil it for training
                self._std_copies[kind] = self.std.to(*kind)
        return self._std_copies[kind]


def have_same_units(stds: Sequence[float]) -> bool:
    """Whether targets vary about equally, so that none swamps the others when their errors are pooled."""
    return max(stds) <= SAME_SPREAD * min(stds)


def _relative_error(error: Tensor, y: Tensor, slabs: Share) -> Tally:
    """‖error‖/‖y‖ of each sample; a sample whose targets are all 0 has none."""
    distance, size = (slabs.norm(values.flatten(1).norm(dim=1)) for values in (error, y.nan_to_num()))
    return Tally.per_sample(distance / torch.where(size > 0, size, 1), size > 0)


class Classification(Objective):
    """Cross-entropy on logits, per sample or per cell."""

    names = ("accuracy",)
    metric = "accuracy"
    higher_is_better = True

    def __init__(self, label_smoothing: float = 0.0) -> None:
        self.label_smoothing = label_smoothing

    @property
    def takes_slabs(self) -> bool:
        return type(self) is Classification

    def loss(self, output: Tensor, batch: Batch) -> Tally:
        require_shape(output, (*batch.y.shape, output.shape[-1]))
        losses = F.cross_entropy(
            output.flatten(0, -2),
            batch.y.flatten(),
            ignore_index=-1,
            reduction="none",
            label_smoothing=self.label_smoothing,
        )
        return Tally.per_sample(losses.view_as(batch.y), batch.y >= 0)

    def tally(self, prediction: Tensor, batch: Batch) -> dict[str, Tally]:
        require_shape(prediction, (*batch.y.shape, prediction.shape[-1]))
        return {"accuracy": Tally.per_sample((prediction.argmax(-1) == batch.y).double(), batch.y >= 0)}


def scored_pairs(prediction: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """For a user's metric: `(n,)` numbers and their targets, or `(n, classes)` logits and classes."""
    if not y.is_floating_point():
        return prediction[y >= 0], y[y >= 0]
    scored = ~y.isnan()
    return prediction[..., : y.shape[-1]][scored], y[scored].to(prediction.dtype)  # without any quantiles


def require_shape(output: Tensor, shape: tuple[int, ...]) -> None:
    """Broadcasting would turn the mistake into a wrong number."""
    if output.shape != shape:
        raise UsageError(
            f"The model's output has shape {tuple(output.shape)}, and the targets need {tuple(shape)}. "
            "Channels and classes come last."
        )
