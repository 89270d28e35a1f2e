"""Each cell is told which cell of its line to copy: routing that depends on the content."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from tdtrain.data import Batch, SyntheticTask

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
        x = torch.cat([values.unsqueeze(-1), F.one_hot(source, present.shape[dim])], -1)
        return Batch(x, torch.where(present, values, torch.nan).gather(dim, source).unsqueeze(-1))
