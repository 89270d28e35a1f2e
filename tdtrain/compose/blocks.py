"""The residual block, and what goes into it besides a sweep."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.compose.conditioning import new_modulation
from tdtrain.errors import require_choice
from tdtrain.lattice.packing import Packing
from tdtrain.ops import Linear, LinearPair, block

NORMS: dict[str, Callable[..., nn.Module]] = {"layer": nn.LayerNorm, "rms": nn.RMSNorm}
NO_NORM = nn.Identity()


def new_norm(kind: bool | str, d_model: int, eps: float) -> nn.Module:
    """True is `layer`, and False is none."""
    if isinstance(kind, bool):
        return nn.LayerNorm(d_model, eps) if kind else nn.Identity()
    require_choice("norm", kind, NORMS)
    return NORMS[kind](d_model, eps)


class MLP(nn.Module):
    """Two linear maps with a GELU between them, applied to each cell alone."""

    def __init__(self, d_model: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = Linear(d_model, hidden), Linear(hidden, d_model)

    def forward(self, h: Tensor, packing: Packing) -> Tensor:
        return self.down(F.gelu(self.up(h)))

    def without_rows(self, packing: Packing) -> LinearPair:
        return LinearPair(self.up, self.down)


class SwiGLU(nn.Module):
    """A gated MLP (Shazeer, 2020). It is two thirds of `hidden` wide, so it has as many weights as `MLP`."""

    def __init__(self, d_model: int, hidden: int) -> None:
        super().__init__()
        width = max(round(hidden * 2 / 3), 1)
        self.up, self.down = Linear(d_model, 2 * width), Linear(width, d_model)

    def forward(self, h: Tensor, packing: Packing) -> Tensor:
        gate, value = self.up(h).chunk(2, -1)
        return self.down(F.silu(gate) * value)


MLPS: dict[str, Callable[[int, int], nn.Module]] = {"gelu": MLP, "swiglu": SwiGLU}


class ResidualBlock(nn.Module):
    """`h + dropout(op(norm(h)))`.

    With `d_modulated`, the width of `h`, it is `h + (1 + gate) · dropout(op((1 + scale) · norm(h) + shift))`.
    The three are linear in the sample's embedded condition.
    """

    def __init__(
        self, norm: nn.Module, op: nn.Module, dropout: float, residual: bool, d_modulated: int = 0
    ) -> None:
        super().__init__()
        self.norm, self.op, self.dropout, self.residual = norm, op, dropout, residual
        self.modulation = new_modulation(d_modulated) if d_modulated else None

    def forward(
        self, h: Tensor, packing: Packing, condition: Tensor | None = None, kept: Tensor | None = None
    ) -> Tensor:
        """`condition` is the embedded one, `(B, D)`. `kept`, `(B, 1)`, scales each sample's update."""
        dropout = self.dropout if self.training else 0.0
        if self.modulation is None and kept is None:
            return block(h, self.norm, self.op, packing, dropout, self.residual)
        x, norm, weight = h, self.norm, kept
        if self.modulation is not None:
            shift, scale, gate = self.modulation(condition).to(h.dtype).chunk(3, -1)
            x, norm = torch.addcmul(packing.per_cell(shift), norm(h), packing.per_cell(1 + scale)), NO_NORM
            weight = 1 + gate if kept is None else (1 + gate) * kept
        assert weight is not None
        update = block(x, norm, self.op, packing, dropout, False) * packing.per_cell(weight)
        return h + update if self.residual else update
