"""RMS normalisation, with its gradient written out. On a CPU, PyTorch's takes a dozen passes."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from tdtrain.mixers.base import full_precision
from tdtrain.ops.gate import is_eager_cpu


def rms_norm(x: Tensor, eps: float) -> Tensor:
    """Over the last dimension, with no gain."""
    if is_eager_cpu(x):
        return _Normalise.apply(full_precision(x), eps).to(x.dtype)
    return F.rms_norm(x, x.shape[-1:], eps=eps)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        unit = x * scale
        ctx.save_for_backward(unit, scale)
        return unit

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        unit, scale = ctx.saved_tensors
        product = grad * unit
        along = product.sum(-1, keepdim=True)
        return torch.addcmul(grad, unit, along, value=-1 / unit.shape[-1], out=product).mul_(scale), None
