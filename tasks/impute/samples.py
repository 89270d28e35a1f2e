"""A panel with some values hidden, ready to be cut into batches."""

import numpy as np
import torch

from tdtrain.data.batch import Batch
from tdtrain.data.task import Forward

from ..panels.bounds import Bounds
from .features import Filler
from .objective import ImputeObjective
from .tiles import Tiles

FILLED_TOKENS = 2**14  # at once


class Masked:
    """`values` is what may be seen, as `(steps, series)`."""

    def __init__(
        self,
        filler: Filler,
        tiles: Tiles,
        values: np.ndarray,
        covariates: np.ndarray,
        dates: np.ndarray,
        bounds: Bounds,
    ) -> None:
        self.filler, self.tiles, self.dates = filler, tiles, dates
        found = filler.estimate(filler.standardised(values))
        self.features, self.fills = filler.features(found), found.fills
        self.covariates = filler.covariate_features(covariates)
        floor, ceiling = _limits(bounds, values)
        quantity = np.resize(filler.quantities.of_target, values.shape[1])
        self.by_series = {
            "mean": filler.of_series(filler.mean),
            "std": filler.of_series(filler.std),
            "floor": floor,
            "ceiling": ceiling,
            "quantity": quantity,
            "target_std": filler.quantities.spread[quantity],
        }

    def batch(
        self, corners: np.ndarray, values: np.ndarray, scored: np.ndarray, baselines: tuple[str, ...] = ()
    ) -> Batch:
        """`values` and `scored` are `(steps, series)`."""
        steps, series = np.broadcast_arrays(*self.tiles.cut(corners))
        keys = series // len(self.filler.schema.series.targets)
        x = np.concatenate(
            [self.features[steps, series], self.dates[steps], self.covariates[steps, keys]], -1
        )
        y = np.where(scored[steps, series] & (series >= 0), values[steps, series], np.nan)
        names = {"anchor": self.filler.anchor} | {name: name for name in baselines}
        extra = {key: constants[series] for key, constants in self.by_series.items()}
        extra |= {
            key: extra["mean"] + extra["std"] * self.fills[name][steps, series] for key, name in names.items()
        }
        return Batch(
            torch.from_numpy(x),
            _channel(y),
            None if self.tiles.is_whole else torch.from_numpy(series >= 0),
            {name: _channel(array) for name, array in extra.items()},
        )

    def fill(self, wanted: np.ndarray, objective: ImputeObjective, forward: Forward) -> np.ndarray:
        """`(steps, series, 1 + quantiles)`, NaN where it is not `wanted`."""
        fills = np.full((*wanted.shape, 1 + len(self.filler.quantiles)), np.nan)
        corners, size = self.tiles.covering(wanted), max(FILLED_TOKENS // self.tiles.shape.prod(), 1)
        for start in range(0, len(corners), size):
            group = corners[start : start + size]
            batch = self.batch(group, fills[..., 0], wanted)
            steps, series = np.broadcast_arrays(*self.tiles.cut(group))
            own = self.tiles.owned(group) & wanted[steps, series] & (series >= 0)
            fills[steps[own], series[own]] = objective.predict(
                forward(batch.x, batch.present), batch
            ).numpy()[own]
        return fills


def _limits(bounds: Bounds, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each series, the tightest floor and ceiling that none of its values disproves."""
    floors, ceilings, slack = (part.reshape(values.shape[1], -1) for part in bounds)
    floors = np.where(np.fmin.reduce(values)[:, None] < floors - slack, -np.inf, floors)
    ceilings = np.where(np.fmax.reduce(values)[:, None] > ceilings + slack, np.inf, ceilings)
    return floors.max(-1), ceilings.min(-1)


def _channel(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array).unsqueeze(-1)
