"""One mixer, run over the rows of a grouping."""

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

    def forward(self, h: Tensor, packing: Packing) -> Tensor:
        with_coords = self.encoding is not None or self.facts.step_size > 1
        return packing.map_rows(self._mix_in_chunks, h, self.grouping, with_coords)

    def _mix_in_chunks(self, x: Tensor, mask: Tensor | None, coords: Tensor | None) -> Tensor:
        if self.chunk is None:
            return self._mix(x, mask, coords)
        mixed = []
        for i, part in enumerate(x.split(self.chunk)):
            own = slice(i * self.chunk, (i + 1) * self.chunk)
            own_coords = coords if coords is None or len(coords) == 1 else coords[own]
            mixed.append(self._mix(part, None if mask is None else mask[own], own_coords))
        return torch.cat(mixed)

    def _mix(self, x: Tensor, mask: Tensor | None, coords: Tensor | None) -> Tensor:
        if isinstance(self.mixer, Mixer):
            facts = self.facts
            y = self.mixer(x, Rows(facts.causal, mask, coords, facts.step_size, self.encoding, facts.spacing))
        else:
            y = self.mixer(x.contiguous())
        width = getattr(self.mixer, "output_width", x.shape[-1])
        if not isinstance(y, Tensor) or y.shape != (*x.shape[:2], width):
            got = f"shape {tuple(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise UsageError(
                f"The mixer {type(self.mixer).__name__} changed shape: given {tuple(x.shape)}, "
                f"it returned {got}. A mixer must map (M, L, D) to a tensor of the same shape."
            )
        return y

    def extra_repr(self) -> str:
        return f"axes={self.grouping.axes}, flipped={self.grouping.flipped}, causal={self.facts.causal}"
