"""From one vector per cell to one per sample."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.packing import Packing


def mean_pool(h: Tensor, packing: Packing) -> Tensor:
    """The mean over each sample's present cells, `(B, D)`; 0 for a sample with none."""
    if not packing.mask_varies:
        return h.reshape(packing.dims[0], -1, h.shape[-1]).mean(1)
    assert packing.mask is not None
    return packing.unpack(h).flatten(1, -2).sum(1) / packing.mask.flatten(1).sum(1, keepdim=True).clamp(min=1)


def with_class_slice(present: Tensor, tokens: Lattice) -> Tensor:
    """`present`, with the class token's slice before the first spatial axis."""
    return F.pad(present, (0, 0) * (tokens.rank - 1) + (1, 0), value=True)


class ClassToken(nn.Module):
    """The class token is a cell: the first one of an extra slice before the first axis.

    So it comes first when flattened, and has coordinates like any other. With time, each step has its own.
    `whole_slice` fills the slice with copies, for mixing that follows lines: alone, the token would see only
    the line that it ends, which a mask may leave empty.
    """

    def __init__(self, tokens: Lattice, d_model: int, whole_slice: bool) -> None:
        super().__init__()
        if not tokens.rank:
            raise UsageError("A class token needs a spatial axis. Use pool='mean'.")
        self.token = nn.Parameter(torch.randn(d_model))
        self.axis = 1 + tokens.time
        valid = F.pad(tokens.mask, (0, 0) * (tokens.rank - 1) + (1, 0), value=whole_slice)
        valid[(0,) * tokens.rank] = True
        unbroken = [name for name in tokens.periodic if name != tokens.names[0]]
        self.lattice = Lattice(valid.shape, tokens.names, valid, tokens.time, unbroken)

    def prepend(self, x: Tensor) -> Tensor:
        return torch.cat([self.token.to(x.dtype).expand_as(x.narrow(self.axis, 0, 1)), x], self.axis)

    def read(self, x: Tensor) -> Tensor:
        """`(B, D)`: the token of the last step, which is the one that has seen them all."""
        return x.flatten(self.axis, -2).select(self.axis, 0).reshape(x.shape[0], -1, x.shape[-1])[:, -1]
