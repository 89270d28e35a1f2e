"""The user's own table, with its gaps filled. `fills` is `(steps, keys, targets, 1 + quantiles)`."""

from collections.abc import Sequence
from datetime import date, time
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError

from ..panels.cells import TEXT, RawTable, for_user
from ..panels.tables.columns import INDEX, OTHER
from ..panels.tables.numbers import NumberHints, read_numbers
from ..panels.tables.task import TableReading, TableTask
from ..panels.task import listed
from .absent import EXACT_INTEGERS, Arrangement


class Column(NamedTuple):
    name: str | None
    """In the table that was read, or None for a new column."""
    header: Any
    cells: pd.Series
    made: np.ndarray | None = None
    """For a target: which cells were filled."""
    about: str | None = None
    """For a band or a mark: its target's name."""


class FilledTable(NamedTuple):
    given: RawTable
    columns: list[Column]
    rows: Arrangement
    numbers: pd.Index
    """Of the given rows, as an editor shows them."""

    @property
    def frame(self) -> pd.DataFrame:
        frame = pd.DataFrame({i: for_user(column.cells) for i, column in enumerate(self.columns)})
        return frame.set_axis([column.header for column in self.columns], axis=1)

    def like(self, given: pd.DataFrame) -> pd.DataFrame:
        """With the index, the labels of columns and the attributes of the frame that was read."""
        read = [i for i, column in enumerate(self.columns) if column.name is not None]
        levels = {self.columns[i].header: i for i in read[given.shape[1] :]}
        result, kept = self.frame, [i for i in range(len(self.columns)) if i not in levels.values()]
        index = self._index(given, result, read, levels)
        result = result.iloc[:, kept].set_axis(index)
        if len(kept) == given.shape[1]:
            result.columns = given.columns
        elif isinstance(given.columns, pd.MultiIndex):
            labels = {self.columns[i].name: label for i, label in zip(read, given.columns, strict=False)}
            result.columns = pd.MultiIndex.from_tuples([self._label(self.columns[i], labels) for i in kept])
        result = result.rename_axis(columns=given.columns.names)
        result.attrs = given.attrs
        return result

    def _label(self, column: Column, labels: dict[str | None, tuple[Any, ...]]) -> tuple[Any, ...]:
        if column.name in labels:
            return labels[column.name]
        *outer, inner = labels.get(column.about) or next(iter(labels.values()))
        return (
            *outer,
            f"{inner}{str(column.header).removeprefix(str(self.given.spellings.get(column.about or '')))}",
        )

    def _index(
        self, given: pd.DataFrame, result: pd.DataFrame, read: list[int], levels: dict[Any, int]
    ) -> pd.Index:
        """A new row has its time and labels there too. An index that only numbers rows counts anew."""
        if not self.rows.is_new.any():
            return given.index
        parts = []
        for place, name in enumerate(given.index.names):
            level = given.index.get_level_values(place).to_series()
            copies = (read[i] for i in range(given.shape[1]) if level.array.equals(given.iloc[:, i].array))
            if (column := levels.get(INDEX if name is None else name)) is not None:
                parts.append(result.iloc[:, column])
            elif name is None and given.index.dtype.kind == "i" and given.index.max() < 2 * len(result):
                return result.index
            else:
                copy = next(copies, None)
                parts.append(_with_blanks(level, self.rows) if copy is None else result.iloc[:, copy])
        return pd.DataFrame(index=result.index).set_index(parts).index.set_names(given.index.names)


def filled_table(
    task: TableTask,
    reading: TableReading,
    fills: np.ndarray,
    quantiles: Sequence[float],
    mark: bool,
    as_text: bool,
) -> FilledTable:
    """`as_text` keeps the spelling of observed numbers, for a text file that is text again."""
    table, index = reading.rows.table, reading.panel.index
    cells = _given_cells(table)
    read = cells.index.get_indexer(table.rows.index)
    keys, steps = np.full((2, len(cells)), -1)
    keys[read[reading.rows.rows]], steps[read[reading.rows.rows]] = (
        reading.rows.keys(index),
        reading.rows.steps,
    )
    if reading.timed_columns:
        rows = Arrangement(np.arange(len(keys)), np.zeros(len(keys), bool), keys, steps)
        columns, places = _with_absent_columns(reading, cells.reset_index(drop=True))
    else:
        if not cells.columns.isin(reading.time_format.columns).any():
            keys, steps = _with_blank_steps(cells.index, keys, steps)
        rows = Arrangement.of(keys, steps, ~np.isnan(fills[..., 0]).all(-1))
        columns = _with_absent_rows(reading, cells, rows)
        targets = {name: i for i, name in enumerate(index.targets)}
        places = {i: (rows.steps, targets[name]) for i, name in enumerate(cells) if name in targets}
    is_read = np.isin(rows.source, read)
    targets_only = pd.DataFrame({str(i): _stripped(columns[i].cells[is_read]) for i in places})
    hints = NumberHints(task.decimal, listed(task.missing), reading.panel.conventions.decimal)
    observed = np.full((len(is_read), len(places)), np.nan)
    observed[is_read], decimal = read_numbers(
        RawTable(table.name, targets_only, {}, table.separator), list(targets_only), hints
    )
    point = ("," if decimal == "comma" else ".") if as_text and table.separator else None
    for numbers, (i, (at, target)) in zip(observed.T, places.items(), strict=True):
        made = np.where(((rows.keys >= 0) & (at >= 0))[:, None], fills[at, rows.keys, target], np.nan)
        if task.duplicates == "sum":  # the rows of a step share it
            made /= pd.Series(rows.keys).groupby([rows.keys, at]).transform("size").to_numpy()[:, None]
        column, is_made = columns[i], ~np.isnan(made[:, 0])
        value, *band = (_filled(column.cells, numbers, layer, is_read, point) for layer in made.T)
        columns[i] = column._replace(cells=value, made=is_made)
        added = {f"q{level}": quantile for level, quantile in zip(quantiles, band, strict=False)}
        if mark:
            added["filled"] = pd.Series(is_made)
        columns += [
            Column(None, f"{column.header}_{end}", new, about=column.name) for end, new in added.items()
        ]
    if taken := {*table.spellings.values()} & {column.header for column in columns if column.name is None}:
        raise UsageError(
            f"The result would have two columns named {taken.pop()!r}. Rename that of {table.name}."
        )
    return FilledTable(table, columns, rows, cells.index)


def _given_cells(table: RawTable) -> pd.DataFrame:
    """All of them, but for the empty rows and nameless, empty columns that a file may be padded with."""
    assert table.untouched is not None
    if table.originals:
        return table.untouched
    blank = table.untouched.apply(lambda column: _stripped(column).isna())
    named = [table.spellings[name] != "" or not name.startswith(OTHER) for name in blank]
    rows = ~blank.all(axis=1) | blank.index.isin(table.rows.index)
    return table.untouched.loc[rows, ~blank.all() | np.array(named)]


def _stripped(cells: pd.Series) -> pd.Series:
    if isinstance(cells.dtype, pd.CategoricalDtype | pd.SparseDtype):
        cells = cells.astype(object)
    if cells.dtype.kind in "OU" and pd.api.types.infer_dtype(cells) == "string":
        text = cells.astype(TEXT).str.strip()
        return text.mask(text.isin([""]))
    if cells.dtype == object:
        return pd.Series(
            [cell.strip() or None if isinstance(cell, str) else cell for cell in cells], cells.index, object
        )
    return cells


def _with_blank_steps(
    numbers: pd.Index, keys: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where rows are the steps, one that has no value was not read, but has its step all the same."""
    rows, read = numbers.get_level_values(-1).to_numpy(), steps >= 0
    between = np.interp(rows, rows[read], steps[read], left=-1, right=-1)
    steps = np.where(between % 1, -1, between).astype(int)
    return np.where(steps < 0, -1, keys.max()), steps


def _with_absent_rows(reading: TableReading, cells: pd.DataFrame, rows: Arrangement) -> list[Column]:
    """A new row has its time, and the labels and attributes of its series."""
    panel, _, time_format, table, _ = reading
    times = pd.DataFrame()
    if rows.is_new.any():
        steps, which = np.unique(rows.steps[rows.is_new], return_inverse=True)
        first = cells.get(time_format.columns[0], pd.Series()).dropna().iloc[:1]
        date_cells = not table.originals and any(isinstance(cell, date | time) for cell in first)
        times = time_format.write([panel.calendar.time(step) for step in steps], table, date_cells).iloc[
            which
        ]
    columns = []
    for name, given in cells.items():
        if name in times:
            column = _joined(given, times[name]).iloc[rows.appended]
        elif name in (*panel.index.axes, *panel.index.static):
            column = given.iloc[rows.source]
        else:
            column = _with_blanks(given, rows)
        columns.append(Column(name, table.spellings[name], column.reset_index(drop=True)))
    return columns


def _joined(given: pd.Series, new: pd.Series) -> pd.Series:
    if isinstance(given.dtype, pd.CategoricalDtype):
        given = given.cat.set_categories(given.cat.categories.union(pd.Index(new.astype(object).unique())))
    return pd.concat([given, new.astype(given.dtype)])


def _with_blanks(cells: pd.Series, rows: Arrangement) -> pd.Series:
    """NumPy's integers and booleans have no blank, so they become pandas' own and not floats."""
    if rows.is_new.any() and isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "iub":
        cells = cells.convert_dtypes()
    taken = cells.array.take(rows.given, allow_fill=True)
    return pd.Series(taken, dtype=cells.dtype if cells.dtype == object else None)


def _with_absent_columns(
    reading: TableReading, cells: pd.DataFrame
) -> tuple[list[Column], dict[int, tuple[np.ndarray, int]]]:
    """Where the headers are times. Also, by a target column's place, its step in each row and its target."""
    panel, long, time_format, times, timed = reading
    spellings, names = long.table.spellings, list(cells)
    bare = dict(zip(timed, times.rows.iloc[:, 0], strict=True))
    order = Arrangement.of_steps(np.array([timed.get(name, -1) for name in names]), panel.calendar.length)
    columns = []
    for source, is_new, step in zip(order.source, order.is_new, order.steps, strict=True):
        name, header = names[source], spellings[names[source]]
        if is_new:
            new = time_format.write([panel.calendar.time(step)], times).iloc[0, 0]
            prefix = header.partition(bare[name])[0] if isinstance(header, str) else None  # as in X1960
            blank = pd.Series(np.nan, cells.index, TEXT if long.table.separator else float)
            columns.append(Column(None, new if prefix is None else f"{prefix}{new}", blank))
        else:
            columns.append(Column(name, header, cells[name]))
    return columns, {i: (np.full(len(cells), step), 0) for i, step in enumerate(order.steps) if step >= 0}


def _filled(
    cells: pd.Series, observed: np.ndarray, made: np.ndarray, is_read: np.ndarray, point: str | None
) -> pd.Series:
    """Text if there is a decimal `point` to write it with, and else floats, unless they would lose a cell."""
    is_made, kind = ~np.isnan(made), cells.dtype.kind
    if point:
        result = cells.copy()
        result[is_made] = [repr(number).replace(".", point) for number in made[is_made].tolist()]
        return result
    if kind in "iub" and not is_made.any():
        return cells
    numbers = pd.Series(np.where(is_made, made, observed))
    if kind == "f":
        return cells.mask(is_made, numbers.astype(cells.dtype))
    kept = (~is_read & ~is_made & cells.notna()) | (np.abs(observed) >= EXACT_INTEGERS)
    return numbers.astype(object).mask(kept, cells.astype(object)) if kept.any() else numbers
