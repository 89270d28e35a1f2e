"""A coarse input with a fine target. A ridge regression upsamples it, and the model corrects that."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tdtrain.data import Batch, Description, Scaling
from tdtrain.data.upsampling import ERROR, WEIGHTS, Stencil
from tdtrain.models.patches import cut_patches

from .samples import Samples
from .values import numbers_at, observed_inputs

FITTED_VALUES = 2**24  # of features and targets, and of the weights that differ by place
LOCAL_PENALTIES = (1e-3, 1e-2, 1e-1, 1.0)  # times the features' mean square


def with_stencil(described: Description, samples: Samples, train: np.ndarray) -> Description:
    """Each place gets its own weights, as a coast needs, if that is better on the last training samples."""
    assert described.upsampling and described.input_scaling and described.output_scaling
    stencil, n_cells = Stencil(described), math.prod(samples.x.shape[1:-1])
    width, outputs = 1 + described.d_input * (1 + stencil.neighbours.shape[1]), described.d_output
    block = math.prod(described.upsampling) * outputs
    count = min(max(FITTED_VALUES // (n_cells * (width + block)), 1), len(train))
    rows = train[np.linspace(0, len(train) - 1, count).astype(int)]
    x = stencil.features(_standardised(observed_inputs(samples, rows), described.input_scaling))
    y = cut_patches(_standardised(numbers_at(samples, rows), described.output_scaling), stencil.factors)
    x, y = x.transpose(0, 1), y.reshape(count, n_cells, block).transpose(0, 1)
    penalty, cut = math.inf, count * 3 // 4
    if cut and n_cells * width * max(width, block) <= FITTED_VALUES:

        def later_error(penalty: float) -> float:
            return float(
                (x[:, cut:] @ _fitted(x[:, :cut], y[:, :cut], penalty) - y[:, cut:]).square().nansum()
            )

        penalty = min((math.inf, *LOCAL_PENALTIES), key=later_error)
    weights = _fitted(x, y, penalty)
    error = (x @ weights - y).reshape(-1, outputs).square().nanmean(0).sqrt().nan_to_num(1.0)
    arrays = {WEIGHTS: weights.float().numpy(), ERROR: error.float().numpy()}
    return replace(described, zero_head=True, arrays=described.arrays | arrays)


def stencil_baseline(described: Description, stencil: Stencil, batch: Batch) -> Tensor:
    assert described.input_scaling
    mean, std = torch.tensor(described.output_scaling, dtype=torch.float64)
    return mean + std * stencil(_standardised(batch.x.numpy(), described.input_scaling))


def _standardised(values: np.ndarray, scaling: Scaling) -> Tensor:
    return torch.from_numpy((values - np.array(scaling.mean)) / scaling.std)


def _fitted(x: Tensor, y: Tensor, local_penalty: float) -> Tensor:
    """From `(cells, samples, ...)`: weights that all cells share, plus each one's own at a finite penalty."""
    is_whole = ~y.isnan().any(-1)
    shared = _ridge(x[is_whole][None], y[is_whole][None], 1e-6)
    if math.isinf(local_penalty):
        return shared
    return shared + _ridge(x, (y - x @ shared).nan_to_num(), local_penalty)


def _ridge(x: Tensor, y: Tensor, penalty: float) -> Tensor:
    gram = x.mT @ x
    size = gram.diagonal(dim1=-2, dim2=-1).mean().clamp(min=1)
    return torch.linalg.solve(gram + penalty * size * torch.eye(x.shape[-1]), x.mT @ y)
