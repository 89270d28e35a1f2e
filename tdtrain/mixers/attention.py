"""Multi-head attention."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tdtrain.errors import UsageError, require_count
from tdtrain.mixers.base import Mixer, Rows
from tdtrain.ops import Linear, Ragged, attend, attend_ragged
from tdtrain.ops.attention import QUERY_BLOCK, join_heads, split_heads
from tdtrain.ops.sight import Sight


class Attention(Mixer):
    """Multi-head softmax attention (Vaswani et al., 2017). `n_heads` must divide `d_model`."""

    attends = takes_ragged = True

    def __init__(self, d_model: int, n_heads: int = 4) -> None:
        super().__init__()
        check_heads(d_model, n_heads)
        self.n_heads = n_heads
        self.qkv = Linear(d_model, 3 * d_model)
        self.out = Linear(d_model, d_model)

    def forward(self, x: Tensor, rows: Rows = Rows()) -> Tensor:
        q, k, v = split_heads(self.qkv(x), 3, self.n_heads)
        if rows.mask is None:
            return self.out(join_heads(attend_rows(q, k, v, rows)))
        empty = ~rows.mask.any(1, keepdim=True)  # such a row sees its padding, so that no gradient is NaN
        y = self.out(join_heads(attend_rows(q, k, v, rows._replace(mask=rows.mask | empty))))
        return torch.where(empty.unsqueeze(-1), 0, y)


def check_heads(d_model: int, n_heads: int) -> None:
    require_count("n_heads", n_heads)
    if d_model % n_heads:
        raise UsageError(f"d_model={d_model} must be a multiple of n_heads={n_heads}.")


def attend_rows(q: Tensor, k: Tensor, v: Tensor, rows: Rows) -> Tensor:
    """Softmax attention on `(M, H, L, d)`, in memory that is linear in L."""
    if rows.encoding is not None:
        assert rows.coords is not None
        q, k = rows.encoding.rotate(q, rows.coords), rows.encoding.rotate(k, rows.coords)
    if rows.ragged is not None:
        mixed = attend_ragged(*_end_to_end(q, k, v), rows.ragged, _sight(rows, 1))
        return mixed.transpose(0, 1).unsqueeze(0)
    has_bias = rows.encoding is not None and rows.encoding.has_bias
    if not has_bias and not rows.causal:
        return attend(q, k, v, score_mask(rows, slice(None), slice(None), k))
    if not has_bias and rows.step_size == 1:
        return attend(q, k, v, causal=True)  # padding comes last, so it is never seen
    if q.shape[2] <= QUERY_BLOCK:
        return _attend_block(q, k, v, rows, 0)
    if rows.mask is None and not q.is_cpu:  # a GPU may have a route that needs no mask in memory
        lines = Ragged.even(q.shape[0], q.shape[2], q.device)
        routed = attend_ragged.by_route(*_end_to_end(q, k, v), lines, _sight(rows, q.shape[0]))
        if routed is not None:
            return routed.unflatten(0, (q.shape[0], -1)).transpose(1, 2)
    # Each block's mask is built again in the backward pass; keeping them all would take L² memory.
    blocks = [
        checkpoint(
            _attend_block, block, k, v, rows, i * QUERY_BLOCK, use_reentrant=False, preserve_rng_state=False
        )
        for i, block in enumerate(q.split(QUERY_BLOCK, 2))
    ]
    return torch.cat(blocks, 2)


def _end_to_end(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each from `(M, H, L, d)` to `(M·L, H, d)`."""
    q, k, v = (part.transpose(1, 2).flatten(0, 1) for part in (q, k, v))
    return q, k, v


def _sight(rows: Rows, n_rows: int) -> Sight:
    if rows.coords is None:
        return Sight(rows.causal)
    coords = rows.coords.expand(n_rows, -1, -1).flatten(0, 1).T.contiguous().unbind()
    steps = coords[0] if rows.causal and rows.step_size > 1 else None
    if rows.encoding is None or not rows.encoding.has_bias:
        return Sight(rows.causal, steps)
    return Sight(rows.causal, steps, rows.encoding.by_offset(), coords)


def _attend_block(q: Tensor, k: Tensor, v: Tensor, rows: Rows, start: int) -> Tensor:
    queries = slice(start, start + q.shape[2])
    keys = slice(queries.stop + rows.step_size - 1 if rows.causal else None)
    return attend(q, k[:, :, keys], v[:, :, keys], score_mask(rows, queries, keys, k))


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
