"""VRMSE, as The Well defines it (Ohana et al., 2024), and training through a rollout."""

import torch
from torch import Tensor

from tdtrain.data import Batch, Description
from tdtrain.data.objectives import MOST_TARGETS, Objective, Tally, have_same_units, require_shape
from tdtrain.data.share import WHOLE, Share
from tdtrain.data.task import Forward

from .features import Features

EPSILON = 1e-7  # The Well's, added to the variance
FLAT = 1e-3  # in the loss, a frame counts as having at least this share of the data's variance


def vrmse(prediction: Tensor, y: Tensor, floor: float | Tensor = EPSILON, slabs: Share = WHOLE) -> Tensor:
    """`(B, C)`: the root of the squared error over the true frame's variance. NaN in `y` is left out."""
    scored = ~y.isnan()

    def total(values: Tensor) -> Tensor:
        return slabs.summed(torch.where(scored, values, 0).flatten(1, -2).sum(1))

    count = _scored_cells(y, slabs).clamp(min=1)
    mean = (total(y) / count).view(len(y), *[1] * (y.ndim - 2), -1)
    variance = total((y - mean).square()) / (count - 1).clamp(min=1)
    error = torch.where(scored, prediction - y, 0)  # before squaring, or NaN reaches the gradient
    # A norm, since the gradient of a square root is infinite at 0.
    distance = slabs.norm(torch.linalg.vector_norm(error.flatten(1, -2), dim=1))
    return distance / (count * (variance + floor)).sqrt()


class NextFrames(Objective):
    """`y` is one frame, or several side by side as channels. The model's output is the change to each.

    Each field is also scored by itself. Their squared errors are pooled only if they vary about equally.
    """

    metric = "vrmse"

    def __init__(self, description: Description) -> None:
        assert description.input_scaling
        self.features = Features(**description.facts["features"])
        std = description.input_scaling.std[: description.d_output]
        self.floor = FLAT * torch.tensor(std, dtype=getattr(torch, self.features.precision)).square()
        channels = self.features.channel_names(description.lattice.names)
        self.targets = channels if 1 < len(channels) <= MOST_TARGETS else []
        pooled = ("vrmse", "mse") if have_same_units(std) else ("vrmse",)
        self.names = (*pooled, *(f"{kind}_{target}" for kind in ("vrmse", "mse") for target in self.targets))

    @property
    def takes_slabs(self) -> bool:
        return type(self) is NextFrames

    def output(self, forward: Forward, batch: Batch) -> Tensor:
        x, changes = batch.x, [forward(batch.x, None)]
        require_shape(changes[0], self.features.last_frame(x).shape)
        for _ in range(self._steps(batch) - 1):
            x = self.features.advanced(x, self.features.last_frame(x) + changes[-1])
            changes.append(forward(x, None))
        return torch.cat(changes, -1)

    def predict(self, output: Tensor, batch: Batch) -> Tensor:
        frames = [self.features.last_frame(batch.x)]
        for change in output.split(self.features.n_channels, -1):
            frames.append(frames[-1] + change)
        return torch.cat(frames[1:], -1)

    def loss(self, output: Tensor, batch: Batch) -> Tally:
        self.floor = self.floor.to(output.device)
        floor = self.floor.repeat(self._steps(batch))
        errors = vrmse(self.predict(output, batch), batch.y, floor, batch.slabs)
        return Tally.per_sample(errors, _scored_cells(batch.y, batch.slabs) > 0)

    def tally(self, prediction: Tensor, batch: Batch) -> dict[str, Tally]:
        prediction, y, slabs = prediction.double(), batch.y.double(), batch.slabs
        errors = {  # each process has the whole samples' VRMSE, and only the first counts it
            "vrmse": (vrmse(prediction, y, slabs=slabs), (_scored_cells(y, slabs) > 0) & slabs.is_first),
            "mse": ((prediction - y).square(), ~y.isnan()),
        }
        tallies = {kind: Tally.per_sample(*parts) for kind, parts in errors.items()}
        for kind, parts in errors.items() if self.targets else ():
            by_frame = (part.unflatten(-1, (-1, len(self.targets))) for part in parts)
            tallies |= Tally.per_target(kind, self.targets, *by_frame)
        return tallies

    def _steps(self, batch: Batch) -> int:
        return batch.y.shape[-1] // self.features.n_channels


def _scored_cells(y: Tensor, slabs: Share) -> Tensor:
    return slabs.summed((~y.isnan()).flatten(1, -2).sum(1))
