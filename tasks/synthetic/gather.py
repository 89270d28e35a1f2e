"""Each cell is told which cell of its line to copy: routing that depends on the content."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from tdtrain.data import Batch, Planes, SyntheticTask

from ..arguments import checked


class Gather(SyntheticTask):
    """`x` is a value and the one-hot place of the source. A cell whose source is absent is not scored.

    The other options are those of `tdtrain.data.SyntheticTask`.

    Args:
        axis: a name or an index.
        permutation: `shared` shuffles all lines of a sample alike, which one matrix per axis can do;
            `per_line` does not.
    """

    @checked
    def __init__(
        self,
        axis: int | str = -1,
        permutation: Literal["per_line", "shared"] = "per_line",
        shape: Sequence[PositiveInt] = (6, 6),
        **options: Any,
    ) -> None:
        self.axis, self.permutation = axis, permutation
        super().__init__(shape=shape, **options)

    def values_per_cell(self) -> int:
        return 1 + self.lattice.shape[self.lattice.axis_index(self.axis)]

    def generate(self, present: Tensor, rng: torch.Generator) -> Batch:
        dim = 1 + self.lattice.axis_index(self.axis)
        values = torch.randn(present.shape, generator=rng, dtype=torch.float32)
        varying = range(present.ndim) if self.permutation == "per_line" else (0, dim)
        shape = [size if axis in varying else 1 for axis, size in enumerate(present.shape)]
        source = torch.rand(shape, generator=rng, dtype=torch.float32).argsort(dim).expand_as(present)
        return _batch(values, source, torch.where(present, values, torch.nan), dim)

    def generate_planes(self, planes: Planes) -> Batch:
        axis = self.lattice.axis_index(self.axis)
        lines = planes.widened(self.lattice.shape[axis] if 1 + axis == planes.dim else 0)
        at, values = lines.coordinates(), lines.normal("values")
        if self.permutation == "shared":
            at = [own if i == axis else own.new_zeros([1] * own.ndim) for i, own in enumerate(at)]
        source = lines.uniform("order", at).argsort(dim=1 + axis, stable=True).expand_as(values)
        offered = torch.where(lines.present, values, torch.nan)
        return _batch(planes.within(lines, values), planes.within(lines, source), offered, 1 + axis)


def _batch(values: Tensor, source: Tensor, offered: Tensor, dim: int) -> Batch:
    """`offered` has the values of whole lines, with NaN where absent."""
    x = torch.cat([values.unsqueeze(-1), F.one_hot(source, offered.shape[dim])], -1)
    return Batch(x, offered.gather(dim, source).unsqueeze(-1))
