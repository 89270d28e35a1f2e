"""Rules that give each cell its row, and its place in that row, from its coordinates alone."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.scans import Scan

KeyFunction = Callable[[Tensor], Any]
"""From the coordinates `(n, rank)` of cells to a key for each: `(n,)`, `(n, k)`, or a list of `(n,)`."""


class CellRule:
    """Plain data, which can be pickled and hashed. Keys are lists of whole numbers `(n,)`, none negative.

    A rule knows the whole lattice's shape, so it is right for any of that lattice's cells.
    """

    name: str
    """Equal for rules that do the same. It has no dot."""
    n_rows: int
    longest: int
    """The most rows that one step has, and the most cells that one of them has."""

    def row_keys(self, coords: Tensor) -> list[Tensor]:
        """Cells with equal keys share a row. `coords` are `(n, rank)`, without time."""
        raise NotImplementedError

    def order_keys(self, coords: Tensor) -> list[Tensor]:
        """A row is sorted by these, of which the first counts most."""
        raise NotImplementedError

    def bundles_along(self, axis: int) -> Tensor:
        """A number for each index along a spatial axis. No row has cells at indices of two numbers."""
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CellRule) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


class Windows(CellRule):
    """Boxes of `sizes` cells, each taken in the order of `scan`.

    `shifted` moves them by half their size, round the join of a periodic axis. A window that covers an axis
    stays in place there.
    """

    def __init__(self, lattice: Lattice, sizes: Sequence[int], shifted: bool, scan: Scan) -> None:
        self.shape, self.scan = lattice.shape, scan
        self.sizes = tuple(map(min, sizes, self.shape))
        self.offsets = tuple(
            -(size // 2) % size if shifted and size < length else 0
            for size, length in zip(self.sizes, self.shape, strict=True)
        )
        """How far before cell 0 the first window starts."""
        self.wraps = lattice.wraps
        axes = zip(self.shape, self.sizes, self.offsets, self.wraps, strict=True)
        self.counts = tuple(-(-(n + (0 if ring else offset)) // size) for n, size, offset, ring in axes)
        """The windows along each axis."""
        self.n_rows, self.longest = math.prod(self.counts), math.prod(self.sizes)
        self.name = f"windows of {self.sizes} from -{self.offsets} in {self.shape} {self.wraps}, {scan}"

    def bundles_along(self, axis: int) -> Tensor:
        return self._moved(torch.arange(self.shape[axis], device="cpu"), axis) // self.sizes[axis]

    def row_keys(self, coords: Tensor) -> list[Tensor]:
        return [self._moved(coords[:, axis], axis) // size for axis, size in enumerate(self.sizes)]

    def order_keys(self, coords: Tensor) -> list[Tensor]:
        places = [self._moved(coords[:, axis], axis) % size for axis, size in enumerate(self.sizes)]
        return self.scan.keys(places, self.sizes)

    def rows_and_places(self, coords: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's window, and its place in that box, both counted in row-major order."""
        rows = places = coords.new_zeros(coords.shape[0])
        for axis, (count, size) in enumerate(zip(self.counts, self.sizes, strict=True)):
            moved = self._moved(coords[:, axis], axis)
            rows, places = rows * count + moved // size, places * size + moved % size
        return rows, places

    def _moved(self, indices: Tensor, axis: int) -> Tensor:
        moved = indices + self.offsets[axis]
        return moved % self.shape[axis] if self.wraps[axis] else moved


class Listed(CellRule):
    """What a user's functions say of the lattice's cells. They are called once, so they may be lambdas."""

    def __init__(self, lattice: Lattice, group: KeyFunction | None, order: KeyFunction | None) -> None:
        coords = lattice.mask.nonzero()
        self.shape = lattice.shape
        self.places = None if lattice.is_dense else flat_places(coords, self.shape)
        self.rows, self.order = _ranks("group", group, coords), _ranks("order", order, coords)
        self._bundles: dict[int, Tensor] = {}
        counts = self.rows.bincount()
        self.n_rows, self.longest = len(counts), int(counts.max())
        digest = hashlib.sha256(torch.cat([self.rows, self.order]).numpy().tobytes()).hexdigest()
        self.name = f"{self.n_rows} groups in {self.shape}, {digest[:16]}"

    def row_keys(self, coords: Tensor) -> list[Tensor]:
        return [self.rows[self._entries(coords)]]

    def order_keys(self, coords: Tensor) -> list[Tensor]:
        entries = self._entries(coords)
        return [self.order[entries], entries]

    def bundles_along(self, axis: int) -> Tensor:
        if axis not in self._bundles:
            places = torch.arange(len(self.rows), device="cpu") if self.places is None else self.places
            indices, length = places // math.prod(self.shape[axis + 1 :]) % self.shape[axis], self.shape[axis]
            bundles, before = torch.arange(length, device="cpu"), None
            while before is None or not torch.equal(bundles, before):  # the least number spreads along rows
                least = bundles.new_full((self.n_rows,), length).scatter_reduce(
                    0, self.rows, bundles[indices], "amin"
                )
                before, bundles = bundles, bundles.scatter_reduce(0, indices, least[self.rows], "amin")
            self._bundles[axis] = bundles
        return self._bundles[axis]

    def _entries(self, coords: Tensor) -> Tensor:
        places = flat_places(coords, self.shape)
        return places if self.places is None else torch.searchsorted(self.places, places)


class StepWindows(NamedTuple):
    """Windows in time: one of `first` steps, and then ones of `size`."""

    first: int
    size: int

    def window_of(self, steps: Tensor) -> Tensor:
        return ((steps - self.first) // self.size + 1).clamp(min=0)

    def place_of(self, steps: Tensor) -> Tensor:
        """In their windows."""
        return torch.where(steps < self.first, steps, (steps - self.first) % self.size)

    def runs(self, n_steps: int) -> list[tuple[int, int]]:
        """The windows of this many steps, as the number and the length of those that are alike."""
        first = min(self.first, n_steps)
        whole, rest = (n_steps - first) // self.size, (n_steps - first) % self.size
        runs = [(1 + whole, first)] if first == self.size else [(1, first), (whole, self.size)]
        return [(count, length) for count, length in [*runs, (1, rest)] if count and length]


def flat_places(coords: Tensor, shape: Sequence[int]) -> Tensor:
    """Where coordinates `(n, len(shape))` lie in row-major order."""
    places = coords.new_zeros(coords.shape[0])
    for axis, length in enumerate(shape):
        places = places * length + coords[:, axis]
    return places


def joined_key(keys: Sequence[Tensor]) -> Tensor:
    """One number for each cell, which sorts as its keys do, the first counting most."""
    joined, span = keys[0], int(keys[0].max()) + 1
    for key in keys[1:]:
        size = int(key.max()) + 1
        if span * size >= 2**63:
            values, joined = joined.unique(return_inverse=True)
            span = len(values)
        joined, span = joined * size + key, span * size
    return joined


def _ranks(what: str, function: KeyFunction | None, coords: Tensor) -> Tensor:
    """Each cell's place among the different keys that `function` gives."""
    if function is None:
        return coords.new_zeros(len(coords))
    if not callable(function):
        raise UsageError(f"{what} is a function of the cells' coordinates, not {type(function).__name__}.")
    with torch.device("cpu"):
        given = function(coords.clone())
        is_list = isinstance(given, list | tuple) and all(isinstance(part, Tensor) for part in given)
        parts = [*given] if is_list else [torch.as_tensor(given)]
    if not parts or any(part.ndim not in (1, 2) or len(part) != len(coords) for part in parts):
        raise UsageError(
            f"{what} was given coordinates of shape {tuple(coords.shape)}, and must return a key for each "
            f"cell: ({len(coords)},) or ({len(coords)}, k), not {[tuple(part.shape) for part in parts]}."
        )
    columns = [column for part in parts for column in part.cpu().reshape(len(coords), -1).unbind(1)]
    if any(column.isnan().any() for column in columns):
        raise UsageError(f"{what} returned NaN, which has no place in an order.")
    ranks = [column.unique(return_inverse=True)[1] for column in columns]
    return joined_key([coords.new_zeros(len(coords)), *ranks]).unique(return_inverse=True)[1]
