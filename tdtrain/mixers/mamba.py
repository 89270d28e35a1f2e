"""Mamba-2 (Dao and Gu, 2024): a selective state space, in its chunked matrix form."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.errors import require_count
from tdtrain.mixers.base import TwoScans, check_expand, full_precision
from tdtrain.mixers.depthwise import depthwise_conv
from tdtrain.mixers.rms_norm import RMSNorm

CHUNK = 32
MIN_LOG_DECAY = -60.0  # e⁻⁶⁰ is nothing, and any less makes denormal floats, which are slow


class Mamba(TwoScans):
    """Mamba-2 with two groups of heads, one per scan. `expand` is their joint width over `d_model`."""

    def __init__(
        self, d_model: int, d_state: int = 16, expand: float = 2.0, d_head: int = 64, d_conv: int = 4
    ) -> None:
        for name, value in {"d_state": d_state, "d_head": d_head, "d_conv": d_conv}.items():
            require_count(name, value)
        check_expand(expand)
        n_heads = math.ceil(expand * d_model / 2 / d_head)
        width = n_heads * math.ceil(expand * d_model / 2 / n_heads)
        super().__init__(lambda: _SelectiveScan(d_model, width, n_heads, d_state, d_conv), width, d_model)

    def state_space_parameters(self) -> Iterator[nn.Parameter]:
        return (p for name, p in self.named_parameters() if name.endswith(("dt_bias", "log_rate")))


class _SelectiveScan(nn.Module):
    def __init__(self, d_model: int, width: int, n_heads: int, d_state: int, d_conv: int) -> None:
        super().__init__()
        self.sizes = [width, d_state, d_state]
        self.to_xbc = nn.Linear(d_model, sum(self.sizes), bias=False)
        self.to_gate = nn.Linear(d_model, width, bias=False)
        self.to_dt = nn.Linear(d_model, n_heads, bias=False)
        self.conv_weight = nn.Parameter(torch.empty(sum(self.sizes), d_conv).uniform_(-1, 1) / d_conv**0.5)
        self.conv_bias = nn.Parameter(torch.empty(sum(self.sizes)).uniform_(-1, 1) / d_conv**0.5)
        dt = torch.empty(n_heads).uniform_(math.log(0.01), math.log(0.1)).exp()
        self.dt_bias = nn.Parameter(dt.expm1().log())  # the inverse of softplus
        self.log_rate = nn.Parameter(torch.empty(n_heads).uniform_(1, 4).log())
        self.skip = nn.Parameter(torch.ones(n_heads))
        self.norm = RMSNorm(width, eps=1e-5)

    def forward(self, u: Tensor, spacing: float) -> Tensor:
        xbc = F.silu(depthwise_conv(self.to_xbc(u), self.conv_weight, self.conv_bias, causal=True))
        x, b, c = xbc.split(self.sizes, -1)
        dt = F.softplus(full_precision(self.to_dt(u)) + self.dt_bias) * spacing  # (M, L, H)
        y = selective_scan(x.unflatten(-1, (dt.shape[-1], -1)), dt, -self.log_rate.exp(), b, c, self.skip)
        return self.norm((y.flatten(2) * F.silu(self.to_gate(u))).to(self.norm.weight.dtype))


def selective_scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor) -> Tensor:
    """`state = exp(dt·a) state + dt · b ⊗ x`, then `y = c · state + skip · x`, along L.

    `x` is `(M, L, H, P)`, `dt` is `(M, L, H)`, `b` and `c` are `(M, L, N)`, `a` and `skip` are `(H,)`.
    """
    length = x.shape[1]
    x, dt = _chunked(x).transpose(2, 3).contiguous(), _chunked(dt).transpose(2, 3)  # (M, chunks, H, Q[, P])
    b, c = _chunked(b).unsqueeze(2) * dt.unsqueeze(-1), _chunked(c).unsqueeze(2)  # (M, chunks, H or 1, Q, N)
    log_decay = (dt * a.unsqueeze(1)).cumsum(-1)  # from the start of the chunk

    scores = (c @ b.mT).tril_() * _decays(log_decay)  # (M, chunks, H, Q, Q)
    scores.diagonal(dim1=-2, dim2=-1).add_(skip.unsqueeze(1))
    y = scores.to(x.dtype) @ x
    if x.shape[1] > 1:
        to_end = _exp(log_decay[..., -1:] - log_decay)
        added = (b * to_end.unsqueeze(-1)).to(x.dtype).transpose(-1, -2) @ x  # (M, chunks, H, N, P)
        states = _decayed_cumsum(added.flatten(-2), log_decay[..., -1]).view_as(added)
        y += (c * _exp(log_decay).unsqueeze(-1)).to(x.dtype) @ _previous(states)
    return y.transpose(2, 3).flatten(1, 2)[:, :length]


def _decayed_cumsum(values: Tensor, log_decay: Tensor) -> Tensor:
    """`total = exp(log_decay) total + value` along L, for `(M, L, H, F)` and `(M, L, H)`. Linear in L."""
    length = values.shape[1]
    values, log_decay = _chunked(values).transpose(2, 3), _chunked(log_decay).transpose(2, 3).cumsum(-1)
    totals = _decays(log_decay).tril().to(values.dtype) @ values  # (M, chunks, H, Q, F)
    if values.shape[1] > 1:
        carried = _previous(_decayed_cumsum(totals[..., -1, :], log_decay[..., -1]))
        totals = totals + _exp(log_decay).unsqueeze(-1).to(values.dtype) * carried.unsqueeze(-2)
    return totals.transpose(2, 3).flatten(1, 2)[:, :length]


def _chunked(x: Tensor) -> Tensor:
    """`(M, L, ...)` to `(M, chunks, Q, ...)`, with Q as small as that many chunks allow."""
    chunks = math.ceil(x.shape[1] / CHUNK)
    padding = -x.shape[1] % chunks
    return (F.pad(x, (0, 0) * (x.ndim - 2) + (0, padding)) if padding else x).unflatten(1, (chunks, -1))


def _previous(per_chunk: Tensor) -> Tensor:
    return F.pad(per_chunk[:, :-1], (0, 0) * (per_chunk.ndim - 2) + (1, 0))


def _decays(log_decay: Tensor) -> Tensor:
    """`(..., Q)` to `(..., Q, Q)`: the decay from each column to each later row. Callers mask the rest."""
    return _exp(log_decay.unsqueeze(-1) - log_decay.unsqueeze(-2))


def _exp(log_decay: Tensor) -> Tensor:
    return F.hardtanh(log_decay, MIN_LOG_DECAY, 1).exp()  # a clamp, with a cheaper gradient
