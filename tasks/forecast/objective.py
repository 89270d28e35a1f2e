"""The model corrects a baseline. This turns its output into a forecast, a loss and the scores."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from tdtrain.data.batch import Batch
from tdtrain.data.description import Scaling
from tdtrain.data.objectives import Regression, Tally

from .recipe import Recipe

Error = Literal["mae", "mse", "z_mae", "z_mse"]


class ForecastObjective(Regression):
    """Forecasts are `(B, series, horizon, 1 + quantiles)`: the point forecast, then each quantile."""

    def __init__(self, recipe: Recipe, loss: Error, metric: Error) -> None:
        n_targets = len(recipe.layout.targets)
        mean, std, naive = (torch.tensor(each[:, :n_targets]).reshape(-1, 1, 1) for each in recipe.scales)
        super().__init__(Scaling([mean.nanmean().nan_to_num().item()], [1.0]))
        self.names += ("mase", "z_mse", "z_mae") + ("pinball", "coverage") * bool(recipe.quantiles)
        self.metric = metric if not std.isnan().all() else metric.removeprefix("z_")
        self.error = loss
        self.cells = torch.tensor(recipe.layout.cells)
        self.series_std, self.naive_error = std, naive
        self.typical_std = std.nanmean().nan_to_num(1.0).item()
        self.quantiles, self.band = recipe.quantiles, torch.tensor(recipe.band)
        self.anchor, self.timed = recipe.anchor, recipe.framing.time_tokens > 1

    def predict(self, output: Tensor, batch: Batch) -> Tensor:
        forecast = self._unsorted(output, batch)
        return torch.cat([forecast[..., :1], forecast[..., 1:].sort(-1).values], -1)

    def loss(self, output: Tensor, batch: Batch) -> Tally:
        assert batch.extra
        unit = batch.extra["std"] if self.error.startswith("z_") else torch.tensor(self.typical_std)
        scored = ~batch.y.isnan() & (unit > 0)
        error = torch.where(scored, batch.y - self._unsorted(output, batch), 0) / torch.where(
            unit > 0, unit, 1
        )
        point = error[..., :1]
        losses = point.abs() if self.error.endswith("mae") else point.square()
        if self.quantiles:
            losses = losses + 2 * _pinball(error[..., 1:], self.quantiles)
        return Tally.per_sample(losses.float(), scored)

    def tally(self, prediction: Tensor, batch: Batch) -> dict[str, Tally]:
        error = batch.y - prediction
        point, scored = error[..., :1], ~batch.y.isnan()
        z, scaled = (point / size.to(point.device) for size in (self.series_std, self.naive_error))
        has_std, has_naive = (
            scored & ~size.isnan().to(point.device) for size in (self.series_std, self.naive_error)
        )
        tallies = super().tally(prediction[..., :1], batch) | {
            "mase": Tally.per_sample(scaled.abs(), has_naive),
            "z_mse": Tally.per_sample(z.square(), has_std),
            "z_mae": Tally.per_sample(z.abs(), has_std),
        }
        if self.quantiles:
            banded = scored & (prediction.shape[-1] > 1)  # a baseline has no quantiles
            quantiles = error[..., -len(self.quantiles) :]
            inside = (quantiles[..., :1] >= 0) & (quantiles[..., -1:] <= 0)
            tallies["pinball"] = Tally.per_sample(_pinball(quantiles, self.quantiles), banded)
            tallies["coverage"] = Tally.per_sample(inside.double(), banded & (len(self.quantiles) > 1))
        return tallies

    def summarise(self, means: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        scaled = {name: means[name] if counts[name] else float("nan") for name in ("mase", "z_mse", "z_mae")}
        of_band = {name: means[name] for name in ("pinball", "coverage") if counts.get(name)}
        return super().summarise(means, counts) | scaled | of_band

    def _unsorted(self, output: Tensor, batch: Batch) -> Tensor:
        assert batch.extra
        last = output[:, -1] if self.timed else output
        steps = last.flatten(1, -2)[:, self.cells.to(output.device)].unflatten(
            -1, (-1, 1 + len(self.quantiles))
        )
        scale = batch.extra["scale"]
        point = batch.extra[self.anchor] + scale * steps[..., :1]
        return torch.cat([point, point.detach() + scale * (self.band.to(output.device) + steps[..., 1:])], -1)


def _pinball(error: Tensor, quantiles: Sequence[float]) -> Tensor:
    levels = error.new_tensor(quantiles)
    return torch.maximum(levels * error, (levels - 1) * error).mean(-1, keepdim=True)
