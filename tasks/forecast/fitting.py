"""Fitting a recipe. Everything here reads the training steps and no others."""

from collections.abc import Iterator

import numpy as np

from .baselines import Ridges, simple_forecast
from .cycles import cycle_lengths, has_weekday_effects
from .features import Inputs, correction_scale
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
    test_start: int,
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
            windows = Windows.cut(panel.history, group, framing, scales).channels(
                slice(len(panel.layout.targets))
            )
            yield windows, windows.targets(panel.history, group)

    ridges = Ridges.fit(examples(RIDGE_VALUES), framing)
    if anchor == "best":
        anchor = _best_anchor(examples(ANCHOR_VALUES), ridges, metric)
    band = _band(examples(ANCHOR_VALUES), ridges, anchor, quantiles)
    inputs = Inputs(
        cycles=cycle_lengths(panel.calendar, framing.season, stop) if calendar_features else [],
        weekdays=calendar_features and has_weekday_effects(panel.calendar, stop),
        gaps=_has_gaps(panel, stop, scales),
        levels=anchor == "linear",
    )
    return Recipe(
        panel.layout,
        panel.calendar.frequency,
        framing,
        scales,
        ridges,
        anchor,
        quantiles,
        band,
        inputs,
        panel.dayfirst,
        panel.calendar.first + test_start * panel.calendar.frequency.every,
    )


def _best_anchor(examples: Examples, ridges: Ridges, metric: Error) -> str:
    """`linear` is no candidate: it fits the training steps well, and fails outside their range."""
    totals = dict.fromkeys(("persistence", "seasonal", "mean", "local"), 0.0)
    for windows, targets in examples:
        for name in totals:
            forecast = simple_forecast(name, windows, ridges)
            error = divide(targets - forecast, windows.std) if metric.startswith("z_") else targets - forecast
            totals[name] += np.nansum(np.abs(error) ** (2 if metric.endswith("mse") else 1))
    return min(totals, key=totals.__getitem__)


def _band(examples: Examples, ridges: Ridges, anchor: str, quantiles: tuple[float, ...]) -> np.ndarray:
    band = np.zeros((ridges.linear.shape[1], len(quantiles)))
    if not quantiles:
        return band
    errors = []
    for windows, targets in examples:
        scale = correction_scale(windows)
        errors.append(divide(targets - simple_forecast(anchor, windows, ridges), scale)[scale[..., 0] > 0])
    for lead, at_lead in enumerate(np.concatenate(errors).T):
        if len(known := at_lead[~np.isnan(at_lead)]):
            band[lead] = np.quantile(known, quantiles)
    return band


def _has_gaps(panel: Panel, stop: int, scales: Scales) -> bool:
    values, trained = panel.history.values, ~np.isnan(scales.mean)
    return any((np.isnan(values[steps]) & trained).any() for steps in chunks(values, 0, stop))
