"""What validation decides once the weights are known: how far to trust them, and how wide the band is."""

from collections.abc import Callable, Iterable, Sequence
from statistics import NormalDist

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tdtrain.data.batch import Batch
from tdtrain.data.task import Forward

from ..panels.bands import fit_stretch, pinball, stretched
from .objective import ForecastObjective, bounded, error_size
from .preprocessor import Calibration, Choice
from .volatility import VolatilityScaling
from .windows import divide

NAIVE = ("persistence", "seasonal", "mean")
UNBLENDED = ("linear", "zero")
"""These must win outright: `linear` fails outside the training range, and `zero` would halve the totals."""
SURE = 2.0  # standard errors
CLEAR_LEAD = 0.01  # of the error: the model's lead over its mean with a baseline that counts in any case
MOST_ERRORS = 2**21  # that the band is calibrated on
PERIOD_LUCK = 0.15  # how far a calm or a stormy period alone may move a band, in widths
USUAL_STRETCH = 0.05  # a model's own band fits the training steps, so it is a little narrow for later ones
VOLATILITY_WEIGHTS = (0.5, 0.25, 0.0)
HARMLESS = 0.02  # of the pinball loss


def calibrate(
    objective: ForecastObjective, batches: Iterable[Batch], forward: Forward, fallback: bool, size: int
) -> Calibration:
    """`size` is about the number of targets in all the `batches`."""
    fitted, metric, choices = objective.fitted, objective.metric, [Choice()]
    if fallback:  # a tie goes to the first, which is the simpler
        choices = [*(Choice(name, 1.0) for name in fitted.baselines), *choices]
        choices += [Choice(name, 0.5) for name in fitted.baselines if name not in UNBLENDED]
    totals: dict[str, list[pd.DataFrame]] = {"series": [], "origin": []}
    kept, stride = [], size // MOST_ERRORS + 1
    for batch in batches:
        assert batch.extra
        raw = objective.of_model(forward(batch.x, batch.present), batch)
        # Each series becomes a sample, so that errors can be added up by series as well as by origin.
        extra = {name: values.flatten(0, 1)[:, None] for name, values in batch.extra.items()}
        flat = Batch(raw.flatten(0, 1)[:, None], batch.y.flatten(0, 1)[:, None], None, extra)
        points = [bounded(objective.blended(flat.x[..., :1], flat, choice), flat) for choice in choices]
        errors = error_size((flat.y - torch.cat(points, -1)) / objective.units(flat)[metric], metric)
        table = pd.DataFrame(errors.nansum((1, 2)).numpy())
        for name, parts in totals.items():
            parts.append(table.groupby(extra[name].ravel().numpy()).sum())
        if fitted.quantiles:
            kept.append(flat.take(torch.arange(0, flat.size, stride)))
    groups = [pd.concat(parts).groupby(level=0).sum().to_numpy() for parts in totals.values()]
    choice = choose(choices, groups)
    if not kept:
        return Calibration(choice, VolatilityScaling(), np.zeros_like(fitted.band))
    whole = Batch.join(kept)
    assert whole.extra
    unit = objective.usual_std[whole.extra["series"]]
    scaling, stretch = fit_band(objective.blended(whole.x, whole, choice), whole, fitted.quantiles, unit)
    periods = 1 + (len(groups[1]) - 1) / len(stretch)
    return Calibration(choice, scaling, tempered(stretch, periods, fitted.quantiles))


def fit_band(
    forecast: Tensor, batch: Batch, levels: Sequence[float], unit: Tensor | float = 1.0
) -> tuple[VolatilityScaling, np.ndarray]:
    """The band follows volatility as far as does no harm on validation, since that pays later."""
    assert batch.extra
    scale, volatility, found = batch.extra["scale"], batch.extra["volatility"], []
    for weight in VOLATILITY_WEIGHTS:
        scaling = VolatilityScaling.fit(weight, forecast, volatility)
        band = scaling.applied(forecast, volatility)
        stretch = fit_stretch(band[:, 0], batch.y[:, 0], scale[:, 0], levels)
        errors = (batch.y - stretched(band, torch.tensor(stretch), scale, levels)[..., 1:]) / unit
        found.append((pinball(errors, torch.tensor(levels)).nansum().item(), scaling, stretch))
    least = min(loss for loss, *_ in found)
    return next((scaling, stretch) for loss, scaling, stretch in found if loss <= least * (1 + HARMLESS))


def tempered(stretch: np.ndarray, periods: float, levels: Sequence[float]) -> np.ndarray:
    """All series share a period's luck, so a validation of few horizons does not get the whole say."""
    z = np.array([NormalDist().inv_cdf(level) for level in levels])
    usual = USUAL_STRETCH * divide(z, np.abs(z).mean())
    return stretch - ((stretch - usual) * 2 / (periods + 2)).clip(-PERIOD_LUCK, PERIOD_LUCK)


def choose(choices: list[Choice], groups: list[np.ndarray]) -> Choice:
    """Each of `groups` is `(groups, choices)`: the errors, added up by series or by origin.

    The least error wins, unless luck may explain its lead over a safer choice: first the mean of the model
    and a baseline, and then a baseline that has nothing to fit.
    """
    totals = groups[0].sum(0)

    def best(wanted: Callable[[Choice], bool]) -> int:
        return min((i for i, choice in enumerate(choices) if wanted(choice)), key=totals.__getitem__)

    def leads(first: int, second: int, standard_errors: float) -> bool:
        spreads = [np.std(sums[:, first] - sums[:, second]) * len(sums) ** 0.5 for sums in groups]
        return totals[second] - totals[first] > standard_errors * max(spreads)

    if len(choices) == 1:
        return choices[0]
    chosen, mean = best(lambda choice: True), best(lambda choice: choice.weight == 0.5)
    if not choices[chosen].baseline and totals[mean] < totals[best(lambda choice: choice.weight == 1)]:
        is_clear = totals[mean] > (1 + CLEAR_LEAD) * totals[chosen]
        chosen = chosen if is_clear or leads(chosen, mean, 1) else mean
    naive = best(lambda choice: choice.weight == 1 and choice.baseline in NAIVE)
    return choices[chosen if choices[chosen].weight == 1 or leads(chosen, naive, SURE) else naive]
