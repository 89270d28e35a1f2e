"""Going past the ends of an axis: into zeros, or round to the other end."""

import torch
from torch import Tensor
from torch.nn import functional as F


def zero_padded(x: Tensor, dim: int, before: int, after: int) -> Tensor:
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (before, after)) if before or after else x


def wrapped(x: Tensor, dim: int, before: int, after: int) -> Tensor:
    """Circular padding. Unlike PyTorch's, it takes any dimension, and may go round more than once."""
    length = x.shape[dim]
    turns = [x] * (before // length + 1 + after // length)
    before, after = before % length, after % length
    return torch.cat([x.narrow(dim, length - before, before), *turns, x.narrow(dim, 0, after)], dim)


def wound(x: Tensor, dim: int, before: int, length: int) -> Tensor:
    """The transpose of `wrapped`: add what lies past each end of a ring of `length` to where it belongs."""
    start = -before % length
    turns = zero_padded(x, dim, start, -(start + x.shape[dim]) % length).split(length, dim)
    return sum(turns[1:], turns[0])
