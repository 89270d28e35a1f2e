"""Reading and writing past the faces of a slab, for convolutions and patches."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from tdtrain.lattice.slab import Slab
from tdtrain.lattice.transfer import send
from tdtrain.parallel.collectives import exchanged


class Halo:
    """Process i needs the slices `wanted[i]` along the slab's axis. Beyond its ends lie zeros, or a ring."""

    def __init__(
        self, slab: Slab, wanted: Sequence[range], wraps: bool, dim: int, group: ProcessGroup
    ) -> None:
        length = slab.shape[slab.axis]
        slices = [np.array(span, int) % length if wraps else np.array(span, int) for span in wanted]
        given = [own[(own >= slab.start) & (own < slab.stop)] - slab.start for own in slices]
        own = slices[slab.index]
        places = np.flatnonzero((own >= 0) & (own < length))
        owners = np.searchsorted(slab.edges, own[places], side="right") - 1
        self.slab, self.dim, self.group, self.length = slab, dim, group, len(own)
        self.given, self.sent = torch.from_numpy(np.concatenate(given)), [*map(len, given)]
        self.places = torch.from_numpy(places[owners.argsort(stable=True)])
        self.received = np.bincount(owners, minlength=slab.count).tolist()
        self.slices = torch.from_numpy(own)[self.places]

    def read(self, x: Tensor) -> Tensor:
        """From this process's slab to the slices that it needs."""
        slices = x.movedim(self.dim, 0).index_select(0, send(self.given, x.device))
        return self._laid(exchanged(slices, self.sent, self.received, self.group), self.places, self.length)

    def read_whole(self, whole: Tensor) -> Tensor:
        """The same of a tensor that every process has whole."""
        slices = whole.movedim(self.dim, 0).index_select(0, send(self.slices, whole.device))
        return self._laid(slices, self.places, self.length)

    def write(self, y: Tensor) -> Tensor:
        """The transpose of `read`: each slice is added to the slab that it belongs to."""
        slices = y.movedim(self.dim, 0).index_select(0, send(self.places, y.device))
        arrived = exchanged(slices, self.received, self.sent, self.group)
        return self._laid(arrived, self.given, self.slab.stop - self.slab.start)

    def _laid(self, slices: Tensor, places: Tensor, length: int) -> Tensor:
        empty = slices.new_zeros(length, *slices.shape[1:])
        return empty.index_add(0, send(places, slices.device), slices).movedim(0, self.dim)
