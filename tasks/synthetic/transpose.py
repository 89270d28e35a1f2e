"""y[i, j] = x[j, i]: each cell copies one that shares neither its row nor its column."""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from tdtrain.data import Batch, Planes, SyntheticTask
from tdtrain.errors import UsageError

from ..arguments import checked


class Transpose(SyntheticTask):
    """y[i, j] = x[j, i]. A cell whose mirror image is absent is not scored.

    The other options are those of `tdtrain.data.SyntheticTask`.

    Args:
        swap: the two axes that are exchanged.
        tile: the side of the squares that are transposed; by default the whole lattice.
    """

    @checked
    def __init__(
        self,
        swap: tuple[int | str, int | str] = (-2, -1),
        tile: PositiveInt | None = None,
        shape: Sequence[PositiveInt] = (6, 6),
        **options: Any,
    ) -> None:
        self.swap, self.tile = swap, tile
        super().__init__(shape=shape, **options)

    def generate(self, present: Tensor, rng: torch.Generator) -> Batch:
        dims, side = self._squares()
        x = torch.randn(present.shape, generator=rng, dtype=torch.float32)
        planes = torch.where(present, x, torch.nan).movedim(dims, (-2, -1))
        # (..., down, side, across, side)
        squares = planes.unflatten(-1, (-1, side)).unflatten(-3, (-1, side))
        y = squares.transpose(-3, -1).reshape(planes.shape).movedim((-2, -1), dims)
        return Batch(x.unsqueeze(-1), y.unsqueeze(-1).contiguous())

    def generate_planes(self, planes: Planes) -> Batch:
        dims, side = self._squares()
        own, mirrored = planes.coordinates(), planes.coordinates()
        for dim, other in (dims, dims[::-1]):
            mirrored[dim - 1] = own[dim - 1] // side * side + own[other - 1] % side
        exists = planes.mask[:, *mirrored]  # type: ignore[index]
        y = torch.where(exists, planes.normal("x", mirrored), torch.nan)
        return Batch(planes.normal("x").unsqueeze(-1), y.unsqueeze(-1).contiguous())

    def _squares(self) -> tuple[tuple[int, ...], int]:
        """The two dimensions of a batch that are exchanged, and the side of a square."""
        axes = [self.lattice.axis_index(axis) for axis in self.swap] if self.lattice.rank > 1 else []
        if len(set(axes)) != 2:
            raise UsageError(
                f"task.swap={list(self.swap)} must name two different axes of the lattice, {self.lattice}."
            )
        lengths = [self.lattice.shape[axis] for axis in axes]
        side = self.tile or max(lengths)
        if any(length % side for length in lengths):
            raise UsageError(
                f"Axes of lengths {lengths[0]} and {lengths[1]} cannot be cut into squares of side {side}. "
                "Make them equal in task.shape, or set task.tile to a number that divides both."
            )
        return tuple(1 + axis for axis in axes), side
