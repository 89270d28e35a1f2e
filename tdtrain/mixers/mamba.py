"""Mamba-2 (Dao and Gu, 2024): a selective state space, in its chunked matrix form."""

import math
from collections.abc import Iterator, Sequence
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.errors import require_count
from tdtrain.lattice.limits import require_size
from tdtrain.mixers.autocast import Linear, autocast_dtype, lowered
from tdtrain.mixers.base import Rows, TwoScans, check_expand, full_precision
from tdtrain.mixers.depthwise import depthwise_conv
from tdtrain.mixers.rms_norm import rms_norm
from tdtrain.ops.affine import affine

CHUNK = 32
NORM_EPS = 1e-5
MIN_LOG_DECAY = -60.0  # e⁻⁶⁰ is nothing, and any less makes denormal floats, which are slow


class Mamba(TwoScans):
    """Mamba-2 (Dao and Gu, 2024) with two groups of heads, one for each scan.

    Args:
        d_state: states for each channel.
        expand: the scans' joint width over `d_model`.
        d_head: the most channels in a head.
        d_conv: the taps of the convolution before each scan.
    """

    first: "_ScanWeights"
    second: "_ScanWeights"

    def __init__(
        self, d_model: int, d_state: int = 16, expand: float = 2.0, d_head: int = 64, d_conv: int = 4
    ) -> None:
        require_size("d_state", d_state)
        require_size("d_conv", d_conv)
        require_count("d_head", d_head)
        check_expand(expand)
        n_heads = math.ceil(expand * d_model / 2 / d_head)
        width = n_heads * math.ceil(expand * d_model / 2 / n_heads)
        super().__init__(lambda: _ScanWeights(d_model, width, n_heads, d_state, d_conv), width, d_model)

    def state_space_parameters(self) -> Iterator[nn.Parameter]:
        return (p for name, p in self.named_parameters() if name.endswith(("dt_bias", "log_rate")))

    def forward(self, x: Tensor, rows: Rows = Rows()) -> Tensor:
        x = x.to(autocast_dtype(x) or x.dtype)  # once, for all the linear maps
        gate = affine(x, self._joined("to_gate.weight"))
        y = self.scan_both_ways(x, rows) * F.silu(gate)  # (M, L, 2·width)
        y = rms_norm(y.unflatten(-1, (2, -1)), NORM_EPS).flatten(2)
        # The norms' gains scale the small matrix, and not the many tokens.
        return affine(y, self.out.weight * self._joined("norm.weight"), lowered(self.out.bias))

    def scan(self, first: Tensor, second: Tensor, spacing: float) -> Sequence[Tensor]:
        """The two scans run as one, with a group of heads each."""
        xbc = torch.cat([self.first.to_xbc(first), self.second.to_xbc(second)], -1)
        xbc = depthwise_conv(xbc, self._joined("conv_weight"), self._joined("conv_bias"), causal=True)
        x, b, c = F.silu(xbc).unflatten(-1, (2, -1)).split(self.first.sizes, -1)  # (M, L, 2, width or N)
        dt = torch.cat([self.first.to_dt(first), self.second.to_dt(second)], -1)
        dt = (full_precision(dt) + self._joined("dt_bias")).unflatten(-1, (2, -1))  # (M, L, 2, H)
        dt = dt.logaddexp(dt.new_zeros(()))  # softplus, whose own gradient is traced with the wrong strides
        a, skip = -full_precision(self._joined("log_rate")).exp(), self._joined("skip")
        x = x.unflatten(-1, (dt.shape[-1], -1))
        y = selective_scan(x, dt if spacing == 1 else dt * spacing, a.view(2, -1), b, c, skip.view(2, -1))
        return y.flatten(3).unbind(2)

    def _joined(self, name: str) -> Tensor:
        """One weight of both scans, end to end."""
        return torch.cat([lowered(attrgetter(name)(scan)) for scan in (self.first, self.second)])


class _ScanWeights(nn.Module):
    def __init__(self, d_model: int, width: int, n_heads: int, d_state: int, d_conv: int) -> None:
        super().__init__()
        self.sizes = [width, d_state, d_state]
        self.to_xbc = Linear(d_model, sum(self.sizes), bias=False)
        self.to_gate = Linear(d_model, width, bias=False)
        self.to_dt = Linear(d_model, n_heads, bias=False)
        self.conv_weight = nn.Parameter(torch.empty(sum(self.sizes), d_conv).uniform_(-1, 1) / d_conv**0.5)
        self.conv_bias = nn.Parameter(torch.empty(sum(self.sizes)).uniform_(-1, 1) / d_conv**0.5)
        dt = torch.empty(n_heads).uniform_(math.log(0.01), math.log(0.1)).exp()
        self.dt_bias = nn.Parameter(dt.expm1().log())  # the inverse of softplus
        self.log_rate = nn.Parameter(torch.empty(n_heads).uniform_(1, 4).log())
        self.skip = nn.Parameter(torch.ones(n_heads))
        self.norm = nn.RMSNorm(width, eps=NORM_EPS)


def selective_scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor) -> Tensor:
    """`state = exp(dt·a) state + dt · b ⊗ x`, then `y = c · state + skip · x`, along L.

    For G groups of H heads, `x` is `(M, L, G, H, P)`, `dt` is `(M, L, G, H)`, `b` and `c` are `(M, L, G, N)`,
    and `a` and `skip` are `(G, H)`.
    """
    length = x.shape[1]
    x, dt = _chunked(x).movedim(2, 4).contiguous(), _chunked(dt).movedim(2, 4)  # (M, chunks, G, H, Q[, P])
    b, c = (_chunked(each).movedim(2, 3).unsqueeze(3) for each in (b, c))  # (M, chunks, G, 1, Q, N)
    b = b * dt.contiguous().unsqueeze(-1)
    log_decay = (dt * a.unsqueeze(-1)).cumsum(-1)  # from the start of the chunk

    skips = torch.diag_embed(skip.unsqueeze(-1).expand(dt.shape[2:]))
    scores = torch.addcmul(skips, (c @ b.to(x.dtype).mT).tril_(), _decays(log_decay))  # (…, Q, Q)
    y = scores.to(x.dtype) @ x
    if x.shape[1] > 1:
        total = log_decay[..., -1:]
        added = (b * _exp(total - log_decay).unsqueeze(-1)).to(x.dtype).mT @ x  # (M, chunks, G, H, N, P)
        states = _decayed_cumsum(added.flatten(-2).flatten(2, 3), total.flatten(2)).reshape_as(added)
        y += (c * _exp(log_decay).unsqueeze(-1)).to(x.dtype) @ _previous(states)
    y = y.movedim(4, 2).flatten(1, 2)
    return y if y.shape[1] == length else y[:, :length]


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
