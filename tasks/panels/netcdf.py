"""Reading the variables of a NetCDF file or Zarr store, a few steps at a time."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError, suggestion

from . import require_extra
from .calendars import Calendar, Timestamps
from .panel import unknown_labels
from .tables import plain_name

if TYPE_CHECKING:
    import xarray as xr

UNNAMED = "value"


@runtime_checkable
class XarrayObject(Protocol):
    """A `Dataset` or a `DataArray`, named without importing xarray, which is optional."""

    dims: Any
    coords: Any


def open_grid(source: Any) -> "xr.Dataset":
    if isinstance(source, XarrayObject):
        grid: Any = source
        return grid if hasattr(grid, "data_vars") else grid.to_dataset(name=grid.name or UNNAMED)
    path = Path(source).expanduser()
    if not path.exists():
        raise UsageError(f"There is no file {source}.")
    require_extra("grid", "xarray", "zarr" if path.is_dir() else "netCDF4")
    import xarray as xr

    options: dict[str, Any] = (
        {"engine": "zarr", "consolidated": False} if path.is_dir() else {"engine": "netcdf4"}
    )
    try:
        return xr.open_dataset(path, cache=False, decode_coords="all", decode_timedelta=False, **options)
    except (OSError, ValueError, KeyError, OverflowError) as error:
        raise UsageError(f"Cannot read {source} as NetCDF or Zarr: {error}") from error


def find_name(source: str, kind: str, name: str, names: list[str], key: str) -> str:
    """The file's own spelling of a variable or dimension."""
    found = [name] if name in names else [each for each in names if plain_name(each) == plain_name(name)]
    if len(found) != 1:
        raise UsageError(
            f"{source} has no {kind} {name!r}.{suggestion(name, names)} It has {names}. Check {key}."
        )
    return found[0]


def time_dimension(source: str, dataset: "xr.Dataset", given: list[str]) -> str:
    """The one given, or the only one of dates, or the one named time."""
    dimensions = [str(name) for name in dataset.sizes]
    if len(given) > 1:
        raise UsageError(f"task.time names one dimension of a grid, not {given}.")
    dated = [name for name in dimensions if _holds_dates(dataset[name].to_numpy())]
    return find_name(
        source, "dimension", (given or (dated if len(dated) == 1 else ["time"]))[0], dimensions, "task.time"
    )


def grid_times(source: str, coordinate: "xr.DataArray") -> Timestamps:
    times = coordinate.to_numpy()
    if not len(times) or pd.isna(times).any():
        raise UsageError(f"Coordinate {coordinate.name!r} of {source} is empty or has a missing time.")
    if times.dtype.kind == "M":
        dates = pd.DatetimeIndex(times)
        rounded = dates.round("s")  # a fraction of a day, stored as a float, decodes to just off the second
        return Timestamps.of_dates(rounded if rounded.is_unique else dates)
    if _holds_dates(times):
        return Timestamps.of_cftime(times)
    if times.dtype.kind not in "iuf" or (times % 1).any():
        raise UsageError(
            f"Coordinate {coordinate.name!r} of {source} holds neither dates nor whole numbers. "
            "Give it CF units, such as 'days since 2000-01-01', or number the steps."
        )
    return Timestamps.of_numbers(times)


def coordinate_labels(source: str, coordinate: "xr.DataArray") -> list[Any]:
    values = coordinate.to_numpy()
    labels = values.tolist() if values.dtype.kind in "iuf" else values.astype(str).tolist()
    if pd.isna(values).any() or len(set(labels)) < len(labels):
        raise UsageError(
            f"Coordinate {coordinate.name!r} of {source} has a missing or repeated label. Mend it."
        )
    return labels


def label_places(source: str, axis: str, labels: list[Any], known: list[Any]) -> np.ndarray:
    """Each label's place among `known`. A coordinate saved in single precision is still the same one."""
    places = pd.Index(known).get_indexer(labels)
    if (places < 0).any() and not any(isinstance(each, str) for each in (labels[0], known[0])):
        single = pd.Index(np.array(known, np.float32))
        if single.is_unique:
            places = single.get_indexer(np.array(labels, np.float32))
    if (places < 0).any():
        raise unknown_labels(source, axis, [labels[i] for i in np.flatnonzero(places < 0)], known)
    return places


class GridValues:
    """`(steps, keys, channels)` values that stay on disk. `cells` is each key's place in a frame, or -1."""

    def __init__(
        self,
        source: str,
        variables: list["xr.DataArray"],
        sizes: dict[str, int],
        calendar: Calendar,
        cells: np.ndarray,
        missing: list[str],
    ) -> None:
        self.source, self.variables, self.cells = source, variables, cells
        self.missing = pd.to_numeric(missing, errors="coerce").tolist()
        self.time, *_ = self.sizes = sizes
        self.shape = (calendar.length, len(cells), len(variables))
        self.frames = np.full(calendar.length, -1)
        self.frames[calendar.steps] = np.arange(len(calendar.steps))
        if (repeated := self.frames[calendar.steps] != np.arange(len(calendar.steps))).any():
            step = calendar.steps[repeated.argmax()]
            raise UsageError(
                f"{source} has the time {calendar.name(step)} more than once, at positions "
                f"{repeated.argmax()} and {self.frames[step]} of {self.time!r}. Remove one, or set a finer "
                "task.frequency."
            )

    def __getitem__(self, steps: slice, /) -> np.ndarray:
        frames = self.frames[steps]
        values = np.full((len(frames), *self.shape[1:]), np.nan)
        if len(held := np.flatnonzero(frames >= 0)):
            for channel, variable in enumerate(self.variables):
                values[held, :, channel] = self._read(variable, frames[held]).take(self.cells, 1)
            values[:, self.cells < 0] = np.nan
        return values

    def _read(self, variable: "xr.DataArray", frames: np.ndarray) -> np.ndarray:
        """`(frames, cells)`. A variable without one of the dimensions is the same all along it."""
        in_a_row = (np.diff(frames) == 1).all()
        which = slice(frames[0], frames[-1] + 1) if in_a_row else frames
        try:
            part = variable.variable.isel({self.time: which}, missing_dims="ignore").compute()
        except (OSError, RuntimeError, ValueError) as error:
            raise UsageError(f"Cannot read {variable.name!r} from {self.source}: {error}") from error
        values = part.set_dims(self.sizes | {self.time: len(frames)}).to_numpy().reshape(len(frames), -1)
        values = without_codes(values, variable, self.missing)
        if np.isinf(values).any():
            raise UsageError(
                f"Variable {variable.name!r} of {self.source} has infinite values. Make them NaN."
            )
        return values


def _holds_dates(values: np.ndarray) -> bool:
    return values.dtype.kind == "M" or (len(values) > 0 and hasattr(values[0], "calendar"))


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
