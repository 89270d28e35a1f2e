"""The ways to share one batch's cells among processes, and moving the residual stream between them.

Every process has the whole mask, so all make the same plan without a word between them.
"""

import math
from collections.abc import Hashable, MutableMapping, Sequence
from functools import cached_property
from itertools import takewhile
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.grouping import inverse
from tdtrain.lattice.layout import Grouping, Layout
from tdtrain.lattice.mask_index import MaskIndex
from tdtrain.lattice.packing import Packing, RowFunction, needs_index
from tdtrain.lattice.transfer import send
from tdtrain.ops import Lines
from tdtrain.parallel.collectives import Order, Transfer
from tdtrain.parallel.cuts import NEARLY_AS_GOOD, Cut, balanced_cut, even_cut, imbalance


def bundles_of(grouping: Grouping | None, lattice: Lattice, axis: int, length: int) -> np.ndarray:
    """A number for each slice along an axis of the lattice. No row has cells in slices of two numbers."""
    if grouping is None or axis not in grouping.axes:
        return np.arange(length)
    if grouping.rule is None or axis < lattice.time:
        return np.zeros(length, int)
    return grouping.rule.bundles_along(axis - lattice.time).numpy()


class Partition:
    """`mask` is on the CPU: `(B, [T,] *shape)`, or the lattice's own, or None if every cell is present.

    `groupings` are those of the sweeps at this scale, and `coarser` is the same batch at the next.
    """

    def __init__(
        self,
        lattice: Lattice,
        mask: Tensor | None,
        lead: Sequence[int],
        group: ProcessGroup,
        device: torch.device,
        groupings: Sequence[Grouping] = (),
        coarser: "Partition | None" = None,
    ) -> None:
        self.groupings, self.coarser = groupings, coarser
        self.lattice, self.mask, self.group, self.device = lattice, mask, group, device
        self.dims = (*lead, *lattice.shape)
        self.spatial_dims = range(len(lead), len(self.dims))
        self._cells: dict[int, np.ndarray] = {}
        self._packings: MutableMapping[Cut | None, SlabPacking] = {}
        self._choices: dict[tuple[tuple[Grouping, ...], bool], Cut] = {}

    def packing(self, cut: Cut | None) -> "SlabPacking":
        """This process's cells under a cut, or with None all the cells."""
        if (packing := self._packings.get(cut)) is None:
            packing = self._packings[cut] = SlabPacking(self, cut)
        return packing

    def release(self) -> None:
        """From now on, tables last only while a backward pass may need them, not until a collection."""
        self._packings = WeakValueDictionary(self._packings)
        for other in filter(None, [vars(self).get("without_mask"), self.coarser]):
            other.release()

    @cached_property
    def without_mask(self) -> "Partition":
        return Partition(self.lattice, None, self.dims[: self.spatial_dims.start], self.group, self.device)

    def even(self, dim: int) -> "SlabPacking":
        return self.packing(even_cut(dim, self.dims[dim], self.group.size()))

    def best_cut(self, ahead: Sequence[Grouping], across_time: bool = True) -> Cut:
        """The best balanced cut that keeps the rows of `ahead[0]` whole; of equals, the one that lasts."""
        if (key := (tuple(ahead), across_time)) not in self._choices:
            dims = range(1, len(self.dims)) if across_time else self.spatial_dims
            cuts = [self._balanced(dim, ahead[0] if ahead else None) for dim in dims]
            least = min(map(self.imbalance, cuts))
            self._choices[key] = max(
                (cut for cut in cuts if self.imbalance(cut) <= least * NEARLY_AS_GOOD),
                key=lambda cut: len([*takewhile(lambda grouping: self.suits(cut, grouping), ahead)]),
            )
        return self._choices[key]

    def suits(self, cut: Cut, grouping: Grouping) -> bool:
        """Whether each row lies on one process."""
        return cut.keeps_together(bundles_of(grouping, self.lattice, cut.dim - 1, self.dims[cut.dim]))

    def imbalance(self, cut: Cut) -> float:
        return imbalance(cut.owners, self.cells_along(cut.dim), self.group.size())

    def cells_along(self, dim: int) -> np.ndarray:
        """The present cells in each slice."""
        if dim not in self._cells:
            if self.mask is None or (axis := dim - len(self.dims) + self.mask.ndim) < 0:
                self._cells[dim] = np.full(self.dims[dim], self.n_present // self.dims[dim])
            else:  # torch would first copy the mask into eight times its bytes
                others = tuple(other for other in range(self.mask.ndim) if other != axis)
                self._cells[dim] = self.mask.numpy().sum(others) * (math.prod(self.dims) // self.mask.numel())
        return self._cells[dim]

    @property
    def n_present(self) -> int:
        return math.prod(self.dims) if self.mask is None else int(self.cells_along(len(self.dims) - 1).sum())

    def _balanced(self, dim: int, grouping: Grouping | None) -> Cut:
        bundles = bundles_of(grouping, self.lattice, dim - 1, self.dims[dim])
        return balanced_cut(dim, self.cells_along(dim), bundles, self.group.size())


class SlabPacking(Packing):
    """One process's cells, in row-major order. `lattice` and the layout's coordinates are the whole one's.

    A process with no slice holds one of absent cells, so that no tensor but the packed ones is empty.
    """

    def __init__(self, partition: Partition, cut: Cut | None) -> None:
        self.partition, self.cut, self.group = partition, cut, partition.group
        self.dim, dims, mask = 0 if cut is None else cut.dim, partition.dims, partition.mask
        self.slices = torch.arange(dims[0]) if cut is None else _slices(cut, self.group.rank())
        self.is_idle = not len(self.slices)
        if self.is_idle:
            self.slices = torch.tensor([0])
        dims = (*dims[: self.dim], len(self.slices), *dims[self.dim + 1 :])
        if mask is not None and (axis := self.dim - len(dims) + mask.ndim) >= 0:
            mask = mask.index_select(axis, self.slices)
        if self.is_idle or (mask is not None and not mask.any()):
            mask = torch.zeros(dims, dtype=torch.bool)
        layout = None if mask is None else Layout(mask, mask.ndim - partition.lattice.rank)
        if layout is not None and (axis := self.dim - len(dims) + layout.mask.ndim) >= 0:
            layout.coords[:, axis] = self.slices[layout.coords[:, axis]]
        self._coords = None if layout is None else layout.coords  # these stay on the CPU, for planning
        if layout is not None and partition.device.type != "cpu":
            self._build_rows(layout)
            layout = MaskIndex(layout.mask, [layout]).to(partition.device).layouts[0]
        super().__init__(partition.lattice, layout, dims)
        self.cells_per_frame = math.prod(dims) // self.frames
        self.n = self.cells_per_frame if layout is None else len(layout.index)
        self.transfers: dict[Hashable, Transfer] = {}

    def coordinates(self, dim: int) -> Tensor:
        """Where each packed cell lies along `dim` of the whole batch: `(frames·n,)`, on the CPU."""
        if self._coords is not None and (axis := dim - len(self.dims) + self._coords.shape[1]) >= 0:
            return self._coords[:, axis].repeat(self.frames)
        dims = self.dims if self._coords is None else (*self.lead, self.n)
        places = self.slices if dim == self.dim else torch.arange(dims[dim])
        return places.repeat_interleave(math.prod(dims[dim + 1 :])).repeat(math.prod(dims[:dim]))

    def owners(self, cut: Cut) -> Tensor:
        """The process that holds each packed cell under `cut`."""
        return torch.tensor(cut.owners)[self.coordinates(cut.dim)]

    def suits(self, grouping: Grouping) -> bool:
        return self.cut is None or self.partition.suits(self.cut, grouping)

    def best_for(self, ahead: Sequence[Grouping]) -> "SlabPacking":
        return self.partition.packing(self.partition.best_cut(ahead))

    def moved(self, h: Tensor, to: "SlabPacking") -> Tensor:
        """Packed cells `h`, packed as `to` has them."""
        if to.cut == self.cut:
            return h
        if to.cut not in self.transfers:
            (before, sent), (after, received) = self._sorted_for(to), to._sorted_for(self)
            self.transfers[to.cut] = Transfer(before, sent, received, after)
            to.transfers[self.cut] = self.transfers[to.cut].reversed()
        return self.transfers[to.cut](h.flatten(0, 1), self.group).unflatten(0, (to.frames, to.n))

    def order_by(self, keys: Tensor) -> Order | None:
        """None if `keys` are in order already."""
        if (keys[1:] >= keys[:-1]).all():
            return None
        order = keys.argsort(stable=True)
        return self.placed(order), self.placed(inverse(order))

    def placed(self, table: Tensor) -> Tensor:
        return send(table, self.partition.device)

    def map_rows(
        self, function: RowFunction, inputs: Sequence[Tensor], grouping: Grouping, with_coords: bool = False
    ) -> Tensor:
        """If the cut goes through the rows, the cells move to one that does not, and back."""
        if self.suits(grouping):
            return super().map_rows(function, inputs, grouping, with_coords)
        other = self.best_for([grouping])
        mixed = other.map_rows(function, [self.moved(h, other) for h in inputs], grouping, with_coords)
        return other.moved(mixed, self)

    def _prefers_ragged(self, grouping: Grouping, h: Tensor) -> bool:
        return not h.is_cpu

    def lines(self, axes: tuple[int, ...], causal: bool) -> Lines | None:
        is_whole = self.cut is None or self.dim - 1 not in axes
        return super().lines(axes, causal) if is_whole and self.n else None

    def lines_in_windows(self, grouping: Grouping, causal: bool) -> None:
        """A window may lie on several processes, which `map_rows` sees to."""

    def lookup(self, table: Tensor, axis: int) -> Tensor:
        if self.layout is not None or axis < self.lattice.time:
            return super().lookup(table, axis)
        return table.index_select(0, self.placed(self.coordinates(axis + 1)[: self.n]))

    def lookup_cells(self, table: Tensor) -> Tensor:
        cells = table.index_select(self.dim - len(self.lead), self.placed(self.slices)).flatten(0, -2)
        return cells if self.layout is None else cells.index_select(0, self.layout.index % len(cells))

    def _build_rows(self, layout: Layout) -> None:
        """Before the layout leaves the CPU, so that no sweep has to read it back."""
        lattice = self.partition.lattice
        for grouping in self.partition.groupings if len(layout.index) else ():
            if self.suits(grouping) and (layout.lead or needs_index(lattice, grouping)):
                layout.rows(grouping.shifted(1 if layout.lead else -lattice.time))

    def _sorted_for(self, other: "SlabPacking") -> tuple[Order | None, list[int]]:
        assert other.cut is not None
        owners = self.owners(other.cut)
        return self.order_by(owners), owners.bincount(minlength=self.group.size()).tolist()


def _slices(cut: Cut, rank: int) -> Tensor:
    return torch.from_numpy(np.flatnonzero(np.array(cut.owners) == rank))
