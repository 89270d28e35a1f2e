"""The simple forecasts that a model has to beat."""

from collections.abc import Iterable
from typing import Literal, get_args

import numpy as np

from .scales import divide
from .windows import Framing, Windows

Baseline = Literal["persistence", "seasonal", "mean", "linear"]
BASELINES: tuple[Baseline, ...] = get_args(Baseline)
RIDGE_PENALTY = 1.0


def baseline_forecasts(windows: Windows, ridge: np.ndarray) -> dict[str, np.ndarray]:
    """Each baseline's `(windows, keys, channels, horizon)` forecast."""
    last = windows.filled[..., -1:]
    seen = ~np.isnan(windows.observed)
    offsets = np.where(seen, windows.observed - last, 0).sum(-1, keepdims=True)
    linear = np.tensordot(_standardised(windows), ridge[:-1], 1) + ridge[-1]
    return {
        "persistence": np.broadcast_to(last, linear.shape),
        "seasonal": windows.seasonal,
        "mean": np.broadcast_to(last + divide(offsets, seen.sum(-1, keepdims=True)), linear.shape),
        "linear": windows.mean + windows.std * linear,
    }


def fit_ridge(examples: Iterable[tuple[Windows, np.ndarray]], framing: Framing) -> np.ndarray:
    """One regression for all series: `(context + 1, horizon)` weights, the last row being the intercept.

    Among partly observed horizons, a missing target takes the value before it.
    """
    width = framing.context + 1
    gram, moments = np.zeros((width, width)), np.zeros((width, framing.horizon))
    for windows, targets in examples:
        usable = ~np.isnan(targets).all(-1) & (windows.std[..., 0] > 0)
        x = _standardised(windows)[usable]
        y = np.concatenate([x[:, -1:], divide(targets - windows.mean, windows.std)[usable]], 1)
        y = np.take_along_axis(y, np.maximum.accumulate(~np.isnan(y) * np.arange(y.shape[1]), 1), 1)[:, 1:]
        x = np.concatenate([x, np.ones((len(x), 1))], 1)
        gram += x.T @ x
        moments += x.T @ y
    penalty = np.diag([RIDGE_PENALTY] * framing.context + [1e-9])  # next to none for the intercept
    return np.linalg.solve(gram + penalty, moments)


def _standardised(windows: Windows) -> np.ndarray:
    return divide(windows.filled - windows.mean, windows.std)
