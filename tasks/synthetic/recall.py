"""Associative recall on a lattice: find a key wherever it lies, and report its value."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from tdtrain.data import Batch, SyntheticTask
from tdtrain.errors import UsageError

from ..arguments import checked


class Recall(SyntheticTask):
    """Some random cells hold a key and its value; each of the others asks for one of those keys.

    `x` is the one-hot key, then the one-hot value, which is all 0 at a query. Only queries are scored.
    The other options are those of `tdtrain.data.SyntheticTask`.

    Args:
        n_pairs: the cells that hold a key. A sample with too few present cells has fewer, so that one is left
            to ask.
        n_values: the number of values, which are the classes.
    """

    @checked
    def __init__(
        self,
        n_pairs: PositiveInt = 8,
        n_values: Annotated[int, Field(ge=2)] = 8,
        shape: Sequence[PositiveInt] = (6, 6),
        **options: Any,
    ) -> None:
        self.n_pairs, self.n_values = n_pairs, n_values
        self.n_classes = n_values
        super().__init__(shape=shape, **options)

    def values_per_cell(self) -> int:
        return self.n_pairs + self.n_values

    def generate(self, present: Tensor, rng: torch.Generator) -> Batch:
        if self.n_pairs >= self.lattice.n_valid:
            raise UsageError(
                f"task.n_pairs={self.n_pairs} leaves no cell for a query on {self.lattice}. "
                "Lower it, or enlarge task.shape."
            )
        exists = present.flatten(1)  # (B, cells)
        order, choice = torch.rand(2, *exists.shape, generator=rng, dtype=torch.float64)
        rank = torch.where(exists, order, 2).argsort(1).argsort(1)  # the present cells, shuffled, come first
        pairs = (exists.sum(1, keepdim=True) - 1).clamp(1, self.n_pairs)
        is_query = rank >= pairs
        keys = torch.where(is_query, (choice * pairs).long(), rank)
        values = torch.randint(self.n_values, (len(exists), self.n_pairs), generator=rng).gather(1, keys)
        shown = torch.where(is_query.unsqueeze(-1), 0, F.one_hot(values, self.n_values))
        x = torch.cat([F.one_hot(keys, self.n_pairs), shown], -1).float()
        return Batch(x.view(*present.shape, -1), torch.where(is_query, values, -1).view(present.shape))
