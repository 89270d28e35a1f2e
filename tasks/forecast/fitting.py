"""What is learned before any gradient: from the training steps, and the anchor from validation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ..panels.attributes import Attributes
from ..panels.observations import chunks
from ..panels.panel import Panel
from .baselines import Ridges, simple_forecast
from .batches import Batcher
from .features import Inputs
from .lone_features import Typical
from .preprocessor import Additions, Preprocessor
from .profiles import fit_profile
from .sampling import some_of
from .smoothing import MOST_FITTED, SAMPLED, USUAL, fit_constants
from .windows import Picks, Scales, Windows, WindowSpec, divide

# How many values of windows to read, at most. Past these, the windows are a random sample.
RIDGE_VALUES = 2**26
ANCHOR_VALUES = 2**24
GROUP_VALUES = 2**19
ANCHORS = ("persistence", "seasonal", "mean", "local")
"""`linear` is no candidate: it fits the training steps well, and fails outside their range."""


def unfitted(
    panel: Panel, spec: WindowSpec, stop: int, quantiles: tuple[float, ...], inputs: Inputs, mixes: bool
) -> Preprocessor:
    """With its scales, and nothing else yet."""
    scales = Scales.fit(panel.values, stop, spec.season)
    trained = ~np.isnan(scales.mean)
    gaps = any((np.isnan(panel.values[steps]) & trained).any() for steps in chunks(panel.values, 0, stop))
    ridges, band = Ridges(*np.zeros((2, 0, 0))), np.zeros((spec.horizon, len(quantiles)))
    inputs = inputs._replace(gaps=gaps)
    return Preprocessor(panel.schema, spec, scales, ridges, "persistence", quantiles, band, inputs, 0, mixes)


def fit_additions(panel: Panel, fitted: Preprocessor, stop: int, smoothers: Sequence[str]) -> Additions:
    (mean, std, change), exists, spec = fitted.scales, panel.index.exists, fitted.spec
    n_targets = exists.shape[1]
    negative = np.zeros(exists.shape, bool)
    for steps in chunks(panel.values, 0, stop):
        negative |= (panel.values[steps][..., :n_targets] < 0).any(0)
    means, variances = pd.DataFrame(mean), pd.DataFrame(np.nan_to_num(std) ** 2)
    spread = np.sqrt(means.var(ddof=0) + variances.mean())
    changes = pd.Series(np.where(np.isnan(change), std, change)[:, :n_targets].ravel())
    shares = changes / np.hypot(mean, std)[:, :n_targets].ravel()
    return Additions(
        Attributes.fit(panel),
        Typical(*(float(np.nan_to_num(each.dropna().median())) for each in (changes, shares))),
        list(smoothers),
        fit_constants(panel, stop, spec.context, spec.season, SAMPLED if fitted.mixes else MOST_FITTED)
        if smoothers
        else np.tile(USUAL, (*exists.shape, 1)),
        negative,
        np.stack([means.mean().fillna(0), spread.where(spread > 0, 1)]),
        np.zeros_like(fitted.band),
        fit_profile(panel, stop, spec.season) if fitted.inputs.profile else np.zeros((*exists.shape, 0)),
    )


def fit_ridges(batcher: Batcher, train: Picks) -> Ridges:
    return Ridges.fit(
        (batcher.cut(each) for each in _groups(batcher, train, RIDGE_VALUES)), batcher.fitted.spec
    )


def best_anchor(batcher: Batcher, picks: Picks, metric: str) -> str:
    totals = dict.fromkeys(ANCHORS, 0.0)
    for group in _groups(batcher, picks, ANCHOR_VALUES):
        windows, targets = batcher.cut(group)
        for name in totals:
            error = targets - simple_forecast(name, windows, batcher.fitted.ridges)
            error = divide(error, _unit(batcher, windows, group, metric))
            totals[name] += np.nansum(np.abs(error) ** (2 if metric.endswith("mse") else 1))
    return min(totals, key=totals.__getitem__)


def with_anchor(batcher: Batcher, train: Picks, anchor: str) -> Preprocessor:
    """With the band of that anchor's training errors, and the width of the inputs."""
    fitted, band = batcher.fitted, np.zeros_like(batcher.fitted.band)
    if fitted.quantiles:
        errors = []
        for group in _groups(batcher, train, ANCHOR_VALUES):
            windows, targets = batcher.cut(group)
            scale = batcher.scale(windows, group)
            error = divide(targets - simple_forecast(anchor, windows, fitted.ridges), scale)
            errors.append(error[scale[..., 0] > 0])
        for lead, at_lead in enumerate(np.concatenate(errors).T):
            if len(known := at_lead[~np.isnan(at_lead)]):
                band[lead] = np.quantile(known, fitted.quantiles)
    fitted = replace(
        fitted, anchor=anchor, band=band, inputs=fitted.inputs._replace(levels=anchor == "linear")
    )
    return replace(fitted, d_input=Batcher(fitted, batcher.panel).batch(train.take(slice(1))).x.shape[-1])


def _unit(batcher: Batcher, windows: Windows, picks: Picks, metric: str) -> np.ndarray:
    if metric == "mase":
        return batcher.scale(windows, picks)
    return windows.std if metric.startswith("z_") else np.ones(1)


def _groups(batcher: Batcher, picks: Picks, budget: int) -> Iterator[Picks]:
    spec, channels = batcher.fitted.spec, batcher.scales.mean
    size = channels.size if picks.series is None else 1 + channels.shape[1] - len(batcher.index.targets)
    size *= spec.context + spec.horizon
    n = len((picks := some_of(picks, max(budget // size, 8))).origins)
    return map(picks.take, np.array_split(np.arange(n), min(n * size // GROUP_VALUES + 1, n)))
