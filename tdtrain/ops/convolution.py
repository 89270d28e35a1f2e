"""Depthwise convolutions along rows, alone and as a gated stack."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.ops.kernel import Gradients, Kernel
from tdtrain.ops.library import call
from tdtrain.ops.padding import wrapped
from tdtrain.ops.ragged import Ragged
from tdtrain.ops.routes import Operation
from tdtrain.ops.trial import Sample, leaf, sample


def depthwise_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, causal: bool, dilation: int = 1, residual: bool = False
) -> Tensor:
    """Convolve each channel of `(M, L, D)` with its row of `weight`, `(D, taps)`, keeping the length.

    A row is folded into a channels-last image, `dilation` cells wide, and the taps run down it.
    oneDNN is several times slower with a dilation, or with more than three taps across.
    """
    length, taps = x.shape[1], weight.shape[1]
    reach = (taps - 1) * dilation
    behind = reach if causal else reach - reach // 2
    own, between = behind // dilation, behind % dilation  # a compiler has no divmod
    if residual and not between:  # one tap lies on the cell itself
        weight, residual = weight + F.pad(weight.new_ones(1), (own, taps - 1 - own)), False
    even = own if 2 * own == taps - 1 and not between else 0  # padding that the convolution does itself
    spare = -length % dilation
    margins = (behind - even * dilation, reach - behind - even * dilation + spare)
    image = (F.pad(x, (0, 0, *margins)) if any(margins) else x).unflatten(1, (-1, dilation))
    out = F.conv2d(image.permute(0, 3, 1, 2), weight[:, None, :, None], bias, 1, (even, 0), 1, len(weight))
    out = out.permute(0, 2, 3, 1).flatten(1, 2)
    out = out[:, :length] if spare else out
    return x + out if residual else out


def ragged_conv(x: Tensor, weight: Tensor, bias: Tensor, ragged: Ragged) -> Tensor:
    """The causal `depthwise_conv` of lines that lie end to end, `(N, D)`. The input must be finite."""
    taps, place = weight.shape[1], ragged.place().unsqueeze(1)
    longer, weight = F.pad(x, (0, 0, taps - 1, 0)), weight.to(x.dtype)
    y = torch.addcmul(bias.to(x.dtype), x, weight[:, -1])
    for lag in range(1, taps):
        earlier = longer.narrow(0, taps - 1 - lag, x.shape[0])
        y = torch.addcmul(y, earlier * (place >= lag), weight[:, -1 - lag])
    return y


def sparse_gated_conv(
    both: Tensor, taps: Tensor, ragged: Ragged, places: Tensor, stride: int, causal: bool, periodic: bool
) -> Tensor:
    """`gated_conv` on the present cells alone, `(N, 2·D)`. `places` count the gaps in their lines too."""
    (value, gate), n_taps = both.chunk(2, -1), taps.shape[2]
    firsts = ragged.line.long() * ragged.most
    keys = firsts + places
    for level, weight in enumerate(taps.to(value.dtype).unbind()):
        reach = (n_taps - 1) * (dilation := stride << level)
        offsets = torch.arange(n_taps, device=both.device) * dilation - (
            reach if causal else reach - reach // 2
        )
        wanted = places.unsqueeze(1) + offsets
        inside = wanted % ragged.most
        sought = firsts.unsqueeze(1) + inside
        slots = torch.searchsorted(keys, sought).clamp(max=keys.shape[0] - 1)
        is_present = (keys[slots] == sought) & ((wanted == inside) | periodic)
        value = value + (torch.where(is_present.unsqueeze(-1), value[slots], 0) * weight.T).sum(1)
    return value * F.silu(gate)


def _circular_conv(x: Tensor, weight: Tensor, dilation: int) -> Tensor:
    """The two-way `depthwise_conv` of rows that are rings."""
    length, reach = x.shape[1], (weight.shape[1] - 1) * dilation
    behind, step = reach - reach // 2, dilation % length or length  # whole turns change nothing
    longer = wrapped(x.roll(behind, 1), 1, 0, (weight.shape[1] - 1) * step)
    return depthwise_conv(longer, weight, None, causal=True, dilation=step)[:, -length:]


@Operation
def gated_conv(
    both: Tensor, taps: Tensor, mask: Tensor | None, stride: int, causal: bool, periodic: bool
) -> Tensor:
    """Residual convolutions of the values, with dilations `stride`, twice that and so on, times the gates.

    `both` holds the values and gates side by side, `(M, L, 2·D)`, and `taps` is `(levels, D, kernel_size)`.
    """
    value, gate = both.chunk(2, -1)
    for level, weight in enumerate(taps.unbind()):
        if mask is not None:
            value = torch.where(mask.unsqueeze(-1), value, 0)
        if periodic:
            value = value + _circular_conv(value, weight, stride << level)
        else:
            value = depthwise_conv(
                value, weight, None, causal=causal, dilation=stride << level, residual=True
            )
    return value * F.silu(gate)


@gated_conv.checked_on
def _samples(dtype: torch.dtype, width: int) -> Iterator[Sample]:
    for mask, causal in ((None, True), (torch.rand(2, 11) < 0.7, False)):
        yield sample(
            leaf(2, 11, 2 * width, dtype=dtype), leaf(2, width, 3, dtype=dtype), mask, 1, causal, False
        )


@gated_conv.route("cpu", torch.float32, name="c++")
def _kernel(
    both: Tensor, taps: Tensor, mask: Tensor | None, stride: int, causal: bool, periodic: bool
) -> Tensor | None:
    return None if periodic else _GatedConv(mask, stride, causal).attempt(both, taps)


@dataclass
class _GatedConv(Kernel):
    mask: Tensor | None
    stride: int
    causal: bool

    def fits(self, *tensors: Any) -> bool:
        (both, taps), mask = tensors, self.mask
        mask_fits = mask is None or (
            mask.is_cpu and mask.dtype == torch.bool and mask.shape == both.shape[:2]
        )
        reach = self.stride * taps.shape[2] << len(taps)
        return mask_fits and both.shape[2:] == (2 * taps.shape[1],) and reach < 2**62

    def twin(self, *tensors: Any) -> Tensor:
        both, taps = tensors
        return gated_conv.twin(both, taps, self.mask, self.stride, self.causal, periodic=False)

    def forward(self, *tensors: Any) -> Sequence[Tensor]:
        both, taps = tensors
        y = both.new_empty((*both.shape[:2], taps.shape[1]))
        call("gated_conv", *self._arguments(both, taps), y)
        return (y,)

    def backward(self, grad: Tensor, wanted: Sequence[bool], *inputs: Any) -> Gradients:
        both, taps = inputs
        of_both, of_taps = torch.empty_like(both), taps.new_empty(taps.mT.shape)
        call("gated_conv_backward", *self._arguments(both, taps), grad, of_both, of_taps)
        return of_both, of_taps.mT

    def _arguments(self, both: Tensor, taps: Tensor) -> tuple[Any, ...]:
        (levels, width, n_taps), mask = taps.shape, None if self.mask is None else self.mask.contiguous()
        sizes = *both.shape[:2], width, levels, n_taps
        return *sizes, self.stride, bool(self.causal), both, taps.mT.contiguous(), mask
