"""Multi-head attention through PyTorch's fused kernel."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tdtrain.errors import UsageError, require_count
from tdtrain.mixers.autocast import Linear
from tdtrain.mixers.base import CUDA_GRID, Mixer, Rows, exceeds_cuda_grid
from tdtrain.ops.gate import is_eager_cpu

SHORT_ROW = 16  # up to this length, the CPU's fused kernel spends more on starting each row than on its work
HEAD_MULTIPLE = 8  # CUDA's fused kernels refuse other head widths, and the fallback takes L² memory
QUERY_BLOCK = 512  # the most queries for which a mask or bias over all keys exists at once


class Attention(Mixer):
    """Multi-head softmax attention (Vaswani et al., 2017). `n_heads` must divide `d_model`."""

    attends = True

    def __init__(self, d_model: int, n_heads: int = 4) -> None:
        super().__init__()
        check_heads(d_model, n_heads)
        self.n_heads = n_heads
        self.qkv = Linear(d_model, 3 * d_model)
        self.out = Linear(d_model, d_model)

    def forward(self, x: Tensor, rows: Rows = Rows()) -> Tensor:
        q, k, v = split_heads(self.qkv(x), 3, self.n_heads)
        return self.out(attend(q, k, v, rows).transpose(1, 2).flatten(2))


def check_heads(d_model: int, n_heads: int) -> None:
    require_count("n_heads", n_heads)
    if d_model % n_heads:
        raise UsageError(f"d_model={d_model} must be a multiple of n_heads={n_heads}.")


def split_heads(x: Tensor, parts: int, n_heads: int) -> list[Tensor]:
    """`(M, L, parts·H·d)` to `parts` views of shape `(M, H, L, d)`."""
    return [part.transpose(1, 2) for part in x.unflatten(-1, (parts, n_heads, -1)).unbind(2)]


def attend(q: Tensor, k: Tensor, v: Tensor, rows: Rows) -> Tensor:
    """Softmax attention on `(M, H, L, d)`, in memory that is linear in L."""
    if rows.encoding is not None:
        assert rows.coords is not None
        q, k = rows.encoding.rotate(q, rows.coords), rows.encoding.rotate(k, rows.coords)
    has_bias = rows.encoding is not None and rows.encoding.has_bias
    if is_eager_cpu(q) and q.shape[2] <= SHORT_ROW:
        return _attend_short(q, k, v, score_mask(rows, slice(None), slice(None), k))
    if not has_bias and not rows.causal:
        return _fused(q, k, v, score_mask(rows, slice(None), slice(None), k))
    if not has_bias and rows.step_size == 1:
        # Padding comes last, so it is never seen.
        return _fused(q, k, v, None, causal=True)
    length = q.shape[2]
    if length <= QUERY_BLOCK:
        return _attend_block(q, k, v, rows, 0)
    # Each block's mask is built again in the backward pass; keeping them all would take L² memory.
    blocks = [
        checkpoint(
            _attend_block, block, k, v, rows, i * QUERY_BLOCK, use_reentrant=False, preserve_rng_state=False
        )
        for i, block in enumerate(q.split(QUERY_BLOCK, 2))
    ]
    return torch.cat(blocks, 2)


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, causal: bool = False) -> Tensor:
    """PyTorch's attention, on shapes that CUDA's fused kernels take."""
    n_rows, width = q.shape[0], q.shape[-1]
    if exceeds_cuda_grid(n_rows):
        qs, ks, vs = (part.split(CUDA_GRID) for part in (q, k, v))
        masks = [mask] * len(qs) if mask is None or mask.shape[0] == 1 else mask.split(CUDA_GRID)
        return torch.cat([_fused(*piece, causal=causal) for piece in zip(qs, ks, vs, masks, strict=True)])
    spare = 0 if is_eager_cpu(q) else -width % HEAD_MULTIPLE
    if spare:
        q, k, v = (F.pad(part, (0, spare)) for part in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=width**-0.5)
    return mixed[..., :width] if spare else mixed


def _attend_short(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Queries run along the last axis throughout, which suits both the softmax and narrow heads."""
    heads, scale = q.shape[:2], q.shape[-1] ** -0.5
    q, k, v = (part.mT.flatten(0, 1) for part in (q, k, v))
    scores = torch.baddbmm(q.new_zeros(()), k.mT, q, beta=0, alpha=scale)
    if mask is not None:
        bias = mask if mask.is_floating_point() else torch.where(mask, 0, -torch.inf).to(scores.dtype)
        scores = (scores.unflatten(0, heads) + bias.mT).flatten(0, 1)
    return torch.bmm(v, scores.softmax(1)).mT.unflatten(0, heads)


def _attend_block(q: Tensor, k: Tensor, v: Tensor, rows: Rows, start: int) -> Tensor:
    queries = slice(start, start + q.shape[2])
    keys = slice(queries.stop + rows.step_size - 1 if rows.causal else None)
    return _fused(q, k[:, :, keys], v[:, :, keys], score_mask(rows, queries, keys, k))


def score_mask(rows: Rows, queries: slice, keys: slice, k: Tensor) -> Tensor | None:
    """Which keys each query may see: boolean, or the bias with -inf where it may not."""
    seen = None if rows.mask is None else rows.mask[:, None, None, keys]
    if rows.lines is not None:
        seen = rows.lines[:, None, queries, None] == rows.lines[:, None, None, keys]
    if rows.causal:
        by_step = rows.step_size > 1 and rows.coords is not None
        order = rows.coords[..., 0] if by_step else torch.arange(k.shape[2], device=k.device)[None]  # type: ignore[index]
        if rows.mask is not None:  # padding may look at everything, so that none of its rows is empty
            order = torch.where(rows.mask, order, torch.iinfo(order.dtype).max)
        seen = order[:, None, queries, None] >= order[:, None, None, keys]
    if rows.encoding is None or not rows.encoding.has_bias:
        return seen
    assert rows.coords is not None
    bias = rows.encoding.bias(rows.coords[:, queries], rows.coords[:, keys]).to(k.dtype)
    return bias if seen is None else torch.where(seen, bias, -torch.inf)
