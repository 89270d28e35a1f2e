"""The model corrects a baseline. This turns its output into a forecast, a loss and the scores."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdtrain.data.batch import Batch
from tdtrain.data.objectives import Objective, Tally

from ..panels.bands import pinball, stretched
from ..panels.scores import IN_UNITS, Scores, has_strayed
from .batches import Batcher
from .preprocessor import Choice
from .slabs import CELL

Error = Literal["mae", "mse", "z_mae", "z_mse"]
SCALED = ("mase", "z_mse", "z_mae")


class LossConstants(NamedTuple):
    cells: Tensor
    band: Tensor
    levels: Tensor
    usual_std: Tensor
    naive_error: Tensor
    area: Tensor


class ForecastObjective(Objective):
    """Forecasts are `(B, series, horizon, 1 + quantiles)`: the point forecast, then each quantile."""

    def __init__(self, batcher: Batcher, loss: str, metric: str, area: np.ndarray | None = None) -> None:
        """`area` is each key's weight in the loss and the scores."""
        fitted, quantities, (_, std, naive_error) = batcher.fitted, batcher.quantities, batcher.target_scales
        self.error, self.metric, self.fitted, self.quantiles = loss, metric, fitted, fitted.quantiles
        self.scores = Scores(quantities, self.quantiles, SCALED, metric, weighted=area is not None)
        self.names = self.scores.names
        # By series.
        self.std, self.naive_error = torch.tensor(std).ravel(), torch.tensor(naive_error).ravel()
        self.quantity = torch.tensor(np.resize(quantities.of_target, std.size))
        self.quantity_std = torch.tensor(quantities.spread)[self.quantity]
        common = self.std.nanmean().nan_to_num(1.0).expand_as(self.std)
        self.usual_std = common if metric in IN_UNITS else self.quantity_std
        """The unit in which errors of different targets are added up."""
        self.area = torch.tensor(np.ones(std.size) if area is None else area.repeat(std.shape[1]))
        cells, band, levels = map(torch.tensor, (fitted.cells, fitted.band, np.array(self.quantiles)))
        self.on_cpu = LossConstants(cells, band, levels, self.usual_std, self.naive_error, self.area)
        self.on_device: dict[tuple[torch.device, torch.dtype], LossConstants] = {}

    @property
    def takes_slabs(self) -> bool:
        return type(self) is ForecastObjective

    def predict(self, output: Tensor, batch: Batch) -> Tensor:
        assert batch.extra
        forecast = self.of_model(output, batch)
        if self.fitted.calibration:
            choice, stretch, volatility = self.fitted.calibration
            forecast = self.blended(forecast, batch, choice)
            if volatility:
                forecast = volatility.applied(forecast, batch.extra["volatility"])
            forecast = stretched(forecast, torch.tensor(stretch), batch.extra["scale"], self.quantiles)
        return bounded(forecast, batch)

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
        constants, unit = self._constants(batch), self._loss_unit(batch)
        scored, forecast = ~batch.y.isnan() & (unit > 0), self._unsorted(output, batch)
        within = bounded(forecast, batch)  # beyond a bound, the forecast of a value at it is right
        forecast = torch.where((batch.y == within) & (forecast != within), within, forecast)
        error = torch.where(scored, batch.y - forecast, 0) / torch.where(unit > 0, unit, 1)
        losses = error_size(error[..., :1], self.error)
        if self.quantiles:
            losses = losses + 2 * pinball(error[..., 1:], constants.levels)
        losses = losses * constants.area[batch.extra["series"]]
        return Tally.per_sample(losses.to(torch.promote_types(output.dtype, torch.float32)), scored)

    def tally(self, prediction: Tensor, batch: Batch) -> dict[str, Tally]:
        assert batch.extra
        error, units = batch.y - prediction[..., :1], self.units(batch)
        scaled = {metric: error_size(error / units[metric], metric) for metric in SCALED}
        series = batch.extra["series"]
        return self.scores.tally(prediction, batch.y, self.quantity[series], scaled, self.area[series])

    def summarise(self, means: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        return self.scores.summarise(means, counts)

    def units(self, batch: Batch) -> dict[str, Tensor]:
        """What each metric divides a window's errors by. NaN for a series that the metric leaves out."""
        assert batch.extra
        series, level, spread = (batch.extra[name] for name in ("series", "level", "spread"))
        reach = (batch.y - level).abs().nan_to_num().amax(-2, keepdim=True).maximum(spread)
        strayed = has_strayed(self.std[series], self.quantity_std[series], reach)
        std, naive_error = (
            torch.where(strayed, reach, unit[series]) for unit in (self.std, self.naive_error)
        )
        one = torch.ones_like(std)
        return {"mae": one, "mse": one, "z_mae": std, "z_mse": std, "mase": naive_error}

    def _loss_unit(self, batch: Batch) -> Tensor:
        """Series that are drawn alone get their weight from how often they are drawn."""
        assert batch.extra
        scale, series, constants = batch.extra["scale"], batch.extra["series"], self._constants(batch)
        if self.fitted.mix:
            return batch.extra["std"] if self.error.startswith("z_") else constants.usual_std[series]
        # The square of a jump after a calm window would swamp the batch.
        return (
            scale.hypot(constants.naive_error[series].nan_to_num()) if self.error.endswith("mse") else scale
        )

    def _constants(self, batch: Batch) -> LossConstants:
        """Copied once: a copy at each step would make the host wait for the device."""
        kind = device, dtype = batch.y.device, batch.y.dtype
        if kind not in self.on_device:
            cells, *numbers = self.on_cpu
            with torch.inference_mode(False):  # or a first use in validation would spoil them for training
                numbers = [part.to(dtype).to(device, copy=True) for part in numbers]
                self.on_device[kind] = LossConstants(cells.to(device, copy=True), *numbers)
        return self.on_device[kind]

    def _unsorted(self, output: Tensor, batch: Batch) -> Tensor:
        assert batch.extra
        constants, spec = self._constants(batch), self.fitted.spec
        last = output[:, -1] if spec.time_tokens > 1 else output
        cells = batch.extra[CELL][0] if CELL in batch.extra else constants.cells
        steps = last.reshape(len(last), -1, spec.horizon, 1 + len(self.quantiles))[:, cells]
        scale = batch.extra["scale"]
        point = batch.extra[self.fitted.anchor] + scale * steps[..., :1]
        return torch.cat([point, point.detach() + scale * (constants.band + steps[..., 1:])], -1)


def bounded(forecast: Tensor, batch: Batch) -> Tensor:
    assert batch.extra
    return forecast.clamp(batch.extra["floor"], batch.extra["ceiling"])


def error_size(error: Tensor, metric: str) -> Tensor:
    return error.square() if metric.endswith("mse") else error.abs()
