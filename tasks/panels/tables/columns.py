"""Finding a table's header and the columns that the keys name, whatever holds the table."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, time, timedelta
from typing import Any

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError, suggestion

from ..cells import TEXT, RawTable, plain_name

HEADER_ROWS = 100  # how far down a header may lie
MARGIN_ROWS = 10
INDEX = "index"
OTHER = "\x1f"  # starts the name of a column that is read only to be written back
SAVED_INDEX = ("", "Unnamed: 0", "__index_level_0__")  # as pandas and R leave it in a file
LIKE_A_TIME = r".*(\d{4}|\d[/.-]\d|[A-Za-z]{3}[- ]\d\d).*|\D{0,4}\d+"


@dataclass(frozen=True)
class Columns:
    """What the keys name. Without `targets`, or with times for headers, every other column is read too."""

    time: list[str]
    axes: list[str]
    targets: list[str]
    covariates: list[str]
    header: bool | None = None
    static: Sequence[str] = ()
    whole: bool = False
    """Read every column, in the table's own order."""

    @property
    def named(self) -> list[str]:
        return [*self.time, *self.axes, *self.targets, *self.covariates, *self.static]

    def with_index(self, header: Sequence[str]) -> list[str]:
        """A saved index is named `index`, unless another column is, or a key spells it as the file does."""
        if INDEX in map(plain_name, header):
            return list(header)
        saved = {*SAVED_INDEX} - {*self.named}
        return [
            INDEX if cell.strip() in saved and (cell.strip() or not i) else cell
            for i, cell in enumerate(header)
        ]

    def likeness(self, row: Sequence[str]) -> tuple[int, int]:
        """How like the header a row is: the names in it and, unless those are all it needs, its width."""
        cells = [plain_name(cell) for cell in (self.with_index(row) if INDEX in self.named else row) if cell]
        found = sum(plain_name(name) in cells for name in self.named)
        wide = len(cells) * (found < len(self.named) or not self.targets)
        return found, wide

    def lack_header(self, first_row: Sequence[str]) -> bool:
        """Columns that are all named by number have none, unless it is those numbers."""
        if self.header is not None:
            return not self.header
        cells = [cell.strip() for cell in first_row if cell.strip()]
        names = [name for name in self.named if name != INDEX]
        if not names:
            return bool(self.time and cells) and all(re.fullmatch(r"-?\d+\.\d+", cell) for cell in cells)
        counting = any(cells == [str(i + start) for i in range(len(cells))] for start in (0, 1))
        return all(name.isdecimal() and int(name) < len(first_row) for name in names) and not counting

    def locate(self, source: str, header: Sequence[str]) -> dict[str, int]:
        """The place of each column to read."""
        header = [cell.strip() for cell in self.with_index(header)]
        exact, alike = defaultdict(list), defaultdict(list)
        for i, cell in enumerate(header):
            exact[cell].append(i)
            alike[plain_name(cell)].append(i)
        wanted, absent = self.named, {name for name in self.named if plain_name(name) not in alike}
        others = [
            cell
            for cell in header
            if cell and cell != INDEX and plain_name(cell) not in map(plain_name, wanted)
        ]
        across = self._has_times_across(others, absent)
        if across:
            wanted = [*self.axes, *self.covariates, *self.static]
        elif not self.time:
            raise self.lacking(source, None, header)
        elif self.time == [INDEX] and INDEX in absent and not self.axes:  # the rows are then the steps
            wanted = wanted[1:]
        wanted = [*wanted, *(dict.fromkeys(others) if across or not self.targets else ())]
        places = {}
        for name in wanted:
            found = exact[name] or alike[plain_name(name)]
            if not found:
                raise self.lacking(source, name, header)
            if len(found) > 1:
                raise UsageError(f"{source} has {len(found)} columns named {name!r}. Rename all but one.")
            places[name] = found[0]
        if len(set(places.values())) < len(wanted):
            raise UsageError(f"A column of {source} is named twice among {self.named}. Give each one role.")
        if not self.whole:
            return places
        names = {i: name for name, i in places.items()}
        # By its header, so that it is the same column in a file that has another order.
        return {names.get(i, f"{OTHER}{exact[cell].index(i)} {cell}"): i for i, cell in enumerate(header)}

    def _has_times_across(self, others: list[str], absent: set[str]) -> bool:
        """Beside no labels, headers such as s1 and s2 are more likely series whose time is misspelt."""
        if not absent >= {*self.time, *self.targets} or self.time == [INDEX]:
            return False
        numbered = [cell for cell in others if not self.axes and re.fullmatch(r"\D*\d{1,3}", cell)]
        timely = sum(bool(re.fullmatch(LIKE_A_TIME, cell)) for cell in {*others} - {*numbered})
        return timely > max(1, len(others) / 3)

    def lacking(self, source: str, name: str | None, header: Sequence[str]) -> UsageError:
        columns = [cell[:40] for cell in header if cell]
        if name is None:
            return UsageError(
                "Set task.time, the column of dates or steps, as in: task.time=Month "
                f"task.axes=[State,Industry] task.target=Turnover. The columns of {source} are "
                f"{columns[:30]}."
            )
        return UsageError(
            f"{source} has no column {name!r}.{suggestion(name, columns)} Its columns are {columns[:30]}. "
            "Check task.time, task.axes, task.target and task.covariates. If it has no header, name its "
            "columns by number, from 0."
        )


def from_frame(source: str, frame: pd.DataFrame, columns: Columns) -> RawTable:
    """Levels of the index that a key names come after the columns, unless a column has their name."""
    if isinstance(frame.columns, pd.MultiIndex):
        frame = frame.set_axis([" ".join(map(str, levels)).strip() for levels in frame.columns], axis=1)
    header, width = list(frame.columns), frame.shape[1]
    taken = set(map(plain_name, columns.with_index(list(map(str, header)))))
    wanted = set(map(plain_name, columns.named)) - taken
    level_names = [INDEX if name is None else name for name in frame.index.names]
    levels = [i for i, name in enumerate(level_names) if plain_name(name) in wanted]
    header += [level_names[i] for i in levels]
    places = columns.locate(source, list(map(str, header)))
    numbers = pd.RangeIndex(1, len(frame) + 1)
    found = {
        name: (
            frame.iloc[:, i] if i < width else frame.index.get_level_values(levels[i - width]).to_series()
        ).set_axis(numbers)
        for name, i in places.items()
    }
    headers = {name: header[i] for name, i in places.items()}
    return RawTable(source, pd.DataFrame(found, numbers), headers, originals=found)


def tidied(table: RawTable, columns: Columns) -> RawTable:
    """Text loses its outer spaces, and empty rows go. A number stays a number, even among text."""
    if columns.whole:
        table.untouched = table.rows if table.untouched is None else table.untouched
        table.spellings = table.headers
    used = {name: column for name, column in table.rows.items() if not name.startswith(OTHER)}
    rows = pd.DataFrame({name: _stripped(column) for name, column in used.items()}, table.rows.index)
    table.rows = rows.dropna(how="all").copy(deep=False)
    if table.rows.empty:
        raise UsageError(f"{table.name} has a header but no rows.")
    table.headers = {
        name: (INDEX if name == INDEX and header.strip() in SAVED_INDEX else header.strip())
        if isinstance(header, str)
        else header
        for name, header in table.headers.items()
    }
    if columns.time == [INDEX] and INDEX not in rows:
        table.rows[INDEX], table.headers[INDEX] = table.rows.index - rows.index[0], INDEX
    if columns.time and columns.time[0] in table.rows:
        _drop_margins(table, columns.time, columns.axes)
    for name in table.rows.columns.intersection([*columns.time, *columns.axes]):
        if table.rows[name].dtype == object:
            table.rows[name] = of_one_type(table.rows[name])
    return table


def of_one_type(cells: pd.Series) -> pd.Series:
    """Dates or whole numbers, if all the cells are; otherwise text."""
    held = cells.dropna().unique()
    if (
        all(isinstance(cell, date | np.datetime64) for cell in held)
        and len({getattr(cell, "tzinfo", None) for cell in held}) == 1
    ):
        return pd.to_datetime(cells)
    if pd.api.types.infer_dtype(cells, skipna=False) == "integer":
        return cells.infer_objects()
    return cells.map({cell: _cell_text(cell) for cell in held}).astype(TEXT)


def _cell_text(cell: Any) -> str:
    if isinstance(cell, time | timedelta):  # to the second, unless it means a fraction
        span = pd.Timedelta(cell.isoformat() if isinstance(cell, time) else cell).round("50ms")
        if isinstance(cell, timedelta) and span == timedelta(days=1):
            return "24:00:00"
        if isinstance(cell, time) or timedelta(0) <= span < timedelta(days=1):
            return str((pd.Timestamp(0) + span).time())
    return str(cell)


def _stripped(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = pd.Series(
            column.cat.categories.array.take(column.cat.codes.to_numpy(), allow_fill=True), column.index
        )
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.start_time
    if column.dtype.kind in "iufcbM":
        return column
    if pd.api.types.infer_dtype(column) in ("string", "empty"):
        text = column.astype(TEXT).str.strip()
        return text.mask(text.isin([""]))
    if not pd.api.types.is_scalar(first := column.loc[column.notna().idxmax()]):
        raise UsageError(
            f"Column {column.name!r} holds a {type(first).__name__} in each cell. Give each value a row."
        )
    return (
        column.astype(object)
        .map(lambda cell: cell.strip() or None if isinstance(cell, str) else cell)
        .astype(object)
    )


def _drop_margins(table: RawTable, time: list[str], axes: list[str]) -> None:
    """Units, totals and remarks have no digit in their time. With a series' labels, they are a mistake."""
    rows = table.rows
    margins: list[int] = []
    for edge in (rows.iloc[:MARGIN_ROWS], rows.iloc[: -MARGIN_ROWS - 1 : -1]):
        timed = edge[time].astype(TEXT).apply(lambda column: column.str.contains(r"\d", na=False)).any(axis=1)
        # A remark may have a year in it, but it has words too, and nothing beside it.
        alone = edge.drop(columns=time).isna().all(axis=1)
        timed &= ~(
            alone & edge[time[0]].astype(TEXT).str.contains(r"[^\W\d]{2,}:? [^\W\d]{2}|^\w+: ", na=False)
        )
        if timed.any():
            margins += edge.index[: timed.argmax()].tolist()
    if margins:
        body = rows.drop(margins)
        if not (axes and np.all([rows.loc[margins, axis].isin(body[axis]) for axis in axes], 0).any()):
            table.drop_margins(sorted(margins))
