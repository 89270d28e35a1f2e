"""The Fourier neural operator (Li et al., 2021)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.limits import require_number, require_size
from tdtrain.models.rival import Rival, require_room
from tdtrain.ops import Linear
from tdtrain.ops.padding import zero_padded
from tdtrain.ops.precision import full_precision, without_autocast

PADDING = 1 / 8  # of an axis that is not periodic, to keep its two ends apart


class FNO(Rival):
    """Layers that each add a convolution in Fourier space to a pointwise map, and then apply an MLP.

    The model is told each cell's coordinates.

    Args:
        d_model, n_layers: the channels and the depth.
        modes: the most frequencies that are kept along each axis, of both signs together.
        mlp_ratio: the MLP's width over `d_model`. 0 gives the paper's layers, which have none.
        other_shape: `auto` follows the task. An FNO runs on a `finer` lattice, and refuses a `larger` one.
    """

    def __init__(
        self,
        lattice: Lattice,
        d_input: int,
        d_output: int,
        d_model: int = 32,
        n_layers: int = 4,
        modes: int = 16,
        mlp_ratio: float = 0.5,
        *,
        pool: bool = False,
        trained_shape: Sequence[int] | None = None,
        other_shape: str = "finer",
        mask_channel: bool = True,
    ) -> None:
        super().__init__(lattice, d_input, d_output, d_model, pool, trained_shape, other_shape, mask_channel)
        self._require_same_domain(lattice.shape)
        require_size("n_layers", n_layers)
        require_size("modes", modes)
        require_number("mlp_ratio", mlp_ratio)
        kept = [min(modes, length) for length in self.trained_shape]
        require_room(n_layers * d_model**2 * math.prod(kept), "modes or d_model")
        self.embed = _mlp(d_input + mask_channel + lattice.rank + len(lattice.periodic), 2 * d_model, d_model)
        self.layers = nn.ModuleList(FourierLayer(d_model, kept, mlp_ratio) for _ in range(n_layers))
        self.project = Linear(d_model, 2 * d_model)
        self.head = Linear(2 * d_model, d_output)

    def features(self, x: Tensor) -> Tensor:
        shape = x.shape[1:-1]
        self._require_same_domain(shape)
        h = self.embed(torch.cat([x, *self._coordinates(x)], -1))
        for axis, wraps in enumerate(self.lattice.wraps):
            h = h if wraps else zero_padded(h, 1 + axis, 0, round(PADDING * shape[axis]))
        for layer in self.layers:
            h = layer(h)
        return F.gelu(self.project(h[(slice(None), *map(slice, shape))]))

    def _require_same_domain(self, shape: Sequence[int]) -> None:
        if self.other_shape == "larger" and tuple(shape) != self.trained_shape:
            raise UsageError(
                f"An FNO's weights are waves across a whole domain of {self.trained_shape} cells, so it "
                f"cannot run on one of {tuple(shape)}. model.other_shape=finer stretches them to fit."
            )

    def _coordinates(self, x: Tensor) -> list[Tensor]:
        """From -1 to 1 along an axis, or a point on a circle if it is periodic."""
        channels = []
        for axis, wraps in enumerate(self.lattice.wraps):
            length = x.shape[1 + axis]
            place = ((2 * torch.arange(length, device=x.device) + 1) / length - 1).unsqueeze(1)
            place = torch.cat([(math.pi * place).cos(), (math.pi * place).sin()], 1) if wraps else place
            along = place.to(x.dtype).view(length, *[1] * (x.ndim - 3 - axis), -1)
            channels.append(along.expand(*x.shape[:-1], -1))
        return channels


class FourierLayer(nn.Module):
    def __init__(self, d_model: int, modes: Sequence[int], mlp_ratio: float) -> None:
        super().__init__()
        self.spectral, self.pointwise = SpectralConv(d_model, modes), Linear(d_model, d_model)
        self.mlp = _mlp(d_model, max(round(mlp_ratio * d_model), 1), d_model) if mlp_ratio else None

    def forward(self, h: Tensor) -> Tensor:
        mixed = F.gelu(self.pointwise(h) + self.spectral(h))
        return mixed if self.mlp is None else h + self.mlp(mixed)


class SpectralConv(nn.Module):
    """A complex matrix across the channels for each low frequency. Higher frequencies are dropped.

    `spectrum` is `(*frequencies, in, out, 2)`, from the most negative frequency up. The input is real, so the
    last axis has no negative ones.
    """

    def __init__(self, d_model: int, modes: Sequence[int]) -> None:
        super().__init__()
        frequencies = (*modes[:-1], modes[-1] // 2 + 1)
        self.spectrum = nn.Parameter(torch.randn(*frequencies, d_model, d_model, 2) / (2 * d_model) ** 0.5)

    def forward(self, h: Tensor) -> Tensor:
        shape, weight = h.shape[1:-1], torch.view_as_complex(full_precision(self.spectrum))
        *full, last = range(2, 2 + len(shape))
        # One axis at a time, so that no transform is spent on frequencies that are dropped.
        with without_autocast(h):
            z = torch.fft.rfft(full_precision(h).movedim(-1, 1))[..., : weight.shape[last - 2]]
            weight = weight.narrow(last - 2, 0, z.shape[-1])
            for dim in full:
                length, stored = shape[dim - 2], weight.shape[dim - 2]
                kept = min(stored, length)  # a coarser grid has fewer
                weight = weight.narrow(dim - 2, stored // 2 - kept // 2, kept)
                z = torch.fft.fft(z, dim=dim).roll(kept // 2, dim).narrow(dim, 0, kept)
            z = (z.movedim((0, 1), (-2, -1)).contiguous() @ weight).movedim((-2, -1), (0, 1))
            for dim in full:
                kept = z.shape[dim]
                z = torch.fft.ifft(
                    zero_padded(z, dim, 0, shape[dim - 2] - kept).roll(-(kept // 2), dim), dim=dim
                )
            return torch.fft.irfft(_hermitian(z, shape[-1]), shape[-1]).movedim(1, -1).to(h.dtype)


def _hermitian(z: Tensor, length: int) -> Tensor:
    """Real at frequency 0 and at Nyquist's. A CPU ignores a phase there, but cuFFT's result is undefined."""
    has_phase = 2 * torch.arange(z.shape[-1], device=z.device) % length != 0
    return torch.complex(z.real, z.imag * has_phase)


def _mlp(d_input: int, hidden: int, d_output: int) -> nn.Module:
    return nn.Sequential(Linear(d_input, hidden), nn.GELU(), Linear(hidden, d_output))
