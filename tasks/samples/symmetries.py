"""Augmenting with the symmetries of a lattice."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from tdtrain.data.draws import Draw
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice

Symmetry = Literal["flip", "reflect", "transpose", "shift"]
"""Reversing an axis; the same where its far edge is not stored, i → n − i; swapping the last two axes;
moving round the periodic axes."""


def check_symmetries(symmetries: Sequence[Symmetry], lattice: Lattice) -> None:
    shape = lattice.shape
    if "transpose" in symmetries and (len(shape) < 2 or shape[-1] != shape[-2]):
        raise UsageError(f"task.symmetries has transpose, which needs two equal last axes, not {shape}.")
    if "transpose" in symmetries and lattice.wraps[-1] != lattice.wraps[-2]:
        raise UsageError("task.symmetries has transpose, but only one of the last two axes is periodic.")
    if "shift" in symmetries and not lattice.periodic:
        raise UsageError(
            "task.symmetries has shift, which needs an axis that wraps round. Set task.periodic."
        )
    if symmetries and not lattice.is_dense:
        raise UsageError("task.symmetries would move cells out of the fixed mask. Give a mask per sample.")


def randomly_moved(
    fields: list[Tensor], lattice: Lattice, symmetries: Sequence[Symmetry], draw: Draw
) -> list[Tensor]:
    """Each sample gets its own element of the group, the same in all `fields`."""
    axes = range(1 + lattice.time, 1 + lattice.time + lattice.rank)
    rings = [axis for axis, wraps in zip(axes, lattice.wraps, strict=True) if wraps]
    moves = [
        (symmetry, axis)
        for symmetry in symmetries
        for axis in {"transpose": axes[-1:], "shift": rings}.get(symmetry, axes)
    ]
    for (symmetry, axis), numbers in zip(moves, draw.uniform(len(moves)).T, strict=True):
        fields = [_moved_at_random(field, symmetry, axis, axis in rings, numbers) for field in fields]
    return fields


def _moved_at_random(field: Tensor, symmetry: Symmetry, axis: int, wraps: bool, numbers: Tensor) -> Tensor:
    if symmetry == "shift":
        steps = (numbers * field.shape[axis]).long().tolist()
        return torch.stack([each.roll(step, axis - 1) for each, step in zip(field, steps, strict=True)])
    chosen = (numbers < 0.5).view(-1, *[1] * (field.ndim - 1))
    return torch.where(chosen, _moved(field, symmetry, axis, wraps), field)


def _moved(field: Tensor, symmetry: Symmetry, axis: int, wraps: bool) -> Tensor:
    if symmetry == "transpose":
        return field.transpose(axis - 1, axis)
    if symmetry == "flip":
        return field.flip(axis)
    moved = field.flip(axis).roll(1, axis)
    if field.dtype != torch.bool and not wraps:  # cell 0 is now the far edge, whose value or class is unknown
        moved.select(axis, 0).fill_(torch.nan if field.is_floating_point() else -1)
    return moved
