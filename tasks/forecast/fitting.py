"""What is learned before any gradient: from the training steps, and the anchor from validation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..panels.attributes import Attributes
from ..panels.bounds import Bounds
from ..panels.observations import chunks
from ..panels.panel import Panel
from ..panels.scores import IN_UNITS, has_strayed
from .baselines import BASELINES, Ridges
from .batches import Batcher, batcher_for
from .climatology import CLIMATIC, Climatology
from .covariates import Covariates
from .features import Inputs
from .preprocessor import Preprocessor
from .sampling import some_of
from .series_features import TypicalChange
from .smoothing import MOST_FITTED, SAMPLED, SMOOTHERS, USUAL, fit_constants
from .windows import BATCH_VALUES, FITTED_VALUES, Picks, Scales, Windows, WindowSpec, divide

ANCHORS = ("persistence", "seasonal", "mean", "local", "anomaly_persistence")
"""`linear` is no candidate: it fits the training steps well, and fails outside their range."""
SPARSE = 0.25  # the share of zeros from which demand is usually called intermittent


def fit_statistics(
    panel: Panel, stop: int, spec: WindowSpec, inputs: Inputs, further: Sequence[str], **settings: Any
) -> Preprocessor:
    """What needs no windows, from the steps before `stop`.

    `further` are the baselines beyond the usual ones, and `settings` the preprocessor's other fields.
    """
    shape, scales = panel.index.exists.shape, Scales.fit(panel.values, stop, spec.season)
    chunked = (panel.values[steps] for steps in chunks(panel.values, 0, stop))
    gaps = any((np.isnan(values) & ~np.isnan(scales.mean)).any() for values in chunked)
    most_fitted = SAMPLED if settings["mix"] else MOST_FITTED
    return Preprocessor(
        **settings,
        spec=spec,
        inputs=inputs._replace(gaps=gaps),
        scales=scales,
        typical=TypicalChange.fit(scales, shape[1]),
        bounds=Bounds.fit(panel.values, stop, shape[1]),
        attributes=Attributes.fit(panel),
        covariates=Covariates.fit(panel, scales, stop),
        climatology=Climatology.fit(panel, stop, spec.season, scales.mean[:, : shape[1]])
        if {*further} & {*CLIMATIC}
        else Climatology(np.zeros(0), np.zeros((*shape, 0))),
        baselines=[*BASELINES, *further, *(["zero"] if _is_sparse(panel, scales, stop) else [])],
        constants=fit_constants(panel, stop, spec.context, spec.season, most_fitted)
        if {*further} & {*SMOOTHERS}
        else np.tile(USUAL, (*shape, 1)),
        ridges=Ridges(*np.zeros((2, 0, 0))),
        band=np.zeros((spec.horizon, len(settings["quantiles"]))),
    )


def with_ridges(batcher: Batcher, train: Picks, stop: int) -> Preprocessor:
    examples = (batcher.cut(group, stop) for group in _groups(batcher, train))
    return replace(batcher.fitted, ridges=Ridges.fit(examples, batcher.fitted.spec))


def best_anchor(batcher: Batcher, picks: Picks, stop: int, metric: str) -> str:
    totals = dict.fromkeys((name for name in ANCHORS if name in ("local", *batcher.fitted.baselines)), 0.0)
    for group in _groups(batcher, picks):
        windows, targets = batcher.cut(group, stop)
        unit = np.ones(1) if metric in IN_UNITS else _unit(batcher, windows, targets, group, metric)
        for name, forecast in batcher.simple_forecasts(totals, windows, group).items():
            error = divide(targets - forecast, unit)
            totals[name] += np.nansum(np.abs(error) ** (2 if metric.endswith("mse") else 1))
    return min(totals, key=totals.__getitem__)


def with_anchor(batcher: Batcher, train: Picks, stop: int, anchor: str) -> Preprocessor:
    """With the band of that anchor's training errors, and the width of the inputs."""
    fitted, band = batcher.fitted, np.zeros_like(batcher.fitted.band)
    if fitted.quantiles:
        errors = []
        for group in _groups(batcher, train):
            windows, targets = batcher.cut(group, stop)
            scale = batcher.scale(windows, group)
            error = divide(targets - batcher.simple_forecasts([anchor], windows, group)[anchor], scale)
            errors.append(error[scale[..., 0] > 0])
        for lead, at_lead in enumerate(np.concatenate(errors).T):
            if len(known := at_lead[~np.isnan(at_lead)]):
                band[lead] = np.quantile(known, fitted.quantiles)
    inputs = fitted.inputs._replace(levels=anchor == "linear")
    fitted = replace(fitted, anchor=anchor, band=band, inputs=inputs)
    example = batcher_for(fitted, batcher.panel, bounds=None).batch(train.take(slice(1)), stop)
    return replace(fitted, d_input=example.x.shape[-1])


def _is_sparse(panel: Panel, scales: Scales, stop: int) -> bool:
    """Whether some target is often 0, leaving aside series that are always so, as ice is in the tropics."""
    n_targets = len(panel.index.targets)
    varies, (zeros, observed) = ~np.isnan(scales.std[:, :n_targets]), np.zeros((2, n_targets))
    for steps in chunks(panel.values, 0, stop):
        values = panel.values[steps][..., :n_targets]
        zeros += ((values == 0) & varies).sum((0, 1))
        observed += (~np.isnan(values) & varies).sum((0, 1))
    return bool((zeros > SPARSE * observed).any())


def _unit(batcher: Batcher, windows: Windows, targets: np.ndarray, picks: Picks, metric: str) -> np.ndarray:
    quantities = batcher.quantities
    usual = quantities.spread[quantities.of_target[batcher.series(picks) % len(quantities.of_target)]]
    reach = np.fmax(np.fmax.reduce(np.abs(targets - windows.level), -1, keepdims=True), windows.spread)
    own = batcher.scale(windows, picks) if metric == "mase" else windows.std
    return np.where(has_strayed(windows.std, usual, reach), reach, own)


def _groups(batcher: Batcher, picks: Picks) -> Iterator[Picks]:
    size = batcher.values_per_window
    n = len((picks := some_of(picks, max(FITTED_VALUES // size, 8))).origins)
    return map(picks.take, np.array_split(np.arange(n), min(n * size // BATCH_VALUES + 1, n)))
