"""The U-Net (Ronneberger et al., 2015), with the padding and norms of nnU-Net (Isensee et al., 2021)."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.limits import require_number, require_size
from tdtrain.mixers.base import trained_stride
from tdtrain.models.rival import Rival, require_room
from tdtrain.ops.padding import wrapped

SHORTEST_AXIS = 4  # an axis is not halved below this length
GROUPS = 4
CONVOLUTIONS: dict[int, Any] = {2: (nn.Conv2d, nn.ConvTranspose2d), 3: (nn.Conv3d, nn.ConvTranspose3d)}
CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


class UNet(Rival):
    """Two convolutions at each resolution on the way down, and two on the way up.

    Axes may have any length, and convolutions wrap round the periodic ones.

    Args:
        d_model: the width of the first level.
        levels: the most resolutions, each half as fine as the last.
        growth: how many times wider each further level is.
        other_shape: what another size of lattice means, `larger` or `finer`. `auto` follows the task.
    """

    def __init__(
        self,
        lattice: Lattice,
        d_input: int,
        d_output: int,
        d_model: int = 16,
        levels: int = 4,
        growth: float = 2.0,
        *,
        pool: bool = False,
        trained_shape: Sequence[int] | None = None,
        other_shape: str = "larger",
        mask_channel: bool = True,
    ) -> None:
        super().__init__(lattice, d_input, d_output, d_model, pool, trained_shape, other_shape, mask_channel)
        require_size("levels", levels)
        require_number("growth", growth, least=1)
        # A line is run as an image one cell high, since 1-D convolutions have no channels-last form.
        shape, wraps = self.trained_shape, lattice.wraps
        if lattice.rank == 1:
            shape, wraps = (1, *shape), (False, *wraps)
        kernel, strides = tuple(3 if length > 1 else 1 for length in shape), _strides(shape, levels)
        widths = [round(d_model * growth**level) for level in range(len(strides) + 1)]
        require_room(2 * widths[-1] ** 2 * math.prod(kernel), "levels or d_model")

        def block(d_in: int, width: int, stride: Sequence[int] = (1,) * len(shape)) -> nn.Module:
            same = (1,) * len(shape)
            return nn.Sequential(
                ConvNormAct(d_in, width, kernel, stride, wraps),
                ConvNormAct(width, width, kernel, same, wraps),
            )

        steps = list(zip(widths, widths[1:], strides, strict=False))
        transposed = CONVOLUTIONS[len(shape)][1]
        self.embed = block(d_input + mask_channel, d_model)
        self.down = nn.ModuleList(block(fine, coarse, stride) for fine, coarse, stride in steps)
        self.up = nn.ModuleList(transposed(coarse, fine, stride, stride) for fine, coarse, stride in steps)
        self.merge = nn.ModuleList(block(2 * fine, fine) for fine, _, _ in steps)
        self.head = nn.Linear(d_model, d_output)

    def features(self, x: Tensor) -> Tensor:
        if self.other_shape == "larger" or x.shape[1:-1] == self.trained_shape:
            return self._down_and_up(x)
        # A grid that is k times finer is k interleaved ones along that axis, each with the trained spacing.
        sizes = zip(self.trained_shape, x.shape[1:-1], strict=True)
        strides = [trained_stride(trained / length) for trained, length in sizes]
        h = x.new_empty(*x.shape[:-1], self.head.in_features)
        for starts in itertools.product(*map(range, strides)):
            cells = (slice(None), *(slice(i, None, k) for i, k in zip(starts, strides, strict=True)))
            h[cells] = self._down_and_up(x[cells])
        return h

    def _down_and_up(self, x: Tensor) -> Tensor:
        h = self.embed((x.unsqueeze(1) if self.lattice.rank == 1 else x).movedim(-1, 1))
        skips = []
        for down in self.down:
            skips.append(h)
            h = down(h)
        for skip, up, merge in reversed(list(zip(skips, self.up, self.merge, strict=True))):
            h = merge(torch.cat([skip, up(h)[(..., *map(slice, skip.shape[2:]))]], 1))
        return h.movedim(1, -1).reshape(*x.shape[:-1], -1)


class ConvNormAct(nn.Module):
    def __init__(
        self, d_in: int, width: int, kernel: Sequence[int], stride: Sequence[int], wraps: Sequence[bool]
    ) -> None:
        super().__init__()
        self.rings = [2 + axis for axis, ring in enumerate(wraps) if ring and kernel[axis] > 1]
        padding = [0 if ring else size // 2 for size, ring in zip(kernel, wraps, strict=True)]
        self.conv = CONVOLUTIONS[len(kernel)][0](d_in, width, tuple(kernel), tuple(stride), tuple(padding))
        self.norm = nn.GroupNorm(math.gcd(width, GROUPS), width)

    def forward(self, h: Tensor) -> Tensor:
        for dim in self.rings:
            h = wrapped(h.movedim(1, -1), dim - 1, 1, 1).movedim(-1, 1)
        return F.gelu(self.norm(self.conv(h).contiguous(memory_format=CHANNELS_LAST[h.ndim - 2])))


def _strides(shape: Sequence[int], levels: int) -> list[tuple[int, ...]]:
    """From each level to the next, until no axis is long enough to halve."""
    strides: list[tuple[int, ...]] = []
    # A tiny lattice is halved too, since the two convolutions of one level do not reach across it.
    shortest = SHORTEST_AXIS if max(shape) >= 2 * SHORTEST_AXIS else 2
    while len(strides) < levels - 1 and max(shape) >= 2 * shortest:
        strides.append(tuple(2 if length >= 2 * shortest else 1 for length in shape))
        shape = [-(-length // stride) for length, stride in zip(shape, strides[-1], strict=True)]
    return strides
