"""S4D (Gu et al., 2022): a diagonal state space per channel, applied as an FFT convolution."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.errors import require_count
from tdtrain.mixers.base import Mixer, Rows, full_precision

DT_RANGE = (0.003, 0.3)  # lattice axes are short, so steps start larger than the paper's 0.001 to 0.1


class S4D(Mixer):
    """`d_state` real states per channel, as conjugate pairs. In space, half the channels run backward."""

    keeps_gaps = True

    def __init__(self, d_model: int, d_state: int = 32) -> None:
        super().__init__()
        require_count("d_state", d_state)
        modes = (d_state + 1) // 2
        self.log_dt = nn.Parameter(torch.empty(d_model).uniform_(*map(math.log, DT_RANGE)))
        self.log_decay = nn.Parameter(torch.full((d_model, modes), math.log(0.5)))  # S4D-Lin: A = -1/2 + iπn
        self.frequency = nn.Parameter(torch.pi * torch.arange(modes).repeat(d_model, 1))
        self.readout = nn.Parameter(torch.randn(2, d_model, modes) * 0.5**0.5)  # C, real and imaginary
        self.skip = nn.Parameter(torch.randn(d_model))
        self.out = nn.Linear(d_model, 2 * d_model)

    def state_space_parameters(self) -> Iterator[nn.Parameter]:
        return iter((self.log_dt, self.log_decay, self.frequency))

    def forward(self, x: Tensor, rows: Rows = Rows()) -> Tensor:
        length, width = x.shape[1:]
        with torch.autocast(x.device.type, enabled=False):
            kernel = F.pad(self.kernel(length, rows.spacing), (0, length))  # (D, 2L): no wrapping round
            if not rows.causal:
                kernel = torch.cat([kernel[: width // 2], kernel[width // 2 :].flip(1).roll(1, 1)])
            y = fft_conv(full_precision(x).transpose(1, 2), kernel).transpose(1, 2)
        return F.glu(self.out(F.gelu(torch.addcmul(y.to(x.dtype).contiguous(), x, self.skip))))

    def kernel(self, length: int, spacing: float = 1.0) -> Tensor:
        """The impulse response `(D, length)` under a zero-order hold: 2 Re Σ C (e^{ΔA} - 1)/A · e^{ΔAl}."""
        dt = full_precision(self.log_dt).exp().unsqueeze(1) * spacing
        a = -full_precision(self.log_decay).exp(), full_precision(self.frequency)

        def power(steps: Tensor) -> tuple[Tensor, Tensor]:
            size, angle = ((part * dt).unsqueeze(1) * steps.unsqueeze(1) for part in a)  # (D, steps, modes)
            size = size.clamp(min=-60).exp()  # any smaller makes denormal floats, which are slow
            return size * angle.cos(), size * angle.sin()

        step_re, step_im = (part.squeeze(1) for part in power(dt.new_ones(1)))
        norm = a[0].square() + a[1].square()
        hold = _times((step_re - 1, step_im), (a[0] / norm, -a[1] / norm))
        weight_re, weight_im = _times(hold, (self.readout[0], self.readout[1]))
        # With l = coarse + fine, a matrix product gives all L powers from 2√L exponentials.
        side = math.isqrt(length - 1) + 1
        fine = torch.arange(side, dtype=dt.dtype, device=dt.device)
        coarse_re, coarse_im = _times((weight_re.unsqueeze(1), weight_im.unsqueeze(1)), power(fine * side))
        response = torch.cat([coarse_re, -coarse_im], 2) @ torch.cat(power(fine), 2).transpose(1, 2)
        return 2 * response.flatten(1)[:, :length]


def fft_conv(signal: Tensor, kernel: Tensor) -> Tensor:
    """The first L outputs of the circular convolution of `(M, D, L)` with `(D, 2L)`."""
    size = kernel.shape[1]
    return torch.fft.irfft(torch.fft.rfft(signal, size) * torch.fft.rfft(kernel), size)[..., : size // 2]


def _times(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """A complex product on (real, imaginary) pairs, which `torch.compile` can fuse."""
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]
