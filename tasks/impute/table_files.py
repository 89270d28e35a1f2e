"""Writing a filled table. In the format that it was read from, it keeps what that has beside its values."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tdtrain.errors import UsageError, note
from tdtrain.files import replacing

from ..panels import writers
from ..panels.cells import TEXT, Sheet
from .filled_table import FilledTable


def write_filled(path: Path, table: FilledTable) -> None:
    suffix, origin, frame = path.suffix.lower(), table.given.origin, table.frame
    if suffix == ".csv" and table.given.separator:  # its cells were in a CSV file before, so none is guarded
        with replacing(path) as partial:
            options = {"sep": table.given.separator, "encoding": origin.encoding}
            frame.to_csv(partial, index=False, header=origin.header_row > 0, **options)
    elif suffix == ".parquet" and origin.schema:
        _rewrite_parquet(path, table, origin.schema)
    elif suffix == ".xlsx" and origin.sheet:
        _rewrite_workbook(path, table, origin.sheet)
    elif suffix == ".xlsx":  # without its zone, an hour that the clocks repeat would stand twice
        zoned = {name: TEXT for name, dtype in frame.dtypes.items() if getattr(dtype, "tz", None)}
        writers.write_workbook(path, frame.astype(zoned), "filled")
    else:
        writers.table_writer(path)(path, frame)


def _rewrite_parquet(path: Path, table: FilledTable, schema: pa.Schema) -> None:
    frame = table.frame
    fields = [
        schema.field(column.header).with_nullable(True)
        if column.name is not None and column.made is None
        else pa.Schema.from_pandas(frame[[column.header]], preserve_index=False).field(0)
        for column in table.columns
    ]
    index = [
        name for name in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(name, str)
    ]
    writers.write_parquet(
        path, frame.set_index(index) if index else frame, pa.schema(fields, schema.metadata)
    )


def _rewrite_workbook(path: Path, table: FilledTable, place: Sheet) -> None:
    """A copy of the whole workbook, in which only the new cells are written."""
    is_new, header_row = table.rows.is_new, table.given.origin.header_row
    adds_columns = any(column.name is None and column.made is not None for column in table.columns)
    book = _load_values(place.path, moves=adds_columns or bool(is_new.any()))
    sheet = book[place.title]
    follows = table.numbers.to_numpy()[np.maximum.accumulate(table.rows.given)]
    rows = follows + is_new.cumsum()
    writers.require_sheet_size(sheet.max_row + is_new.sum(), len(table.columns))
    _insert_rows(sheet, follows[is_new])
    number = inserted = 0
    for column in table.columns:
        if column.name is not None:
            number = place.columns[column.name] + 1 + inserted
        elif column.made is None:  # a band or a mark
            number = sheet.max_column + 1
        else:
            number, inserted = number + 1, inserted + 1
            sheet.insert_cols(number)
        if column.name is None and header_row:
            writers.put(sheet.cell(header_row, number), column.header)
        written = is_new | (column.name is None) | (False if column.made is None else column.made)
        for i, value in zip(np.flatnonzero(written), writers.as_cells(column.cells[written]), strict=True):
            cell = sheet.cell(rows[i], number)
            if is_new[i]:
                cell.number_format = sheet.cell(rows[i - 1], number).number_format
            if value is not None and cell.coordinate not in sheet.merged_cells:
                writers.put(cell, value)
    writers.save_workbook(path, book)


def _load_values(path: Path, moves: bool) -> Any:
    """openpyxl keeps a formula or its result, and only a spreadsheet could read the formula alone."""
    from openpyxl import load_workbook

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles and extensions
        book, results = load_workbook(path), load_workbook(path, data_only=True)
    formulas = [
        cell
        for sheet in book.worksheets
        for row in sheet.iter_rows()
        for cell in row
        if cell.data_type == "f"
    ]
    stored = [results[cell.parent.title][cell.coordinate] for cell in formulas]
    if any(result.value is not None for result in stored):
        note(f"The formulas of {path.name} are written as their results, which do not count the new values.")
        return results
    if formulas and moves:
        raise UsageError(
            f"{path.name} has formulas without results, from cell {formulas[0].coordinate}, whose cells the "
            "new steps would move. Open it in a spreadsheet and save it."
        )
    return book


def _insert_rows(sheet: Any, follows: np.ndarray) -> None:
    """An empty row below each of these. `insert_rows` would move the whole sheet for each."""
    from openpyxl.worksheet.cell_range import CellRange

    stop, width = sheet.max_row, sheet.max_column
    for row in np.unique(follows)[::-1].tolist():
        if stop > row:
            block = CellRange(min_col=1, min_row=row + 1, max_col=width, max_row=stop)
            sheet.move_range(block, rows=int(np.searchsorted(follows, row, "right")))
        stop = row
    merged = list(sheet.merged_cells.ranges)
    for cells in merged:
        cells.max_row += int(np.searchsorted(follows, cells.max_row))
        cells.min_row += int(np.searchsorted(follows, cells.min_row))
    sheet.merged_cells.ranges = set(merged)
