"""Reading a picture or volume, and its classes, between their cells."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from tdtrain.ops.gate import suits_kernels
from tdtrain.ops.library import call
from tdtrain.ops.routes import Operation
from tdtrain.ops.trial import Sample, sample


@Operation
def resampled(x: Tensor, y: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """`x` is `(*shape, channels)`, `y` is `(*shape)`, and `places` are `(*window, rank)`, counted in cells.

    Each class is interpolated, since taking the nearest label would roughen every edge. Outside, x is 0 and
    y is -1.
    """
    classes = y.unique().long()
    planes = torch.cat([x, y[..., None] == classes], -1).movedim(-1, 0)
    # grid_sample counts from -1 to 1 across the sample, and takes the last axis first.
    grid = ((2 * places + 1) / torch.tensor(y.shape) - 1).flip(-1)
    found = F.grid_sample(planes[None], grid[None], align_corners=False)[0]
    new_x, shares = found.split([x.shape[-1], len(classes)])
    return new_x.movedim(0, -1), torch.where(shares.sum(0) >= 0.5, classes[shares.max(0).indices], -1)


@resampled.checked_on
def _samples(dtype: torch.dtype, width: int) -> Iterator[Sample]:
    for shape in ((5, 6), (3, 4, 5)):
        places = torch.rand(*shape, len(shape), dtype=dtype) * torch.tensor(shape) - 0.5
        yield sample(torch.randn(*shape, 2, dtype=dtype), torch.randint(3, shape), places)


@resampled.route("cpu", torch.float32, name="c++")
def _kernel(x: Tensor, y: Tensor, places: Tensor) -> tuple[Tensor, Tensor] | None:
    *window, rank = places.shape
    if not (suits_kernels(x, places) and rank in (2, 3) and y.ndim == rank and x.shape[:-1] == y.shape):
        return None
    new_x, new_y = x.new_empty(*window, x.shape[-1]), x.new_empty(window, dtype=torch.int64)
    given = (tensor.contiguous() for tensor in (torch.tensor(y.shape), x, y.long(), places))
    call("resample", rank, new_y.numel(), x.shape[-1], *given, new_x, new_y)
    return new_x, new_y
