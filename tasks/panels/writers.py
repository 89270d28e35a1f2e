"""Writing a table or a grid in the format that its file name asks for."""

import errno
import io
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError
from tdtrain.files import replacing, write_bytes, write_csv

from . import require_extra
from .series import unused_name

if TYPE_CHECKING:
    import xarray as xr

XLSX_ROWS = 2**20 - 1
XLSX_COLUMNS = 2**14


def table_writer(path: Path) -> Callable[[Path, pd.DataFrame], None]:
    writers = {".csv": write_csv, ".parquet": _write_parquet, ".xlsx": _write_workbook}
    if path.suffix.lower() not in writers:
        raise UsageError(f"output={path} must end in one of {', '.join(writers)}.")
    return writers[path.suffix.lower()]


def grid_writer(path: Path) -> Callable[[Path, "xr.Dataset"], None]:
    if path.suffix.lower() not in (".nc", ".nc4"):
        raise UsageError(f"output={path} must end in .nc: a grid is written as NetCDF.")
    require_extra("grid", "netCDF4")
    return _write_netcdf


def as_dataset(table: pd.DataFrame) -> "xr.Dataset":
    """A variable for each column, along `row`. What NetCDF has no type for becomes text."""
    import xarray as xr

    def stored(column: pd.Series) -> np.ndarray:
        is_plain = isinstance(column.dtype, np.dtype) and column.dtype.kind != "O"
        return column.to_numpy() if is_plain else column.astype(str).to_numpy(object)

    row = unused_name("row", table)
    return xr.Dataset({str(name).replace("/", "_"): (row, stored(each)) for name, each in table.items()})


def _write_netcdf(path: Path, dataset: "xr.Dataset") -> None:
    with replacing(path) as partial:
        partial.touch()  # so that a folder that cannot be written to is named as such
        try:
            dataset.to_netcdf(partial, engine="netcdf4")
        except (RuntimeError, PermissionError) as error:  # HDF5 does not pass the system's error on
            raise OSError(errno.EIO, f"{error}. Is the disk full?", str(path)) from error


def _write_parquet(path: Path, table: pd.DataFrame) -> None:
    with replacing(path) as partial:
        table.to_parquet(partial, index=False)


def _write_workbook(path: Path, table: pd.DataFrame) -> None:
    require_extra("xlsx", "openpyxl")
    from openpyxl import Workbook
    from openpyxl.utils import get_column_letter
    from openpyxl.utils.exceptions import IllegalCharacterError

    if len(table) > XLSX_ROWS or table.shape[1] > XLSX_COLUMNS:
        raise UsageError(
            f"The result has {len(table):,} rows and {table.shape[1]:,} columns, and a sheet holds "
            f"{XLSX_ROWS:,} and {XLSX_COLUMNS:,}. Write a .csv file."
        )
    book = Workbook()
    sheet = book.active
    sheet.title = "forecast"
    for place, (name, column) in enumerate(table.items(), 1):
        values = [name, *_as_cells(column)]
        for row, value in enumerate(values, 1):
            try:
                cell = sheet.cell(row, place, value)
            except IllegalCharacterError as error:
                raise UsageError(
                    "A label holds a control character, which xlsx cannot. Write a .csv file."
                ) from error
            if cell.data_type in ("f", "e"):  # openpyxl takes =A1 for a formula, and #N/A for an error
                cell.data_type, cell.quotePrefix = "s", True
        # A date that does not fit shows as ####.
        sheet.column_dimensions[get_column_letter(place)].width = (
            min(max(len(str(each)) for each in values[:100]), 40) + 2
        )
    book.save(content := io.BytesIO())
    write_bytes(path, content.getvalue())


def _as_cells(column: pd.Series) -> list[Any]:
    """Excel has no time zones, and no dates before 1900."""
    if column.dtype.kind == "M":
        column = column.dt.tz_localize(None)
        if column.min().year < 1900:
            column = column.astype(str)
        elif (column == column.dt.normalize()).all():
            column = column.dt.date
    return column.astype(object).where(column.notna(), None).tolist()
