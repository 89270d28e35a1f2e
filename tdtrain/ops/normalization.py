"""RMS normalisation."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.ops.gate import is_eager
from tdtrain.ops.precision import full_precision
from tdtrain.ops.routes import Operation


@Operation
def rms_norm(x: Tensor, eps: float) -> Tensor:
    """Over the last dimension, with no gain."""
    return F.rms_norm(x, x.shape[-1:], eps=eps)


@rms_norm.route("cpu")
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
