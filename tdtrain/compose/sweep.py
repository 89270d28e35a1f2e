"""One mixer, run over the rows of a grouping."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tdtrain.errors import UsageError
from tdtrain.lattice.grouping import Grouping
from tdtrain.lattice.packing import Packing
from tdtrain.mixers import Attention
from tdtrain.mixers.base import Mixer, Rows
from tdtrain.mixers.encodings import Encoding
from tdtrain.ops import LinearPair, Lines, Ragged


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
        is_users = isinstance(self.mixer, Mixer) and not type(self.mixer).__module__.startswith("tdtrain.")
        with_coords = is_users or self.encoding is not None or self.facts.step_size > 1
        grouping = self.grouping
        if grouping.ragged and not getattr(self.mixer, "takes_ragged", False):  # the mixer was replaced
            grouping = grouping._replace(ragged=False)
        return packing.map_rows(self._mix_in_chunks, [h, *more], grouping, with_coords)

    def without_rows(self, packing: Packing) -> LinearPair | None:
        mixer = self.mixer
        if type(mixer) is Attention and (lines := self.lines(packing)):
            return LinearPair(mixer.qkv, mixer.out, lines, mixer.n_heads)
        return None

    def lines(self, packing: Packing) -> Lines | None:
        """None if attention along this sweep needs more than to know which cells see each other."""
        axes, causal = self.grouping.axes, self.facts.causal
        by_steps = len(axes) == 1 or self.facts.step_size > 1
        if self.encoding is not None or self.chunk or self.grouping.flipped or (causal and not by_steps):
            return None
        if self.grouping.rule is not None:
            return packing.lines_in_windows(self.grouping, causal)
        return packing.lines(axes, causal)

    def _mix_in_chunks(self, inputs: Sequence[Tensor], mask: Any, coords: Tensor | None) -> Tensor:
        if self.chunk is None:
            return self._mix(inputs, mask, coords)
        mixed = []
        for i, parts in enumerate(zip(*(x.split(self.chunk) for x in inputs), strict=True)):
            own = slice(i * self.chunk, (i + 1) * self.chunk)
            own_coords = coords if coords is None or len(coords) == 1 else coords[own]
            mixed.append(self._mix(parts, None if mask is None else mask[own], own_coords))
        return torch.cat(mixed)

    def _mix(self, inputs: Sequence[Tensor], marks: Tensor | Ragged | None, coords: Tensor | None) -> Tensor:
        x, *more = inputs
        if isinstance(self.mixer, Mixer):
            rows = self.facts._replace(coords=coords, encoding=self.encoding)
            if isinstance(marks, Ragged):
                rows = rows._replace(ragged=marks)
                if coords is not None and self.grouping.fill == "spaced" and self.grouping.flipped:
                    rows = rows._replace(coords=marks.most - 1 - coords)
            elif marks is not None:
                rows = rows._replace(mask=marks) if marks.dtype == torch.bool else rows._replace(lines=marks)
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
        cells = self.grouping.rule or f"flipped={self.grouping.flipped}"
        return f"axes={self.grouping.axes}, {cells}, causal={self.facts.causal}"
