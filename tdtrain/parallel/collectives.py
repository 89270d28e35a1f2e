"""Traffic between the processes that share a lattice. Gradients flow back the way that values came."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed._functional_collectives as functional
from torch import Tensor
from torch.distributed import ProcessGroup

from tdtrain.lattice.slab import Slab


def summed(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """The sum over the group, on each of its processes. Each one's loss is a part of the whole."""
    return _Sum.apply(tensor, group)


def exchanged(rows: Tensor, sent: Sequence[int], received: Sequence[int], group: ProcessGroup) -> Tensor:
    """Send the next `sent[i]` rows to process i. Returns those that arrive, in the order of their senders."""
    return _Exchange.apply(rows, [*sent], [*received], group)


def gathered(y: Tensor, slab: Slab, dim: int, group: ProcessGroup) -> Tensor:
    """The whole of a tensor that is cut along `dim`, on the first process. On the others it has length 0."""
    sent = [y.shape[dim]] + [0] * (slab.count - 1)
    received = [0 if slab.index else stop - start for start, stop in pairwise(slab.edges)]
    return exchanged(y.movedim(dim, 0), sent, received, group).movedim(0, dim)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return functional.wait_tensor(functional.all_reduce(tensor.contiguous(), "sum", group))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return summed(grad, ctx.group), None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        return functional.wait_tensor(functional.all_to_all_single(rows.contiguous(), received, sent, group))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return exchanged(grad, *ctx.way_back), None, None, None
