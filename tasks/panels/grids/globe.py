"""What a grid's latitudes and longitudes mean: which axis wraps round, and how large each cell is."""

from typing import TYPE_CHECKING

import numpy as np

from tdtrain.errors import UsageError

from .coordinates import LONGITUDES, is_one_of

if TYPE_CHECKING:
    import xarray as xr

LATITUDES = ("lat", "latitude", "degreesnorth", "degreenorth", "degreesn", "degreen")


def wrapping_axes(frame: "xr.DataArray") -> list[str]:
    """Longitudes whose even steps go round the globe, so that one more would lead back to the first."""

    def wraps(coordinate: "xr.DataArray") -> bool:
        if not is_one_of(coordinate, LONGITUDES) or coordinate.dtype.kind not in "iuf" or coordinate.size < 3:
            return False
        ring = coordinate.to_numpy().astype(float)
        steps = (np.roll(ring, -1) - ring + 180) % 360 - 180
        return bool(np.allclose(steps, np.sign(steps[0]) * 360 / len(ring), rtol=0.01))

    return [str(axis) for axis in frame.dims if axis in frame.coords and wraps(frame[axis])]


def cell_areas(source: str, frame: "xr.DataArray") -> np.ndarray:
    """The cosine of each cell's latitude, in the order of a flattened frame."""
    found = [own for own in frame.coords.values() if is_one_of(own, LATITUDES)]
    if len(found) != 1 or found[0].dtype.kind not in "iuf" or (np.abs(found[0]) > 90).any():
        raise UsageError(
            f"task.weights=latitude needs one coordinate of latitudes in degrees, and {source} has "
            f"{list(map(str, frame.coords))}. Name it lat, or give it the units degrees_north."
        )
    latitudes = found[0].variable.set_dims(dict(frame.sizes))
    return np.cos(np.deg2rad(latitudes.to_numpy().astype(float))).ravel()
