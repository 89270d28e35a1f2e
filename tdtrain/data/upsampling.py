"""A linear map from a coarse field to a fine one: the estimate that a model of such data corrects."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tdtrain.data.description import Description
from tdtrain.models.patches import join_patches

WEIGHTS, ERROR = "stencil_weights", "stencil_error"
"""In a description's `arrays`."""


class Stencil(nn.Module):
    """Each coarse cell's fine cells, from the coarse cells round it. Both fields are standardised."""

    neighbours: Tensor
    weights: Tensor
    error: Tensor

    def __init__(self, description: Description) -> None:
        super().__init__()
        assert description.upsampling and description.sample_shape
        self.factors, self.shape = description.upsampling, description.sample_shape[:-1]
        arrays = {
            name: description.arrays.get(key, 0.0) for name, key in (("weights", WEIGHTS), ("error", ERROR))
        }
        for name, array in arrays.items():  # `weights` are `(coarse cells or 1, features, block × targets)`
            self.register_buffer(name, torch.tensor(array, dtype=torch.float32), persistent=False)
        neighbours = _neighbours(self.shape, description.lattice.wraps, description.d_input)
        self.register_buffer("neighbours", neighbours, persistent=False)

    def features(self, x: Tensor) -> Tensor:
        """`(B, coarse cells, features)`: 1, the cell's values, and its neighbours' differences from them."""
        x = x.nan_to_num().reshape(x.shape[0], math.prod(self.shape), -1)
        differences = (x[:, self.neighbours] - x.unsqueeze(2)).flatten(2)
        return torch.cat([torch.ones_like(x[..., :1]), x, differences], -1)

    def forward(self, x: Tensor) -> Tensor:
        weights = self.weights.to(x.dtype).expand(math.prod(self.shape), -1, -1)
        with torch.autocast(x.device.type, enabled=False):
            blocks = (self.features(x).transpose(0, 1) @ weights).transpose(0, 1)
        return join_patches(blocks.unflatten(1, self.shape), self.shape, self.factors)


def _neighbours(shape: Sequence[int], wraps: Sequence[bool], channels: int) -> Tensor:
    """`(cells, neighbours)`, within two cells, or fewer where that would make over 256 features."""
    reach = max(reach for reach in range(3) if not reach or (2 * reach + 1) ** len(shape) * channels <= 256)
    offsets = np.indices([2 * reach + 1] * len(shape)).reshape(len(shape), 1, -1) - reach
    places = np.indices(shape).reshape(len(shape), -1, 1) + offsets[..., offsets.any((0, 1))]
    return torch.tensor(np.ravel_multi_index(places, shape, ["wrap" if own else "clip" for own in wraps]))  # type: ignore[call-overload]
