"""Cells as a file holds them, and how a message names their rows and columns."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from tdtrain.errors import note

TEXT = pd.StringDtype("pyarrow")
"""Of cells that are text. What plain `str` means, and makes of a blank, depends on pandas' version."""


class Sheet(NamedTuple):
    """Where a table lies in a workbook. `columns` count from 0."""

    path: Path
    title: str
    columns: dict[str, int]


class Origin(NamedTuple):
    """What a file has beside its cells, so that it can be written again as it was."""

    header_row: int = 1
    """0 if there is no header."""
    encoding: str = "utf-8"
    sheet: Sheet | None = None
    schema: pa.Schema | None = None


@dataclass
class RawTable:
    """Columns under the names asked for, indexed by row number as an editor shows it."""

    name: str
    rows: pd.DataFrame
    headers: dict[str, Any]
    """Each column's name as the file spells it."""
    separator: str = ""
    originals: dict[str, pd.Series] = field(default_factory=dict)
    """Columns whose cells have types, which a result takes again."""
    revision: str | None = None
    """Of a data set on the hub."""
    untouched: pd.DataFrame | None = None
    spellings: dict[str, Any] = field(default_factory=dict)
    """With `Columns.whole`: all the cells and headers, before they were tidied."""
    origin: Origin = Origin()  # noqa: RUF009

    def drop_margins(self, rows: Sequence[Any] | pd.Index) -> None:
        """Units, totals and remarks. Those of a sheet or a text file are no part of a result either."""
        self.rows = self.rows.drop(rows)
        if self.untouched is not None and not self.originals:
            self.untouched = self.untouched.drop(rows)
        note(f"Left out as units, totals or remarks: {rows_text(rows)} of {self.name}.")

    def as_given(self, name: str, column: pd.Series) -> Any:
        """Some rows of a column, as they were before they were tidied."""
        return (self.originals[name].loc[column.index] if name in self.originals else for_user(column)).array


def for_user(column: pd.Series) -> pd.Series:
    """A file's text in the type that pandas itself would give it."""
    if column.dtype != TEXT:
        return column
    return pd.Series(column.to_numpy(object, na_value=np.nan), column.index)


def plain_name(name: object) -> str:
    """A column's name without the case, spaces and dashes that people vary."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", str(name)).casefold())


def rows_text(rows: Sequence[Any] | pd.Index) -> str:
    """A row of a table in several files is a file's name and a number."""
    shown = ", ".join(f"{row[1]} of {row[0]}" if isinstance(row, tuple) else str(row) for row in rows[:3])
    more = f" and {len(rows) - 3:,} more" if len(rows) > 3 else ""
    return f"row{'s' if len(rows) > 1 else ''} {shown}{more}"


def some(names: Sequence[Any], most: int = 5) -> str:
    return ", ".join(map(repr, names[:most])) + (
        f" and {len(names) - most:,} more" if len(names) > most else ""
    )
