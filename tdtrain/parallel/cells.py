"""The layers that work on cells, before and after the tokens, for one slab of the data."""

import copy
import math
from itertools import pairwise

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.slab import Slab, even_edges
from tdtrain.lattice.transfer import send
from tdtrain.models.cell_layers import CellConv
from tdtrain.models.patches import OverlappingPatches, Patches
from tdtrain.ops.padding import zero_padded
from tdtrain.parallel.halos import Halo


class SlabCells:
    """`mask` is the whole batch's, on the CPU, or None if every cell is present."""

    def __init__(
        self, lattice: Lattice, mask: Tensor | None, group: ProcessGroup, device: torch.device
    ) -> None:
        self.lattice, self.mask, self.group, self.device = lattice, mask, group, device
        self.slab = Slab(lattice.shape, group.rank(), group.size())
        self.dim = 1 + lattice.time + self.slab.axis
        self.own_mask = None if mask is None else send(self.slab.cut(mask, 1 + lattice.time), device)

    def zeroed(self, x: Tensor) -> Tensor:
        return x if self.own_mask is None else torch.where(self.own_mask.unsqueeze(-1), x, 0)

    def convolved(self, conv: CellConv, x: Tensor) -> Tensor:
        reach = conv.reach[self.slab.axis]
        wanted = [range(start - reach, stop + reach) for start, stop in pairwise(self.slab.edges)]
        halo = Halo(self.slab, wanted, self.lattice.wraps[self.slab.axis], self.dim, self.group)
        y = conv.convolve(halo.read(self.zeroed(x)))
        return y.narrow(self.dim, reach, x.shape[self.dim]).contiguous()


class SlabPatches:
    """From a slab of cells to an even slab of tokens, and back.

    The model's own patches work on the cells of those tokens and of `spare` more on each side, so that what
    they do at the ends of that stretch touches no token that counts.
    """

    def __init__(self, patches: Patches, cells: SlabCells, lead: tuple[int, ...]) -> None:
        slab, axis, size = cells.slab, cells.slab.axis, patches.sizes[cells.slab.axis]
        margin = (
            patches.margins[axis] * patches.dilations[axis] if isinstance(patches, OverlappingPatches) else 0
        )
        self.cells, self.spare = cells, math.ceil(margin / size)
        wanted = [  # a process with no token holds the first, as absent
            range((start - self.spare) * size, (max(stop, start + 1) + self.spare) * size)
            for start, stop in pairwise(even_edges(patches.grid[axis], slab.count))
        ]
        self.halo = Halo(slab, wanted, bool(margin) and cells.lattice.wraps[axis], cells.dim, cells.group)
        self.patches = copy.copy(patches)
        self.patches.shape = _with(patches.shape, axis, self.halo.length)
        self.patches.grid = _with(patches.grid, axis, self.halo.length // size)
        mask = cells.lattice.mask if cells.mask is None and patches.valid is not None else cells.mask
        self.mask = None if mask is None else mask.expand(*lead, *cells.lattice.shape).unsqueeze(-1)

    def split(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        mask = None if self.mask is None else send(self.halo.read_whole(self.mask), x.device)
        tokens, exists = self.patches.split(self.halo.read(x), mask)
        own = self.cells.dim, self.spare, tokens.shape[self.cells.dim] - 2 * self.spare
        return tokens.narrow(*own), None if exists is None else exists.narrow(*own)

    def merge(self, tokens: Tensor) -> Tensor:
        y = self.patches.merge(zero_padded(tokens, self.cells.dim, self.spare, self.spare), None)
        return self.cells.zeroed(self.halo.write(y))


def _with(sizes: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*sizes[:axis], size, *sizes[axis + 1 :])
