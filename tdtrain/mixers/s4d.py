"""S4D (Gu et al., 2022): a diagonal state space per channel, applied as an FFT convolution."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.lattice.limits import require_size
from tdtrain.mixers.base import Mixer, Rows
from tdtrain.ops import Linear
from tdtrain.ops.precision import full_precision

DT_RANGE = (0.003, 0.3)  # lattice axes are short, so steps start larger than the paper's 0.001 to 0.1
MIN_LOG_SIZE = -60.0  # any smaller makes denormal floats, which are slow


class S4D(Mixer):
    """A diagonal state space (Gu et al., 2022). In space, half the channels run backward.

    Args:
        d_state: real states for each channel. They come in conjugate pairs, so an odd number is rounded up.
    """

    keeps_gaps = True

    def __init__(self, d_model: int, d_state: int = 32) -> None:
        super().__init__()
        require_size("d_state", d_state)
        modes = (d_state + 1) // 2
        self.log_dt = nn.Parameter(torch.empty(d_model).uniform_(*map(math.log, DT_RANGE)))
        self.log_decay = nn.Parameter(torch.full((d_model, modes), math.log(0.5)))  # S4D-Lin: A = -1/2 + iπn
        self.frequency = nn.Parameter(torch.pi * torch.arange(modes).repeat(d_model, 1))
        self.readout = nn.Parameter(torch.randn(2, d_model, modes) * 0.5**0.5)  # C, real and imaginary
        self.skip = nn.Parameter(torch.randn(d_model))
        self.out = Linear(d_model, 2 * d_model)

    def state_space_parameters(self) -> Iterator[nn.Parameter]:
        return iter((self.log_dt, self.log_decay, self.frequency))

    def forward(self, x: Tensor, rows: Rows = Rows()) -> Tensor:
        length, half = x.shape[1], x.shape[2] // 2
        size = length if rows.periodic else 2 * length  # 2L: no wrapping round
        spectrum = torch.fft.rfft(self.kernel(length, rows.spacing), size)
        if not rows.causal:  # the conjugate is the spectrum of the kernel reversed
            forward, backward = spectrum.tensor_split([half])
            spectrum = torch.cat([forward, backward.conj()])
        y = torch.fft.irfft(torch.fft.rfft(full_precision(x).mT, size) * spectrum, size)[..., :length]
        return F.glu(self.out(F.gelu(torch.addcmul(y.mT.to(x.dtype).contiguous(), x, self.skip))))

    def kernel(self, length: int, spacing: float = 1.0) -> Tensor:
        """The impulse response `(D, length)` under a zero-order hold: 2 Re Σ C (e^{ΔA} - 1)/A · e^{ΔAl}."""
        dt = full_precision(self.log_dt).exp().unsqueeze(1)
        dt = dt if spacing == 1 else dt * spacing
        a_re, a_im = -full_precision(self.log_decay).exp(), full_precision(self.frequency)  # (D, modes)
        a, c = torch.complex(a_re, a_im), torch.complex(*full_precision(self.readout).unbind())
        weight = 2 * c * (a * dt).expm1() / a
        # With l = coarse + fine, a matrix product gives all L powers from 2√L exponentials.
        side = math.isqrt(length - 1) + 1
        steps = torch.arange(side, dtype=dt.dtype, device=dt.device)
        times = torch.stack([steps * side, steps])[:, None, :, None] * dt.unsqueeze(1)  # (2, D, side, 1)
        size, angle = F.hardtanh(times * a_re.unsqueeze(1), MIN_LOG_SIZE, 1).exp(), times * a_im.unsqueeze(1)
        coarse, fine = torch.complex(size * angle.cos(), size * angle.sin()).unbind()  # (D, side, modes)
        return ((weight.unsqueeze(1) * coarse) @ fine.mT).real.flatten(1)[:, :length]
