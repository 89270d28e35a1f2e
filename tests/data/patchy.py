"""A grid with every kind of hole."""

import numpy as np
import xarray as xr


def patchy_grid(shape=(3, 6), steps=48):
    """Two fields and a covariate. One cell is land; others start late, have a long gap or end early."""
    u, v, heat = np.random.default_rng(0).normal(1, size=(3, steps, *shape)).cumsum(1)
    for field in (u, v):
        field[:, 1, 1] = field[:9, 0, 0] = field[14:26, 2, 4] = field[-9:, 1, -1] = np.nan
    v[20:24, 0, 3] = np.nan
    variables = {
        name: (("time", "y", "x"), values) for name, values in {"u": u, "v": v, "heat": heat}.items()
    }
    return xr.Dataset(variables, {"time": np.arange(steps)})
