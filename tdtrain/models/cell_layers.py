"""Convolutions on the cells themselves, which keep the fine detail that patches lose."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice
from tdtrain.models.patches import Patches
from tdtrain.ops import Linear
from tdtrain.ops.padding import wrapped

CONVOLUTIONS: dict[int, Any] = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


class CellConv(nn.Module):
    """Over each cell's nearest neighbours in space. An absent cell is read as 0."""

    valid: Tensor | None

    def __init__(self, lattice: Lattice, patches: Patches, d_input: int, d_output: int) -> None:
        super().__init__()
        if lattice.rank not in CONVOLUTIONS:
            raise UsageError(f"d_cell needs 1 to 3 axes besides time, and {lattice!r} has {lattice.rank}.")
        axes = zip(patches.trained_shape, patches.dilations, strict=True)
        self.reach = reach = [dilation if length > 1 else 0 for length, dilation in axes]
        self.rings = {axis: reach[axis] for axis in range(lattice.rank) if lattice.wraps[axis]}
        self.conv = CONVOLUTIONS[lattice.rank](
            d_input,
            d_output,
            [3 if cells else 1 for cells in reach],
            padding=[0 if axis in self.rings else cells for axis, cells in enumerate(reach)],
            dilation=patches.dilations,
        )
        valid = None if lattice.is_dense else lattice.mask.to(self.conv.weight.device)
        self.register_buffer("valid", valid, persistent=False)

    def forward(self, x: Tensor, present: Tensor | None) -> Tensor:
        return self.convolve(self.zeroed(x, present))

    def convolve(self, x: Tensor) -> Tensor:
        frames = x.flatten(0, x.ndim - self.conv.weight.ndim)
        for axis, reach in self.rings.items():
            frames = wrapped(frames, 1 + axis, reach, reach)
        return self.conv(frames.movedim(-1, 1)).movedim(1, -1).contiguous().view(*x.shape[:-1], -1)

    def zeroed(self, x: Tensor, present: Tensor | None) -> Tensor:
        for mask in (self.valid, present):
            x = x if mask is None else torch.where(mask.unsqueeze(-1), x, 0)
        return x


class Refinement(nn.Module):
    """`head` gives the tokens' features back to the cells, and `forward` joins them with the cells' own."""

    def __init__(self, lattice: Lattice, patches: Patches, d_model: int, d_cell: int) -> None:
        super().__init__()
        self.head = Linear(d_model, d_cell * patches.volume)
        self.join = CellConv(lattice, patches, d_cell, d_cell)

    def forward(self, from_tokens: Tensor, own: Tensor, present: Tensor | None) -> Tensor:
        return F.gelu(self.join(F.gelu(from_tokens + own), present))
