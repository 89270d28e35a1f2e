"""One mixer, run over the rows of a grouping."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tdtrain.errors import UsageError
from tdtrain.lattice.layout import Grouping
from tdtrain.lattice.packing import Packing
from tdtrain.mixers.base import Mixer, Rows
from tdtrain.mixers.encodings import Encoding


class Sweep(nn.Module):
    """`facts` is the same for every call; the mask and coordinates come with each block of rows."""

    def __init__(
        self, mixer: nn.Module, grouping: Grouping, facts: Rows, encoding: Encoding | None, chunk: int | None
    ) -> None:
        super().__init__()
        self.mixer, self.encoding = mixer, encoding
        self.grouping, self.facts, self.chunk = grouping, facts, chunk

    def forward(self, h: Tensor, packing: Packing, *more: Tensor) -> Tensor:
        """`more` are grouped like `h`, and follow `Rows` in the mixer's arguments."""
        with_coords = self.encoding is not None or self.facts.step_size > 1
        return packing.map_rows(self._mix_in_chunks, [h, *more], self.grouping, with_coords)

    def _mix_in_chunks(self, inputs: Sequence[Tensor], mask: Tensor | None, coords: Tensor | None) -> Tensor:
        if self.chunk is None:
            return self._mix(inputs, mask, coords)
        mixed = []
        for i, parts in enumerate(zip(*(each.split(self.chunk) for each in inputs), strict=True)):
            own = slice(i * self.chunk, (i + 1) * self.chunk)
            own_coords = coords if coords is None or len(coords) == 1 else coords[own]
            mixed.append(self._mix(parts, None if mask is None else mask[own], own_coords))
        return torch.cat(mixed)

    def _mix(self, inputs: Sequence[Tensor], mask: Tensor | None, coords: Tensor | None) -> Tensor:
        x, *more = inputs
        if isinstance(self.mixer, Mixer):
            facts, lines = self.facts, None
            if mask is not None and mask.dtype != torch.bool:
                mask, lines = None, mask
            rows = facts._replace(mask=mask, coords=coords, encoding=self.encoding, lines=lines)
            y = self.mixer(x, rows, *more)
        else:
            y = self.mixer(x.contiguous())
        if not isinstance(y, Tensor) or y.shape != x.shape:
            got = f"shape {tuple(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise UsageError(
                f"The mixer {type(self.mixer).__name__} changed shape: given {tuple(x.shape)}, "
                f"it returned {got}. A mixer must map (M, L, D) to a tensor of the same shape."
            )
        return y

    def extra_repr(self) -> str:
        return f"axes={self.grouping.axes}, flipped={self.grouping.flipped}, causal={self.facts.causal}"
