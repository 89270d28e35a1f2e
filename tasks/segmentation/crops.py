"""Training crops: mostly round the foreground, and a little turned, scaled and brightened."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.data import Batch
from tdtrain.data.draws import Draw

from .distortion import shaded, warp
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
        in_millimetres = torch.linalg.matrix_exp(
            torch.from_numpy(turn - turn.T + zoom * np.eye(rank))
        ).numpy()
        signs = [-1 if axis in self.flips and numbers[4, axis] < 0.5 else 1 for axis in range(rank)]
        matrix = in_millimetres * np.divide.outer(self.spacing, self.spacing).T
        movable = np.arange(rank) != self.slice_axis
        matrix = np.where(movable[:, None], matrix, np.eye(rank)) * signs
        centre = self._corner(sample, numbers) + (window - 1) / 2
        if self.distort:
            rng = np.random.default_rng(numbers.view(np.uint32).ravel())  # this crop's own, on any process
            moves = warp(self.window, self.distort * movable, rng)
            x, y = _resampled(sample, centre, matrix, self.window, moves)
            x = shaded(x, self.distort, rng)
        else:
            x, y = _resampled(sample, centre, matrix, self.window)
        return x * float(np.exp(contrast)) + float(brightness), y

    def _corner(self, sample: Sample, numbers: np.ndarray) -> np.ndarray:
        rank, window = len(self.window), np.array(self.window)
        spare, overhang = sample.y.shape - window, (OVERHANG * window).round()
        low, high = np.minimum(spare, 0) - overhang, np.maximum(spare, 0) + overhang
        on_foreground, which_class, which_cell = numbers[0]
        if sample.places and on_foreground < self.foreground:  # each class is as likely, however small
            cells = sample.places[int(which_class * len(sample.places))]
            cell, margin = cells[int(which_cell * len(cells))], window // 8
            low, high = (each.clip(low, high) for each in (cell - (window - 1 - margin), cell - margin))
        return np.floor(low + numbers[1, :rank] * (high - low + 1))


def _resampled(
    sample: Sample, centre: np.ndarray, matrix: np.ndarray, window: Sequence[int], moves: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The window's cells lie at `centre + matrix @ offset + moves`. Outside, x is 0 and y is not scored."""
    rank, shape = len(window), np.array(sample.y.shape)
    reach = np.abs(matrix) @ (np.array(window) - 1) / 2 + (0 if moves is None else float(moves.abs().max()))
    first = np.floor(centre - reach).astype(int).clip(0, shape - 1)
    last = np.ceil(centre + reach).astype(int).clip(0, shape - 1)
    box, size = tuple(map(slice, first, last + 1)), last + 1 - first
    x, y = torch.tensor(sample.x[box]).movedim(-1, 0), torch.tensor(sample.y[box]).long()

    # grid_sample counts from -1 to 1 across the box, and takes the last axis first.
    grid = torch.tensor(((2 * (centre - first) + 1) / size - 1)[::-1].copy(), dtype=torch.float32)
    for axis, length in enumerate(window):
        step = torch.tensor((2 * matrix[:, axis] / size)[::-1].copy(), dtype=torch.float32)
        grid = grid.unsqueeze(-2) + (torch.arange(length) - (length - 1) / 2).unsqueeze(1) * step
    if moves is not None:
        grid += moves @ torch.tensor(np.diag(2 / size)[:, ::-1].copy(), dtype=torch.float32)
    # Each class is interpolated, since taking the nearest label would roughen every edge.
    classes = torch.nonzero(torch.bincount(y.flatten() + 1))[:, 0] - 1
    planes = torch.cat([x, (y == classes.view(-1, *[1] * rank)).float()])
    x, shares = F.grid_sample(planes[None], grid[None], align_corners=False)[0].split([len(x), len(classes)])
    inside = shares.sum(0) >= 0.5
    return x.movedim(0, -1), torch.where(inside, classes[shares.max(0).indices], -1)
