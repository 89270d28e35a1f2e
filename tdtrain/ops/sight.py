"""What a query sees of its line, as functions of the slots' numbers."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Sight(NamedTuple):
    causal: bool = False
    steps: Tensor | None = None
    """`(N,)`: with `causal`, slots see all of their own step. By default each slot is a step."""
    tables: tuple[Tensor, ...] = ()
    """For each axis, `(H, 2·reach + 1)`: what the key's offset from the query adds to a score."""
    coords: tuple[Tensor, ...] = ()
    """For each table, `(N,)`."""

    @property
    def needs_scores(self) -> bool:
        """Whether plain or causal attention cannot do it."""
        return self.steps is not None or len(self.tables) > 0

    def is_past(self, query: Tensor, key: Tensor) -> Tensor:
        return query >= key if self.steps is None else self.steps[query] >= self.steps[key]

    def offsets(self, query: Tensor, key: Tensor) -> list[Tensor]:
        return [coords[key] - coords[query] for coords in self.coords]


def column_of(offset: Tensor, table: Tensor) -> Tensor:
    """Offsets beyond the table's reach have the farthest."""
    reach = table.shape[1] // 2
    return offset.clamp(-reach, reach) + reach


def summed_biases(tables: Sequence[Tensor], offsets: Sequence[Tensor]) -> Tensor:
    """For all heads, which come first."""
    biases = [
        table.index_select(1, column_of(offset, table).flatten()).unflatten(1, offset.shape)
        for table, offset in zip(tables, offsets, strict=True)
    ]
    return sum(biases[1:], biases[0])
