"""The simple forecasts that a model has to beat, and that it starts from."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, Self

import numpy as np

from .windows import Windows, WindowSpec, divide

Anchor = Literal["persistence", "seasonal", "mean", "linear", "local", "anomaly_persistence"]
BASELINES: tuple[Anchor, ...] = ("persistence", "seasonal", "mean", "linear")
RIDGE_PENALTY = 1.0
MOST_LAGS = 2048  # a regression's memory grows with their square, so of a longer context it takes the end


class Ridges(NamedTuple):
    """Regressions shared by all series: `(context + 1, horizon)` weights, with the intercept last."""

    linear: np.ndarray
    """About each series' training mean."""
    local: np.ndarray
    """About each window's own mean, so that it follows a trend."""

    @classmethod
    def fit(cls, examples: Iterable[tuple[Windows, np.ndarray]], spec: WindowSpec) -> Self:
        """Among partly observed horizons, a missing target takes the value before it."""
        lags = min(spec.context, MOST_LAGS)
        width = lags + 1
        products = np.zeros((2, width, width + spec.horizon))
        for windows, targets in examples:
            usable = ~np.isnan(targets).all(-1) & (windows.std[..., 0] > 0)
            rows = np.concatenate([windows.filled[..., -lags:], targets], -1)[usable]
            if np.isnan(rows).any():
                rows = np.take_along_axis(
                    rows, np.maximum.accumulate(~np.isnan(rows) * np.arange(rows.shape[1]), 1), 1
                )
            for total, centre in zip(products, (windows.mean, windows.level), strict=True):
                z = np.insert((rows - centre[usable]) / windows.std[usable], lags, 1.0, axis=1)
                total += z[:, :width].T @ z
        penalty = np.diag([RIDGE_PENALTY] * lags + [1e-9])  # next to none for the intercept
        weights = np.linalg.solve(products[..., :width] + penalty, products[..., width:])
        return cls(*np.pad(weights, [(0, 0), (spec.context - lags, 0), (0, 0)]))


def simple_forecast(name: str, windows: Windows, ridges: Ridges) -> np.ndarray:
    """`(windows, keys, channels, horizon)`."""
    forecast = windows.filled[..., -1:]
    if name == "zero":
        forecast = np.zeros(1)
    elif name == "seasonal":
        forecast = windows.seasonal
    elif name == "mean":
        seen = ~np.isnan(windows.observed)
        offsets = np.where(seen, windows.observed - forecast, 0)
        forecast = forecast + divide(offsets.sum(-1, keepdims=True), seen.sum(-1, keepdims=True))
    elif name != "persistence":
        centre, weights = (windows.mean, ridges.linear) if name == "linear" else (windows.level, ridges.local)
        forecast = centre + np.tensordot(windows.filled - centre, weights[:-1], 1) + windows.std * weights[-1]
    return np.broadcast_to(forecast, windows.seasonal.shape)
