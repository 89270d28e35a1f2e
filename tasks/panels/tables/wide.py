"""Wide tables: a column for each series, or a column for each time."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError, note

from ..cells import TEXT, RawTable, rows_text, some
from ..panel import in_order
from ..time.parsing import are_times
from .columns import Columns, of_one_type
from .numbers import Decimal, NumberHints, holds_ids, holds_numbers, read_numbers

TIME = "time"
FOOTNOTE = r"\s*(\[.*\]|\(.*\)|\*+)$"  # as in 1960 [YR1960] and 2023 (p)
PREFIX = r"^([A-Za-z_ ]{1,5})\d"  # as in X1960 and d_1


class Unpivoted(NamedTuple):
    times: RawTable
    """A row for each header that is a time."""
    rows: np.ndarray
    columns: np.ndarray
    numbers: np.ndarray
    """`(values, 1)`, from those rows of the table and of `times`."""
    decimal: Decimal
    names: list[str]
    """The table's column for each of `times`."""


def series_columns(table: RawTable, columns: Columns, hints: NumberHints) -> list[str]:
    """The numeric columns that no key names, ordered as labels are."""
    others = [name for name in table.rows if name not in columns.named]
    series = [
        name for name in others if holds_numbers(table.rows[name], hints) and not holds_ids(table.rows[name])
    ]
    if not series:
        raise UsageError(
            f"{table.name} has no numeric column to forecast among {some(others)}. Set task.target."
        )
    if left := [name for name in others if name not in series]:
        note(f"Left out as columns of text or ids: {some(left)} of {table.name}.")
    return in_order(pd.Index(series))


def unpivot(table: RawTable, columns: Columns, time_format: str | None, hints: NumberHints) -> Unpivoted:
    """The values under the headers that are times. `table` loses its rows that have none."""
    if columns.covariates or len(columns.targets) > 1 or len(columns.time) > 1:
        raise UsageError(
            f"The headers of {table.name} are times, so it has one target and only static covariates. "
            "task.time and task.target each give one name, and task.axes names the columns of labels."
        )
    others = [name for name in table.rows if name not in (*columns.axes, *columns.static)]
    given = pd.Series([table.headers[name] for name in others], others, object)
    text = given.astype(str).str.replace(FOOTNOTE, "", regex=True)
    timed = are_times(text, time_format)
    if 2 * timed.sum() < len(text) and len(prefix := text.str.extract(PREFIX)[0].mode()):
        bare = text.str.removeprefix(prefix[0])
        if (bare_timed := are_times(bare, time_format)).sum() > timed.sum():
            text, timed = bare, bare_timed
    if timed.sum() < 2:
        raise columns.lacking(table.name, next(iter(columns.time), None), list(table.rows))
    if left := [name for name in timed.index[~timed] if table.rows[name].notna().any()]:
        note(f"Left out of {table.name}, as columns that are neither times nor in task.axes: {some(left)}.")
    names = timed.index[timed].tolist()
    _drop_remarks(table, names)
    numbers, decimal = read_numbers(table, names, hints)
    filled = ~np.isnan(numbers)
    if not filled.any():
        raise UsageError(f"{table.name} has no values under its times.")
    if empty := [name for name, has in zip(names, filled.any(0), strict=True) if not has]:
        note(f"{table.name} has no values under {some(empty)}. Empty times at either end are left out.")
    if not (kept := filled.any(1)).all():
        note(f"Left out, having no values: {rows_text(table.rows.index[~kept])} of {table.name}.")
    used = filled.any(0)
    if columns.whole:  # an empty time between others is a gap to fill
        used = np.maximum.accumulate(used) & np.maximum.accumulate(used[::-1])[::-1]
    table.rows, numbers = table.rows.loc[kept, [*columns.axes, *columns.static]], numbers[kept][:, used]
    rows, places = np.nonzero(~np.isnan(numbers))
    return Unpivoted(
        _header_times(table, columns, given[timed][used], text[timed][used]),
        rows,
        places,
        numbers[rows, places, None],
        decimal,
        given[timed][used].index.tolist(),
    )


def _header_times(table: RawTable, columns: Columns, given: pd.Series, text: pd.Series) -> RawTable:
    name, typed = next(iter(columns.time), TIME), given.infer_objects().reset_index(drop=True)
    if isinstance(typed.dtype, pd.PeriodDtype):
        times = typed.dt.start_time
    else:
        times = text if any(isinstance(header, str) for header in given) else of_one_type(given)
    rows = pd.DataFrame({name: times.array}, pd.RangeIndex(1, len(given) + 1))
    originals = {} if times is text else {name: typed}
    return RawTable(f"the header of {table.name}", rows, {name: name}, originals=originals)


def _drop_remarks(table: RawTable, names: list[str]) -> None:
    """Units and remarks, which have text and no digit where the numbers are."""
    edges = table.rows[names].iloc[[*range(min(2, len(table.rows))), -1]].astype(TEXT)
    worded = edges.apply(lambda row: bool(re.fullmatch(r"\D*[^\W\d]\D*", row.str.cat())), axis=1)
    if worded.any() and not worded.all():
        table.drop_margins(worded.index[worded].unique())
