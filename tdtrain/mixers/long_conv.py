"""A gated convolution as long as the row. Its kernel coarsens with distance, as SGConv's does."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.lattice.limits import require_size
from tdtrain.mixers.base import Mixer, Rows
from tdtrain.mixers.encodings import shorter_way
from tdtrain.ops import Linear
from tdtrain.ops.gate import is_exporting
from tdtrain.ops.precision import full_precision, lowered, without_autocast

LONGEST_PRODUCT = 256  # up to this length, a matrix product is faster than the FFT
SPANS = 4  # knots on each side, in units of `taps`: the last lies e³ times as far away as the last tap


class LongConv(Mixer):
    """One kernel for each channel, which reaches every cell of a row and is circular on a periodic axis.

    Args:
        taps: the nearest cells on either side, which have a weight each. Farther out the kernel is
            interpolated between knots that lie ever farther apart, so the same weights serve rows of any
            length.
    """

    keeps_gaps = True

    def __init__(self, d_model: int, taps: int = 8) -> None:
        super().__init__()
        require_size("taps", taps)
        self.taps = taps
        self.value_and_gate = Linear(d_model, 2 * d_model)
        distance = torch.arange(-SPANS * taps, SPANS * taps + 1).abs()
        self.knots = nn.Parameter(torch.randn(d_model, len(distance)) * 0.5 / (1 + distance))
        self.out = Linear(d_model, d_model)

    def forward(self, x: Tensor, rows: Rows = Rows()) -> Tensor:
        n_rows, length, width = x.shape
        # Products with the transpose put the channels first, and later last again, without a copy.
        weight, bias = lowered(self.value_and_gate.weight), lowered(self.value_and_gate.bias)
        both = torch.addmm(bias.unsqueeze(1), weight, x.reshape(-1, width).T)
        value, gate = both.view(2, width, n_rows, length).unbind()
        if rows.mask is not None:
            value = torch.where(rows.mask, value, 0)
        as_product = not is_exporting() and length <= LONGEST_PRODUCT
        mixed = self._by_product(value, rows) if as_product else self._by_fft(value, rows)
        return self.out((mixed * F.silu(gate)).flatten(1).T).view(n_rows, length, width)

    def kernel(self, lags: Tensor, rows: Rows) -> Tensor:
        """`(D, lags)`: the weight of the cell that lies each lag behind the output."""
        knots, last = full_precision(self.knots), SPANS * self.taps
        distance = lags.abs().to(knots.dtype) * rows.spacing
        beyond = (distance / self.taps).clamp(min=1)
        place = (distance.clamp(max=self.taps) + self.taps * beyond.log()).clamp(max=last) * lags.sign()
        share = 1 - (place - torch.arange(-last, last + 1, device=lags.device).unsqueeze(1)).abs()
        # Far knots stand for many cells, which together weigh about as much as one near cell.
        weights = share.clamp(min=0) * (rows.spacing / beyond)
        with without_autocast(knots):
            return knots @ (weights * (lags >= 0) if rows.causal else weights)

    def _by_product(self, value: Tensor, rows: Rows) -> Tensor:
        length = value.shape[-1]
        lags = torch.arange(1 - length, length, device=value.device)
        kernel = self.kernel(shorter_way(lags, length) if rows.periodic else lags, rows)
        return value @ kernel.to(value.dtype).unfold(1, length, 1).flip(1)  # (D, inputs, outputs)

    def _by_fft(self, value: Tensor, rows: Rows) -> Tensor:
        length = value.shape[-1]
        size = length if rows.periodic else 2 * length  # 2L: no wrapping round
        kernel = self.kernel(shorter_way(torch.arange(size, device=value.device), size), rows)
        spectrum = torch.fft.rfft(full_precision(value), size) * torch.fft.rfft(kernel).unsqueeze(1)
        return torch.fft.irfft(spectrum, size)[..., :length].to(value.dtype)
