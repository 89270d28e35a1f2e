"""RMS normalisation."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.ops.gate import is_eager
from tdtrain.ops.precision import full_precision
from tdtrain.ops.routes import Operation
from tdtrain.ops.trial import Sample, leaf, sample


@Operation
def rms_norm(x: Tensor, eps: float) -> Tensor:
    """Over the last dimension, with no gain."""
    return F.rms_norm(x, x.shape[-1:], eps=eps)


@rms_norm.checked_on
def _samples(dtype: torch.dtype, width: int) -> Iterator[Sample]:
    yield sample(leaf(3, 5, width, dtype=dtype), 0.1)


@rms_norm.route("cpu", name="few passes")
def _in_few_passes(x: Tensor, eps: float) -> Tensor | None:
    """PyTorch's takes a dozen."""
    return _Normalise.apply(full_precision(x), eps)[0].to(x.dtype) if is_eager() else None


class _Normalise(torch.autograd.Function):
    """The scale is an output too, so that autograd can follow it into a second derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        unit = x * scale
        ctx.save_for_backward(unit, scale)
        return unit, scale

    @staticmethod
    def backward(ctx: Any, of_unit: Tensor, of_scale: Tensor) -> tuple[Tensor, None]:
        unit, scale = ctx.saved_tensors
        along = (of_unit * unit).sum(-1, keepdim=True) + of_scale * scale
        return torch.addcmul(of_unit, unit, along, value=-1 / unit.shape[-1]).mul_(scale), None
