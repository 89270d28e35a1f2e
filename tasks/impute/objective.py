"""The model corrects a classical estimate. This turns its output into values, a loss and the scores."""

from typing import Literal

import torch
from torch import Tensor

from tdtrain.data.batch import Batch
from tdtrain.data.objectives import Objective, Tally, require_shape

from ..panels.bands import pinball, stretched
from ..panels.scores import Scores, has_strayed
from .features import Filler

Error = Literal["mae", "mse", "z_mae", "z_mse"]


class ImputeObjective(Objective):
    """Fills are `(B, T, *shape, 1 + quantiles)`: the value, then each quantile."""

    def __init__(self, filler: Filler, loss: Error, metric: str) -> None:
        self.quantiles, self.metric, self.error, self.unit = filler.quantiles, metric, loss, filler.unit
        self.scores = Scores(filler.quantities, self.quantiles, ("z_mse", "z_mae"), metric)
        self.names = self.scores.names
        self.common_std = float(filler.of_series(filler.std).mean())
        self.levels, self.stretch = torch.tensor(self.quantiles), torch.tensor(filler.stretch)

    def predict(self, output: Tensor, batch: Batch) -> Tensor:
        assert batch.extra
        fill = stretched(
            self._unsorted(output, batch), self.stretch, self.unit * batch.extra["std"], self.quantiles
        )
        return fill.clamp(batch.extra["floor"], batch.extra["ceiling"])

    def loss(self, output: Tensor, batch: Batch) -> Tally:
        assert batch.extra
        target_std = self.common_std if self.scores.pools_units else batch.extra["target_std"]
        scored, std = ~batch.y.isnan(), batch.extra["std"] if self.error.startswith("z_") else target_std
        error = torch.where(scored, batch.y - self._unsorted(output, batch), 0) / (self.unit * std)
        losses = error[..., :1].abs() if self.error.endswith("mae") else error[..., :1].square()
        if self.quantiles:
            losses = losses + pinball(error[..., 1:], self._levels(error))
        return Tally.per_sample(losses.float(), scored)

    def tally(self, prediction: Tensor, batch: Batch) -> dict[str, Tally]:
        assert batch.extra
        z = (batch.y - prediction[..., :1]) / z_unit(batch)
        scaled = {"z_mse": z.square(), "z_mae": z.abs()}
        return self.scores.tally(prediction, batch.y, batch.extra["quantity"], scaled)

    def summarise(self, means: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        return self.scores.summarise(means, counts)

    def _levels(self, like: Tensor) -> Tensor:
        """Copied once: a copy at each step would make the host wait for the device."""
        if self.levels.device != like.device:
            with torch.inference_mode(False):
                self.levels = self.levels.to(like.device)
        return self.levels

    def _unsorted(self, output: Tensor, batch: Batch) -> Tensor:
        assert batch.extra
        require_shape(output, (*batch.y.shape[:-1], 1 + len(self.quantiles)))
        unit = self.unit * batch.extra["std"]
        point = batch.extra["anchor"] + unit * output[..., :1]
        start = torch.logit(self._levels(output)) / 2  # about the band of errors whose mean size is 1
        return torch.cat([point, point.detach() + unit * (start + output[..., 1:])], -1)


def z_unit(batch: Batch) -> Tensor:
    """A series' standard deviation or, where one that hardly varies has strayed, how far it has."""
    assert batch.extra
    std, reach = batch.extra["std"], (batch.y - batch.extra["mean"]).abs()
    return torch.where(has_strayed(std, batch.extra["target_std"], reach), reach, std)
