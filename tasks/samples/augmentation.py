"""Moving pictures `(B, height, width, C)` in ways that keep their class. `luck` is uniform in [0, 1)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.data import Description
from tdtrain.data.draws import Draw


def is_pictures(described: Description) -> bool:
    lattice = described.lattice
    is_whole = lattice.is_dense and described.occupancy == 1
    return described.pooled and lattice.rank == 2 and is_whole and not lattice.time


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
