"""RMSNorm, with its gradient written out. On a CPU, PyTorch's takes a dozen passes over the input."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from tdtrain.mixers.base import is_eager_cpu


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return _Normalise.apply(x, self.weight, self.eps) if is_eager_cpu(x) else super().forward(x)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = (
            torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        )
        unit = x * scale
        ctx.save_for_backward(unit, scale, weight)
        return unit * weight

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        unit, scale, weight = ctx.saved_tensors
        product = grad * unit
        of_weight, along = product.flatten(0, -2).sum(0), product @ (weight / -len(weight))
        return (
            torch.mul(grad, weight, out=product).addcmul_(unit, along.unsqueeze(-1)).mul_(scale),
            of_weight,
            None,
        )
