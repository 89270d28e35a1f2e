"""The orders in which a box of cells becomes a sequence."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

SCANS = ("raster", "cyclic", "snake", "hilbert")


class Scan(NamedTuple):
    """`cyclic` is a raster whose long axes are rotated by `turn` places, so that another one is innermost."""

    kind: str = "raster"
    turn: int = 0
    backward: bool = False

    def keys(self, places: Sequence[Tensor], shape: Sequence[int]) -> list[Tensor]:
        """What to sort cells by, given their index along each axis of a box of `shape`."""
        long = [axis for axis, length in enumerate(shape) if length > 1]
        axes = long[self.turn :] + long[: self.turn]
        keys, sizes = [places[axis] for axis in axes], [shape[axis] for axis in axes]
        if self.kind == "snake":
            keys = _snake(keys, sizes)
        if self.kind == "hilbert" and len(axes) > 1:
            keys, sizes = _hilbert(keys, sizes)
        return [size - 1 - key for key, size in zip(keys, sizes, strict=True)] if self.backward else keys


def cyclic_scan(layer: int, n_axes: int) -> Scan:
    """The order and the direction both change by layer, and `2 · n_axes` layers have each pair once."""
    visit, turn = divmod(layer, max(n_axes, 1))
    return Scan("cyclic", turn, backward=(visit + turn) % 2 == 1)


def _snake(places: Sequence[Tensor], shape: Sequence[int]) -> list[Tensor]:
    """Each line runs against the one before it, and so does each plane, and so on."""
    keys: list[Tensor] = []
    lines_before: Tensor | int = 0
    for place, length in zip(places, shape, strict=True):
        keys.append(place + lines_before % 2 * (length - 1 - 2 * place))
        lines_before = lines_before * length + keys[-1]
    return keys


def _hilbert(places: Sequence[Tensor], shape: Sequence[int]) -> tuple[list[Tensor], list[int]]:
    """The bits of the distance along the curve through the smallest cube of 2^k cells a side that holds
    the box, by Skilling's method (2004), and the size of each."""
    bits = (max(shape) - 1).bit_length()
    # The curve fills one half of its first axis before the other, so a box that is half as long is unbroken.
    x = [places[axis] for axis in sorted(range(len(shape)), key=lambda axis: (shape[axis] - 1).bit_length())]
    for bit in range(bits - 1, 0, -1):
        below = (1 << bit) - 1
        for axis in range(len(x)):
            inverts = (x[axis] >> bit & 1).bool()
            exchanged = torch.where(inverts, 0, (x[0] ^ x[axis]) & below)
            x[0] = x[0] ^ torch.where(inverts, below, exchanged)
            x[axis] = x[axis] ^ exchanged
    keys, parity = [], torch.zeros_like(x[0])
    for bit in range(bits - 1, -1, -1):  # from a Gray code to plain binary
        for place in x:
            parity = parity ^ (place >> bit & 1)
            keys.append(parity.to(torch.uint8))
    return keys, [2] * len(keys)
