"""What validation decides once the weights are known: how far to trust them, and how wide the band is."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tdtrain.data.batch import Batch
from tdtrain.data.task import Forward

from ..panels.bands import fit_stretch, pinball, stretched
from .objective import ForecastObjective
from .preprocessor import Choice, Preprocessor
from .volatility import Following
from .windows import divide

NAIVE = ("persistence", "seasonal", "mean")
SURE = 2.0  # standard errors
CLEAR_LEAD = 0.01  # of the error: the model's lead over its mean with a baseline that counts in any case
MOST_ERRORS = 2**21  # that the band is calibrated on
PERIOD_LUCK = 0.15  # how far a calm or a stormy period alone may move a band, in widths
USUAL_STRETCH = 0.05  # a model's own band fits the training steps, so it is a little narrow for later ones
FOLLOWING_WEIGHTS = (0.5, 0.25, 0.0)
HARMLESS = 0.02  # of the pinball loss


def calibrate(
    fitted: Preprocessor,
    objective: ForecastObjective,
    batches: Iterable[Batch],
    forward: Forward,
    fallback: bool,
    size: int,
) -> Preprocessor:
    """`size` is about the number of targets in all the `batches`."""
    assert fitted.added
    choices = [Choice()]
    if fallback:  # a tie goes to the first, which is the simpler
        choices = [*(Choice(name, 1.0) for name in fitted.baselines), *choices]
        # `linear` fails once a series leaves its training range, so it has to win outright.
        choices += [Choice(name, 0.5) for name in fitted.baselines if name != "linear"]
    totals: dict[str, list[pd.DataFrame]] = {"series": [], "origin": []}
    kept, stride = [], size // MOST_ERRORS + 1
    for batch in batches:
        assert batch.extra
        raw = objective.of_model(forward(batch.x, batch.present), batch)
        # Each series becomes a sample, so that errors can be added up by series as well as by origin.
        extra = {name: each.flatten(0, 1)[:, None] for name, each in batch.extra.items()}
        flat = Batch(raw.flatten(0, 1)[:, None], batch.y.flatten(0, 1)[:, None], None, extra)
        points = (objective.blended(flat.x[..., :1], flat, each).maximum(extra["floor"]) for each in choices)
        errors = pd.DataFrame(
            torch.stack([objective.tally(each, flat)[objective.metric].total for each in points], 1).numpy()
        )
        for name, parts in totals.items():
            parts.append(errors.groupby(extra[name].ravel().numpy()).sum())
        if fitted.quantiles:
            kept.append(flat.take(torch.arange(0, flat.size, stride)))
    groups = [pd.concat(parts).groupby(level=0).sum().to_numpy() for parts in totals.values()]
    added = replace(fitted.added, choice=choose(choices, groups))
    if kept:
        whole = Batch.join(kept)
        following, stretch = fit_band(
            objective.blended(whole.x, whole, added.choice), whole, fitted.quantiles
        )
        periods = 1 + (len(groups[1]) - 1) / len(stretch)
        added = replace(added, following=following, stretch=tempered(stretch, periods, fitted.quantiles))
    return replace(fitted, added=added)


def fit_band(forecast: Tensor, batch: Batch, levels: Sequence[float]) -> tuple[Following, np.ndarray]:
    """The band follows volatility as far as does no harm on validation, since that pays later."""
    assert batch.extra
    scale, volatility, found = batch.extra["scale"], batch.extra["volatility"], []
    for weight in FOLLOWING_WEIGHTS:
        following = Following.fit(weight, forecast, volatility)
        band = following.applied(forecast, volatility)
        stretch = fit_stretch(band[:, 0], batch.y[:, 0], scale[:, 0], levels)
        errors = batch.y - stretched(band, torch.tensor(stretch), scale, levels)[..., 1:]
        found.append((pinball(errors, torch.tensor(levels)).nansum().item(), following, stretch))
    least = min(loss for loss, *_ in found)
    return next((following, stretch) for loss, following, stretch in found if loss <= least * (1 + HARMLESS))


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
        return min((i for i, each in enumerate(choices) if wanted(each)), key=totals.__getitem__)

    def leads(first: int, second: int, standard_errors: float) -> bool:
        spreads = [np.std(each[:, first] - each[:, second]) * len(each) ** 0.5 for each in groups]
        return totals[second] - totals[first] > standard_errors * max(spreads)

    if len(choices) == 1:
        return choices[0]
    chosen, mean = best(lambda each: True), best(lambda each: each.weight == 0.5)
    if not choices[chosen].baseline and totals[mean] < totals[best(lambda each: each.weight == 1)]:
        is_clear = totals[mean] > (1 + CLEAR_LEAD) * totals[chosen]
        chosen = chosen if is_clear or leads(chosen, mean, 1) else mean
    naive = best(lambda each: each.weight == 1 and each.baseline in NAIVE)
    return choices[chosen if choices[chosen].weight == 1 or leads(chosen, naive, SURE) else naive]
