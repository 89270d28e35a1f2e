"""Associative recall on a lattice: find a key wherever it lies, and report its value."""

import random
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from tdtrain.data import Batch, Planes, SyntheticTask
from tdtrain.data.planes import chunks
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
        self._require_a_query()
        exists = present.flatten(1)  # (B, cells)
        order, choice = torch.rand(2, *exists.shape, generator=rng, dtype=torch.float64)
        rank = torch.where(exists, order, 2).argsort(1).argsort(1)  # the present cells, shuffled, come first
        pairs = (exists.sum(1, keepdim=True) - 1).clamp(1, self.n_pairs)
        is_query = rank >= pairs
        keys = torch.where(is_query, (choice * pairs).long(), rank)
        values = torch.randint(self.n_values, (len(exists), self.n_pairs), generator=rng).gather(1, keys)
        return self._batch(*(field.view(present.shape) for field in (keys, values, is_query)))

    def generate_planes(self, planes: Planes) -> Batch:
        self._require_a_query()
        cells, samples = planes.cells(), []
        for seed, mask, choice in zip(planes.seeds, planes.mask, planes.uniform("choice"), strict=True):
            rng, exists = random.Random(seed), mask.reshape(-1).numpy()
            count = int(np.count_nonzero(exists))
            pairs = min(max(count - 1, 1), self.n_pairs)
            holders, own_keys = _present_cells(exists, np.array(rng.sample(range(count), pairs))).sort()
            nearest = torch.searchsorted(holders, cells).clamp(max=pairs - 1)
            is_query = holders[nearest] != cells
            keys = torch.where(is_query, (choice.double() * pairs).long(), own_keys[nearest])
            samples.append((keys, torch.tensor(rng.choices(range(self.n_values), k=pairs))[keys], is_query))
        return self._batch(*map(torch.stack, zip(*samples, strict=True)))

    def _batch(self, keys: Tensor, values: Tensor, is_query: Tensor) -> Batch:
        shown = torch.where(is_query.unsqueeze(-1), 0, F.one_hot(values, self.n_values))
        x = torch.cat([F.one_hot(keys, self.n_pairs), shown], -1).float()
        return Batch(x, torch.where(is_query, values, -1))

    def _require_a_query(self) -> None:
        if self.n_pairs >= self.lattice.n_valid:
            raise UsageError(
                f"task.n_pairs={self.n_pairs} leaves no cell for a query on {self.lattice}. "
                "Lower it, or enlarge task.shape."
            )


def _present_cells(exists: np.ndarray, ranks: np.ndarray) -> Tensor:
    """The cells that have these ranks among the present ones, without listing them all."""
    cells = np.empty_like(ranks)
    for chunk in chunks(len(exists)):
        count = np.count_nonzero(exists[chunk])
        if (is_here := (ranks >= 0) & (ranks < count)).any():
            cells[is_here] = chunk.start + np.flatnonzero(exists[chunk])[ranks[is_here]]
        ranks = ranks - count
    return torch.from_numpy(cells)
