"""The keys of a table, and the steps from its cells to a panel."""

from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError, note

from .datetimes import read_times
from .examples import SHOP_COLUMNS, shop_sales
from .numbers import Decimal, NumberHints, read_numbers
from .panel import Conventions, Panel, unknown_labels
from .pivot import Duplicates, LongTable
from .table_sources import TableSource
from .tables import Columns, RawTable, plain_name
from .task import PanelTask, listed
from .time_formats import TimeFormat
from .wide import TIME, series_columns, unpivot

VALUE = "value"
KEYS_OF_KINDS = {
    "sheet": ["workbook"],
    "encoding": ["text", "tsf"],
    "header": ["text", "workbook"],
    "config": ["hub", "card"],
    "revision": ["hub"],
}


class Reading(NamedTuple):
    """A panel, and what is needed to write results as its table was written."""

    panel: Panel
    rows: LongTable
    time_format: TimeFormat
    times: RawTable


@dataclass(eq=False)
class TableTask(PanelTask):
    """The fields added here settle what a file leaves open."""

    path: str | Path | pd.DataFrame | None = field(default=None, repr=False)
    _: KW_ONLY
    dayfirst: bool | None = None
    decimal: Decimal | None = None
    duplicates: Duplicates | None = None
    encoding: str = "utf-8"
    sheet: str | int | None = None
    header: bool | None = None
    config: str | None = None
    revision: str | None = None

    def read(self) -> Panel:
        return self.read_rows().panel

    def read_rows(self) -> Reading:
        table, columns = self._table()
        usual = self.schema.conventions if self.schema else Conventions()
        hints = NumberHints(self.decimal, listed(self.missing), usual.decimal)
        time_hints = self.time_hints()._replace(dayfirst=self.dayfirst)
        across = not columns.time or columns.time[0] not in table.rows
        wide = not across and not columns.targets
        if across:
            times, rows, places, numbers, decimal = unpivot(table, columns, self.time_format, hints)
            time, targets = list(times.rows), columns.targets or [VALUE]
            table.headers |= {name: name for name in (*time, *targets)}
            stamp_of, stamps, time_format = read_times(times, time, time_hints)
            stamp_of = stamp_of[places]
        else:
            times, rows = table, np.arange(len(table.rows))
            targets = columns.targets or self._series(table, columns, hints)
            stamp_of, stamps, time_format = read_times(table, columns.time, time_hints, columns.axes)
            numbers, decimal = read_numbers(table, [*targets, *columns.covariates], hints)
        calendar = self.calendar_of(table.name, stamps, time_format)
        long = LongTable(table, columns.axes, calendar, calendar.steps[stamp_of], numbers, rows)
        long.refuse_codes([*targets, *columns.covariates], hints.missing, self.genuine)
        if self.duplicates:
            long.drop_part_periods(stamp_of)
        if self.schema:
            index = self.schema.series
        else:
            if calendar.frequency.slots and self.frequency is None:
                long.require_shared_days()
            index = long.series_index(targets, columns.covariates, self.max_values)
        observations = long.observations(index, self.duplicates, self.max_values)
        found = Conventions(
            time_format.dayfirst,
            time_format.weeks,
            decimal if decimal == "comma" else None,
            wide,
            table.revision,
        )
        return Reading(Panel(table.name, index, calendar, observations, found), long, time_format, times)

    def _table(self) -> tuple[RawTable, Columns]:
        time, axes, targets, covariates = map(listed, (self.time, self.axes, self.target, self.covariates))
        columns = Columns(time, axes, targets, covariates, self.header)
        if self.path is None:
            if columns.named and not self.schema:
                raise UsageError("Columns are named, but no table is. Set task.path.")
            columns = Columns(*SHOP_COLUMNS)
            return RawTable(
                "a generated example", shop_sales(self.seed), {name: name for name in columns.named}
            ), columns
        sheet = None if self.sheet is None else str(self.sheet)
        source = TableSource(self.path, self.encoding, sheet, self.config, self.revision, self.max_values)
        kind, files = source.survey()
        if self.schema:
            index = self.schema.series
            targets = [] if self.schema.conventions.wide else index.targets
            is_example = (list(index.axes), targets) == SHOP_COLUMNS[1:3]
            time = columns.time or (SHOP_COLUMNS[0] if is_example else [TIME])
            columns = Columns(time, list(index.axes), targets, index.covariates, self.header)
        else:
            self._require_fitting_keys(kind)
        if kind == "tsf":
            columns = replace(
                columns,
                time=columns.time or [TIME],
                axes=columns.axes or ["series_name"],
                targets=columns.targets or [VALUE],
            )
        return source.read(kind, files, columns), columns

    def _require_fitting_keys(self, kind: str) -> None:
        for key, kinds in KEYS_OF_KINDS.items():
            if getattr(self, key) != getattr(TableTask, key) and kind not in kinds:
                message = f"task.{key} has no meaning for {'a data frame' if kind == 'frame' else self.path}."
                if key not in ("sheet", "encoding"):  # which earlier versions let pass
                    raise UsageError(f"{message} Leave it out.")
                note(message)

    def _series(self, table: RawTable, columns: Columns, hints: NumberHints) -> list[str]:
        """The columns of a wide table. Those of a finished run that it lacks are empty."""
        found = series_columns(table, columns, hints)
        if not self.schema:
            return found
        known = self.schema.series.targets
        spelled = {plain_name(name): name for name in known}
        names = {name: name if name in known else spelled.get(plain_name(name)) for name in found}
        if unknown := [name for name, match in names.items() if match is None]:
            raise unknown_labels(table.name, "the columns", unknown, known)
        table.rows = table.rows.rename(columns=names).reindex(columns=[*columns.named, *known])
        table.headers = {names.get(key) or key: each for key, each in table.headers.items()}
        return known
