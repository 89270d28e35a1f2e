"""Depthwise convolution along rows."""

from torch import Tensor
from torch.nn import functional as F

from tdtrain.lattice.padding import wrapped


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
    own, between = divmod(behind, dilation)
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


def circular_conv(x: Tensor, weight: Tensor, dilation: int) -> Tensor:
    """The two-way `depthwise_conv` of rows that are rings."""
    length, reach = x.shape[1], (weight.shape[1] - 1) * dilation
    behind, step = reach - reach // 2, dilation % length or length  # whole turns change nothing
    longer = wrapped(x.roll(behind, 1), 1, 0, (weight.shape[1] - 1) * step)
    return depthwise_conv(longer, weight, None, causal=True, dilation=step)[:, -length:]
