"""What is minimised and what is reported, over scored targets only."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.data.batch import Batch
from tdtrain.data.description import Scaling
from tdtrain.errors import UsageError


class Tally(NamedTuple):
    """A sum and the number of terms in it. Tallies add up exactly across batches and processes."""

    total: Tensor
    n: Tensor

    @classmethod
    def per_sample(cls, values: Tensor, scored: Tensor) -> "Tally":
        """Add up `values` where `scored`; both are `(B, ...)`, and the result is `(B,)`."""
        kept = torch.where(scored, values, 0).unsqueeze(-1)
        return cls(kept.flatten(1).sum(1), scored.unsqueeze(-1).flatten(1).sum(1))


class Objective(ABC):
    names: tuple[str, ...]
    """The keys of `tally`. The first one's terms are the run's `count`."""
    metric: str
    """The one of `names` that chooses among weights and among models."""
    higher_is_better = False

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
    """Squared error of standardised channels, or each sample's relative L2 error."""

    def __init__(
        self, scaling: Scaling, *, relative: bool = False, loss: Literal["mse", "rel_l2"] = "mse"
    ) -> None:
        self.mean, self.std = torch.tensor([scaling.mean, scaling.std], dtype=torch.float64)
        self.reported = ("mse", "mae", "rel_l2") if relative else ("mse", "mae")
        self.offsets = tuple(f"offset{channel}" for channel in range(len(scaling.mean)))
        self.names = (*self.reported, "spread", *self.offsets)
        self.metric = loss

    def loss(self, output: Tensor, batch: Batch) -> Tally:
        require_shape(output, batch.y.shape)
        scored = ~batch.y.isnan()
        error = torch.where(scored, output - batch.y, 0)  # before squaring, or NaN reaches the gradient
        if self.metric == "rel_l2":
            return _relative_error(error, batch.y)
        self.std = self.std.to(error.device)
        return Tally.per_sample((error / self.std.to(error.dtype)).square(), scored)

    def tally(self, prediction: Tensor, batch: Batch) -> dict[str, Tally]:
        require_shape(prediction, batch.y.shape)
        y = batch.y.double()
        scored = ~y.isnan()
        error = torch.where(scored, prediction.double() - y, 0)
        offset = y - self.mean.to(y.device)  # centred, so that the variance survives a large mean
        return {
            "mse": Tally.per_sample(error.square(), scored),
            "mae": Tally.per_sample(error.abs(), scored),
            "rel_l2": _relative_error(error, y),
            "spread": Tally.per_sample(offset.square(), scored),
        } | {name: Tally.per_sample(offset[..., c], scored[..., c]) for c, name in enumerate(self.offsets)}

    def summarise(self, means: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        """R² is taken about each channel's own mean on the split."""
        drift = sum(means[name] ** 2 * counts[name] / counts["mse"] for name in self.offsets if counts[name])
        variance = means["spread"] - drift
        r2 = 1 - means["mse"] / variance if variance > 1e-12 * means["spread"] else float("nan")
        return {name: means[name] for name in self.reported} | {"r2": r2}


def _relative_error(error: Tensor, y: Tensor) -> Tally:
    """‖error‖/‖y‖ of each sample; a sample whose targets are all 0 has none."""
    size = y.nan_to_num().flatten(1).norm(dim=1)
    return Tally.per_sample(error.flatten(1).norm(dim=1) / torch.where(size > 0, size, 1), size > 0)


class Classification(Objective):
    """Cross-entropy on logits, per sample or per cell."""

    names = ("accuracy",)
    metric = "accuracy"
    higher_is_better = True

    def __init__(self, label_smoothing: float = 0.0) -> None:
        self.label_smoothing = label_smoothing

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
