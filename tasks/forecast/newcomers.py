"""Series that a run was not trained on: the places that they borrow, and the peers of those with no past."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ..panels.attributes import MOST_CODED
from ..panels.panel import Panel

PEERS = 24
MOST_CANDIDATES = 4096


def substitutions(
    panel: Panel, known: np.ndarray, usable: np.ndarray, new: np.ndarray
) -> Iterator[np.ndarray]:
    """Copies of `known` in which new series take the `usable` places whose labels are most like theirs."""
    labels = np.stack(list(panel.index.places().values()), 1)
    for start in range(0, len(new), size := max(int(usable.sum()) // 8, 1)):  # most keep their neighbours
        members, free = known.copy(), usable.copy()
        for series in new[start : start + size]:
            place = np.where(free, (labels[known] == labels[series]).sum(1), -1).argmax()
            members[place], free[place] = series, False
        yield members


def peers_of(panel: Panel, blank: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`(blank series, peers)`: the series with the nearest attributes, and the factors for their forecasts.

    `levels` are each series' recent means, NaN without any. A factor is the ratio of sizes that the two
    series' attributes suggest, so a new product in a large shop starts higher than its peers in small ones.
    """
    candidates = np.flatnonzero(~np.isnan(levels))
    if in_proportion := (levels[candidates] >= 0).all() and (levels[candidates] > 0).any():
        candidates = candidates[levels[candidates] > 0]
    candidates = np.sort(np.random.default_rng(0).permutation(candidates)[:MOST_CANDIDATES])
    x, own = np.split(_design(panel, np.concatenate([candidates, blank])), [len(candidates)])
    x, own = x - x.mean(0), own - x.mean(0)
    distances = (x**2).sum(1) - 2 * own @ x.T
    distances += 1e6 * (candidates % len(panel.index.targets) != blank[:, None] % len(panel.index.targets))
    nearest = np.argsort(distances, kind="stable")[
        :, : max(min(PEERS, len(candidates) // len(panel.index.targets)), 1)
    ]
    if not in_proportion:
        return candidates[nearest], np.ones(nearest.shape)
    y = np.log(levels[candidates]) - np.log(levels[candidates]).mean()
    solved = np.linalg.solve(x.T @ x + 0.3 * np.eye(x.shape[1]), x.T)
    # Each candidate's size as guessed without it, so that the peers spread as widely as guesses err.
    leverage = np.minimum((x * solved.T).sum(1) + 1 / len(x), 0.99)
    guessed = y - (y - x @ (solved @ y)) / (1 - leverage)
    return candidates[nearest], np.exp((own @ (solved @ y))[:, None] - guessed[nearest])


def pooled(forecasts: np.ndarray, quantiles: tuple[float, ...], takes_mean: bool) -> np.ndarray:
    """`(series, peers, horizon, 1 + quantiles)` to one forecast, whose band has the peers' spread in it."""
    points = forecasts[..., :1]
    middle = np.median(points, 1)
    within = (forecasts[..., 1:] - points).mean(1)
    between = np.moveaxis(np.quantile(points[..., 0], quantiles, 1, method="weibull"), 0, -1) - middle
    band = np.sort(middle + np.sign(within + between) * np.hypot(within, between), -1)
    band = np.where(forecasts.min((1, 2, 3))[:, None, None] >= 0, band.clip(0), band)
    return np.concatenate([points.mean(1) if takes_mean else middle, band], -1)


def _design(panel: Panel, series: np.ndarray) -> np.ndarray:
    """A column for each label and each static category, and for each static number."""
    index = panel.index
    statics = pd.DataFrame(panel.statics[series // len(index.targets)], columns=index.static)
    labels = [(1, pd.Series(places[series])) for places in index.places().values()]
    # A category counts for more than the ids within it, which a new series does not share.
    labels += [(3, statics.pop(name)) for name in index.static if name in index.categories]
    parts = [
        size * pd.get_dummies(codes).to_numpy(float)
        for size, codes in labels
        if codes.nunique() <= MOST_CODED
    ]
    sizes = np.log(statics.where(statics > 0)).where(
        np.broadcast_to(~(statics <= 0).any(), statics.shape), statics
    )
    return np.hstack([*parts, ((sizes - sizes.mean()) / sizes.std()).fillna(0).to_numpy(float) / 2])
