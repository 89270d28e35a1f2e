"""Running a model on the grid that it was trained on, for data on a finer or coarser one."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.transfer import send

PLACES = {
    "centres": lambda n: (np.arange(n) + 0.5) / n,
    "starts": lambda n: np.arange(n) / n,
    "ends": lambda n: np.linspace(0, 1, n),
}
"""Where the n values of an axis lie on a domain from 0 to 1."""
NEEDS_ALL_CELLS = "regrid interpolates between cells, so it needs all of them present. Leave it unset."


class Regridding(nn.Module):
    """Cubic splines along each axis, from the lattice to `trained_shape` and back."""

    def __init__(self, lattice: Lattice, trained_shape: Sequence[int], places: str) -> None:
        super().__init__()
        if not lattice.is_dense:
            raise UsageError(NEEDS_ALL_CELLS)
        axes = list(
            zip(
                map(PLACES[places], lattice.shape),
                map(PLACES[places], trained_shape),
                lattice.wraps,
                strict=True,
            )
        )
        # No buffers: these are float64, which not every device has.
        self.weights = {
            "there": [torch.from_numpy(_spline_weights(own, trained, wraps)) for own, trained, wraps in axes],
            "back": [torch.from_numpy(_spline_weights(trained, own, wraps)) for own, trained, wraps in axes],
        }

    def forward(self, x: Tensor, way: str) -> Tensor:
        """`way` is `there` or `back`."""
        for dim, weights in enumerate(self.weights[way], start=-1 - len(self.weights[way])):
            x = (x.movedim(dim, -1) @ send(weights.to(x.dtype), x.device).mT).movedim(-1, dim)
        return x


def _spline_weights(old: np.ndarray, new: np.ndarray, wraps: bool) -> np.ndarray:
    from scipy.interpolate import CubicSpline

    impulses = np.eye(len(old))
    if len(old) == 1:
        return np.ones((len(new), 1))
    if wraps and old[-1] < 1:
        return CubicSpline([*old, old[0] + 1], [*impulses, impulses[0]], bc_type="periodic")(new)
    return CubicSpline(old, impulses)(new)
