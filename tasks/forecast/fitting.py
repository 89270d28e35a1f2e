"""Fitting a recipe. Everything here reads the training steps and no others."""

from collections.abc import Iterator

import numpy as np

from .baselines import BASELINES, baseline_forecasts, fit_ridge
from .cycles import cycle_lengths
from .features import correction_scale
from .history import chunks
from .objective import Error
from .panel import Panel
from .recipe import Recipe
from .scales import Scales, divide
from .windows import Framing, Windows

# How many values of training windows to read, at most. Past these, the windows are a random sample.
RIDGE_VALUES = 2**26
ANCHOR_VALUES = 2**24
GROUP_VALUES = 2**19

Examples = Iterator[tuple[Windows, np.ndarray]]


def fit_recipe(
    panel: Panel,
    framing: Framing,
    training_origins: np.ndarray,
    stop: int,
    *,
    quantiles: tuple[float, ...],
    anchor: str,
    metric: Error,
    calendar_features: bool,
) -> Recipe:
    scales = Scales.fit(panel.history.values, stop, framing.season)

    def examples(budget: int) -> Examples:
        size = scales.mean.size * (framing.context + framing.horizon)
        origins = np.sort(np.random.default_rng(0).permutation(training_origins)[: max(budget // size, 8)])
        for group in np.array_split(origins, min(len(origins) * size // GROUP_VALUES + 1, len(origins))):
            windows = Windows.cut(panel.history, group, framing, scales).channels(slice(len(panel.layout.targets)))
            yield windows, windows.targets(panel.history, group)

    ridge = fit_ridge(examples(RIDGE_VALUES), framing)
    if anchor == "best":
        anchor = _best_baseline(examples(ANCHOR_VALUES), ridge, metric)
    band = _band(examples(ANCHOR_VALUES), ridge, anchor, quantiles)
    cycles = cycle_lengths(panel.calendar, framing.season, stop) if calendar_features else []
    return Recipe(
        panel.layout,
        panel.calendar.frequency,
        framing,
        scales,
        ridge,
        anchor,
        quantiles,
        band,
        cycles,
        _has_gaps(panel, stop, scales),
        panel.dayfirst,
    )


def _best_baseline(examples: Examples, ridge: np.ndarray, metric: Error) -> str:
    totals = dict.fromkeys(map(str, BASELINES), 0.0)
    for windows, targets in examples:
        for name, forecast in baseline_forecasts(windows, ridge).items():
            error = divide(targets - forecast, windows.std) if metric.startswith("z_") else targets - forecast
            totals[name] += np.nansum(np.abs(error) ** (2 if metric.endswith("mse") else 1))
    return min(totals, key=totals.__getitem__)


def _band(examples: Examples, ridge: np.ndarray, anchor: str, quantiles: tuple[float, ...]) -> np.ndarray:
    band = np.zeros((ridge.shape[1], len(quantiles)))
    if not quantiles:
        return band
    errors = []
    for windows, targets in examples:
        scale = correction_scale(windows)
        errors.append(divide(targets - baseline_forecasts(windows, ridge)[anchor], scale)[scale[..., 0] > 0])
    for lead, at_lead in enumerate(np.concatenate(errors).T):
        if len(known := at_lead[~np.isnan(at_lead)]):
            band[lead] = np.quantile(known, quantiles)
    return band


def _has_gaps(panel: Panel, stop: int, scales: Scales) -> bool:
    values, trained = panel.history.values, ~np.isnan(scales.mean)
    return any((np.isnan(values[steps]) & trained).any() for steps in chunks(values, 0, stop))
