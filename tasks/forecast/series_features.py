"""What the model sees of a series that it forecasts alone, and of the covariates that are known ahead.

Arrays are `(windows, keys, channels, ...)`. Ratios without a bound go through arcsinh.
"""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from .features import RECENT_CHANGES, RECENT_STEPS
from .windows import Scales, Windows, WindowSpec, divide, totals

FLOOR = 0.5  # of the usual change in training: a calm window may still be followed by a jump
FEW_VALUES = 6
FEW_COVARIATES = 2


class TypicalChange(NamedTuple):
    """How much the training series move in a season. It stands in where a series is too short to tell."""

    change: float
    share: float
    """Of a series' own size."""

    @classmethod
    def fit(cls, scales: Scales, n_targets: int) -> Self:
        mean, std, change = (scale[:, :n_targets].ravel() for scale in scales)
        changes = np.where(np.isnan(change), std, change)
        medians = pd.DataFrame({"change": changes, "share": changes / np.hypot(mean, std)}).median()
        return cls(*medians.fillna(0).tolist())

    def guess(self, windows: Windows) -> np.ndarray:
        """It fades to 0 as values arrive."""
        count = windows.begun.sum(-1, keepdims=True)
        size = np.where(windows.level != 0, self.share * np.abs(windows.level), self.change)
        return size * (1 - (count - 1) / FEW_VALUES).clip(0, 1)


def change_scale(windows: Windows, season: int, usual: np.ndarray) -> np.ndarray:
    """The mean size of a window's changes across one season, or across one step where it has few of those."""
    seen = ~np.isnan(windows.observed)

    def weighed(lag: int) -> tuple[np.ndarray, np.ndarray]:
        changes = windows.filled[..., lag:] - windows.filled[..., :-lag]
        weights = (windows.begun[..., :-lag] & seen[..., lag:]).astype(float)
        weights *= np.linspace(0.5, 1.5, changes.shape[-1])  # the recent ones count more
        return np.vecdot(weights, np.abs(changes, out=changes))[..., None], totals(weights)

    total, weight = weighed(season)
    return np.hypot((total + 3 * divide(*weighed(1))) / (weight + 3), FLOOR * np.nan_to_num(usual))


def history_features(windows: Windows, scale: np.ndarray, spec: WindowSpec, levels: bool) -> np.ndarray:
    """`(windows, tokens, keys, channels, features)`."""

    def pieces(values: np.ndarray) -> np.ndarray:
        return values.reshape(*values.shape[:-1], spec.time_tokens, -1)

    lately = windows.filled[..., -spec.season :].mean(-1, keepdims=True)
    shape = divide(windows.filled - lately, scale).astype(np.float32)
    missing, lag = pieces(np.isnan(windows.observed)), min(spec.season, spec.context - 1)
    recent = slice(-RECENT_CHANGES, None)
    overall = [
        np.arcsinh(np.diff(shape[..., -RECENT_CHANGES - 1 :])),
        np.arcsinh(shape[..., lag:][..., recent] - shape[..., : spec.context - lag][..., recent]),
        np.arcsinh(divide(lately, scale)) / 2,  # how far off 0 is, for series that move in proportion
        np.arcsinh(divide(windows.spread, scale)),
        (windows.observed == 0).mean(-1, keepdims=True),
        windows.begun.sum(-1, keepdims=True).clip(1) ** -0.5,
    ]
    if levels:
        overall.append(np.arcsinh(divide(lately - windows.mean, windows.std)))
    parts = [np.arcsinh(pieces(shape) / 2), missing[..., -RECENT_STEPS:], missing.mean(-1, keepdims=True)]
    parts += [part[..., None, :].repeat(spec.time_tokens, -2) for part in overall]
    return np.moveaxis(np.concatenate(parts, -1, dtype=np.float32), -2, 1)


def lead_features(
    targets: Windows,
    scale: np.ndarray,
    anchor: np.ndarray,
    past: np.ndarray,
    ahead: np.ndarray,
    spec: WindowSpec,
) -> np.ndarray:
    """`(windows, keys, targets, horizon, features)`: each step to forecast, beside the like steps before it.

    `past` and `ahead` are the standardised future covariates over the context and over the horizon.
    """
    context, horizon, season, _ = spec
    season, leads = min(season, context), np.arange(horizon)
    count = context // season
    earlier = [context - back * season + leads % season for back in sorted({1, min(2, count), count})]

    def phase_means(values: np.ndarray, known: np.ndarray) -> np.ndarray:
        """Over the context's whole seasons; the mean of all where a phase has no value."""
        total, n = (
            part[..., -count * season :].reshape(*part.shape[:-1], count, season).sum(-2)
            for part in (values * known, known)
        )
        overall = divide(total.sum(-1, keepdims=True), n.sum(-1, keepdims=True))
        return np.where(n > 0, divide(total, n), overall)[..., leads % season]

    begun, lately = targets.begun, targets.filled[..., -season:].mean(-1, keepdims=True)
    mean = divide((targets.filled * begun).sum(-1, keepdims=True), begun.sum(-1, keepdims=True))
    own = [
        *(targets.filled[..., steps] for steps in earlier),
        phase_means(targets.filled, begun),
        mean,
        lately,
    ]
    parts = [np.arcsinh(divide(guess - anchor, scale))[..., None] for guess in own]
    parts += [
        np.arcsinh(divide(anchor, scale))[..., None] / 2,
        np.stack([leads / horizon, 1 / (1 + leads)], -1),
    ]

    # From here on, arrays are (windows, keys, targets, covariates, steps).
    past, ahead, begun = past[:, :, None], ahead[:, :, None], begun[..., None, :]
    usual = divide((past * begun).sum(-1, keepdims=True), begun.sum(-1, keepdims=True))
    moves, surprise = (past - usual) * begun, ahead - usual
    squares = (moves**2).sum(-1, keepdims=True)
    z = divide(targets.filled - mean, scale)[..., None, :]
    effect = divide((moves * z).sum(-1, keepdims=True), 1.1 * squares + 1e-3) * surprise
    whole = np.concatenate([past[..., -1:].repeat(2, -1), ahead], -1)
    covariates = [
        ahead,
        (whole[..., :-2] + whole[..., 1:-1]) / 2,
        ahead.mean(-1, keepdims=True),
        surprise / np.sqrt(squares / context + 0.01),
        surprise * divide(mean, scale)[..., None] / 4,  # an effect that is in proportion
        effect,
        ahead - past[..., -1:],
        ahead - past[..., -season:].mean(-1, keepdims=True),
        ahead - phase_means(past, begun),
        *(ahead - past[..., steps] for steps in earlier),
    ]
    # Many covariates weigh no more than a few, or the model would learn the dates by them.
    weight = min(FEW_COVARIATES / ahead.shape[-2], 1)
    parts += [weight * np.arcsinh(part.astype(np.float32)).swapaxes(-1, -2) for part in covariates]
    return joined(parts, anchor.shape)


def joined(parts: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Features that broadcast to `shape`, side by side."""
    return np.concatenate(
        [np.broadcast_to(part, (*shape, part.shape[-1])) for part in parts], -1, dtype=np.float32
    )
