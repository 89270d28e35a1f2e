"""Positions that are added to the residual stream."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.errors import UsageError
from tdtrain.lattice.packing import Packing

LEARNED = ("factorized", "full")
POSITIONS = (*LEARNED, "sincos", "rotary", "relative", "none")
TIME_SPAN = 1000  # time has no fixed length; its slowest wave turns once in about this many steps


class AddedPositions(nn.Module):
    """A table per axis (`factorized`), one per cell (`full`), or fixed waves (`sincos`, and any time axis).

    They start at `scale` times the size of the inputs: with a std of 0.02, cumsum trains far slower.
    They belong to `trained_shape`, and are resampled for a `finer` lattice or extended to a `larger` one.
    Values lie at the centres of cells; on a periodic axis they lie at i/n, as a spectral solver has them.
    """

    def __init__(
        self,
        kind: str,
        trained_shape: Sequence[int],
        d_model: int,
        time: bool = False,
        scale: float = 1.0,
        other_shape: str = "finer",
    ) -> None:
        super().__init__()
        n_axes = len(trained_shape) + time
        if kind == "sincos" and d_model < 2 * n_axes:
            raise UsageError(f"sincos positions on {n_axes} axes need d_model of at least {2 * n_axes}.")
        self.kind, self.trained_shape, self.d_model, self.scale = kind, tuple(trained_shape), d_model, scale
        self.other_shape = other_shape
        by_kind: dict[str, list[tuple[int, ...]]] = {
            "factorized": [(size,) for size in trained_shape],
            "full": [self.trained_shape],
            "sincos": [],
        }
        shapes = by_kind[kind]
        self.tables = nn.ParameterList(
            torch.randn(*shape, d_model) / len(shapes) ** 0.5 * scale for shape in shapes
        )

    def forward(self, h: Tensor, packing: Packing) -> Tensor:
        lattice = packing.lattice
        if lattice.time:
            steps = torch.arange(packing.dims[1], device=h.device, dtype=torch.float32)
            h = h + packing.lookup(self._waves(steps, TIME_SPAN, 0, len(lattice.axis_names)).to(h.dtype), 0)
        if self.kind == "full":
            return h + packing.lookup_cells(self._fitted(self.tables[0], lattice.shape, lattice.wraps))
        tables = [self._axis_table(axis, packing, h) for axis in range(lattice.rank)]
        if packing.layout is None and tables and packing.cells_per_frame == lattice.n_cells:  # not a slab
            return h + packing.lookup_cells(_outer_sum(tables))
        return h + sum(packing.lookup(table, axis + lattice.time) for axis, table in enumerate(tables))

    def extended(self, weights: dict[str, Tensor], wraps: Sequence[bool], prefix: str) -> dict[str, Tensor]:
        """The tables among `weights`, which are for another size of lattice, at the size of its own."""
        rings = [wraps] if self.kind == "full" else [[ring] for ring in wraps]
        return {
            name: extend(weights[name], own.shape[:-1], ring)
            for (name, own), ring in zip(self.state_dict(prefix=prefix).items(), rings, strict=False)
            if name in weights and weights[name].ndim == own.ndim
        }

    def _fitted(self, table: Tensor, shape: Sequence[int], wraps: Sequence[bool]) -> Tensor:
        if table.shape[:-1] == tuple(shape):
            return table
        return (resample if self.other_shape == "finer" else extend)(table, shape, wraps)

    def _axis_table(self, axis: int, packing: Packing, like: Tensor) -> Tensor:
        lattice, trained = packing.lattice, self.trained_shape[axis]
        size, wraps = lattice.shape[axis], lattice.wraps[axis]
        if self.kind == "factorized":
            return self._fitted(self.tables[axis], [size], [wraps])
        cells = torch.arange(size, device=like.device, dtype=torch.float32)
        extent = trained if self.other_shape == "finer" else size  # in trained cells
        centres = cells * (extent / size) + 0.5 if wraps else (cells + 0.5) * (extent / size)
        periods = dict.fromkeys([trained, extent] if wraps else [])
        waves = self._waves(centres, 2 * trained, axis + lattice.time, len(lattice.axis_names), periods)
        return waves.to(like.dtype)

    def _waves(
        self, places: Tensor, span: int, axis: int, n_axes: int, periods: Iterable[int] = ()
    ) -> Tensor:
        """`(places, D)`: sines and cosines, on every `n_axes`-th pair of channels so that axes stay apart."""
        channel = torch.arange(self.d_model, device=places.device)
        rate = (
            torch.pi
            / 2
            * span ** (-channel.div(2, rounding_mode="floor").to(places.dtype) * 2 / self.d_model)
        )
        for period in periods:  # whole turns round the trained ring, and then round this one
            rate = (rate * (period / math.tau)).round().clamp(min=1) * (math.tau / period)
        waves = torch.sin(places.unsqueeze(1) * rate + channel % 2 * (torch.pi / 2))
        waves = waves if self.scale == 1 else waves * self.scale
        return torch.where(channel // 2 % n_axes == axis, waves, 0)


def _outer_sum(tables: list[Tensor]) -> Tensor:
    total = tables[0]
    for table in tables[1:]:
        total = total.unsqueeze(-2) + table
    return total


def extend(table: Tensor, shape: Sequence[int], wraps: Sequence[bool]) -> Tensor:
    """`(*old, D)` to `(*shape, D)`. Cells keep their rows. New ones take the last, or on a ring repeat."""
    for axis, (size, ring) in enumerate(zip(shape, wraps, strict=True)):
        cells, old = torch.arange(size, device=table.device), table.shape[axis]
        table = table.index_select(axis, cells % old if ring else cells.clamp(max=old - 1))
    return table


def resample(table: Tensor, shape: Sequence[int], wraps: Sequence[bool] = ()) -> Tensor:
    """`(*old, D)` to `(*shape, D)`, by cubic interpolation along one axis at a time."""
    for axis, size in enumerate(shape):
        old, ring = table.shape[axis], bool(wraps) and wraps[axis]
        if size != old:
            impulses = torch.eye(old, dtype=table.dtype, device=table.device)
            if ring:  # the middle of three turns has no edge
                turns = torch.cat([impulses.repeat(3, 1), impulses[:1]])[None, None]
                weights = F.interpolate(turns, (3 * size + 1, old), mode="bicubic", align_corners=True)
                weights = weights[0, 0, size : 2 * size]
            else:
                weights = F.interpolate(impulses[None, None], (size, old), mode="bicubic")[0, 0]
            table = torch.tensordot(weights, table, dims=([1], [axis])).movedim(0, axis)
    return table
