"""Running a model on the grid that it was trained on, for data on a finer or coarser one."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice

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
        self.rank, device = lattice.rank, torch.get_default_device()
        for axis, (given, trained) in enumerate(zip(lattice.shape, trained_shape, strict=True)):
            for name, (old, new) in {"there": (given, trained), "back": (trained, given)}.items():
                weights = _spline_weights(PLACES[places](old), PLACES[places](new), lattice.wraps[axis])
                self.register_buffer(f"{name}_{axis}", torch.tensor(weights, device=device), persistent=False)

    def forward(self, x: Tensor, way: str) -> Tensor:
        """`way` is `there` or `back`."""
        for axis in range(self.rank):
            dim, weights = axis - self.rank - 1, self.get_buffer(f"{way}_{axis}").to(x.dtype)
            x = (x.movedim(dim, -1) @ weights.mT).movedim(-1, dim)
        return x


def _spline_weights(old: np.ndarray, new: np.ndarray, wraps: bool) -> np.ndarray:
    from scipy.interpolate import CubicSpline

    impulses = np.eye(len(old))
    if len(old) == 1:
        return np.ones((len(new), 1))
    if wraps and old[-1] < 1:
        return CubicSpline([*old, old[0] + 1], [*impulses, impulses[0]], bc_type="periodic")(new)
    return CubicSpline(old, impulses)(new)
