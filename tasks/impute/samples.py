"""A panel with some values hidden, ready to be cut into batches."""

import numpy as np
import torch

from tdtrain.data.batch import Batch
from tdtrain.data.task import Forward

from .features import Filler
from .objective import ImputeObjective
from .tiles import Tiles

FILLED_TOKENS = 2**14  # at once


class Masked:
    """`z` is what may be seen: `(steps, series)` and standardised."""

    def __init__(
        self, filler: Filler, tiles: Tiles, z: np.ndarray, surroundings: tuple[np.ndarray, np.ndarray]
    ) -> None:
        self.filler, self.tiles, self.surroundings = filler, tiles, surroundings
        found = filler.estimate(z)
        self.features, self.fills = filler.features(found), found.fills
        self.mean, self.std = filler.of_series(filler.mean), filler.of_series(filler.std)
        self.floor = np.where(
            (z < ((0 - self.mean) / self.std).astype(z.dtype)).any(0), -np.inf, filler.floor
        )

    def batch(
        self, corners: np.ndarray, values: np.ndarray, scored: np.ndarray, baselines: tuple[str, ...] = ()
    ) -> Batch:
        """`values` and `scored` are `(steps, series)`."""
        steps, series = np.broadcast_arrays(*self.tiles.cut(corners))
        dates, covariates = self.surroundings
        keys = series // len(self.filler.schema.series.targets)
        x = np.concatenate([self.features[steps, series], dates[steps], covariates[steps, keys]], -1)
        y = np.where(scored[steps, series] & (series >= 0), values[steps, series], np.nan)
        names = {"anchor": self.filler.anchor} | {name: name for name in baselines}
        mean, std = self.mean[series], self.std[series]
        extra = {key: mean + std * self.fills[name][steps, series] for key, name in names.items()}
        extra |= {"std": std, "floor": self.floor[series]}
        return Batch(
            torch.from_numpy(x),
            _channel(y),
            None if self.tiles.is_whole else torch.from_numpy(series >= 0),
            {name: _channel(each) for name, each in extra.items()},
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


def _channel(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array).unsqueeze(-1)
