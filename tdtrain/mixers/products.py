"""Linear maps through oneDNN, on the CPUs where that is about twice as fast as PyTorch's own choice."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_CPU: Any = getattr(torch.cpu, "get_capabilities", dict)()  # not in the oldest supported torch
# MKL, which PyTorch multiplies with, leaves AMD's AVX-512 unused.
PREFERS_ONEDNN = (
    _CPU.get("cpu_name", "").startswith("AMD")
    and _CPU.get("avx512_f", False)
    and torch.backends.mkldnn.is_available()
)
LEAST_WORK = 2**21  # multiplications; below this, oneDNN's longer start outweighs its speed


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. The route depends on the CPU and the shapes alone, so runs repeat exactly."""
    if not _suits_onednn(x, weight):
        return F.linear(x, weight, bias)
    return _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        PREFERS_ONEDNN
        and x.is_cpu
        and not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and x.dtype == weight.dtype == torch.float32
        and x.numel() * weight.shape[0] >= LEAST_WORK
        and x.is_contiguous()
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear(grad, weight.T) if needs[0] else None,
            grad.T @ x if needs[1] else None,
            grad.sum(0) if needs[2] else None,
        )
