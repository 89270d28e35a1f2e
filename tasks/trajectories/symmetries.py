"""Augmenting with the symmetries of the equations, so that vectors and tensors turn with the grid."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from tdtrain.data import Batch
from tdtrain.data.draws import Draw
from tdtrain.errors import UsageError, require_choice
from tdtrain.lattice.geometry import Lattice

from .features import Features

Components = tuple[list[int], int, bool]
"""A quantity's channels, its order, and whether a mirror gives it a further change of sign."""


class Symmetries:
    """Each sample gets its own element of the group that the named moves generate."""

    def __init__(
        self,
        names: Sequence[str],
        lattice: Lattice,
        features: Features,
        vectors: Sequence[str],
        pseudo: Sequence[str],
    ) -> None:
        along = [f"{move}_{axis}" for move in ("flip", "shift") for axis in lattice.names]
        pairs = {f"transpose_{a}_{b}": (a, b) for a, b in itertools.combinations(lattice.names, 2)}
        for name in names:
            require_choice("symmetry", name, ["flip", "shift", "transpose", *along, *pairs])
        axes = {name: axis for axis, name in enumerate(lattice.names)}
        self.shape, self.features = lattice.shape, features
        self.flips = [axes[a] for a in axes if {"flip", f"flip_{a}"} & set(names)]
        self.shifts = [
            axes[a] for a in axes if f"shift_{a}" in names or ("shift" in names and a in lattice.periodic)
        ]
        swaps = [(axes[a], axes[b]) for name, (a, b) in pairs.items() if {"transpose", name} & set(names)]
        self.orders = _generated(swaps, lattice.rank)
        if not all(lattice.wraps[axis] for axis in self.shifts) or ("shift" in names and not self.shifts):
            raise UsageError(f"task.symmetries can shift only a periodic axis, and the lattice is {lattice}.")
        kinds = list(zip(lattice.shape, lattice.wraps, strict=True))
        if any(kinds[a] != kinds[b] for a, b in swaps) or ("transpose" in names and not swaps):
            raise UsageError(
                f"task.symmetries can transpose only axes that are alike, and the lattice is {lattice}."
            )
        if names and not lattice.is_dense:
            raise UsageError("task.symmetries would move the cells that are NaN. Leave it out.")
        if (vectors or pseudo) and not (self.flips or swaps):
            raise UsageError(
                "task.vectors and task.pseudo act only with flip or transpose in task.symmetries."
            )
        self.frame, self.constants = _quantities(features, lattice, vectors, pseudo)

    def moved(self, batch: Batch, draw: Draw) -> Batch:
        if not (self.flips or self.shifts or self.orders[1:]):
            return batch
        channels, rank, xs, ys = self.features.n_channels, len(self.shape), [], []
        for x, y, numbers in zip(batch.x, batch.y, draw.uniform(3, rank).tolist(), strict=True):
            flips = [axis for axis in self.flips if numbers[0][axis] < 0.5]
            shifts = [
                int(numbers[1][axis] * self.shape[axis]) * (axis in self.shifts) for axis in range(rank)
            ]
            order = self.orders[int(numbers[2][0] * len(self.orders))]
            turn = torch.diag(torch.tensor([-1.0 if axis in flips else 1.0 for axis in range(rank)]))[
                list(order)
            ]
            x, y = (
                each.flip(flips).roll(shifts, [*range(rank)]).permute(*order, rank).clone() for each in (x, y)
            )
            seen = self.features.context * channels
            for frames in (x[..., :seen], y):
                _turn(frames.unflatten(-1, (-1, channels)), self.frame, turn)
            _turn(x[..., seen:], self.constants, turn)
            xs.append(x)
            ys.append(y)
        return Batch(torch.stack(xs), torch.stack(ys))


def _turn(values: Tensor, quantities: Sequence[Components], turn: Tensor) -> None:
    """In place. `turn` is the matrix that takes a vector's old components to its new ones."""
    for channels, order, is_pseudo in quantities:
        matrix = (torch.eye(len(channels)), turn, torch.kron(turn, turn))[order]
        values[..., channels] = values[..., channels] @ (matrix * (turn.det().round() if is_pseudo else 1)).T


def _generated(swaps: Sequence[tuple[int, int]], rank: int) -> list[tuple[int, ...]]:
    """Every order of the axes that these swaps can reach."""
    orders = [tuple(range(rank))]
    for order in orders:  # the list grows while it is walked
        for a, b in swaps:
            swapped = tuple({a: b, b: a}.get(axis, axis) for axis in order)
            orders += [swapped] * (swapped not in orders)
    return orders


def _quantities(
    features: Features, lattice: Lattice, vectors: Sequence[str], pseudo: Sequence[str]
) -> list[list[Components]]:
    """Those of a frame, and those among the constant fields, that a move can change."""
    rank, known = lattice.rank, [name for name, *_ in features.fields + features.constants]
    for name in pseudo:
        require_choice("field in task.pseudo", name, known)
    starts = dict(_vector_start(each, known) for each in vectors)
    found: list[list[Components]] = [[], []]
    for quantities, variables in zip(found, (features.fields, features.constants), strict=True):
        offset = 0
        for name, count, order in variables:
            channels = list(range(offset, offset := offset + count))
            if name in starts:
                first = starts[name] or 0
                if first + rank > count or (starts[name] is None and count != rank):
                    raise UsageError(
                        f"task.vectors: {name} has {count} channel(s), and a vector has {rank}. "
                        f"Name the channel at which it starts, as {name}_0."
                    )
                channels, order = channels[first : first + rank], 1
            if order or name in pseudo:
                quantities.append((channels, order, name in pseudo))
    return found


def _vector_start(given: str, known: Sequence[str]) -> tuple[str, int | None]:
    name, _, channel = given.rpartition("_")
    if given not in known and name in known and channel.isdigit():
        return name, int(channel)
    require_choice("field in task.vectors", given, known)
    return given, None
