"""Mamba's scan by flash-linear-attention's Triton kernels, which the `mamba` extra installs."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.ops.attention import MOST_ROWS
from tdtrain.ops.gate import has_ampere, recording_gradients, suits_engines

HAS_FLA = find_spec("fla") is not None
FLA_DTYPES = torch.bfloat16, torch.float16, torch.float32
FLA_CHUNK = 64  # it pads a shorter row to this length
WIDTH_MULTIPLE = 16


def suits_fla(x: Tensor, length: int) -> bool:
    return (
        HAS_FLA
        and x.is_cuda
        and length >= FLA_CHUNK
        and suits_engines(unwatched=True)
        and has_ampere(x.device)
    )


def scan_by_fla(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor) -> Tensor:
    """`selective_scan` is linear attention with a decay for each head: c asks, and dt · b is the key."""
    keys = (b.unsqueeze(3) * dt.unsqueeze(-1)).to(x.dtype)  # (M, L, G, H, N)
    queries = c.unsqueeze(3).expand_as(keys).to(x.dtype)
    parts = [F.pad(part, (0, -part.shape[-1] % WIDTH_MULTIPLE)) for part in (queries, keys, x)]
    parts = [part.flatten(2, 3).contiguous() for part in (*parts, (dt * a).float())]
    most, call = MOST_ROWS // a.numel(), _decayed_attention if torch.compiler.is_compiling() else _call
    if x.shape[0] <= most:
        y = call(*parts)
    else:
        y = torch.cat([call(*piece) for piece in zip(*(part.split(most) for part in parts), strict=True)])
    return torch.addcmul(y[..., : x.shape[-1]].unflatten(2, a.shape), x, skip.unsqueeze(-1).to(x.dtype))


def _call(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor) -> Tensor:
    from fla.ops.simple_gla import chunk_simple_gla

    return chunk_simple_gla(q, k, v, g=log_decay, scale=1.0)[0]


# The library keeps its function out of compiled graphs, which would break there. An operator does not.
@torch.library.custom_op("tdtrain::decayed_attention", mutates_args=())
def _decayed_attention(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor) -> Tensor:
    return _call(q, k, v, log_decay)


@torch.library.custom_op("tdtrain::decayed_attention_backward", mutates_args=())
def _gradients(grad: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    """The library's backward pass is public only through its forward one, so that runs again."""
    with recording_gradients():
        leaves = [part.detach().requires_grad_() for part in inputs]
        return [part.contiguous() for part in torch.autograd.grad(_call(*leaves), leaves, grad)]


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
    return tuple(_gradients(grad, list(ctx.saved_tensors)))


_decayed_attention.register_fake(lambda q, k, v, log_decay: v.new_empty(v.shape))
_gradients.register_fake(lambda grad, inputs: [part.new_empty(part.shape) for part in inputs])
_decayed_attention.register_autograd(_backward, setup_context=_keep_inputs)
