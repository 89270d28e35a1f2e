"""FlashAttention's variable-length kernels for CPU tensors, under torch's own `varlen_attn`."""

from contextlib import contextmanager
from itertools import pairwise

import torch


@contextmanager
def flash_attention():
    """As the kernels do, it refuses what they refuse, and writes nothing past the last line."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    try:
        yield
    finally:
        library._destroy()


def _forward(q, k, v, starts, key_starts, most, most_keys, dropout, causal, debug, *, scale=None, **options):
    _refuse_as_cuda(q, k, v, starts, most)
    out = torch.full_like(q, torch.nan)
    for line in _lines(starts):
        weights = _weights(q[line], k[line], causal, scale)
        out[line] = torch.einsum("hqk,khd->qhd", weights, v[line].float())
    unused = [q.new_zeros(2, dtype=torch.uint64), q.new_zeros((), dtype=torch.uint64), q.new_zeros(0)]
    return out, q.new_zeros(q.shape[1], len(q), dtype=torch.float32), *unused


def _backward(
    grad, q, k, v, out, totals, starts, key_starts, most, most_keys, dropout, causal, *_, **options
):
    scale = options.get("scale") or q.shape[-1] ** -0.5
    of_q, of_k, of_v = (torch.full_like(part, torch.nan) for part in (q, k, v))
    for line in _lines(starts):
        weights, own = _weights(q[line], k[line], causal, scale), grad[line].float()
        of_weights = torch.einsum("qhd,khd->hqk", own, v[line].float())
        of_scores = scale * weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
        of_q[line] = torch.einsum("hqk,khd->qhd", of_scores, k[line].float())
        of_k[line] = torch.einsum("hqk,qhd->khd", of_scores, q[line].float())
        of_v[line] = torch.einsum("hqk,qhd->khd", weights, own)
    return of_q, of_k, of_v


def _refuse_as_cuda(q, k, v, starts, most):
    rules = {
        "half precision": {q.dtype, k.dtype, v.dtype} in ({torch.bfloat16}, {torch.float16}),
        "contiguous channels": q.stride(-1) == k.stride(-1) == v.stride(-1) == 1,
        "heads in multiples of 8, up to 256": q.shape[-1] in range(8, 257, 8),
        "contiguous int32 starts": starts.dtype == torch.int32 and starts.is_contiguous(),
        "no line beyond the longest": starts.diff().max() <= most and starts[-1] <= len(q),
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise RuntimeError(f"FlashAttention needs {broken[0]}.")


def _lines(starts):
    return [slice(start, stop) for start, stop in pairwise(starts.tolist()) if stop > start]


def _weights(q, k, causal, scale):
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * (scale or q.shape[-1] ** -0.5)
    return (scores + torch.full_like(scores, -torch.inf).triu(1) if causal else scores).softmax(-1)
