"""The model corrects a baseline. This turns its output into a forecast, a loss and the scores."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tdtrain.data.batch import Batch
from tdtrain.data.description import Scaling
from tdtrain.data.objectives import Regression, Tally

from ..panels.bands import band_tallies, pinball, stretched
from .preprocessor import Choice, Preprocessor
from .windows import Scales

Error = Literal["mae", "mse", "z_mae", "z_mse"]


class Constants(NamedTuple):
    cells: Tensor
    band: Tensor
    levels: Tensor
    typical_std: Tensor


class ForecastObjective(Regression):
    """Forecasts are `(B, series, horizon, 1 + quantiles)`: the point forecast, then each quantile."""

    def __init__(self, fitted: Preprocessor, scales: Scales, loss: str, metric: str) -> None:
        """`scales` are those of the targets of the panel that is scored."""
        mean, std, naive = (torch.tensor(each).ravel() for each in scales)
        super().__init__(Scaling([mean.nanmean().nan_to_num().item()], [1.0]))
        self.names += ("mase", "z_mse", "z_mae") + ("pinball", "coverage") * bool(fitted.quantiles)
        has_unit = not (naive if metric == "mase" else std).isnan().all()
        self.metric = metric if has_unit else metric.removeprefix("z_").replace("mase", "mae")
        self.error, self.fitted, self.quantiles = loss, fitted, fitted.quantiles
        self.series_std, self.naive_error = std, naive
        self.on_cpu = Constants(
            torch.tensor(fitted.cells),
            torch.tensor(fitted.band),
            torch.tensor(self.quantiles, dtype=torch.float64),
            std.nanmean().nan_to_num(1.0).float(),
        )
        self.on_device: dict[torch.device, Constants] = {}

    def predict(self, output: Tensor, batch: Batch) -> Tensor:
        assert batch.extra
        forecast = self.of_model(output, batch)
        if not (added := self.fitted.added):
            return forecast
        forecast = self.blended(forecast, batch, added.choice)
        if self.quantiles:
            forecast = added.following.applied(forecast, batch.extra["volatility"])
            forecast = stretched(forecast, torch.tensor(added.stretch), batch.extra["scale"], self.quantiles)
        return forecast.maximum(batch.extra["floor"])

    def of_model(self, output: Tensor, batch: Batch) -> Tensor:
        forecast = self._unsorted(output, batch)
        return torch.cat([forecast[..., :1], forecast[..., 1:].sort(-1).values], -1)

    def blended(self, forecast: Tensor, batch: Batch, choice: Choice) -> Tensor:
        """The band moves with the point."""
        assert batch.extra
        if not choice.baseline:
            return forecast
        point = forecast[..., :1]
        return (forecast - point) + point.lerp(batch.extra[choice.baseline], choice.weight)

    def loss(self, output: Tensor, batch: Batch) -> Tally:
        assert batch.extra
        constants, unit = self._constants(output.device), self._unit(batch)
        scored, forecast = ~batch.y.isnan() & (unit > 0), self._unsorted(output, batch)
        if self.fitted.added:  # below the floor, a forecast of a 0 is right
            floor = batch.extra["floor"]
            forecast = torch.where((batch.y == floor) & (forecast < floor), floor, forecast)
        error = torch.where(scored, batch.y - forecast, 0) / torch.where(unit > 0, unit, 1)
        point = error[..., :1]
        losses = point.abs() if self.error.endswith("mae") else point.square()
        if self.quantiles:
            losses = losses + 2 * pinball(error[..., 1:], constants.levels)
        return Tally.per_sample(losses.float(), scored)

    def tally(self, prediction: Tensor, batch: Batch) -> dict[str, Tally]:
        assert batch.extra
        point, scored = batch.y - prediction[..., :1], ~batch.y.isnan()
        std, naive = (each[batch.extra["series"]] for each in (self.series_std, self.naive_error))
        scaled = {
            "mase": Tally.per_sample((point / naive).abs(), scored & ~naive.isnan()),
            "z_mse": Tally.per_sample((point / std).square(), scored & ~std.isnan()),
            "z_mae": Tally.per_sample((point / std).abs(), scored & ~std.isnan()),
        }
        return (
            super().tally(prediction[..., :1], batch)
            | scaled
            | band_tallies(prediction, batch.y, self.quantiles)
        )

    def summarise(self, means: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        scaled = {name: means[name] if counts[name] else float("nan") for name in ("mase", "z_mse", "z_mae")}
        of_band = {name: means[name] for name in ("pinball", "coverage") if counts.get(name)}
        return super().summarise(means, counts) | scaled | of_band

    def _unit(self, batch: Batch) -> Tensor:
        """Series that are drawn alone get their weight from how often they are drawn."""
        assert batch.extra
        scale = batch.extra["scale"]
        if self.fitted.mixes:
            return (
                batch.extra["std"]
                if self.error.startswith("z_")
                else self._constants(scale.device).typical_std
            )
        # The square of a jump after a calm window would swamp the batch.
        return scale.hypot(batch.extra["naive_error"].nan_to_num()) if self.error.endswith("mse") else scale

    def _constants(self, device: torch.device) -> Constants:
        """Copied once: a copy at each step would make the host wait for the device."""
        if device not in self.on_device:
            with torch.inference_mode(False):  # or a first use in validation would spoil them for training
                self.on_device[device] = Constants(*(each.to(device, copy=True) for each in self.on_cpu))
        return self.on_device[device]

    def _unsorted(self, output: Tensor, batch: Batch) -> Tensor:
        assert batch.extra
        constants, spec = self._constants(output.device), self.fitted.spec
        last = output[:, -1] if spec.time_tokens > 1 else output
        steps = last.reshape(len(last), -1, spec.horizon, 1 + len(self.quantiles))[:, constants.cells]
        scale = batch.extra["scale"]
        point = batch.extra[self.fitted.anchor] + scale * steps[..., :1]
        return torch.cat([point, point.detach() + scale * (constants.band + steps[..., 1:])], -1)
