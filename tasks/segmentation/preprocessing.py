"""Bringing scans to one spacing and one scale of intensity."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdtrain.errors import UsageError

from ..rasters import Bands
from ..rasters.raster import LUMA
from ..values import needs_double
from .scans import Scan

SAME_SPACING = 0.02  # a smaller difference is not worth the blur of resampling
MOST_VOXELS = 2**31
MEASURED_VOXELS = 2**20
OUTLIERS = 0.001  # the share at each end that is clipped, such as metal or a hot pixel
WINDOW_CELLS = {2: 128**2, 3: 64**3}
WINDOW_MULTIPLE = 8


class Preprocessor(NamedTuple):
    """Plain data, which a run keeps among its facts."""

    channels: int
    spacing: list[float]
    intensities: list[list[float]] | None
    """Each channel's `intensity_range`, or None to measure each sample's own."""
    bands: Bands

    def shape_for(self, scan: Scan) -> tuple[int, ...]:
        ratios = [own / wanted for own, wanted in zip(scan.spacing, self.spacing, strict=True)]
        return tuple(
            length if abs(ratio - 1) < SAME_SPACING else max(round(length * ratio), 1)
            for length, ratio in zip(scan.shape, ratios, strict=True)
        )

    def __call__(self, scan: Scan, source: object) -> Tensor:
        """`(*shape, channels)`, standardised. A value that is not finite becomes the mean."""
        if len(scan.shape) != len(self.spacing):
            raise UsageError(
                f"{source} has {len(scan.shape)} axes, and the other data has {len(self.spacing)}."
            )
        if math.prod(shape := self.shape_for(scan)) * self.channels > MOST_VOXELS:
            raise UsageError(
                f"At a spacing of {self.spacing} mm, {source} would have shape {shape}, past the limit of "
                f"{MOST_VOXELS:,} values. Check its own spacing, {scan.spacing}, or train with a larger "
                "task.spacing."
            )
        values = self.with_channels(scan.values, source)
        ranges = self.intensities or intensity_range(sampled(values))
        dtype = np.float64 if needs_double(sampled(values)) else np.float32
        low, high, mean, std = torch.from_numpy(np.array(ranges, dtype)).T
        x = torch.from_numpy(values.astype(dtype, order="C")).nan_to_num_(torch.nan, torch.nan, torch.nan)
        return resized(x.clamp_(low, high).sub_(mean).div_(std).nan_to_num_().float(), shape)

    def with_channels(self, values: np.ndarray, source: object) -> np.ndarray:
        """Grey and colour pictures may be mixed."""
        found = values.shape[-1]
        if found == self.channels:
            return values
        is_grey_or_colour = len(self.spacing) == 2 and {found, self.channels} == {1, 3}
        if is_grey_or_colour and self.bands != "all":
            return values @ LUMA if found == 3 else values.repeat(3, -1)
        advice = " To mix grey and colour, train with task.bands=colour." if is_grey_or_colour else ""
        raise UsageError(f"{source} has {found} channel(s), and the other data has {self.channels}.{advice}")


def sampled(values: np.ndarray, count: int = MEASURED_VOXELS) -> np.ndarray:
    """`(voxels, channels)`, from an even grid of at most about `count`."""
    stride = math.ceil((math.prod(values.shape[:-1]) / count) ** (1 / (values.ndim - 1)))
    return values[(slice(None, None, stride),) * (values.ndim - 1)].reshape(-1, values.shape[-1])


def intensity_range(voxels: np.ndarray) -> list[list[float]]:
    """For each channel: where it is clipped below and above, and then its mean and standard deviation."""
    ranges = []
    for channel in voxels.T.astype(np.float64):
        finite = channel[np.isfinite(channel)] if np.isfinite(channel).any() else np.zeros(1)
        low, high = np.quantile(finite, [OUTLIERS, 1 - OUTLIERS])
        # A whole range beyond each end is kept, since what is sought may be small and bright.
        low, high = (2 * low - high, 2 * high - low) if low < high else (finite.min(), finite.max())
        kept = finite.clip(low, high)
        ranges.append([float(low), float(high), float(kept.mean()), float(kept.std() or 1)])
    return ranges


def resized(values: Tensor, shape: Sequence[int], first: int = 0) -> Tensor:
    """Linear interpolation between cell centres, on the dimensions from `first` on. It shrinks first."""
    for dim in sorted(
        range(first, first + len(shape)), key=lambda dim: shape[dim - first] / values.shape[dim]
    ):
        if values.shape[dim] != shape[dim - first]:
            values = interpolated(values, dim, centres(values.shape[dim], shape[dim - first]))
    return values


def centres(old: int, new: int) -> Tensor:
    """Where the cells of an axis of `new` lie among those of `old`."""
    return ((torch.arange(new, dtype=torch.float64) + 0.5) * (old / new) - 0.5).clamp(0, old - 1)


def interpolated(values: Tensor, dim: int, places: Tensor) -> Tensor:
    ends = (end.long().to(values.device) for end in (places.floor(), places.ceil()))
    below, above = (values.index_select(dim, end) for end in ends)
    return below.lerp_(above, places.frac().to(values).view(-1, *[1] * (values.ndim - 1 - dim)))


def nearest(labels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    if labels.shape == tuple(shape):
        return labels
    return labels[
        np.ix_(
            *(centres(old, new).round().long().numpy() for old, new in zip(labels.shape, shape, strict=True))
        )
    ]


def window_for(shapes: Sequence[Sequence[int]]) -> list[int]:
    """The median shape, with its longest axes cut down until a step is affordable."""
    median = np.median(shapes, 0)
    window = [
        max(int(n // WINDOW_MULTIPLE) * WINDOW_MULTIPLE, min(int(n), WINDOW_MULTIPLE)) for n in median + 1
    ]
    window = [
        min(size, math.ceil(n)) if n < WINDOW_MULTIPLE else size
        for size, n in zip(window, median, strict=True)
    ]
    while math.prod(window) > WINDOW_CELLS[len(window)]:
        window[window.index(max(window))] -= WINDOW_MULTIPLE
    return window
