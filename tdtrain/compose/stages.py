"""From one scale to the next coarser one, and back. Time is never merged."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from tdtrain.errors import UsageError, require_count
from tdtrain.lattice.limits import require_number
from tdtrain.lattice.packing import Packing
from tdtrain.ops import Linear


def scale_of_layers(stages: Sequence[int], comes_back: bool) -> list[int]:
    """Each layer's scale, where 0 is the finest. The way back up has as many layers as the way down."""
    if isinstance(stages, str) or not isinstance(stages, Sequence) or not stages:
        raise UsageError(f"stages is a list of the number of layers at each scale, not {stages!r}.")
    for n_layers in stages:
        require_count("each of stages", n_layers)
    require_number("n_layers", sum(stages))
    down = [scale for scale, n_layers in enumerate(stages) for _ in range(n_layers)]
    return down + down[: -stages[-1]][::-1] if comes_back else down


class Merge(nn.Module):
    """A coarse cell is a linear map of its cells side by side, as in Swin. An absent one counts as zeros."""

    def __init__(self, norm: nn.Module, d_model: int, factors: Sequence[int]) -> None:
        super().__init__()
        self.norm, self.factors = norm, tuple(factors)
        self.join = Linear(math.prod(factors) * d_model, d_model)

    def forward(self, h: Tensor, fine: Packing, coarse: Packing) -> Tensor:
        return self.join(fine.side_by_side(self.norm(h), coarse, self.factors)).to(h.dtype)


class Spread(nn.Module):
    """Each cell gets a linear map of its coarse cell, added to what it held on the way down."""

    def __init__(self, norm: nn.Module, d_model: int, factors: Sequence[int]) -> None:
        super().__init__()
        self.norm, self.factors = norm, tuple(factors)
        self.split = Linear(d_model, math.prod(factors) * d_model)

    def forward(self, h: Tensor, fine: Packing, skip: Tensor) -> Tensor:
        return skip + fine.taken_apart(self.split(self.norm(h)), self.factors)
