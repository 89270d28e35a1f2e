"""Two rules that no new run uses. A migrated run may have been trained with them, and then needs them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..panels.time.calendars import Calendar
from .windows import Picks, Windows, WindowSpec


def profile_at(profiles: np.ndarray, picks: Picks, calendar: Calendar, spec: WindowSpec) -> np.ndarray:
    """Of each series' usual season: the phases that are forecast, and those of the latest three steps."""
    leads = np.arange(spec.season)
    steps = picks.origins[:, None] + leads[(leads < spec.horizon) | (leads >= spec.season - 3)]
    phases = (calendar.first // calendar.frequency.every + steps) % spec.season
    found = profiles.reshape(-1, spec.season)[picks.histories[:, None], phases]
    return np.where(picks.is_cut[:, None], 0, found)[:, None, None]


class VolatilityScaling(NamedTuple):
    """A band's width is a geometric mean of the model's and one in proportion to the recent volatility."""

    weight: float
    usual_gap: float

    @staticmethod
    def volatility(windows: Windows, season: int, scale: np.ndarray) -> np.ndarray:
        """The mean size of the latest changes across one season. `scale` counts as one more of them."""
        context = windows.filled.shape[-1]
        lag = min(season, context - 1)
        start = max(context - lag - max(round(1.5 * lag), 9), 0)
        earlier, later = slice(start, context - lag), slice(start + lag, context)
        known = windows.begun[..., earlier] & ~np.isnan(windows.observed[..., later])
        changes = known * np.abs(windows.filled[..., later] - windows.filled[..., earlier])
        return (changes.sum(-1, keepdims=True) + scale) / (known.sum(-1, keepdims=True) + 1)

    def applied(self, forecast: Tensor, volatility: Tensor) -> Tensor:
        point = forecast[..., :1]
        width = (forecast[..., 1:] - point).abs().mean((-2, -1), keepdim=True)
        gap = torch.where((width > 0) & (volatility > 0), volatility / width, torch.nan).log()
        return (
            point
            + (forecast - point) * (self.weight * (gap - self.usual_gap).nan_to_num().clamp(-1, 1)).exp()
        )
