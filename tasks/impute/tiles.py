"""Cutting a panel into samples of a bounded size: windows of time, and tiles of a large lattice."""

import math
from functools import cached_property

import numpy as np

from tdtrain.lattice.geometry import Lattice

from ..panels.series import SeriesIndex

TILE_CELLS = 256


class Tiles:
    """A tile is known by its corner: its first step, and its first cell along each axis."""

    def __init__(self, index: SeriesIndex, n_steps: int, context: int) -> None:
        whole = index.lattice(time=True)
        shape = list(whole.shape)
        while math.prod(shape) > TILE_CELLS:
            shape[int(np.argmax(shape))] = math.ceil(0.9 * max(shape)) - (max(shape) < 10)
        self.is_whole = tuple(shape) == whole.shape
        self.lattice = whole if self.is_whole else Lattice(shape, whole.names, time=True)
        self.shape, self.extent = np.array([min(context, n_steps), *shape]), np.array([n_steps, *whole.shape])
        self.places = np.stack(np.unravel_index(index.cells, whole.shape), 1)
        self.series = np.full(whole.shape, -1)
        self.series[tuple(self.places.T)] = np.where(index.exists.ravel(), np.arange(len(self.places)), -1)

    def cut(self, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The steps and the series of tiles, which broadcast to `(tiles, T, *shape)`. No series is -1."""
        steps, *cells = self._coordinates(corners)
        return steps, self.series[tuple(cells)]

    def around(self, steps: np.ndarray, series: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """The corners of tiles that hold these values, at places that `uniform` chooses."""
        points = np.column_stack([steps, self.places[series]])
        return (points - (uniform * self.shape).astype(int)).clip(0, self.extent - self.shape)

    def covering(self, wanted: np.ndarray) -> np.ndarray:
        """The corners of the tiles that own any of the `(steps, series)` values that are wanted."""
        steps, series = np.nonzero(wanted)
        points = (steps, *self.places[series].T)
        corners = [owners[along] for owners, along in zip(self._owners, points, strict=True)]
        flat = np.unique(np.ravel_multi_index(corners, tuple(self.extent)))
        return np.stack(np.unravel_index(flat, tuple(self.extent)), 1)

    def owned(self, corners: np.ndarray) -> np.ndarray:
        """Boolean `(tiles, T, *shape)`. Tiles overlap, and each fills the values nearest its middle."""
        owned = np.ones((len(corners), *self.shape), bool)
        for owners, along, corner in zip(self._owners, self._coordinates(corners), corners.T, strict=True):
            owned &= owners[along] == corner.reshape(-1, *[1] * len(self.shape))
        return owned

    @cached_property
    def _owners(self) -> list[np.ndarray]:
        """Along each axis, the corner of the tile that owns each place."""
        owners = []
        for size, extent in zip(self.shape, self.extent, strict=True):
            stride = size - 2 * (size // 6)
            owners.append((np.arange(extent) // stride * stride - size // 6).clip(0, extent - size))
        return owners

    def _coordinates(self, corners: np.ndarray) -> list[np.ndarray]:
        offsets = np.ogrid[tuple(map(slice, self.shape))]
        starts = corners.T.reshape(len(self.shape), -1, *[1] * len(self.shape))
        return [start + offset for start, offset in zip(starts, offsets, strict=True)]
