"""Training crops: mostly round the foreground, and a little turned, scaled and brightened."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import expm
from torch import Tensor

from tdtrain.data import Batch
from tdtrain.data.draws import Draw
from tdtrain.ops.resampling import resampled

from .distortion import knot_offsets, shaded, smooth, warp
from .samples import Sample

# The most that `augment=1` does, either way.
TURN = 0.17  # radians, about each axis
ZOOM = CONTRAST = 0.12  # natural logarithms
BRIGHTNESS = 0.17  # standard deviations
OVERHANG = 1 / 16  # of a crop, past the edge of its sample


class Cropper(NamedTuple):
    window: Sequence[int]
    spacing: Sequence[float]
    foreground: float
    augment: float
    flips: Sequence[int]
    distort: float = 0.0
    slice_axis: int | None = None
    """Nothing is moved along it, so each slice of a crop comes from one slice of its sample."""

    def batch(self, samples: Sequence[Sample], draw: Draw) -> Batch:
        chosen, numbers = draw.samples(len(samples)).tolist(), draw.uniform(5, 3).double().numpy()
        xs, ys = zip(
            *(self._crop(samples[i], own) for i, own in zip(chosen, numbers, strict=True)), strict=True
        )
        return Batch(torch.stack(xs), torch.stack(ys))

    def _crop(self, sample: Sample, numbers: np.ndarray) -> tuple[Tensor, Tensor]:
        """`numbers` are `(5, 3)`, uniform in [0, 1)."""
        rank, window = len(self.window), np.array(self.window)
        zoom, contrast, brightness = self.augment * (2 * numbers[2] - 1) * (ZOOM, CONTRAST, BRIGHTNESS)
        turn = np.zeros((rank, rank))
        long_enough = [(a, b) for a, b in itertools.combinations(range(rank), 2) if min(window[[a, b]]) > 1]
        for (a, b), number in zip(long_enough, numbers[3], strict=False):
            turn[a, b] = self.augment * TURN * (2 * number - 1)
        in_millimetres = expm(turn - turn.T + zoom * np.eye(rank))
        signs = [-1 if axis in self.flips and numbers[4, axis] < 0.5 else 1 for axis in range(rank)]
        matrix = in_millimetres * np.divide.outer(self.spacing, self.spacing).T
        movable = np.arange(rank) != self.slice_axis
        matrix = np.where(movable[:, None], matrix, np.eye(rank)) * signs
        knots = self._corner(sample, numbers) + (window - 1) / 2 + knot_offsets(self.window) @ matrix.T
        if self.distort:
            rng = np.random.default_rng(numbers.view(np.uint32).ravel())  # this crop's own, on any process
            x, y = _resampled(sample, knots + warp(self.window, self.distort * movable, rng), self.window)
            x = shaded(x, self.distort, rng)
        else:
            x, y = _resampled(sample, knots, self.window)
        return x * float(np.exp(contrast)) + float(brightness), y

    def _corner(self, sample: Sample, numbers: np.ndarray) -> np.ndarray:
        rank, window = len(self.window), np.array(self.window)
        spare, overhang = sample.y.shape - window, (OVERHANG * window).round()
        low, high = np.minimum(spare, 0) - overhang, np.maximum(spare, 0) + overhang
        on_foreground, which_class, which_cell = numbers[0]
        if sample.places and on_foreground < self.foreground:  # each class is as likely, however small
            cells = sample.places[int(which_class * len(sample.places))]
            cell, margin = cells[int(which_cell * len(cells))], window // 8
            low, high = (end.clip(low, high) for end in (cell - (window - 1 - margin), cell - margin))
        return np.floor(low + numbers[1, :rank] * (high - low + 1))


def _resampled(sample: Sample, knots: np.ndarray, window: Sequence[int]) -> tuple[Tensor, Tensor]:
    """`knots` are where in the sample the window's knots lie. Outside, x is 0 and y is not scored."""
    listed, shape = knots.reshape(-1, len(window)), np.array(sample.y.shape)
    first = np.floor(listed.min(0)).astype(int).clip(0, shape - 1)
    last = np.ceil(listed.max(0)).astype(int).clip(0, shape - 1)
    box = tuple(map(slice, first, last + 1))
    return resampled(torch.tensor(sample.x[box]), torch.tensor(sample.y[box]), smooth(window, knots - first))
