"""A whole sample's logits from overlapping windows, a slab at a time so that a large one fits in memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tdtrain.data.objectives import require_shape
from tdtrain.data.task import Forward

from .preprocessing import centres, interpolated, resized

CELLS_AT_ONCE = 2**17  # in one call of the model
SLAB_VALUES = 2**24
SPREAD = 1 / 4  # of a window: the width of the bell that weighs its middle above its edges


class SlidingWindows(NamedTuple):
    window: Sequence[int]
    n_classes: int
    overlap: float
    """The least share of a window that the next one covers too."""
    flips: Sequence[int] = ()
    """Axes whose mirror images are averaged too."""

    def logits(self, forward: Forward, x: Tensor, shape: Sequence[int]) -> Iterator[Tensor]:
        """Slabs along the first axis, which together are `(*shape, classes)`. `x` may be on another grid."""
        places, done = centres(len(x), shape[0]), 0
        rows = max(SLAB_VALUES // (math.prod(shape[1:]) * self.n_classes), 1)
        before = x.new_empty(0, *x.shape[1:-1], self.n_classes)
        for slab in self._slabs(forward, x):
            known, first = torch.cat([before, slab]), done - len(before)
            before, done = slab[-1:], done + len(slab)
            ready, places = places[places <= done - 1], places[places > done - 1]
            for some in ready.split(rows) if len(ready) else ():
                yield resized(interpolated(known, 0, some - first), shape[1:], first=1)

    def _slabs(self, forward: Forward, x: Tensor) -> Iterator[Tensor]:
        """On the grid of `x`. Only the rows that the current windows cover are held."""
        window, shape = self.window, x.shape[:-1]
        starts = [_starts(length, size, self.overlap) for length, size in zip(shape, window, strict=True)]
        bell = math.prod(_bell(size, len(window) - axis, x) for axis, size in enumerate(window))
        total = x.new_zeros(min(window[0], shape[0]), *shape[1:], self.n_classes + 1)  # and the weights' sum
        at_once = max(CELLS_AT_ONCE // math.prod(window), 1)
        for top, following in zip(starts[0], [*starts[0][1:], shape[0]], strict=True):
            corners = list(itertools.product([top], *starts[1:]))
            for first in range(0, len(corners), at_once):
                boxes = [_shared(corner, window, shape) for corner in corners[first : first + at_once]]
                crops = x.new_zeros(len(boxes), *window, x.shape[-1])
                for crop, (inner, outer) in zip(crops, boxes, strict=True):
                    crop[inner] = x[outer]
                for logits, (inner, outer) in zip(self._mirrored(forward, crops), boxes, strict=True):
                    weighted = torch.cat([logits, torch.ones_like(logits[..., :1])], -1) * bell
                    total[(slice(None), *outer[1:])] += weighted[inner]
            finished = following - max(top, 0)
            yield total[:finished, ..., :-1] / total[:finished, ..., -1:]
            for row in range(len(total)):  # in place, since a copy would double the memory
                total[row] = total[row + finished] if row + finished < len(total) else 0

    def _mirrored(self, forward: Forward, crops: Tensor) -> Tensor:
        mirrors = list(itertools.product(*([[], [1 + axis]] for axis in self.flips)))
        total = crops.new_zeros(*crops.shape[:-1], self.n_classes)
        for dims in (list(itertools.chain(*mirror)) for mirror in mirrors):
            require_shape(logits := forward(crops.flip(dims), None), total.shape)
            total += logits.flip(dims)
        return total / len(mirrors)


def _starts(length: int, size: int, overlap: float) -> list[int]:
    """Evenly spread. A window longer than the axis is centred on it."""
    if length <= size:
        return [-((size - length) // 2)]
    count = math.ceil((length - size) / max(int(size * (1 - overlap)), 1))
    return [round(i * (length - size) / count) for i in range(count + 1)]


def _shared(
    corner: Sequence[int], window: Sequence[int], shape: Sequence[int]
) -> tuple[tuple[slice, ...], ...]:
    """The cells that a window and its sample share, as slices of the window and then of the sample."""
    spans = [(max(at, 0), min(at + size, n), at) for at, size, n in zip(corner, window, shape, strict=True)]
    return tuple(slice(a - at, b - at) for a, b, at in spans), tuple(slice(a, b) for a, b, _ in spans)


def _bell(size: int, later_dims: int, like: Tensor) -> Tensor:
    offsets = (torch.arange(size, dtype=like.dtype, device=like.device) - (size - 1) / 2) / (SPREAD * size)
    return (-offsets.square() / 2).exp().view(-1, *[1] * later_dims)
