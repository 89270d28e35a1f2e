"""What the FNO and the U-Net share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.errors import UsageError, require_choice, require_count
from tdtrain.lattice.geometry import OTHER_SHAPES, Lattice, checked_trained_shape
from tdtrain.lattice.limits import require_flags, require_size
from tdtrain.lattice.packing import check_input
from tdtrain.lattice.transfer import send

MAX_WEIGHTS = 2**33


class Rival(nn.Module):
    """A standard model to compare with: `(B, *shape, d_input)` to `(B, *shape, d_output)`, on any grid.

    Absent cells are given to it as zeros, and their outputs are 0. With `mask_channel`, a further input is 1
    at those cells, so that it can tell them from a value. With `pool`, it gives one output for each sample,
    from the mean over present cells. `trained_shape` and `other_shape` are as in `LatticeModel`.
    """

    embed: nn.Module
    head: nn.Linear
    valid: Tensor | None

    def __init__(
        self,
        lattice: Lattice,
        d_input: int,
        d_output: int,
        d_model: int,
        pool: bool,
        trained_shape: Sequence[int] | None,
        other_shape: str,
        mask_channel: bool,
    ) -> None:
        super().__init__()
        if lattice.time or not 1 <= lattice.rank <= 3:
            raise UsageError(
                f"{type(self).__name__} takes 1 to 3 axes and no causal time, and this lattice is {lattice}. "
                "Use model=axial. For a simulation, task=trajectories gives the past frames as channels."
            )
        require_count("d_input", d_input)
        require_count("d_output", d_output)
        require_size("d_model", d_model)
        require_flags(pool=pool, mask_channel=mask_channel)
        require_choice("other_shape", other_shape, OTHER_SHAPES)
        self.lattice, self.d_input, self.pool, self.mask_channel = lattice, d_input, pool, mask_channel
        self.trained_shape, self.other_shape = checked_trained_shape(lattice, trained_shape), other_shape
        valid = None if lattice.is_dense else lattice.mask.to(torch.get_default_device())
        self.register_buffer("valid", valid, persistent=False)
        self.register_load_state_dict_pre_hook(Rival.add_mask_channel)

    def forward(self, x: Tensor, present: Tensor | None = None) -> Tensor:
        any_grid = self.valid is None and x.ndim == self.lattice.rank + 2
        check_input(
            self.lattice.resized(x.shape[1:-1]) if any_grid else self.lattice, x, present, self.d_input
        )
        exists = None if present is None else send(present, x.device)
        if self.valid is not None:
            exists = self.valid.expand(x.shape[:-1]) if exists is None else exists & self.valid
        if exists is None:
            h = self.features(F.pad(x, (0, 1)) if self.mask_channel else x)
            return self.head(h.flatten(1, -2).mean(1) if self.pool else h)
        exists = exists.unsqueeze(-1)
        x = torch.where(exists, x, 0)
        h = self.features(torch.cat([x, (~exists).to(x.dtype)], -1) if self.mask_channel else x)
        if not self.pool:
            return torch.where(exists, self.head(h), 0)
        total, count = (cells.flatten(1, -2).sum(1) for cells in (torch.where(exists, h, 0), exists))
        return self.head(total / count.clamp(min=1))

    def features(self, x: Tensor) -> Tensor:
        """What the head reads at each cell, channels last."""
        raise NotImplementedError

    def add_mask_channel(self, weights: dict[str, Tensor], prefix: str = "", *_: Any) -> None:
        """To `weights` that were trained without one. It gets a weight of 0, so they predict as they did."""
        name, own = next(self.embed.named_parameters(f"{prefix}embed"))
        if self.mask_channel and name in weights and weights[name].shape[1] == own.shape[1] - 1:
            inputs, rest = weights[name].tensor_split([self.d_input], 1)
            weights[name] = torch.cat([inputs, torch.zeros_like(inputs[:, :1]), rest], 1)


def require_room(weights: float, advice: str) -> None:
    if weights > MAX_WEIGHTS:
        raise UsageError(f"The model would have over {MAX_WEIGHTS:,} weights. Lower {advice}.")
