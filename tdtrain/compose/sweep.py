"""One mixer, run over the rows of a grouping."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tdtrain.errors import UsageError
from tdtrain.lattice.layout import Grouping
from tdtrain.lattice.packing import Packing
from tdtrain.mixers.attention import Attention
from tdtrain.mixers.autocast import Linear
from tdtrain.mixers.base import Mixer, Rows
from tdtrain.mixers.encodings import Encoding
from tdtrain.ops.attention import Lines
from tdtrain.ops.blocks import residual_block
from tdtrain.ops.gate import is_untouched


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

    def fused(self, h: Tensor, packing: Packing, norm: nn.LayerNorm, adds: bool) -> Tensor | None:
        """`self(norm(h))` by the CPU kernels, plus `h` if it `adds`. Only if the mixer is plain attention."""
        mixer: Any = self.mixer
        if not is_untouched(mixer, Attention):
            return None
        qkv, out, lines = mixer.qkv, mixer.out, self.lines(packing)
        if lines is None or not (is_untouched(qkv, Linear) and is_untouched(out, Linear)):
            return None
        return residual_block(h, norm, qkv, out, adds, lines, mixer.n_heads)

    def lines(self, packing: Packing) -> Lines | None:
        """None if attention along this sweep needs more than the kernel does."""
        axes, causal = self.grouping.axes, self.facts.causal
        by_steps = len(axes) == 1 or self.facts.step_size > 1
        if self.encoding is not None or self.chunk or self.grouping.flipped or (causal and not by_steps):
            return None
        return packing.lines(axes, causal)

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
