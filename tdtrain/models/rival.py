"""What the FNO and the U-Net share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tdtrain.errors import UsageError, require_count
from tdtrain.lattice.geometry import Lattice, checked_trained_shape
from tdtrain.lattice.limits import require_size
from tdtrain.lattice.packing import check_input
from tdtrain.lattice.transfer import send

MAX_WEIGHTS = 2**33


class Rival(nn.Module):
    """A standard model to compare with: `(B, *shape, d_input)` to `(B, *shape, d_output)`, on any grid.

    Absent cells are given to it as zeros, and their outputs are 0. With `pool`, it gives one output for each
    sample, from the mean over present cells.
    """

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
        self.lattice, self.d_input, self.pool = lattice, d_input, pool
        self.trained_shape = checked_trained_shape(lattice, trained_shape)
        valid = None if lattice.is_dense else lattice.mask.to(torch.get_default_device())
        self.register_buffer("valid", valid, persistent=False)

    def forward(self, x: Tensor, present: Tensor | None = None) -> Tensor:
        any_grid = self.valid is None and x.ndim == self.lattice.rank + 2
        check_input(
            self.lattice.resized(x.shape[1:-1]) if any_grid else self.lattice, x, present, self.d_input
        )
        exists = None if present is None else send(present, x.device)
        if self.valid is not None:
            exists = self.valid.expand(x.shape[:-1]) if exists is None else exists & self.valid
        if exists is None:
            h = self.features(x)
            return self.head(h.flatten(1, -2).mean(1) if self.pool else h)
        exists = exists.unsqueeze(-1)
        h = self.features(torch.where(exists, x, 0))
        if not self.pool:
            return torch.where(exists, self.head(h), 0)
        total, count = (each.flatten(1, -2).sum(1) for each in (torch.where(exists, h, 0), exists))
        return self.head(total / count.clamp(min=1))

    def features(self, x: Tensor) -> Tensor:
        """What the head reads at each cell, channels last."""
        raise NotImplementedError


def require_room(weights: float, advice: str) -> None:
    if weights > MAX_WEIGHTS:
        raise UsageError(f"The model would have over {MAX_WEIGHTS:,} weights. Lower {advice}.")
