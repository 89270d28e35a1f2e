"""Mamba-2's selective scan, in its chunked matrix form."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.ops.fla import FLA_DTYPES, scan_by_fla, suits_fla
from tdtrain.ops.kernel import twice_differentiable
from tdtrain.ops.routes import Operation
from tdtrain.ops.trial import Sample, leaf, sample

CHUNK = 32
MIN_LOG_DECAY = -60.0  # e⁻⁶⁰ is nothing, and any less makes denormal floats, which are slow


@Operation
def selective_scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor) -> Tensor:
    """`state = exp(dt·a) state + dt · b ⊗ x`, then `y = c · state + skip · x`, along L.

    For G groups of H heads, `x` is `(M, L, G, H, P)`, `dt` is `(M, L, G, H)`, `b` and `c` are `(M, L, G, N)`,
    and `a` and `skip` are `(G, H)`.
    """
    length = x.shape[1]
    x, dt = _chunked(x).movedim(2, 4).contiguous(), _chunked(dt).movedim(2, 4)  # (M, chunks, G, H, Q[, P])
    b, c = (_chunked(part).movedim(2, 3).unsqueeze(3) for part in (b, c))  # (M, chunks, G, 1, Q, N)
    b = b * dt.contiguous().unsqueeze(-1)
    log_decay = (dt * a.unsqueeze(-1)).cumsum(-1)  # from the start of the chunk

    skips = torch.diag_embed(skip.unsqueeze(-1).expand(dt.shape[2:]))
    scores = torch.addcmul(skips, (c @ b.to(x.dtype).mT).tril_(), decays(log_decay))  # (…, Q, Q)
    y = scores.to(x.dtype) @ x
    if x.shape[1] > 1:
        total = log_decay[..., -1:]
        added = (b * decay(total - log_decay).unsqueeze(-1)).to(x.dtype).mT @ x  # (M, chunks, G, H, N, P)
        states = _decayed_cumsum(added.flatten(-2).flatten(2, 3), total.flatten(2)).reshape_as(added)
        y += (c * decay(log_decay).unsqueeze(-1)).to(x.dtype) @ _previous(states)
    y = y.movedim(4, 2).flatten(1, 2)
    return y if y.shape[1] == length else y[:, :length]


def sample_inputs(lead: tuple[int, ...], dtype: torch.dtype, width: int) -> tuple[Tensor, ...]:
    """For two groups of two heads, with decays slow enough for a state to outlive its chunk."""
    precise = torch.promote_types(dtype, torch.float32)
    dt, a = torch.rand(*lead, 2, 2, dtype=precise) / 10, -torch.rand(2, 2, dtype=precise) - 0.1
    x, b, c = (leaf(*lead, 2, *sizes, dtype=dtype) for sizes in ((2, width), (16,), (16,)))
    return x, dt.requires_grad_(), a.requires_grad_(), b, c, leaf(2, 2, dtype=precise)


@selective_scan.checked_for_each_width
def _samples(dtype: torch.dtype, width: int) -> Iterator[Sample]:
    yield sample(*sample_inputs((2, 150), dtype, width))


@selective_scan.route("gpu", *FLA_DTYPES, name="fla", when=lambda x, *others: suits_fla(x, x.shape[1]))
def _fla(*inputs: Tensor) -> Tensor:
    return twice_differentiable(scan_by_fla(*inputs), selective_scan.twin, *inputs)


def _decayed_cumsum(values: Tensor, log_decay: Tensor) -> Tensor:
    """`total = exp(log_decay) total + value` along L, for `(M, L, H, F)` and `(M, L, H)`. Linear in L."""
    length = values.shape[1]
    values, log_decay = _chunked(values).transpose(2, 3), _chunked(log_decay).transpose(2, 3).cumsum(-1)
    totals = decays(log_decay).tril().to(values.dtype) @ values  # (M, chunks, H, Q, F)
    if values.shape[1] > 1:
        carried = _previous(_decayed_cumsum(totals[..., -1, :], log_decay[..., -1]))
        totals = totals + decay(log_decay).unsqueeze(-1).to(values.dtype) * carried.unsqueeze(-2)
    return totals.transpose(2, 3).flatten(1, 2)[:, :length]


def _chunked(x: Tensor) -> Tensor:
    """`(M, L, ...)` to `(M, chunks, Q, ...)`, with Q as small as that many chunks allow."""
    chunks = math.ceil(x.shape[1] / CHUNK)
    padding = -x.shape[1] % chunks
    return (F.pad(x, (0, 0) * (x.ndim - 2) + (0, padding)) if padding else x).unflatten(1, (chunks, -1))


def _previous(per_chunk: Tensor) -> Tensor:
    return F.pad(per_chunk[:, :-1], (0, 0) * (per_chunk.ndim - 2) + (1, 0))


def decays(log_decay: Tensor) -> Tensor:
    """`(..., Q)` to `(..., Q, Q)`: the decay from each column to each later row. Callers mask the rest."""
    return decay(log_decay.unsqueeze(-1) - log_decay.unsqueeze(-2))


def decay(log_decay: Tensor) -> Tensor:
    return F.hardtanh(log_decay, MIN_LOG_DECAY, 1).exp()  # a clamp, with a cheaper gradient
