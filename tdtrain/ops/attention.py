"""Softmax attention within rows of one length."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.ops.gate import is_exporting, is_recorded, is_transformed
from tdtrain.ops.kernel import twice_differentiable
from tdtrain.ops.routes import Operation
from tdtrain.ops.trial import Sample, leaf, sample

QUERY_BLOCK = 512  # the most queries for which a mask or bias over all keys exists at once
SHORT_ROW = 16  # up to this length, the CPU's fused kernel spends more on starting each row than on its work
HEAD_MULTIPLE = 8  # CUDA's fused kernels refuse other head widths, and the fallback takes L² memory
MOST_ROWS = 65_535  # that CUDA's fused kernels take


@Operation
def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    """On `(M, H, L, d)`. `mask` is true where a query sees a key, or is added to the scores.

    Each query must see some key. With `causal` in place of a mask, it sees those up to its own place.
    """
    scores, bias = q @ k.mT * q.shape[-1] ** -0.5, _bias(q, mask, causal)
    return (scores if bias is None else scores + bias).softmax(-1).to(v.dtype) @ v


def split_heads(x: Tensor, parts: int, n_heads: int) -> list[Tensor]:
    """`(M, L, parts·H·d)` to `parts` views of shape `(M, H, L, d)`."""
    return [part.transpose(1, 2) for part in x.unflatten(-1, (parts, n_heads, -1)).unbind(2)]


def join_heads(x: Tensor) -> Tensor:
    """`(M, H, L, d)` to `(M, L, H·d)`."""
    return x.transpose(1, 2).flatten(2)


@attend.checked_for_each_width
def _samples(dtype: torch.dtype, width: int) -> Iterator[Sample]:
    for length in (5, SHORT_ROW + 3):
        seen = (torch.rand(2, 1, length, length) < 0.5) | torch.eye(length, dtype=torch.bool)
        for mask, causal in (
            (None, False),
            (None, True),
            (seen, False),
            (leaf(*seen.shape, dtype=dtype), False),
        ):
            yield sample(*(leaf(2, 2, length, width, dtype=dtype) for _ in range(3)), mask, causal)


@attend.route("cpu", name="products")
def _short_rows(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False
) -> Tensor | None:
    """Queries run along the last axis throughout, which suits both the softmax and narrow heads."""
    if torch.compiler.is_compiling() or q.shape[2] > SHORT_ROW:
        return None
    heads, scale, bias = q.shape[:2], q.shape[-1] ** -0.5, _bias(q, mask, causal)
    q, k, v = (part.mT.flatten(0, 1) for part in (q, k, v))
    scores = torch.baddbmm(q.new_zeros(()), k.mT, q, beta=0, alpha=scale)
    if bias is not None:
        scores = (scores.unflatten(0, heads) + bias.mT).flatten(0, 1)
    return torch.bmm(v, scores.softmax(1)).mT.unflatten(0, heads)


@attend.route("any", name="sdpa")
def _fused(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False
) -> Tensor | None:
    """PyTorch's own kernels, whose memory is linear in L."""
    if not is_recorded() and is_transformed():
        return None
    if q.is_cpu:
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
    else:
        mixed = _within_cuda_limits(q, k, v, mask, causal)
    return twice_differentiable(mixed, partial(attend.twin, causal=causal), q, k, v, mask)


def _within_cuda_limits(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    # An exported program serves sizes that are not known yet, so it is never cut into pieces.
    if not is_exporting() and q.shape[0] > MOST_ROWS:
        qs, ks, vs = (part.split(MOST_ROWS) for part in (q, k, v))
        masks = [mask] * len(qs) if mask is None or mask.shape[0] == 1 else mask.split(MOST_ROWS)
        return torch.cat(
            [_within_cuda_limits(*piece, causal) for piece in zip(qs, ks, vs, masks, strict=True)]
        )
    width = q.shape[-1]
    if spare := -width % HEAD_MULTIPLE:
        q, k, v = (F.pad(part, (0, spare)) for part in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=width**-0.5)
    return mixed[..., :width] if spare else mixed


def _bias(q: Tensor, mask: Tensor | None, causal: bool) -> Tensor | None:
    """What is added to the scores."""
    if causal:
        return q.new_full((q.shape[2], q.shape[2]), -torch.inf).triu(1)
    return mask if mask is None or mask.is_floating_point() else torch.where(mask, 0, -torch.inf).to(q.dtype)
