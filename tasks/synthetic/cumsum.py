"""The running sum along one axis: the simplest task that needs position."""

from typing import Any

import torch
from torch import Tensor

from tdtrain.data import Batch, SyntheticTask

from ..arguments import checked


class Cumsum(SyntheticTask):
    """`x` is standard normal, and `y` its running sum over the present cells along `axis`.

    The other options are those of `tdtrain.data.SyntheticTask`.

    Args:
        axis: a name or an index.
    """

    @checked
    def __init__(self, axis: int | str = -1, **options: Any) -> None:
        self.axis = axis
        super().__init__(**options)

    def generate(self, present: Tensor, rng: torch.Generator) -> Batch:
        x = torch.randn(present.shape, generator=rng, dtype=torch.float32)
        y = torch.where(present, x, 0).cumsum(1 + self.lattice.axis_index(self.axis))
        return Batch(x.unsqueeze(-1), y.unsqueeze(-1))
