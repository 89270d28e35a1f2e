"""Turning vectors and tensors with the grid, when a symmetry of the equations has moved it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tdtrain.data import Batch
from tdtrain.errors import UsageError, require_choice
from tdtrain.lattice.geometry import Lattice

from ..samples.symmetries import Symmetries
from .features import Features

Components = tuple[list[int], int, bool]
"""A quantity's channels, its order, and whether a mirror gives it a further change of sign."""


class Turner:
    def __init__(
        self, features: Features, symmetries: Symmetries, vectors: Sequence[str], pseudo: Sequence[str]
    ) -> None:
        if (vectors or pseudo) and not symmetries.kinds & {"flip", "transpose"}:
            raise UsageError(
                "task.vectors and task.pseudo act only with flip or transpose in task.symmetries."
            )
        self.features = features
        self.frame, self.constants = _quantities(features, symmetries.lattice, vectors, pseudo)

    def turned(self, batch: Batch, turns: Tensor) -> Batch:
        """In place. `turns` are the matrices that `Symmetries.moved` gave."""
        channels = self.features.n_channels
        seen = self.features.context * channels
        for x, y, turn in zip(batch.x, batch.y, turns, strict=True):
            for frames in (x[..., :seen], y):
                _turn(frames.unflatten(-1, (-1, channels)), self.frame, turn)
            _turn(x[..., seen:], self.constants, turn)
        return batch


def _turn(values: Tensor, quantities: Sequence[Components], turn: Tensor) -> None:
    for channels, order, is_pseudo in quantities:
        matrix = (torch.eye(len(channels)), turn, torch.kron(turn, turn))[order]
        signed = matrix * turn.det().round() if is_pseudo else matrix
        values[..., channels] = values[..., channels] @ signed.T.to(values.dtype)


def _quantities(
    features: Features, lattice: Lattice, vectors: Sequence[str], pseudo: Sequence[str]
) -> list[list[Components]]:
    """Those of a frame, and those among the constant fields, that a move can change."""
    rank, known = lattice.rank, [name for name, *_ in features.fields + features.constants]
    for name in pseudo:
        require_choice("field in task.pseudo", name, known)
    starts = dict(_vector_start(name, known) for name in vectors)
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
