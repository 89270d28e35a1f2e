"""The mean of the present cells on each line: wrong as soon as an absent cell is taken for a 0."""

from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from tdtrain.data import Batch, Planes, SyntheticTask

from ..arguments import checked
from .walk import walk


class Occupancy(SyntheticTask):
    """`x` is standard normal, and `y` its mean over the present cells of the line along `axis`.

    The other options are those of `tdtrain.data.SyntheticTask`.

    Args:
        axis: a name or an index.
    """

    @checked
    def __init__(
        self, axis: int | str = -1, occupancy: Annotated[float, Field(gt=0, le=1)] = 0.4, **options: Any
    ) -> None:
        self.axis = axis
        super().__init__(occupancy=occupancy, **options)

    def generate(self, present: Tensor, rng: torch.Generator) -> Batch:
        dim = 1 + self.lattice.axis_index(self.axis)
        x = torch.randn(present.shape, generator=rng, dtype=torch.float32)
        return _with_mean(
            x, torch.where(present, x, 0).sum(dim, keepdim=True), present.sum(dim, keepdim=True)
        )

    def generate_planes(self, planes: Planes) -> Batch:
        dim = 1 + self.lattice.axis_index(self.axis)
        if dim == planes.dim:
            length, masks = planes.mask.shape[dim], planes.mask
            x, total = walk(planes, planes.start, planes.stop).diff(dim=dim), walk(planes, length, length)
        else:
            x, masks = planes.normal("x"), planes.present
            # In double precision, the order of the sum does not show.
            total = torch.where(masks, x, 0).sum(dim, keepdim=True, dtype=torch.float64)
        count = np.sum(masks.numpy(), dim, keepdims=True)  # torch would widen the whole mask first
        return _with_mean(x.float().contiguous(), total.float(), torch.from_numpy(count))


def _with_mean(x: Tensor, total: Tensor, count: Tensor) -> Batch:
    return Batch(x.unsqueeze(-1), (total / count.clamp(min=1)).expand_as(x).unsqueeze(-1).contiguous())
