"""A gated stack of dilated convolutions, after WaveNet (van den Oord et al., 2016)."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.lattice.limits import require_size
from tdtrain.mixers.autocast import Linear
from tdtrain.mixers.base import Mixer, Rows, trained_stride
from tdtrain.mixers.depthwise import circular_conv, depthwise_conv
from tdtrain.ops.gated_conv import GatedConv


class Conv(Mixer):
    """`levels` depthwise convolutions with dilations 1, 2, 4…

    They reach `(kernel_size - 1) · (2**levels - 1)` cells: all behind when causal, else half each way.

    Args:
        kernel_size: the taps of each convolution.
        levels: the number of convolutions.
    """

    keeps_gaps = True

    def __init__(self, d_model: int, kernel_size: int = 3, levels: int = 4) -> None:
        super().__init__()
        require_size("kernel_size", kernel_size)
        require_size("levels", levels)
        self.value_and_gate = Linear(d_model, 2 * d_model)
        self.taps = nn.Parameter(torch.randn(levels, d_model, kernel_size) * 0.5 / kernel_size**0.5)
        self.out = Linear(d_model, d_model)

    def forward(self, x: Tensor, rows: Rows = Rows()) -> Tensor:
        gated = partial(_gated_levels, rows=rows)
        kernel = (
            gated if rows.periodic else GatedConv(gated, rows.mask, trained_stride(rows.spacing), rows.causal)
        )
        return self.out(kernel(self.value_and_gate(x), self.taps))


def _gated_levels(both: Tensor, all_taps: Tensor, rows: Rows) -> Tensor:
    (value, gate), stride = both.chunk(2, -1), trained_stride(rows.spacing)
    for level, taps in enumerate(all_taps.unbind()):
        if rows.mask is not None:
            value = torch.where(rows.mask.unsqueeze(-1), value, 0)
        if rows.periodic:
            value = value + circular_conv(value, taps, stride << level)
        else:
            value = depthwise_conv(
                value, taps, None, causal=rows.causal, dilation=stride << level, residual=True
            )
    return value * F.silu(gate)
