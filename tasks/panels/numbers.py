"""Numbers as people write them."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tdtrain.errors import UsageError

from .tables import RawTable, rows_text

Decimal = Literal["point", "comma"]

MISSING = ("na", "n/a", "nan", "null", "none", "#n/a", "-", "–", "—")
BOOLEANS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
UNIT_SIGNS = "[$€£¥₹%]"
SPACES = "[ '’\u00a0\u202f]"
MARKS: dict[Decimal, tuple[str, str]] = {"point": (".", ","), "comma": (",", ".")}  # decimal, thousands


def read_numbers(
    table: RawTable, names: Sequence[str], decimal: Decimal | None = None, missing: Sequence[str] = ()
) -> np.ndarray:
    """`(rows, columns)` numbers, NaN where a value is missing."""
    markers = [*MISSING, *(marker.casefold() for marker in missing)]
    texts = {name: _written(table.rows[name], markers) for name in names if table.rows[name].dtype == "str"}
    mark = decimal or _decimal_mark(table, texts)
    values = np.empty((len(table.rows), len(names)))
    for i, name in enumerate(names):
        column = table.rows[name]
        if column.dtype.kind == "M":
            raise UsageError(f"Column {name!r} of {table.name} holds dates, where numbers are needed.")
        values[:, i] = _parsed(table, texts[name], mark) if name in texts else column.astype(float)
        values[np.isin(values[:, i], pd.to_numeric(list(missing), errors="coerce")), i] = np.nan
        if (infinite := np.isinf(values[:, i])).any():
            raise _not_numbers(table, column[infinite].astype(str))
    return values


def _written(text: pd.Series, markers: Sequence[str]) -> pd.Series:
    """Bare numbers: yes and no become 1 and 0, and the column's one currency or per cent sign goes."""
    lower = text.str.lower()
    blank = lower.isna() | lower.isin(markers)
    if (blank | lower.isin(list(BOOLEANS))).all():
        return lower.mask(blank).replace(BOOLEANS)
    text = text.mask(blank).str.replace("\u2212", "-")
    if sign := re.search(UNIT_SIGNS, text[blank.idxmin()]):
        text = text.str.replace(rf"^([+-]?)[{sign[0]}]{SPACES}?|{SPACES}?[{sign[0]}]$", r"\1", regex=True)
    return text


def _fits(text: pd.Series, mark: Decimal) -> pd.Series:
    point, thousands = MARKS[mark]
    whole = rf"([0-9]+|[1-9][0-9]{{0,2}}(([{thousands}]|{SPACES})[0-9]{{3}})+)"
    number = rf"[+-]?({whole}([{point}][0-9]*)?|[{point}][0-9]+)([eE][+-]?[0-9]+)?"
    return text.isna() | text.str.fullmatch(number)


def _decimal_mark(table: RawTable, texts: dict[str, pd.Series]) -> Decimal:
    """The mark that fits more of the values. Only 1,234 and, among semicolons, 1.234 can fit both."""
    doubtful = "[,.]" if table.separator == ";" else ","
    marked = [text[text.str.contains(doubtful)] for text in texts.values()]
    if not any(len(text) for text in marked):
        return "point"
    point, comma = (sum(_fits(text, mark).sum() for text in texts.values()) for mark in MARKS)
    if point == comma:
        for text in marked:
            if len(either := text[_fits(text, "point")]):
                raise UsageError(
                    f"In column {text.name!r} of {table.name}, {either.iloc[0]!r} (row {either.index[0]}) "
                    "could hold a decimal mark or a thousands mark. Set task.decimal=point or "
                    "task.decimal=comma."
                )
    return "comma" if comma > point else "point"


def _parsed(table: RawTable, text: pd.Series, mark: Decimal) -> np.ndarray:
    if not (fits := _fits(text, mark)).all():
        raise _not_numbers(table, text[~fits])
    point, thousands = MARKS[mark]
    bare = text.str.replace(f"[{thousands}]|{SPACES}", "", regex=True).str.replace(point, ".")
    return pc.cast(pa.array(bare), pa.float64()).to_numpy(zero_copy_only=False)


def _not_numbers(table: RawTable, text: pd.Series) -> UsageError:
    first = text.iloc[0][:40]
    if len(text) == table.rows[text.name].count():
        return UsageError(
            f"Column {text.name!r} of {table.name} holds text, such as {first!r} in row {text.index[0]}, and "
            "targets and covariates must be numbers. If it tells series apart, it belongs in task.axes."
        )
    return UsageError(
        f"Column {text.name!r} of {table.name} has {first!r} where a number is needed, in "
        f"{rows_text(text.index)}. Mend it or, if it means that there is no value, "
        f'set "task.missing=[{first!r}]". task.decimal chooses between a decimal point and comma.'
    )
