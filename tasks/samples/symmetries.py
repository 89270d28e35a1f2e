"""Augmenting with the symmetries of a lattice."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tdtrain.data.draws import Draw
from tdtrain.errors import UsageError, require_choice
from tdtrain.lattice.geometry import Lattice


class Move(NamedTuple):
    kind: str
    """`flip` reverses an axis. `reflect` is i → n − i, for an axis whose far edge is not stored. `shift` goes
    round a periodic axis, and `transpose` swaps two axes."""
    axes: tuple[int, ...]


class Symmetries:
    """Each sample gets its own element of the group that the named moves generate.

    A kind's name stands for its moves along all axes, and `flip_x` or `transpose_x_y` for one move.
    """

    def __init__(self, names: Sequence[str], lattice: Lattice, kinds: Sequence[str]) -> None:
        self.lattice, known = lattice, dict[str, list[Move]]()
        for kind in kinds:
            choices = itertools.combinations(range(lattice.rank), 2 if kind == "transpose" else 1)
            moves = [Move(kind, axes) for axes in choices]
            known[kind] = [move for move in moves if kind != "shift" or lattice.wraps[move.axes[0]]]
            known |= {
                "_".join([kind, *(lattice.names[axis] for axis in move.axes)]): [move] for move in moves
            }
        for name in names:
            require_choice("symmetry", name, known)
            self._require_possible(name, known[name])
        self.moves = list(dict.fromkeys(move for name in names for move in known[name]))

    @property
    def kinds(self) -> set[str]:
        return {move.kind for move in self.moves}

    @property
    def loses_cells(self) -> bool:
        return any(kind == "reflect" and not self.lattice.wraps[axes[0]] for kind, axes in self.moves)

    def moved(self, fields: Sequence[Tensor], draw: Draw) -> tuple[list[Tensor], Tensor]:
        """The `fields`, moved alike, and each sample's matrix from a vector's old components to its new."""
        turns = torch.eye(self.lattice.rank).repeat(len(fields[0]), 1, 1)
        for move, numbers in zip(self.moves, draw.uniform(len(self.moves)).T, strict=True):
            fields = [self._moved(field, move, numbers) for field in fields]
            if move.kind != "shift":
                rows, turned = list(move.axes), turns.clone()
                turned[:, rows] = turns[:, rows[::-1]] if move.kind == "transpose" else -turns[:, rows]
                turns = _at_random(turned, turns, numbers)
        return list(fields), turns

    def _moved(self, field: Tensor, move: Move, numbers: Tensor) -> Tensor:
        dim, *other = (1 + self.lattice.time + axis for axis in move.axes)
        if move.kind == "shift":
            steps = (numbers * field.shape[dim]).long().tolist()
            return torch.stack(
                [sample.roll(step, dim - 1) for sample, step in zip(field, steps, strict=True)]
            )
        moved = field.transpose(dim, *other) if move.kind == "transpose" else field.flip(dim)
        if move.kind == "reflect":
            moved = moved.roll(1, dim)
            if field.dtype != torch.bool and not self.lattice.wraps[move.axes[0]]:
                # Cell 0 is now the far edge, whose value or class is unknown.
                moved.select(dim, 0).fill_(torch.nan if field.is_floating_point() else -1)
        return _at_random(moved, field, numbers)

    def _require_possible(self, name: str, moves: list[Move]) -> None:
        lattice = self.lattice
        ends = [{(lattice.shape[axis], lattice.wraps[axis]) for axis in move.axes} for move in moves]
        if name.startswith("shift") and not (moves and all(lattice.wraps[move.axes[0]] for move in moves)):
            raise UsageError(
                f"task.symmetries can shift only a periodic axis, and the lattice is {lattice}. "
                "Set task.periodic."
            )
        if name.startswith("transpose") and {*map(len, ends)} != {1}:
            raise UsageError(
                f"task.symmetries can transpose only axes that are alike, and the lattice is {lattice}."
            )
        if not lattice.is_dense:
            raise UsageError("task.symmetries would move the cells that all samples lack. Leave it out.")


def _at_random(moved: Tensor, field: Tensor, numbers: Tensor) -> Tensor:
    return torch.where((numbers < 0.5).view(-1, *[1] * (field.ndim - 1)), moved, field)
