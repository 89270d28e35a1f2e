"""Numbers as people write them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal as DecimalNumber
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tdtrain.errors import UsageError

from ...missing_codes import is_code
from ..cells import TEXT, RawTable, rows_text

Decimal = Literal["point", "comma"]

MISSING = ("na", "n/a", "nan", "null", "none", "-", "–", "—", ".", "..", "...", "…", ":")
# A formula that failed, in any language: #DIV/0!, #NAME?, #WERT!, #N/A, #NV, #GETTING_DATA or Err:502.
SPREADSHEET_ERROR = r"(#[^\d#].*[!?]|#(n/?[a-z]|н/д|[a-z]+_[a-z]+)|err: ?\d{3})"
BOOLEANS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
UNIT_SIGNS = "[$€£¥₹%]"
SPACES = "[ '’\u00a0\u202f]"
MARKS: dict[Decimal, tuple[str, str]] = {"point": (".", ","), "comma": (",", ".")}  # decimal, thousands


class NumberHints(NamedTuple):
    """The keys that settle how numbers are read, and what a finished run found in its own data."""

    decimal: Decimal | None = None
    missing: Sequence[str] = ()
    usual_decimal: Decimal | None = None

    @property
    def markers(self) -> list[str]:
        return [*MISSING, *(marker.casefold() for marker in self.missing)]


def read_numbers(table: RawTable, names: Sequence[str], hints: NumberHints) -> tuple[np.ndarray, Decimal]:
    """`(rows, columns)` numbers, NaN where missing; and the decimal mark of those that were text."""
    parts = {name: _numbers_and_text(table.rows[name]) for name in names}
    if "comma" not in (hints.decimal, hints.usual_decimal) and table.separator != ";":
        with suppress(pa.ArrowInvalid):  # most files have bare numbers, which need no search for their marks
            parts |= {
                name: (_bare(text, hints.markers), None)
                for name, (own, text) in parts.items()
                if own is None and text is not None
            }
    texts = {name: _written(text, hints.markers) for name, (_, text) in parts.items() if text is not None}
    mark = hints.decimal or _decimal_mark(table, texts, hints.usual_decimal)
    codes = pd.to_numeric(
        [marker.replace(",", ".") if mark == "comma" else marker for marker in hints.missing], errors="coerce"
    )
    values = np.empty((len(table.rows), len(names)))
    for i, name in enumerate(names):
        column, (numbers, _) = table.rows[name], parts[name]
        if column.dtype.kind == "M":
            raise UsageError(f"Column {name!r} of {table.name} holds dates, where numbers are needed.")
        if name in texts:
            written = _parsed(table, texts[name], mark)
            numbers = written if numbers is None else np.where(np.isnan(numbers), written, numbers)
        assert numbers is not None
        values[:, i] = numbers
        values[is_code(numbers, codes), i] = np.nan
        if (infinite := np.isinf(values[:, i])).any():
            raise _not_numbers(table, column[infinite].astype(str))
    return values, mark


def holds_numbers(column: pd.Series, hints: NumberHints) -> bool:
    """Whether most of its values are numbers, so that any other is a mistake to be named."""
    numbers, text = _numbers_and_text(column)
    count = 0 if numbers is None else (~np.isnan(numbers)).sum()
    if text is None:
        return count > 0 and column.dtype.kind != "b"
    with suppress(pa.ArrowInvalid):
        return count + (~np.isnan(_bare(text, hints.markers))).sum() > 0
    text = _written(text.mask(text.str.lower().isin(list(BOOLEANS)), "text"), hints.markers).dropna()
    fitting = max(_fits(text, mark).sum() for mark in MARKS)
    return count + fitting > len(text) - fitting


def holds_ids(column: pd.Series) -> bool:
    """Whether it has whole numbers so long that a float would lose their last digits."""
    cells = column.dropna()
    if cells.empty or not re.fullmatch(r"\d{16,}", str(cells.iloc[-1])):
        return False
    return bool(cells.astype(TEXT).str.isdecimal().all())


def _numbers_and_text(column: pd.Series) -> tuple[np.ndarray | None, pd.Series | None]:
    """A cell that is a number already is not spelled out and read again, which would depend on the marks."""
    if column.dtype == TEXT:
        return None, column
    if column.dtype.kind == "M":
        return None, None
    if column.dtype.kind == "c":
        raise UsageError(
            f"Column {column.name!r} holds complex numbers. Give each of their two parts a column."
        )
    if column.dtype.kind in "iufb":
        size = column.dtype.itemsize if column.dtype.kind == "f" else 8
        return column.to_numpy(f"f{size}", na_value=np.nan), None
    is_number = column.map(lambda cell: isinstance(cell, Real | DecimalNumber | np.bool_)).astype(bool)
    return column.where(is_number).to_numpy(float, na_value=np.nan), column.mask(is_number).astype(TEXT)


def _bare(text: pd.Series, markers: Sequence[str]) -> np.ndarray:
    cells = pa.array(text)
    blank = pc.is_in(pc.utf8_lower(cells), pa.array(markers, cells.type))
    return pc.cast(pc.if_else(blank, None, cells), pa.float64()).to_numpy(zero_copy_only=False)


def _written(text: pd.Series, markers: Sequence[str]) -> pd.Series:
    """Bare numbers: yes and no become 1 and 0, and the column's one currency or per cent sign goes."""
    lower = text.str.lower()
    blank = lower.isin(markers) | lower.str.fullmatch(SPREADSHEET_ERROR, na=True).astype(bool)
    if (blank | lower.isin(list(BOOLEANS))).all():
        return lower.mask(blank).replace(BOOLEANS)
    text = text.mask(blank).str.replace("\u2212", "-")
    if sign := re.search(UNIT_SIGNS, text.iloc[blank.argmin()]):
        text = text.str.replace(rf"^([+-]?)[{sign[0]}]{SPACES}?|{SPACES}?[{sign[0]}]$", r"\1", regex=True)
    return text


def _fits(text: pd.Series, mark: Decimal) -> pd.Series:
    point, thousands = MARKS[mark]
    whole = rf"([0-9]+|[1-9][0-9]{{0,2}}(([{thousands}]|{SPACES})[0-9]{{3}})+)"
    number = rf"[+-]?({whole}([{point}][0-9]*)?|[{point}][0-9]+)([eE][+-]?[0-9]+)?"
    return text.str.fullmatch(number, na=True).astype(bool)


def _decimal_mark(table: RawTable, texts: dict[str, pd.Series], usual: Decimal | None) -> Decimal:
    """The mark that fits more of the values. Only 1,234 and, among semicolons, 1.234 can fit both."""
    doubtful = "[,.]" if table.separator == ";" or usual == "comma" else ","
    marked = [text[text.str.contains(doubtful, na=False)] for text in texts.values()]
    if not any(len(text) for text in marked):
        return "point"
    point, comma = (sum(_fits(text, mark).sum() for text in texts.values()) for mark in MARKS)
    if point == comma and usual == "comma" and table.separator != ",":
        return usual
    if point == comma:
        for text in marked:
            if len(either := text[_fits(text, "point")]):
                raise UsageError(
                    f"In column {text.name!r} of {table.name}, {either.iloc[0]!r} "
                    f"({rows_text(either.index[:1])}) could hold a decimal mark or a thousands mark. Set "
                    "task.decimal=point or task.decimal=comma."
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
            f"Column {text.name!r} of {table.name} holds text, such as {first!r} in "
            f"{rows_text(text.index[:1])}, where numbers are needed. If it tells series apart, it "
            "belongs in task.axes."
        )
    return UsageError(
        f"Column {text.name!r} of {table.name} has {first!r} where a number is needed, in "
        f"{rows_text(text.index)}. Mend it or, if it means that there is no value, "
        f'set "task.missing=[{first!r}]". task.decimal chooses between a decimal point and comma.'
    )
