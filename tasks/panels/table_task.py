"""The keys of a table, and the steps from its cells to a panel."""

from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

import pandas as pd

from tdtrain.errors import UsageError

from .datetimes import INTEGER, TimeFormat, read_times
from .examples import SHOP_COLUMNS, shop_sales
from .numbers import Decimal, read_numbers
from .panel import Panel
from .pivot import Duplicates, LongTable
from .tables import RawTable, drop_margins, read_table
from .task import PanelTask, listed


@dataclass(eq=False)
class TableTask(PanelTask):
    """The fields added here settle what a file leaves open."""

    path: str | Path | pd.DataFrame | None = field(default=None, repr=False)
    _: KW_ONLY
    time_format: str | None = None
    dayfirst: bool | None = None
    decimal: Decimal | None = None
    duplicates: Duplicates | None = None
    encoding: str = "utf-8"
    sheet: str | int | None = None

    def read(self) -> Panel:
        return self.read_rows()[0]

    def read_rows(self) -> tuple[Panel, LongTable, TimeFormat]:
        time, axes, targets, covariates = self._columns()
        wanted = [*time, *axes, *targets, *covariates]
        if self.path is None:
            table = RawTable("a generated example", shop_sales(self.seed), {name: name for name in wanted})
        else:
            table = read_table(
                self.path, wanted, self.encoding, None if self.sheet is None else str(self.sheet)
            )
        drop_margins(table, time, axes)
        counted = self.schema and self.schema.frequency.unit == "number"
        time_format = self.time_format or (INTEGER if counted else None)
        usually_dayfirst = self.schema.dayfirst if self.schema else None
        codes, stamps, spelling = read_times(table, time, time_format, self.dayfirst, usually_dayfirst)
        calendar = self.calendar_of(table.name, stamps)
        numbers = read_numbers(table, [*targets, *covariates], self.decimal, listed(self.missing))
        rows = LongTable(table, axes, calendar, calendar.steps[codes], numbers)
        index = self.schema.series if self.schema else rows.series_index(targets, covariates, self.max_values)
        observations = rows.observations(index, self.duplicates, self.max_values)
        return Panel(table.name, index, calendar, observations, spelling.dayfirst), rows, spelling

    def _columns(self) -> tuple[list[str], list[str], list[str], list[str]]:
        """The names of the time, axis, target and covariate columns."""
        time, axes, targets, covariates = map(listed, (self.time, self.axes, self.target, self.covariates))
        if self.schema:
            index = self.schema.series
            return time or SHOP_COLUMNS[0], list(index.axes), index.targets, index.covariates
        if self.path is None:
            if time or axes or targets or covariates:
                raise UsageError("Columns are named, but no table is. Set task.path.")
            return SHOP_COLUMNS
        if not time or not targets:
            key = "task.target, the column to forecast" if time else "task.time, the column of dates or steps"
            raise UsageError(
                f"Set {key}, as in: task.time=Month task.axes=[State,Industry] task.target=Turnover"
            )
        return time, axes, targets, covariates
