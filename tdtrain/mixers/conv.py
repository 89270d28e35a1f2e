"""A gated stack of dilated convolutions, after WaveNet (van den Oord et al., 2016)."""

import torch
from torch import Tensor, nn

from tdtrain.lattice.limits import require_size
from tdtrain.mixers.base import Mixer, Rows, trained_stride
from tdtrain.ops import Linear, gated_conv, sparse_gated_conv


class Conv(Mixer):
    """`levels` depthwise convolutions with dilations 1, 2, 4…

    They reach `(kernel_size - 1) · (2**levels - 1)` cells: all behind when causal, else half each way.

    Args:
        kernel_size: the taps of each convolution.
        levels: the number of convolutions.
    """

    keeps_gaps = takes_ragged = True

    def __init__(self, d_model: int, kernel_size: int = 3, levels: int = 4) -> None:
        super().__init__()
        require_size("kernel_size", kernel_size)
        require_size("levels", levels)
        self.value_and_gate = Linear(d_model, 2 * d_model)
        self.taps = nn.Parameter(torch.randn(levels, d_model, kernel_size) * 0.5 / kernel_size**0.5)
        self.out = Linear(d_model, d_model)

    def forward(self, x: Tensor, rows: Rows = Rows()) -> Tensor:
        both, stride = self.value_and_gate(x), trained_stride(rows.spacing)
        if rows.ragged is not None:
            assert rows.coords is not None
            facts = rows.ragged, rows.coords[0, :, 0], stride, rows.causal, rows.periodic
            return self.out(sparse_gated_conv(both[0], self.taps, *facts).unsqueeze(0))
        return self.out(gated_conv(both, self.taps, rows.mask, stride, rows.causal, rows.periodic))
