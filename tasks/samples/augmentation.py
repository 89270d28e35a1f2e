"""Moving pictures and series, channels last, in ways that keep their class. `luck` is uniform in [0, 1)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.data import Description
from tdtrain.data.draws import Draw


def is_pictures(described: Description) -> bool:
    return described.lattice.rank == 2 and _is_movable(described)


def is_series(described: Description) -> bool:
    return described.lattice.rank == 1 and _is_movable(described)


def _is_movable(described: Description) -> bool:
    lattice = described.lattice
    return described.pooled and lattice.is_dense and described.occupancy == 1 and not lattice.time


def augmented(x: Tensor, draw: Draw, flip: bool, crop: int, fill: float = 0.0) -> Tensor:
    if not (flip or crop):
        return x
    luck = draw.uniform(3)
    x = mirrored(x, luck[:, 0]) if flip else x
    return shifted(x, crop, luck[:, 1:], fill) if crop else x


def mirrored(x: Tensor, luck: Tensor) -> Tensor:
    return torch.where(luck.view(-1, 1, 1, 1) < 0.5, x.flip(2), x)


def shifted(x: Tensor, reach: int, luck: Tensor, fill: float = 0.0) -> Tensor:
    """By up to `reach` cells along each axis. What comes into view is `fill`."""
    crops = F.pad(x, (0, 0, *[reach] * 4), value=fill).unfold(1, x.shape[1], 1).unfold(2, x.shape[2], 1)
    top, left = (luck * (2 * reach + 1)).long().T
    return crops[torch.arange(len(x)), top, left].permute(0, 2, 3, 1)


def stretched(x: Tensor, share: float, luck: Tensor) -> Tensor:
    """Each end of a series moves by up to that `share` of its length. Beyond an end, its value goes on."""
    last, along = x.shape[1] - 1, torch.linspace(0, 1, x.shape[1], dtype=torch.float64)
    moves = (2 * luck.double() - 1) * share
    places = ((along + moves[:, :1].lerp(moves[:, 1:], along)) * last).clamp(0, last).unsqueeze(-1)
    before, after = (x.take_along_dim(side.long(), 1) for side in (places.floor(), places.ceil()))
    return before.lerp(after, places.frac().to(x.dtype))
