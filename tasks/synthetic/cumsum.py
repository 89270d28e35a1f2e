"""The running sum along one axis: the simplest task that needs position."""

from typing import Any

import torch
from torch import Tensor

from tdtrain.data import Batch, Planes, SyntheticTask

from ..arguments import checked
from .walk import walk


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
        return self._summed(torch.randn(present.shape, generator=rng, dtype=torch.float32), present)

    def generate_planes(self, planes: Planes) -> Batch:
        if planes.dim != 1 + self.lattice.axis_index(self.axis):
            return self._summed(planes.normal("x"), planes.present)
        sums = walk(planes, planes.start, planes.stop)
        x = sums.diff(dim=planes.dim)
        y = sums.narrow(planes.dim, 1, x.shape[planes.dim])
        x, y = (field.float().unsqueeze(-1).contiguous() for field in (x, y))
        return Batch(x, y)

    def _summed(self, x: Tensor, present: Tensor) -> Batch:
        y = torch.where(present, x, 0).cumsum(1 + self.lattice.axis_index(self.axis))
        return Batch(x.unsqueeze(-1), y.unsqueeze(-1))
