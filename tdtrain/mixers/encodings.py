"""Positions that act inside attention, on the offset between two cells."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tdtrain.errors import UsageError
from tdtrain.ops.sight import summed_biases

TIME_REACH = 128  # time has no fixed length: offsets beyond this share one bias
BIAS_GAIN = 10.0  # a bias must move by whole units, and Adam moves a weight by about the learning rate a step


class Encoding(nn.Module):
    """For rows over axes of these trained `sizes` (None for time), whose neighbours are `spacing` apart.

    An axis is as many trained cells long as it was, unless `extents` says otherwise. Along one that `wraps`,
    offsets that differ by a whole turn are the same.
    """

    has_bias = False

    def __init__(
        self,
        sizes: Sequence[int | None],
        spacing: Sequence[float],
        n_heads: int,
        wraps: Sequence[bool] = (),
        extents: Sequence[int | None] = (),
    ) -> None:
        super().__init__()
        self.wraps = list(wraps) or [False] * len(sizes)
        self.sizes, self.spacing = [size or TIME_REACH for size in sizes], list(spacing)
        self.extents = [extent or TIME_REACH for extent in extents or sizes]

    def rotate(self, x: Tensor, coords: Tensor) -> Tensor:
        """Queries or keys `(M, H, L, d)`, given their coordinates `(M or 1, L, axes)`."""
        return x

    def by_offset(self) -> tuple[Tensor, ...]:
        """For each axis, `(H, 2·reach + 1)`: what the key's offset from the query adds to a score."""
        raise NotImplementedError

    def bias(self, query_coords: Tensor, key_coords: Tensor) -> Tensor:
        """What is added to the scores: `(M or 1, H, queries, keys)`."""
        offsets = [
            key_coords[:, None, :, axis] - query_coords[:, :, None, axis] for axis in range(len(self.sizes))
        ]
        return summed_biases(self.by_offset(), offsets).transpose(0, 1)


class Rotary(Encoding):
    """N-D rotary positions (Su et al., 2021): each axis turns its own share of the channel pairs."""

    def rotate(self, x: Tensor, coords: Tensor) -> Tensor:
        n_axes = len(self.sizes)
        per_axis = x.shape[-1] // (2 * n_axes)
        if per_axis == 0:
            raise UsageError(
                f"Rotary positions on {n_axes} axes need heads at least {2 * n_axes} wide, "
                f"not {x.shape[-1]}. Raise d_model or lower n_heads."
            )
        rates = self._rates(per_axis, x)  # (axes, per_axis)
        angles = (coords.unsqueeze(-1) * rates).flatten(-2).unsqueeze(1)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)  # (M or 1, 1, L, pairs)
        pairs = per_axis * n_axes
        first, second, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
        return torch.cat([first * cos - second * sin, first * sin + second * cos, rest], -1)

    def _rates(self, count: int, like: Tensor) -> Tensor:
        """From a quarter turn per cell down to about a quarter turn over the whole axis.

        Made on the device: a copy from the host would wait, and a buffer would be rounded by `half()`.
        """
        dtype, edge = torch.promote_types(like.dtype, torch.float32), 0.5 / count
        rates = []
        for size, extent, spacing, wraps in zip(
            self.sizes, self.extents, self.spacing, self.wraps, strict=True
        ):
            quarters = torch.logspace(-edge, edge - 1, count, size, dtype=dtype, device=like.device)
            if wraps:  # whole turns round the axis
                quarters = (quarters * (size / 4)).ceil() * (4 / size)
            if wraps and extent != size:
                quarters = (quarters * (extent / 4)).round().clamp(min=1) * (4 / extent)
            rates.append(quarters * (torch.pi / 2 * spacing))
        return torch.stack(rates)


class RelativeBias(Encoding):
    """A learned bias per head and offset, summed over axes.

    Fractional offsets are interpolated, and those beyond the trained ones have the bias of the farthest.
    """

    has_bias = True

    def __init__(
        self, sizes: Sequence[int | None], spacing: Sequence[float], n_heads: int, *rings: Any
    ) -> None:
        super().__init__(sizes, spacing, n_heads, *rings)
        self.tables = nn.ParameterList(_sloped_table(size, n_heads) for size in self.sizes)

    def by_offset(self) -> tuple[Tensor, ...]:
        tables = []
        for axis, (table, size, spacing) in enumerate(
            zip(self.tables, self.sizes, self.spacing, strict=True)
        ):
            reach = round(size / spacing) - 1
            if spacing != 1:
                place = (torch.arange(-reach, reach + 1, device=table.device) * spacing + size - 1).clamp(
                    0, 2 * size - 2
                )
                table = torch.lerp(
                    table[:, place.floor().long()], table[:, place.ceil().long()], place.frac().to(table)
                )
            if self.wraps[axis]:
                ring = round(self.extents[axis] / spacing)
                offsets = shorter_way(torch.arange(1 - ring, ring, device=table.device), ring)
                table = table.index_select(1, offsets.clamp(-((reach + 1) // 2), reach // 2) + reach)
            tables.append(BIAS_GAIN * table)
        return tuple(tables)


def shorter_way(offset: Tensor, length: int) -> Tensor:
    """An offset on a ring of `length` cells, taken the shorter way round. Halfway counts as negative."""
    return (offset + length // 2) % length - length // 2


def _sloped_table(size: int, n_heads: int) -> nn.Parameter:
    """Heads start with different reaches, and lean to opposite sides in turn."""
    offsets = torch.arange(1 - size, size)
    slopes = 0.5 ** (torch.arange(n_heads) // 2 * 2.0).unsqueeze(1)
    sides = 1 - 2 * (torch.arange(n_heads) % 2).unsqueeze(1)
    return nn.Parameter(-slopes * (offsets.abs() + 0.5 * sides * offsets) / BIAS_GAIN)


ENCODINGS: dict[str, type[Encoding]] = {"rotary": Rotary, "relative": RelativeBias}
