"""Traffic between the processes that share a lattice. Gradients flow back the way that values came."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed._functional_collectives as functional
from torch import Tensor
from torch.distributed import ProcessGroup

Order = tuple[Tensor, Tensor]
"""A permutation and its inverse."""


@dataclass
class DryGroup:
    """Stands in for process `index` of `count`, to plan with. It counts what it sends, and gets zeros."""

    index: int
    count: int
    sent_bytes: float = 0

    def rank(self) -> int:
        return self.index

    def size(self) -> int:
        return self.count


def summed(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """The sum over the group, on each of its processes. Each one's loss is a part of the whole."""
    return _Sum.apply(tensor, group)


def exchanged(rows: Tensor, sent: Sequence[int], received: Sequence[int], group: ProcessGroup) -> Tensor:
    """Send the next `sent[i]` rows to process i. Returns those that arrive, in the order of their senders."""
    return _Exchange.apply(rows, [*sent], [*received], group)


class Transfer(NamedTuple):
    """An exchange in which each row goes to one place.

    `before` sorts a process's rows as they travel, and `after` would sort its new ones so.
    """

    before: Order | None
    sent: list[int]
    received: list[int]
    after: Order | None

    def __call__(self, rows: Tensor, group: ProcessGroup) -> Tensor:
        rows = rows if self.before is None else _Reorder.apply(rows, *self.before)
        rows = exchanged(rows, self.sent, self.received, group)
        return rows if self.after is None else _Reorder.apply(rows, *self.after[::-1])

    def reversed(self) -> "Transfer":
        return Transfer(self.after, self.received, self.sent, self.before)


def ring_sum_bytes(size: float, count: int) -> float:
    """What each of `count` processes sends, to sum `size` bytes."""
    return 2 * size * (count - 1) / count


class _Reorder(torch.autograd.Function):
    """The inverse order takes less time and memory than the sums by which autograd undoes `index_select`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.way_back = inverse, order
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Reorder.apply(grad, *ctx.way_back), None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        if isinstance(group, DryGroup):
            group.sent_bytes += ring_sum_bytes(tensor.nbytes, group.count)
            return tensor.clone()
        return functional.wait_tensor(functional.all_reduce(tensor.contiguous(), "sum", group))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return summed(grad, ctx.group), None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        if isinstance(group, DryGroup):
            group.sent_bytes += (sum(sent) - sent[group.index]) * math.prod(rows.shape[1:]) * rows.itemsize
            return rows.new_zeros(sum(received), *rows.shape[1:])
        return functional.wait_tensor(functional.all_to_all_single(rows.contiguous(), received, sent, group))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return exchanged(grad, *ctx.way_back), None, None, None
