"""Running sums of standard normal values, of which any stretch can be made without those before it.

It is Lévy's construction: a line's total is drawn first, then how its two halves share that, and so on.
"""

import numpy as np
import torch
from torch import Tensor

from tdtrain.data import Planes


def walk(planes: Planes, start: int, stop: int) -> Tensor:
    """Along `planes.dim`: the sum over the present cells before each place from `start` to `stop`."""
    at, axis, length = planes.coordinates(), planes.dim - 1, planes.mask.shape[planes.dim]

    def noise(places: Tensor) -> Tensor:
        along = places.clamp(max=length - 1).view(-1, *at[axis].shape[1:])
        return planes.normal("walk", [*at[:axis], along, *at[axis + 1 :]]).movedim(planes.dim, 0)

    def sums(counts: np.ndarray, width: int, start: int, stop: int) -> Tensor:
        """Before each block from `start` to `stop`. `counts` has the present cells of each `width` places."""
        if len(counts) == 1:
            total = torch.from_numpy(counts.astype(float)).sqrt() * noise(torch.zeros(1, dtype=torch.long))
            return torch.cat([torch.zeros_like(total), total])[start : stop + 1]
        pairs = counts[::2].astype(np.min_scalar_type(2 * width))
        pairs[: len(counts) // 2] += counts[1::2]
        first, last = start // 2, -(-stop // 2)
        ends = sums(pairs, 2 * width, first, last)
        left, both = (torch.from_numpy(part[first:last].astype(float)) for part in (counts[::2], pairs))
        share = left / both.clamp(min=1)
        jitter = (share * (both - left)).sqrt() * noise((2 * torch.arange(first, last) + 1) * width)
        middles = ends[:-1] * (1 - share) + ends[1:] * share + jitter
        in_order = torch.cat([torch.stack([ends[:-1], middles], 1).flatten(0, 1), ends[-1:]])
        return in_order[start - 2 * first : stop - 2 * first + 1]

    mask = planes.mask.movedim(planes.dim, 0)
    distinct = mask[:, *(slice(None if step else 1) for step in mask.stride()[1:])]  # it may be expanded
    return sums(distinct.numpy(), 1, start, stop).movedim(0, planes.dim)
