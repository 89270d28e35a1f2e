"""The part of each sample that one process holds, when several share a lattice."""

from dataclasses import dataclass
from typing import Any

from tdtrain.errors import UsageError


@dataclass(frozen=True)
class Slab:
    """Slab `index` of `count`, across the longest axis of `shape`. Thicknesses differ by at most one cell."""

    shape: tuple[int, ...]
    index: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        if self.count > (longest := max(self.shape, default=0)):
            raise UsageError(
                f"A lattice of shape {self.shape} cannot be cut into {self.count} slabs, since its longest "
                f"axis besides time has {longest} cells. Lower trainer.lattice_parallel."
            )

    @property
    def axis(self) -> int:
        """Not counting time."""
        return self.shape.index(max(self.shape))

    @property
    def edges(self) -> list[int]:
        """Where each slab starts, and then where the last one stops."""
        return even_edges(self.shape[self.axis], self.count)

    @property
    def start(self) -> int:
        return self.edges[self.index]

    @property
    def stop(self) -> int:
        return self.edges[self.index + 1]

    @property
    def own_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.axis], self.stop - self.start, *self.shape[self.axis + 1 :])

    def cut(self, array: Any, lead: int) -> Any:
        """This slab of a tensor or array, whose first `lead` axes come before those of `shape`."""
        return array[(*[slice(None)] * (lead + self.axis), slice(self.start, self.stop))]


def even_edges(length: int, count: int) -> list[int]:
    return [length * index // count for index in range(count + 1)]
