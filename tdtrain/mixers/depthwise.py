"""Depthwise convolution along rows."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.mixers.base import is_eager_cpu


def depthwise_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, causal: bool, dilation: int = 1, residual: bool = False
) -> Tensor:
    """Convolve each channel of `(M, L, D)` with its row of `weight`, `(D, taps)`, keeping the length."""
    reach = (weight.shape[1] - 1) * dilation
    behind = reach if causal else reach - reach // 2
    if is_eager_cpu(x):
        offsets = list(range(-behind, reach - behind + 1, dilation))
        return _Shifts.apply(x, weight.T.to(x.dtype).contiguous(), bias, offsets, residual)
    # Channels-last: no copy.
    image = F.pad(x, (0, 0, behind, reach - behind)).unsqueeze(1).permute(0, 3, 1, 2)
    out = F.conv2d(image, weight[:, None, None], bias, dilation=(1, dilation), groups=len(weight))
    out = out.permute(0, 2, 3, 1).squeeze(1)
    return x + out if residual else out


class _Shifts(torch.autograd.Function):
    """A sum of shifted copies. oneDNN takes several times as long for the weights' gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, taps: Tensor, bias: Tensor | None, offsets: list[int], residual: bool
    ) -> Tensor:
        ctx.save_for_backward(x, taps)
        ctx.offsets, ctx.residual, ctx.has_bias = offsets, residual, bias is not None
        return _shifted_sum(x, taps, bias, offsets, residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, taps = ctx.saved_tensors
        pairs = (_overlap(grad, x, offset) for offset in ctx.offsets)
        grad_taps = torch.stack([(own * source).sum((0, 1)) for own, source in pairs])
        grad_x = _shifted_sum(grad, taps, None, [-offset for offset in ctx.offsets], ctx.residual)
        return grad_x, grad_taps, grad.sum((0, 1)) if ctx.has_bias else None, None, None


def _shifted_sum(x: Tensor, taps: Tensor, bias: Tensor | None, offsets: list[int], residual: bool) -> Tensor:
    total = x * ((taps[offsets.index(0)] if 0 in offsets else 0) + float(residual))
    for tap, offset in zip(taps, offsets, strict=True):
        if offset:
            own, source = _overlap(total, x, offset)
            own.addcmul_(source, tap)
    return total if bias is None else total.add_(bias)


def _overlap(own: Tensor, source: Tensor, offset: int) -> tuple[Tensor, Tensor]:
    """Views that pair place i of `own` with place i + offset of `source`."""
    length = max(own.shape[1] - abs(offset), 0)
    return own[:, max(-offset, 0) :][:, :length], source[:, max(offset, 0) :][:, :length]
