"""Mamba-2 (Dao and Gu, 2024): a selective state space."""

import math
from collections.abc import Iterator, Sequence
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.errors import require_count
from tdtrain.lattice.limits import require_size
from tdtrain.mixers.base import Rows, TwoScans, check_expand
from tdtrain.ops import (
    Linear,
    Ragged,
    depthwise_conv,
    linear,
    ragged_conv,
    rms_norm,
    scan_ragged,
    selective_scan,
)
from tdtrain.ops.precision import autocast_dtype, full_precision, lowered

NORM_EPS = 1e-5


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
    takes_ragged = True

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
        gate = linear(x, self._joined("to_gate.weight"))
        y = self.scan_both_ways(x, rows) * F.silu(gate)  # (M, L, 2·width)
        y = rms_norm(y.unflatten(-1, (2, -1)), NORM_EPS).flatten(2)
        # The norms' gains scale the small matrix, and not the many tokens.
        return linear(y, self.out.weight * self._joined("norm.weight"), lowered(self.out.bias))

    def scan_both_ways(self, x: Tensor, rows: Rows) -> Tensor:
        if (ragged := rows.ragged) is None:
            return super().scan_both_ways(x, rows)
        x, stain = ragged.quarantined(x.squeeze(0))
        if rows.causal:
            first, second = self.scan(x, x, rows.spacing, ragged)
        else:
            reversal = ragged.reversal()
            first, second = self.scan(x, x.index_select(0, reversal), rows.spacing, ragged)
            second = second.index_select(0, reversal)
        return (torch.cat([first, second], -1) + stain).unsqueeze(0)

    def scan(
        self, first: Tensor, second: Tensor, spacing: float, ragged: Ragged | None = None
    ) -> Sequence[Tensor]:
        """The two scans run as one, with a group of heads each. With `ragged`, N slots stand for `(M, L)`."""
        xbc = torch.cat([self.first.to_xbc(first), self.second.to_xbc(second)], -1)
        taps = self._joined("conv_weight"), self._joined("conv_bias")
        xbc = depthwise_conv(xbc, *taps, causal=True) if ragged is None else ragged_conv(xbc, *taps, ragged)
        x, b, c = F.silu(xbc).unflatten(-1, (2, -1)).split(self.first.sizes, -1)  # (M, L, 2, width or N)
        dt = torch.cat([self.first.to_dt(first), self.second.to_dt(second)], -1)
        dt = (full_precision(dt) + self._joined("dt_bias")).unflatten(-1, (2, -1))  # (M, L, 2, H)
        dt = dt.logaddexp(dt.new_zeros(()))  # softplus, whose own gradient is traced with the wrong strides
        a, skip = -full_precision(self._joined("log_rate")).exp(), self._joined("skip")
        x = x.unflatten(-1, (dt.shape[-1], -1))
        inputs = x, dt if spacing == 1 else dt * spacing, a.view(2, -1), b, c, skip.view(2, -1)
        y = selective_scan(*inputs) if ragged is None else scan_ragged(*inputs, ragged)
        return y.flatten(-2).unbind(-2)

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
