"""The ways of marking a missing value in NetCDF that xarray leaves as numbers."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

# What the NetCDF library stores in a masked or unwritten cell, if the variable names no _FillValue.
DEFAULT_FILL = {
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
    "int16": -32767,
    "uint16": 65535,
    "int32": -2147483647,
    "uint32": 4294967295,
}


def without_codes(values: np.ndarray, variable: "xr.DataArray", codes: list[float]) -> np.ndarray:
    """NaN at `codes`, at the default fill value, and outside the variable's valid range."""
    attrs, encoding = variable.attrs, variable.encoding
    stored = np.dtype(encoding.get("dtype", variable.dtype))
    scale, offset = float(encoding.get("scale_factor", 1)), float(encoding.get("add_offset", 0))
    slack = abs(scale) / 2 if stored.kind in "iu" else 0  # unpacking rounds
    if encoding.get("_FillValue") is None and stored.name in DEFAULT_FILL:
        codes = [*codes, DEFAULT_FILL[stored.name] * scale + offset]
    invalid = np.zeros(values.shape, bool)
    for code in codes:
        invalid |= np.isclose(values, code, rtol=1e-7, atol=slack)
    low, high = attrs.get("valid_range", (attrs.get("valid_min"), attrs.get("valid_max")))
    for bound, side in ((low, -1), (high, 1)):
        if bound is not None:
            # CF wants the range in stored units, but a float range on packed integers is in real ones.
            if stored.kind == "f" or np.asarray(bound).dtype.kind in "iu":
                bound, side = float(bound) * scale + offset, side * int(np.sign(scale))
            invalid |= side * (values - float(bound)) > slack
    return np.where(invalid, np.nan, values) if invalid.any() else values
