"""What one process has of each sample, and how the processes that share it add up their parts."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from tdtrain.lattice.slab import Slab, even_edges
from tdtrain.parallel.collectives import exchanged, summed


class Share:
    """The whole of each sample. In the methods, `lead` counts the dimensions before the lattice's shape."""

    slab: Slab | None = None
    is_first = True

    def span(self, length: int) -> slice:
        """This process's part of so many things, such as the planes across the axis that is cut."""
        return slice(0, length)

    def cut(self, whole: Any, lead: int) -> Any:
        """This process's part of a tensor or an array."""
        return whole

    def summed(self, tensor: Tensor) -> Tensor:
        """Over the processes, on each of them. All must call it, as they must the methods below."""
        return tensor

    def norm(self, own: Tensor) -> Tensor:
        """The Euclidean norms of whole samples, from those of their parts."""
        return own

    def planes(self, own: Tensor, lead: int, *spans: slice) -> Tensor:
        """What these slices of the lattice's first axes take from the whole tensor."""
        return own[(*[slice(None)] * lead, *spans)]

    def widened(self, own: Tensor, lead: int, reach: int) -> tuple[Tensor, tuple[slice, ...]]:
        """With up to `reach` planes of the neighbours on each side, and the index that takes those off."""
        return own, ()

    def whole_lines(self, own: Tensor) -> Tensor:
        """From this process's stretch of all lines, `(lines, planes, ...)`, to its `span` of whole lines."""
        return own


WHOLE = Share()


class SlabShare(Share):
    """One slab of each sample. `device` is where the group can exchange tensors."""

    slab: Slab

    def __init__(self, shape: tuple[int, ...], group: ProcessGroup, device: torch.device) -> None:
        self.slab, self.group, self.device = Slab(shape, group.rank(), group.size()), group, device
        self.is_first = group.rank() == 0

    def span(self, length: int) -> slice:
        return slice(*even_edges(length, self.slab.count)[self.slab.index :][:2])

    def cut(self, whole: Any, lead: int) -> Any:
        return self.slab.cut(whole, lead)

    def summed(self, tensor: Tensor) -> Tensor:
        return summed(tensor.to(self.device), self.group).to(tensor.device)

    def norm(self, own: Tensor) -> Tensor:
        """A norm of norms, since the gradient of a square root is infinite at 0."""
        slots = [
            own if index == self.slab.index else torch.zeros_like(own) for index in range(self.slab.count)
        ]
        return torch.linalg.vector_norm(self.summed(torch.stack(slots)), dim=0)

    def planes(self, own: Tensor, lead: int, *spans: slice) -> Tensor:
        slab, dim = self.slab, lead + self.slab.axis
        index = [*[slice(None)] * lead, *spans, *[slice(None)] * (len(slab.shape) - len(spans))]
        wanted, index[dim] = torch.arange(slab.shape[slab.axis])[index[dim]], slice(None)
        is_own = ((wanted >= slab.start) & (wanted < slab.stop)).to(own.device)
        own = own[tuple(index)].movedim(dim, 0)
        found = own.new_zeros(len(wanted), *own.shape[1:])
        found[is_own] = own[wanted.to(own.device)[is_own] - slab.start]
        return self.summed(found.byte() if own.dtype == torch.bool else found).to(own.dtype).movedim(0, dim)

    def widened(self, own: Tensor, lead: int, reach: int) -> tuple[Tensor, tuple[slice, ...]]:
        slab, others = self.slab, [slice(None)] * self.slab.axis
        for index, (start, stop) in enumerate(pairwise(slab.edges)):
            spans = slice(max(start - reach, 0), start), slice(stop, stop + reach)
            sides = [self.planes(own, lead, *others, span) for span in spans]
            if index == slab.index:
                before, after = sides
        first = min(reach, slab.start)
        inner = (*[slice(None)] * lead, *others, slice(first, first + slab.stop - slab.start))
        return torch.cat([before, own, after], lead + slab.axis), inner

    def whole_lines(self, own: Tensor) -> Tensor:
        lines, thicknesses = (
            [stop - start for start, stop in pairwise(edges)]
            for edges in (even_edges(len(own), self.slab.count), self.slab.edges)
        )
        kept = lines[self.slab.index]
        sent, received = [count * own.shape[1] for count in lines], [kept * planes for planes in thicknesses]
        parts = exchanged(own.flatten(0, 1).to(self.device), sent, received, self.group).split(received)
        stretches = [part.unflatten(0, (kept, n)) for part, n in zip(parts, thicknesses, strict=True)]
        return torch.cat(stretches, 1).to(own.device)
