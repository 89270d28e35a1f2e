"""Augmenting with the symmetries of a lattice."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from tdtrain.data.draws import Draw
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice

Symmetry = Literal["flip", "reflect", "transpose"]
"""Reversing an axis; the same where its far edge is not stored, i → n − i; swapping the last two axes."""


def check_symmetries(symmetries: Sequence[Symmetry], lattice: Lattice) -> None:
    shape = lattice.shape
    if "transpose" in symmetries and (len(shape) < 2 or shape[-1] != shape[-2]):
        raise UsageError(f"task.symmetries has transpose, which needs two equal last axes, not {shape}.")
    if symmetries and not lattice.is_dense:
        raise UsageError("task.symmetries would move cells out of the fixed mask. Give a mask per sample.")


def randomly_moved(
    fields: list[Tensor], axes: Sequence[int], symmetries: Sequence[Symmetry], draw: Draw
) -> list[Tensor]:
    """Each sample gets its own element of the group, the same in all `fields`."""
    moves = [
        (symmetry, axis)
        for symmetry in symmetries
        for axis in (axes[-1:] if symmetry == "transpose" else axes)
    ]
    for (symmetry, axis), chosen in zip(moves, (draw.uniform(len(moves)) < 0.5).T, strict=True):
        fields = [
            torch.where(chosen.view(-1, *[1] * (field.ndim - 1)), _moved(field, symmetry, axis), field)
            for field in fields
        ]
    return fields


def _moved(field: Tensor, symmetry: Symmetry, axis: int) -> Tensor:
    if symmetry == "transpose":
        return field.transpose(axis - 1, axis)
    if symmetry == "flip":
        return field.flip(axis)
    moved = field.flip(axis).roll(1, axis)
    if field.dtype != torch.bool:  # cell 0 is now the far edge, whose value or class is unknown
        moved.select(axis, 0).fill_(torch.nan if field.is_floating_point() else -1)
    return moved
