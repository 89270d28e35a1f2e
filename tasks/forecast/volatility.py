"""A band that follows its series into a calm or a storm.

A model learns much of a band's width from the series' labels and dates, and that goes stale.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .windows import Windows

SEASONS, LEAST_STEPS = 1.5, 9  # that count as recent
FARTHEST = 1.0  # the largest gap that is followed, as a natural logarithm


def recent_volatility(windows: Windows, season: int, scale: np.ndarray) -> np.ndarray:
    """The mean size of the latest changes across one season. `scale` counts as one more of them."""
    context = windows.filled.shape[-1]
    lag = min(season, context - 1)
    start = max(context - lag - max(round(SEASONS * lag), LEAST_STEPS), 0)
    earlier, later = slice(start, context - lag), slice(start + lag, context)
    known = windows.begun[..., earlier] & ~np.isnan(windows.observed[..., later])
    changes = known * np.abs(windows.filled[..., later] - windows.filled[..., earlier])
    return (changes.sum(-1, keepdims=True) + scale) / (known.sum(-1, keepdims=True) + 1)


class VolatilityScaling(NamedTuple):
    """A band's width is a geometric mean of the model's and one in proportion to the recent volatility."""

    weight: float = 0.0
    """Of the volatility."""
    usual_gap: float = 0.0

    @classmethod
    def fit(cls, weight: float, forecast: Tensor, volatility: Tensor) -> Self:
        return cls(weight, _gap(forecast, volatility).nanmedian().nan_to_num().item())

    def applied(self, forecast: Tensor, volatility: Tensor) -> Tensor:
        """`forecast` is `(..., horizon, 1 + quantiles)`, and `volatility` is `(..., 1, 1)`."""
        if not self.weight:
            return forecast
        gap = (_gap(forecast, volatility) - self.usual_gap).nan_to_num().clamp(-FARTHEST, FARTHEST)
        point = forecast[..., :1]
        return point + (forecast - point) * (self.weight * gap).exp()


def _gap(forecast: Tensor, volatility: Tensor) -> Tensor:
    """The logarithm of the volatility over the band's width. NaN where either is 0."""
    width = (forecast[..., 1:] - forecast[..., :1]).abs().mean((-2, -1), keepdim=True)
    return torch.where((width > 0) & (volatility > 0), volatility / width, torch.nan).log()
