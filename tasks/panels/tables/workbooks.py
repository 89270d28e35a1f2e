"""Tables in xlsx, read as Excel shows them."""

import re
import warnings
import zipfile
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import pandas as pd

from tdtrain.errors import UsageError, require_choice

from .. import require_extra
from ..cells import Origin, RawTable, Sheet
from .columns import HEADER_ROWS, Columns

SHEET_BYTES = 2**30  # unzipped: a million rows of 25 columns


def read_workbook(path: Path, columns: Columns, title: str | None) -> RawTable:
    require_extra("xlsx", "openpyxl")
    from openpyxl import load_workbook

    if not path.stat().st_size:
        raise UsageError(f"{path.name} is empty.")
    with zipfile.ZipFile(path) as archive:
        if (size := max((member.file_size for member in archive.infolist()), default=0)) > SHEET_BYTES:
            raise UsageError(
                f"{path.name} unzips to {size / 2**30:.1f} GiB, and the limit is 1. Save it as CSV."
            )
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles and extensions
            with closing(load_workbook(path, read_only=True, data_only=True)) as book:
                title, number, header = _find_header(path.name, book, columns, title)
                places = columns.locate(path.name, _as_text(header))
                cells = _cells(book[title], number + 1, None, list(places.values()))
            rows = pd.DataFrame(
                cells, range(number + 1, number + 1 + len(cells)), list(places.values()), object
            )
            keys = [i for name, i in places.items() if name in (*columns.time, *columns.axes)]
            if (blank := rows[rows.notna().any(axis=1)].isna().any()).any() or rows.isna().all(axis=None):
                # Only a sheet that is loaded whole knows its merged cells.
                with closing(load_workbook(path, read_only=not blank[keys].any())) as book:
                    _require_computed(path.name, book[title], rows)
                    _fill_merged(book[title], rows, keys)
    except (KeyError, ParseError) as error:
        raise UsageError(f"Cannot read {path} as a workbook: {error}") from error
    headers, origin = (
        {name: header[i] for name, i in places.items()},
        Origin(number, sheet=Sheet(path, title, places)),
    )
    return RawTable(path.name, rows.set_axis(list(places), axis=1), headers, origin=origin)


def _find_header(source: str, book: Any, columns: Columns, title: str | None) -> tuple[str, int, list[Any]]:
    """The sheet, the header's row and its cells."""
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if title is not None:
        require_choice(f"task.sheet of {source}", title, sheets)
        sheets = {title: sheets[title]}
    candidates = {
        (name, number): ["" if cell is None else cell for cell in row]
        for name, sheet in sheets.items()
        for number, row in enumerate(_cells(sheet, 1, HEADER_ROWS), 1)
        if any(cell is not None for cell in row)
    }
    if not candidates:
        raise UsageError(f"{source} is empty.")
    (title, _), row = next(iter(candidates.items()))
    if columns.lack_header(_as_text(row)):
        found, fitting = (title, 0, [str(i) for i in range(len(row))]), {name for name, _ in candidates}
    else:
        likeness = {key: columns.likeness(_as_text(row)) for key, row in candidates.items()}
        best = max(likeness, key=likeness.__getitem__)
        found = (*best, candidates[best])
        names, width = likeness[best]
        fitting = {
            name
            for (name, _), (known, wide) in likeness.items()
            if names and known == names and wide >= width / 2
        }
        columns.locate(source, _as_text(found[2]))  # a misspelt name is the likelier mistake
    if len(fitting) > 1:
        raise UsageError(f"Sheets {sorted(fitting)} of {source} all fit. Choose one with task.sheet.")
    return found


def _cells(sheet: Any, first: int, last: int | None, places: list[int] | None = None) -> list[list[Any]]:
    sheet.reset_dimensions()  # some programs state them wrongly
    return [
        [_shown(row[i]) if i < len(row) else None for i in (range(len(row)) if places is None else places)]
        for row in sheet.iter_rows(min_row=first, max_row=last)
    ]


def _shown(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, datetime) and value.year == 1900 and not re.search("(?i)[dy]", cell.number_format):
        return value.time()  # hours that were added up past midnight
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if type(value) is int and re.fullmatch("00+", cell.number_format):
        return f"{value:0{len(cell.number_format)}}"
    return value


def _as_text(row: list[Any]) -> list[str]:
    return [str(cell) for cell in row]


def _require_computed(source: str, sheet: Any, rows: pd.DataFrame) -> None:
    """A script can write formulas without their results. Some may give no text, but not all."""
    blank, computed = [], False
    for number, row in enumerate(sheet.iter_rows(min_row=rows.index.start), rows.index.start):
        for i in rows.columns:
            if i < len(row) and row[i].data_type == "f":
                computed = computed or rows.at[number, i] is not None
                blank.append(row[i].coordinate)
        if computed:
            return
    if blank:
        raise UsageError(
            f"{source} has formulas without results, from cell {blank[0]}. Open it in a spreadsheet and save "
            "it."
        )


def _fill_merged(sheet: Any, rows: pd.DataFrame, keys: list[int]) -> None:
    for merged in getattr(sheet, "merged_cells", ()):
        if (place := merged.min_col - 1) in keys and merged.min_row in rows.index:
            rows.loc[merged.min_row : merged.max_row, place] = rows.at[merged.min_row, place]
