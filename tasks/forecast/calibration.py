"""What validation decides once the weights are known: how far to trust them, and how wide the band is."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import torch

from tdtrain.data.batch import Batch
from tdtrain.data.task import Forward

from ..panels.bands import fit_stretch
from ..panels.observations import CHUNK_VALUES
from .objective import ForecastObjective, bounded, error_size
from .preprocessor import Calibration, Choice


def calibrate(
    objective: ForecastObjective, batches: Iterable[Batch], forward: Forward, fallback: bool, size: int
) -> Calibration:
    """`size` is about the number of targets in all the `batches`."""
    fitted, metric, choices = objective.fitted, objective.metric, [Choice()]
    if fallback:
        choices += [Choice(name, weight) for name in fitted.baselines for weight in (1.0, 0.5)]
    totals: dict[str, list[pd.DataFrame]] = {"series": [], "origin": []}
    kept, stride = [], size // CHUNK_VALUES + 1
    for batch in batches:
        assert batch.extra
        raw = objective.of_model(forward(batch.x, batch.present), batch)
        # Each series becomes a sample, so that errors can be added up by series as well as by origin.
        extra = {name: values.flatten(0, 1)[:, None] for name, values in batch.extra.items()}
        flat = Batch(raw.flatten(0, 1)[:, None], batch.y.flatten(0, 1)[:, None], None, extra)
        points = [bounded(objective.blended(flat.x[..., :1], flat, choice), flat) for choice in choices]
        errors = error_size((flat.y - torch.cat(points, -1)) / objective.units(flat)[metric], metric)
        table = pd.DataFrame((errors * objective.area[extra["series"]]).nansum((1, 2)).numpy())
        for name, parts in totals.items():
            parts.append(table.groupby(extra[name].ravel().numpy()).sum())
        if fitted.quantiles:
            kept.append(flat.take(torch.arange(0, flat.size, stride)))
    by_series, by_origin = (pd.concat(parts).groupby(level=0).sum().to_numpy() for parts in totals.values())
    choice = choose(choices, by_series, by_origin, fitted.spec.horizon)
    if not kept:
        return Calibration(choice, np.zeros_like(fitted.band))
    whole = Batch.join(kept)
    assert whole.extra
    forecast, scale = objective.blended(whole.x, whole, choice), whole.extra["scale"]
    return Calibration(choice, fit_stretch(forecast[:, 0], whole.y[:, 0], scale[:, 0], fitted.quantiles))


def choose(choices: list[Choice], by_series: np.ndarray, by_origin: np.ndarray, horizon: int) -> Choice:
    """The one-standard-error rule: the safest choice that luck alone may have put behind the best.

    The errors are `(series or origins, choices)`. From the safest on, the candidates are the best baseline,
    its mean with the model, the model, and `linear`. That one fails outside the training range, and can fit
    one period by luck, so it needs a validation of two horizons. A mean with `zero` would halve the totals.
    """
    totals = by_series.sum(0)
    places = {choice: i for i, choice in enumerate(choices)}
    linear = places.pop(Choice("linear", 1.0), None)
    simple = sorted((choice for choice in places if choice.weight == 1), key=lambda own: totals[places[own]])
    means = [choice._replace(weight=0.5) for choice in simple if choice.baseline != "zero"]
    ordered = [places[choice] for choice in (*simple[:1], *means[:1], Choice())]
    ordered += [linear] if linear is not None and len(by_origin) > horizon else []
    best = min(ordered, key=totals.__getitem__)

    def standard_error(i: int) -> float:
        return max(np.std(sums[:, i] - sums[:, best]) * len(sums) ** 0.5 for sums in (by_series, by_origin))

    return choices[next((i for i in ordered if totals[i] - totals[best] <= standard_error(i)), best)]
