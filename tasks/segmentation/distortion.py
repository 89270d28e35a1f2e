"""What differs between anatomies and scanners: smooth warps, uneven shading, bent intensities and noise."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.data.draws import generator

# What `distort=1` does. Intensities are in standard deviations.
WARP, WARP_KNOTS = 1 / 36, 4  # a knot's usual move, as a share of the window, and the knots along each axis
SHADING, SHADING_KNOTS = 0.15, 3
MOST_BEND = MOST_NOISE = 0.2


def knot_offsets(window: Sequence[int]) -> np.ndarray:
    """`(*knots, rank)`: how many cells each knot of a warp lies from the window's centre."""
    shares = np.moveaxis(np.indices([WARP_KNOTS] * len(window)), 0, -1) / (WARP_KNOTS - 1)
    return (shares - 0.5) * np.subtract(window, 1)


def warp(window: Sequence[int], strength: float | np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`(*knots, rank)`: how many cells each is moved by. Nothing moves along an axis of one cell."""
    usual = strength * WARP * np.where(np.greater(window, 1), window, 0)
    return usual * rng.standard_normal((*[WARP_KNOTS] * len(window), len(window)))


def shaded(x: Tensor, strength: float, rng: np.random.Generator) -> Tensor:
    """`x` is `(*window, channels)`, and each channel is treated differently."""
    *window, channels = x.shape
    shading = smooth(window, SHADING * rng.standard_normal((*[SHADING_KNOTS] * len(window), channels)))
    bend, level = torch.from_numpy(rng.random((2, channels), np.float32))
    faster = generator("noise", int(rng.integers(2**62)))  # than NumPy's, for so many numbers
    noise = torch.randn(x.shape, generator=faster, dtype=x.dtype)
    return x + strength * (shading + MOST_BEND * (2 * bend - 1) * x.abs() + MOST_NOISE * level * noise)


def smooth(window: Sequence[int], knots: np.ndarray) -> Tensor:
    """`(*knots, channels)` to `(*window, channels)`. A product for each axis beats `interpolate`."""
    field = torch.tensor(knots, dtype=torch.float32)
    for axis in reversed(range(len(window))):
        shape = field.shape
        field = _interpolation(shape[axis], window[axis]) @ field.flatten(axis + 1)
        field = field.view(*shape[:axis], window[axis], *shape[axis + 1 :])
    return field


@cache
def _interpolation(knots: int, length: int) -> Tensor:
    identity = torch.eye(knots, dtype=torch.float32)[None]
    return F.interpolate(identity, length, mode="linear", align_corners=True)[0].T.contiguous()
