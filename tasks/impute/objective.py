"""The model corrects a classical estimate. This turns its output into values, a loss and the scores."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from tdtrain.data.batch import Batch
from tdtrain.data.description import Scaling
from tdtrain.data.objectives import Regression, Tally

from ..panels.bands import band_tallies, pinball, stretched
from .features import Filler

Error = Literal["mae", "mse", "z_mae", "z_mse"]


class ImputeObjective(Regression):
    """Fills are `(B, T, *shape, 1 + quantiles)`: the value, then each quantile."""

    def __init__(self, filler: Filler, loss: Error, metric: Error) -> None:
        super().__init__(Scaling([float(filler.of_series(filler.mean).mean())], [1.0]))
        self.quantiles: Sequence[float] = filler.quantiles
        self.names += ("z_mse", "z_mae") + ("pinball", "coverage") * bool(self.quantiles)
        self.metric, self.error, self.unit = metric, loss, filler.unit
        self.typical_std = float(filler.of_series(filler.std).mean())
        self.levels, self.stretch = torch.tensor(self.quantiles), torch.tensor(filler.stretch)

    def predict(self, output: Tensor, batch: Batch) -> Tensor:
        assert batch.extra
        fill = stretched(
            self._unsorted(output, batch), self.stretch, self.unit * batch.extra["std"], self.quantiles
        )
        return fill.maximum(batch.extra["floor"])

    def loss(self, output: Tensor, batch: Batch) -> Tally:
        assert batch.extra
        scored, std = (
            ~batch.y.isnan(),
            batch.extra["std"] if self.error.startswith("z_") else self.typical_std,
        )
        error = torch.where(scored, batch.y - self._unsorted(output, batch), 0) / (self.unit * std)
        losses = error[..., :1].abs() if self.error.endswith("mae") else error[..., :1].square()
        if self.quantiles:
            losses = losses + pinball(error[..., 1:], self._levels(error))
        return Tally.per_sample(losses.float(), scored)

    def tally(self, prediction: Tensor, batch: Batch) -> dict[str, Tally]:
        assert batch.extra
        z, scored = (batch.y - prediction[..., :1]) / batch.extra["std"], ~batch.y.isnan()
        scaled = {"z_mse": Tally.per_sample(z.square(), scored), "z_mae": Tally.per_sample(z.abs(), scored)}
        return (
            super().tally(prediction[..., :1], batch)
            | scaled
            | band_tallies(prediction, batch.y, self.quantiles)
        )

    def summarise(self, means: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        names = ("z_mse", "z_mae", "pinball", "coverage")
        return super().summarise(means, counts) | {name: means[name] for name in names if counts.get(name)}

    def _levels(self, like: Tensor) -> Tensor:
        """Copied once: a copy at each step would make the host wait for the device."""
        if self.levels.device != like.device:
            with torch.inference_mode(False):
                self.levels = self.levels.to(like.device)
        return self.levels

    def _unsorted(self, output: Tensor, batch: Batch) -> Tensor:
        assert batch.extra
        unit = self.unit * batch.extra["std"]
        point = batch.extra["anchor"] + unit * output[..., :1]
        start = torch.logit(self._levels(output)) / 2  # about the band of errors whose mean size is 1
        return torch.cat([point, point.detach() + unit * (start + output[..., 1:])], -1)
