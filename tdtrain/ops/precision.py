"""Working with autocast: stepping out of it, and casting a small model's weights in one launch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from tdtrain.ops.gate import is_eager

# Weights that are cast together get their gradients together, at the end of the backward pass. Up to this
# many fit in one of DDP's buckets, so next to no overlap of communication is lost.
SMALL_MODEL = 2**22

_lowered: ContextVar[dict[int, Tensor] | None] = ContextVar("lowered", default=None)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast would turn `x` into for a matrix product, or None if it would leave `x` alone."""
    if x.is_meta or x.dtype == torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return None
    return torch.get_autocast_dtype(x.device.type)


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if autocast_dtype(x) else nullcontext()


def full_precision(x: Tensor) -> Tensor:
    """At least float32, for sums and exponentials that half precision would spoil."""
    return x if x.dtype == torch.float64 else x.float()


def lowered(weight: Tensor) -> Tensor:
    """The copy of `weight` that `cast_together` has made, or else `weight`."""
    copies = None if torch.compiler.is_compiling() else _lowered.get()
    copy = copies.get(id(weight)) if copies else None
    return copy if copy is not None and copy.dtype == autocast_dtype(weight) else weight


def cast_together(layers: Sequence[nn.Linear], x: Tensor) -> AbstractContextManager[None]:
    """Autocast launches a kernel for each weight and each gradient. Inside this context, all share two."""
    dtype = autocast_dtype(x)
    if dtype is None or not is_eager():
        return nullcontext()
    weights = [
        weight
        for layer in layers
        for weight in (layer.weight, layer.bias)
        if type(weight) is nn.Parameter and weight.requires_grad and weight.device == x.device
    ]
    is_small = sum(map(Tensor.numel, weights)) <= SMALL_MODEL
    if not is_small or {weight.dtype for weight in weights} != {torch.float32}:
        return nullcontext()
    return _using(dict(zip(map(id, weights), _Cast.apply(dtype, *weights), strict=True)))


@contextmanager
def _using(copies: dict[int, Tensor]) -> Iterator[None]:
    token = _lowered.set(copies)
    try:
        yield
    finally:
        _lowered.reset(token)


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype = tensors[0].dtype
        ctx.set_materialize_grads(False)
        copies = _allocate(tensors, dtype)
        torch._foreach_copy_(copies, [x.contiguous() for x in tensors])  # one kernel if strides agree
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [grad for grad in grads if grad is not None]
        widened = iter(_Cast.apply(ctx.dtype, *given) if given else ())
        return None, *(None if grad is None else next(widened) for grad in grads)


def _allocate(like: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Empty tensors of these shapes. Those with rows of one width are slices of one allocation."""
    by_width = defaultdict(list)
    # Odd sizes go last, so that the others start on the 16-byte boundaries that tensor cores want.
    for i in sorted(range(len(like)), key=lambda i: like[i].numel() % 8 > 0):
        by_width[like[i].shape[1:]].append(i)
    slices: dict[int, Tensor] = {}
    for width, members in by_width.items():
        heights = [like[i].shape[0] for i in members]
        block = like[0].new_empty(sum(heights), *width, dtype=dtype)
        slices.update(zip(members, block.split(heights), strict=True))
    return [slices[i] for i in range(len(like))]
