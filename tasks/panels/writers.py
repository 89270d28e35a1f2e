"""Writing a table or a grid in the format that its file name asks for."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from tdtrain.errors import UsageError
from tdtrain.files import replacing, write_csv

from . import require_extra

if TYPE_CHECKING:
    import xarray as xr

XLSX_ROWS = 2**20 - 1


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


def _write_netcdf(path: Path, dataset: "xr.Dataset") -> None:
    with replacing(path) as partial:
        dataset.to_netcdf(partial, engine="netcdf4")


def _write_parquet(path: Path, table: pd.DataFrame) -> None:
    with replacing(path) as partial:
        table.to_parquet(partial, index=False)


def _write_workbook(path: Path, table: pd.DataFrame) -> None:
    require_extra("xlsx", "openpyxl")
    from openpyxl.utils.exceptions import IllegalCharacterError

    if len(table) > XLSX_ROWS:
        raise UsageError(
            f"The forecast has {len(table):,} rows, and a sheet holds {XLSX_ROWS:,}. Write a .csv file."
        )
    table = table.astype(dict.fromkeys(table.select_dtypes("datetimetz"), str))  # Excel has no time zones
    with (
        replacing(path) as partial,
        partial.open("wb") as file,
        pd.ExcelWriter(file, engine="openpyxl") as book,
    ):
        try:
            table.to_excel(book, sheet_name="forecast", index=False)
        except IllegalCharacterError as error:
            raise UsageError(
                "A label holds a control character, which xlsx cannot. Write a .csv file."
            ) from error
        for row in book.sheets["forecast"].iter_rows():
            for cell in row:
                if cell.data_type in ("f", "e"):  # openpyxl takes =A1 for a formula, and #N/A for an error
                    cell.data_type, cell.quotePrefix = "s", True
