"""Writing a table or a grid in the format that its file name asks for."""

import errno
import io
import json
from collections.abc import Callable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tdtrain.errors import UsageError
from tdtrain.files import replacing, write_bytes, write_csv

from . import require_extra
from .cells import TEXT
from .series import unused_name

if TYPE_CHECKING:
    import xarray as xr

XLSX_ROWS = 2**20 - 1
XLSX_COLUMNS = 2**14
XLSX_DIGITS = 15
XLSX_CHARACTERS = 2**15 - 1


def table_writer(path: Path) -> Callable[[Path, pd.DataFrame], None]:
    writers: dict[str, Callable[[Path, pd.DataFrame], None]] = {
        ".csv": write_csv,
        ".parquet": write_parquet,
        ".xlsx": write_workbook,
    }
    if path.suffix.lower() not in writers:
        raise UsageError(f"output={path} must end in one of {', '.join(writers)}.")
    return writers[path.suffix.lower()]


def grid_writer(path: Path) -> Callable[..., None]:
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
    return xr.Dataset({str(name).replace("/", "_"): (row, stored(column)) for name, column in table.items()})


def _write_netcdf(
    path: Path, dataset: "xr.Dataset", groups: Mapping[str, "xr.Dataset"] | None = None
) -> None:
    with replacing(path) as partial:
        partial.touch()  # so that a folder that cannot be written to is named as such
        try:
            _with_plain_attributes(dataset).to_netcdf(partial, engine="netcdf4")
            for name, group in (groups or {}).items():
                _with_plain_attributes(group).to_netcdf(partial, "a", group=name, engine="netcdf4")
        except (RuntimeError, PermissionError) as error:  # HDF5 does not pass the system's error on
            raise OSError(errno.EIO, f"{error}. Is the disk full?", str(path)) from error
        except (ValueError, TypeError) as error:
            raise UsageError(f"The result does not fit in NetCDF: {error}") from error


def _with_plain_attributes(dataset: "xr.Dataset") -> "xr.Dataset":
    """Zarr's may be any JSON, which NetCDF can hold only as text."""
    dataset = dataset.copy()
    owners: list[Any] = [dataset, *dataset.variables.values()]
    for owner in owners:
        owner.attrs = {
            key: json.dumps(value) if isinstance(value, bool | dict | None) else value
            for key, value in owner.attrs.items()
        }
    return dataset


def write_parquet(path: Path, table: pd.DataFrame, schema: pa.Schema | None = None) -> None:
    if schema is None:
        if table.columns.has_duplicates:
            twice = table.columns[table.columns.duplicated()][0]
            raise UsageError(f"Parquet cannot hold two columns named {twice!r}. Write a .csv or .xlsx file.")
        table = pd.DataFrame({str(name): _of_one_type(column) for name, column in table.items()})
    with replacing(path) as partial:
        pq.write_table(pa.Table.from_pandas(table, schema, preserve_index=None if schema else False), partial)


def _of_one_type(column: pd.Series) -> pd.Series:
    """A sheet's column may hold both text and numbers."""
    if column.dtype != object:
        return column
    try:
        is_whole = pa.types.is_integer(pa.array(column, from_pandas=True).type)
    except (pa.ArrowException, OverflowError):
        return column.astype(TEXT)
    return column.astype("Int64") if is_whole and column.hasnans else column


def write_workbook(path: Path, table: pd.DataFrame, title: str = "forecast") -> None:
    require_extra("xlsx", "openpyxl")
    from openpyxl import Workbook
    from openpyxl.utils import get_column_letter

    require_sheet_size(len(table), table.shape[1])
    book = Workbook()
    sheet = book.active
    sheet.title = title
    for place, (name, column) in enumerate(table.items(), 1):
        values = [name, *as_cells(column)]
        for row, value in enumerate(values, 1):
            put(sheet.cell(row, place), value)
        # A date that does not fit shows as ####.
        widest = max(len(str(value)) for value in values[:100])
        sheet.column_dimensions[get_column_letter(place)].width = min(widest, 40) + 2
    save_workbook(path, book)


def require_sheet_size(rows: int, columns: int) -> None:
    if rows > XLSX_ROWS or columns > XLSX_COLUMNS:
        raise UsageError(
            f"The result has {rows:,} rows and {columns:,} columns, and a sheet holds "
            f"{XLSX_ROWS:,} and {XLSX_COLUMNS:,}. Write a .csv file."
        )


def as_cells(column: pd.Series) -> list[Any]:
    """Excel has no time zones, and no dates before 1900."""
    if column.dtype.kind == "M":
        column = column.dt.tz_localize(None)
        if column.min().year < 1900:
            column = column.astype(TEXT)
        elif (column.dropna() == column.dropna().dt.normalize()).all():
            column = column.dt.date
    return [
        None if blank else value for value, blank in zip(column.astype(object), column.isna(), strict=True)
    ]


def put(cell: Any, value: Any) -> None:
    """What Excel would round, or has no type for, is written as text."""
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if isinstance(value, int | Decimal):
        fits = len(Decimal(value).as_tuple().digits) <= XLSX_DIGITS
    else:
        fits = isinstance(value, float | date | time | timedelta | None) and value not in (np.inf, -np.inf)
    if fits:
        cell.value = value
        return
    if ILLEGAL_CHARACTERS_RE.search(text := str(value)) or len(text) > XLSX_CHARACTERS:
        raise UsageError(
            f"xlsx cannot hold {text[:40]!r}, which is too long or has a control character. Write a CSV file."
        )
    cell.value = text
    if cell.data_type in ("f", "e"):  # openpyxl takes =A1 for a formula, and #N/A for an error
        cell.data_type, cell.quotePrefix = "s", True


def save_workbook(path: Path, book: Any) -> None:
    for cell in (cell for sheet in book.worksheets for row in sheet.iter_rows() for cell in row):
        if cell.data_type == "n" and cell.value is not None:  # openpyxl would drop a 17th digit
            cell.value, cell.data_type = str(cell.value), "n"
    book.save(content := io.BytesIO())
    write_bytes(path, content.getvalue())
