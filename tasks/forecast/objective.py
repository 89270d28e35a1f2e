"""The model corrects a baseline. This turns its output into a forecast, a loss and the scores."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tdtrain.data.batch import Batch
from tdtrain.data.description import Scaling
from tdtrain.data.objectives import Regression, Tally

from .preprocessor import Preprocessor

Error = Literal["mae", "mse", "z_mae", "z_mse"]


class Constants(NamedTuple):
    cells: Tensor
    band: Tensor
    levels: Tensor
    typical_std: Tensor


class ForecastObjective(Regression):
    """Forecasts are `(B, series, horizon, 1 + quantiles)`: the point forecast, then each quantile."""

    def __init__(self, preprocessor: Preprocessor, loss: Error, metric: Error) -> None:
        n_targets = len(preprocessor.index.targets)
        mean, std, naive = (
            torch.tensor(each[:, :n_targets]).reshape(-1, 1, 1) for each in preprocessor.scales
        )
        super().__init__(Scaling([mean.nanmean().nan_to_num().item()], [1.0]))
        self.names += ("mase", "z_mse", "z_mae") + ("pinball", "coverage") * bool(preprocessor.quantiles)
        self.metric = metric if not std.isnan().all() else metric.removeprefix("z_")
        self.error = loss
        self.series_std, self.naive_error = std, naive
        self.quantiles = preprocessor.quantiles
        self.on_cpu = Constants(
            torch.tensor(preprocessor.index.cells),
            torch.tensor(preprocessor.band),
            torch.tensor(self.quantiles, dtype=torch.float64),
            std.nanmean().nan_to_num(1.0).float(),
        )
        self.on_device: dict[torch.device, Constants] = {}
        self.anchor, self.timed = preprocessor.anchor, preprocessor.spec.time_tokens > 1

    def predict(self, output: Tensor, batch: Batch) -> Tensor:
        forecast = self._unsorted(output, batch)
        return torch.cat([forecast[..., :1], forecast[..., 1:].sort(-1).values], -1)

    def loss(self, output: Tensor, batch: Batch) -> Tally:
        assert batch.extra
        constants = self._constants(output.device)
        unit = batch.extra["std"] if self.error.startswith("z_") else constants.typical_std
        scored = ~batch.y.isnan() & (unit > 0)
        error = torch.where(scored, batch.y - self._unsorted(output, batch), 0) / torch.where(
            unit > 0, unit, 1
        )
        point = error[..., :1]
        losses = point.abs() if self.error.endswith("mae") else point.square()
        if self.quantiles:
            losses = losses + 2 * _pinball(error[..., 1:], constants.levels)
        return Tally.per_sample(losses.float(), scored)

    def tally(self, prediction: Tensor, batch: Batch) -> dict[str, Tally]:
        error = batch.y - prediction
        point, scored = error[..., :1], ~batch.y.isnan()
        z, scaled = (point / size for size in (self.series_std, self.naive_error))
        has_std, has_naive = (scored & ~size.isnan() for size in (self.series_std, self.naive_error))
        tallies = super().tally(prediction[..., :1], batch) | {
            "mase": Tally.per_sample(scaled.abs(), has_naive),
            "z_mse": Tally.per_sample(z.square(), has_std),
            "z_mae": Tally.per_sample(z.abs(), has_std),
        }
        if self.quantiles:
            banded = scored & (prediction.shape[-1] > 1)  # a baseline has no quantiles
            quantiles = error[..., -len(self.quantiles) :]
            inside = (quantiles[..., :1] >= 0) & (quantiles[..., -1:] <= 0)
            tallies["pinball"] = Tally.per_sample(_pinball(quantiles, self.on_cpu.levels), banded)
            tallies["coverage"] = Tally.per_sample(inside.double(), banded & (len(self.quantiles) > 1))
        return tallies

    def summarise(self, means: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        scaled = {name: means[name] if counts[name] else float("nan") for name in ("mase", "z_mse", "z_mae")}
        of_band = {name: means[name] for name in ("pinball", "coverage") if counts.get(name)}
        return super().summarise(means, counts) | scaled | of_band

    def _constants(self, device: torch.device) -> Constants:
        """Copied once: a copy at each step would make the host wait for the device."""
        if device not in self.on_device:
            with torch.inference_mode(False):  # or a first use in validation would spoil them for training
                self.on_device[device] = Constants(*(each.to(device, copy=True) for each in self.on_cpu))
        return self.on_device[device]

    def _unsorted(self, output: Tensor, batch: Batch) -> Tensor:
        assert batch.extra
        constants = self._constants(output.device)
        last = output[:, -1] if self.timed else output
        steps = last.flatten(1, -2)[:, constants.cells].unflatten(-1, (-1, 1 + len(self.quantiles)))
        scale = batch.extra["scale"]
        point = batch.extra[self.anchor] + scale * steps[..., :1]
        return torch.cat([point, point.detach() + scale * (constants.band + steps[..., 1:])], -1)


def _pinball(error: Tensor, levels: Tensor) -> Tensor:
    levels = levels.to(error)
    return torch.maximum(levels * error, (levels - 1) * error).mean(-1, keepdim=True)
