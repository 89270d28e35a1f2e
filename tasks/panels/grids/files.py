"""Opening what `task.path` may be for a grid: xarray, a NetCDF file, a Zarr store, or several of them."""

import os
import re
import warnings
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from tdtrain.data.task import Task
from tdtrain.errors import UsageError, note

from .. import require_extra
from ..cells import some

if TYPE_CHECKING:
    import xarray as xr

UNNAMED = "value"
SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf", ".h5", ".hdf5")
ZARR_MARKERS = ("zarr.json", ".zgroup")
MONTHS_SINCE = re.compile(r"(?i)\s*(month|year)s?\s+since\s+(\d{1,4})(?:-(\d\d?))?(?:-(\d\d?))?")
TIME_ENCODING = ("units", "calendar", "_FillValue")
REFERENCES = ("grid_mapping", "bounds", "climatology", "cell_measures", "formula_terms", "geometry")
"""CF's attributes that name other variables."""


@runtime_checkable
class XarrayObject(Protocol):
    """A `Dataset` or a `DataArray`, named without importing xarray, which is optional."""

    dims: Any
    coords: Any


def open_grid(source: Any) -> dict[str, "xr.Dataset"]:
    """Each file by its name. Values stay on disk."""
    return {name: decoded(name, dataset) for name, dataset in open_stored(source).items()}


def open_stored(source: Any) -> dict[str, "xr.Dataset"]:
    """As `open_grid`, with each value and attribute as it is stored."""
    if not isinstance(source, str | Path):
        dataset = source if hasattr(source, "data_vars") else source.to_dataset(name=source.name or UNNAMED)
        numbered = {name: str(name) for name in dataset.data_vars if not isinstance(name, str)}
        return {"the xarray data": dataset.rename(numbered)}
    path = Path(source).expanduser()
    if path.is_file():
        return {path.name: _open(path)}
    found = _files_and_stores(path)
    if not found and not path.exists():
        raise UsageError(f"There is no file {source}.")
    grids = list(filter(_is_grid_file, found))
    if not grids:
        raise UsageError(f"{source} holds no NetCDF file or Zarr store.")
    if others := [file.name for file in found if file not in grids]:
        note(f"Left out of {path.name}, as neither NetCDF nor Zarr: {some(others)}.")
    common = os.path.commonpath([file.absolute().parent for file in grids])
    return {str(file.absolute().relative_to(common)): _open(file) for file in grids}


def is_grid(source: Any) -> bool:
    """Whether a source that might be a table is xarray, or has a NetCDF file or Zarr store in it."""
    if not isinstance(source, str | Path):
        return hasattr(source, "coords") and not isinstance(source, pd.DataFrame)
    return any(map(_is_grid_file, _files_and_stores(Path(source).expanduser())))


def _is_grid_file(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in SUFFIXES or _magic(path)[:3] in (b"CDF", b"\x89HD")


def reopen_files() -> None:
    """For a forked worker. It shares each open file's offset with its parent, which NetCDF-3 reads by."""
    from xarray.backends.file_manager import FILE_CACHE

    for key in list(FILE_CACHE):
        if "r" in key:  # the mode; xarray opens the file again when it is next read
            FILE_CACHE.pop(key).close()


def _files_and_stores(path: Path) -> list[Path]:
    """A Zarr store stands for all the files in it."""

    @cache
    def is_store(folder: Path) -> bool:
        return any((folder / marker).exists() for marker in ZARR_MARKERS)

    files = [path] if is_store(path) else Task.data_files(path)
    around = {file: [folder for folder in file.parents if folder not in path.parents] for file in files}
    return list(dict.fromkeys(next(filter(is_store, around[file][::-1]), file) for file in files))


def _magic(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(4)


def subgroups(stored: "xr.Dataset") -> dict[str, "xr.Dataset"]:
    """The groups below the root of a file that `open_stored` opened."""
    import xarray as xr

    path = Path(stored.encoding["source"])
    return {name: group for name, group in xr.open_groups(path, **_options(path)).items() if name != "/"}


def _options(path: Path) -> dict[str, Any]:
    engine = {"engine": "zarr", "consolidated": False} if path.is_dir() else {"engine": "netcdf4"}
    decoders = ("mask_and_scale", "decode_times", "decode_timedelta", "decode_coords")
    return engine | dict.fromkeys(decoders, False) | {"cache": False}


def _open(path: Path) -> "xr.Dataset":
    require_extra("grid", "xarray", "zarr" if path.is_dir() else "netCDF4")
    import xarray as xr

    try:
        dataset = xr.open_dataset(path, **_options(path))
    except (OSError, ValueError, KeyError, OverflowError, RuntimeError, MemoryError) as error:
        raise UsageError(f"Cannot read {path} as NetCDF or Zarr: {error}") from error
    if path.is_file() and _is_cut_short(path, dataset):
        raise UsageError(f"{path} is truncated: it is shorter than its header says. Fetch or write it again.")
    return dataset


def _is_cut_short(path: Path, stored: "xr.Dataset") -> bool:
    """The NetCDF library reads zeros past the end of a classic file. HDF5 notices by itself."""
    from scipy.io import netcdf_file

    magic = _magic(path)
    if magic[:3] != b"CDF":
        return False
    if path.stat().st_size < stored.nbytes:
        return True
    if magic == b"CDF\x05":  # which SciPy cannot read
        return False
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            netcdf_file(file, mmap=True).close()  # maps every variable, and reads none
        except (ValueError, IndexError, TypeError):
            return True
    return False


def decoded(source: str, stored: "xr.Dataset") -> "xr.Dataset":
    """By the CF conventions. A variable that another's attribute names becomes a coordinate."""
    import xarray as xr

    dataset = stored.copy()
    for name, index in stored.indexes.items():  # pandas' own types, which CF lacks
        if isinstance(index, pd.PeriodIndex):
            dataset = dataset.assign_coords({name: index.to_timestamp()})
        elif getattr(index, "tz", None):
            dataset = dataset.assign_coords({name: index.tz_convert(None)})
    for name, variable in stored.variables.items():
        if since := months_since(variable):
            attrs = {key: value for key, value in variable.attrs.items() if key not in TIME_ENCODING}
            counts = variable.to_numpy() if variable.ndim <= 1 else None
            is_time = counts is not None and np.isfinite(counts).all()
            dataset[name] = (
                variable.dims,
                _dates_of_months(counts, since) if is_time else variable.data,
                attrs,
            )
    try:
        with warnings.catch_warnings(action="ignore"):
            dataset = xr.decode_cf(dataset, decode_coords="all", decode_timedelta=False)
    except (ValueError, TypeError, OverflowError) as error:
        raise UsageError(f"Cannot decode {source}: {str(error).split(' Try opening')[0]}") from error
    for name, variable in dataset.variables.items():  # xarray took these from the attributes
        described = stored.variables[name].encoding | stored.variables[name].attrs
        variable.attrs |= {key: described[key] for key in REFERENCES if key in described}
        variable.encoding = {key: value for key, value in variable.encoding.items() if key not in REFERENCES}
    return dataset


def months_since(variable: "xr.Variable") -> re.Match[str] | None:
    """Its units, if they are months or years of no one length."""
    since = MONTHS_SINCE.match(str(variable.attrs.get("units", "")))
    is_even = since and variable.attrs.get("calendar") == "360_day" and since[1].lower() == "month"
    return None if is_even else since


def _dates_of_months(counts: Any, since: re.Match[str]) -> np.ndarray:
    """xarray refuses these. Half a month is its middle."""
    unit, year, month, day = since.groups()
    months = counts.astype(float) * (12 if unit.lower() == "year" else 1)
    whole = np.floor(months + 0.02)
    starts = (12 * (int(year) - 1970) + int(month or 1) - 1 + whole.astype(np.int64)).astype("datetime64[M]")
    days = np.minimum(int(day or 1) - 1 + np.round((months - whole).clip(0) * 30), 30).astype(
        "timedelta64[D]"
    )
    dates = np.minimum(starts + days, (starts + 1) - np.timedelta64(1, "D"))
    return pd.to_datetime(np.ravel(dates)).to_numpy().reshape(counts.shape)
