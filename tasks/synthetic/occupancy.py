"""The mean of the present cells on each line: wrong as soon as an absent cell is taken for a 0."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from tdtrain.data import Batch, SyntheticTask

from ..arguments import checked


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
        mean = torch.where(present, x, 0).sum(dim, keepdim=True) / present.sum(dim, keepdim=True).clamp(min=1)
        return Batch(x.unsqueeze(-1), mean.expand_as(x).unsqueeze(-1).contiguous())
