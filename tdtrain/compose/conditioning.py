"""What a sample's condition does to each block, as in DiT's adaptive norm (Peebles and Xie, 2023)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.errors import UsageError
from tdtrain.lattice.limits import require_size
from tdtrain.ops import Linear

MODULATION_START = 0.1  # of a linear map's usual weights, so that a fresh block is close to a plain one


class Conditioning(nn.Module):
    """`(B, d_condition)` to `(B, d_model)`, once for all the blocks."""

    def __init__(self, d_condition: int, d_model: int) -> None:
        super().__init__()
        require_size("d_condition", d_condition)
        self.first, self.second = Linear(d_condition, d_model), Linear(d_model, d_model)

    def forward(self, condition: Tensor | None, n_samples: int) -> Tensor:
        """A condition of one number for each sample may also be `(B,)`."""
        wanted = n_samples, self.first.in_features
        if not isinstance(condition, Tensor) or wanted not in (tuple(condition.shape), (*condition.shape, 1)):
            given = tuple(condition.shape) if isinstance(condition, Tensor) else condition
            raise UsageError(
                f"With d_condition={wanted[1]}, the model needs a `condition` of shape {wanted}, not {given}."
            )
        condition = condition.reshape(wanted).to(self.first.weight)
        embedded = self.second(F.silu(self.first(condition)))
        # Without the norm, a one-hot label would start far too weak to be learned from soon.
        return F.silu(F.layer_norm(embedded, embedded.shape[-1:]))


def new_modulation(d_model: int) -> Linear:
    """From the embedded condition to one block's shift, scale and gate."""
    modulation = Linear(d_model, 3 * d_model)
    with torch.no_grad():
        for weight in modulation.parameters():
            weight.mul_(MODULATION_START)
    return modulation
