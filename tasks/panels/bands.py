"""Quantiles: their loss, and their calibration on held-out errors.

A prediction's last dimension holds the point, then each quantile in ascending order.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

LEAST_ERRORS = 200  # a step of the horizon with fewer borrows those of its neighbours
LEAST_WIDTH = 0.1  # of the scale, so that a band of no width can still be stretched


def pinball(error: Tensor, levels: Tensor) -> Tensor:
    levels = levels.to(error)
    return torch.maximum(levels * error, (levels - 1) * error).mean(-1, keepdim=True)


def stretched(prediction: Tensor, stretch: Tensor, scale: Tensor, levels: Sequence[float]) -> Tensor:
    """Each quantile moved by `stretch` widths of the band. They do not cross, nor leave the point outside."""
    if not levels:
        return prediction
    point, quantiles = prediction[..., :1], prediction[..., 1:].sort(-1).values
    quantiles = (quantiles + stretch.to(point) * _width(point, quantiles, scale)).sort(-1).values
    if levels[0] <= 0.25 and levels[-1] >= 0.75:
        low, high = quantiles[..., :1].minimum(point), quantiles[..., -1:].maximum(point)
        quantiles = torch.cat([low, quantiles[..., 1:-1], high], -1)
    return torch.cat([point, quantiles], -1)


def fit_stretch(prediction: Tensor, y: Tensor, scale: Tensor, levels: Sequence[float]) -> np.ndarray:
    """`(steps, quantiles)` from `(samples, steps, ...)`, by split conformal quantile regression.

    Quantiles that mirror each other move together, so that a level shift in the held-out period widens the
    band and does not tilt it.
    """
    point, quantiles = prediction[..., :1], prediction[..., 1:]
    width = _width(point, quantiles, scale)
    misses = torch.where(width > 0, (y - quantiles) / width, torch.nan).numpy()
    stretch, counts = np.zeros(misses.shape[1:]), (~np.isnan(misses[..., :1])).sum((0, 2))
    for step in range(len(stretch) if counts.any() else 0):
        distances = np.abs(np.arange(len(stretch)) - step)
        order = np.argsort(distances, kind="stable")
        enough = np.searchsorted(counts[order].cumsum(), min(LEAST_ERRORS, counts.sum()))
        near = misses[:, distances <= distances[order[enough]]].reshape(-1, len(levels))
        near = near[~np.isnan(near[:, 0])]
        for i, level in enumerate(levels):
            mirror = next((j for j, other in enumerate(levels) if np.isclose(level + other, 1)), i)
            if mirror == i:
                stretch[step, i] = np.quantile(near[:, i], level)
            else:
                outside = np.maximum(-near[:, min(i, mirror)], near[:, max(i, mirror)])
                share = min(abs(2 * level - 1) * (1 + 1 / len(near)), 1)
                stretch[step, i] = np.sign(level - 0.5) * np.quantile(outside, share)
    return stretch


def _width(point: Tensor, quantiles: Tensor, scale: Tensor) -> Tensor:
    return (quantiles - point).abs().mean(-1, keepdim=True) + LEAST_WIDTH * scale
