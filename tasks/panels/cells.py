"""Cells as a file holds them, and how a message names their rows and columns."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

TEXT = pd.StringDtype("pyarrow")
"""Of cells that are text. What plain `str` means, and makes of a blank, depends on pandas' version."""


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
    return f"row{'s' * (len(rows) > 1)} {shown}{more}"


def some(names: Sequence[Any], most: int = 5) -> str:
    return ", ".join(map(repr, names[:most])) + (
        f" and {len(names) - most:,} more" if len(names) > most else ""
    )
