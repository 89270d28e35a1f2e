"""Forecasting from a long table: a row for each time and combination of labels."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from tdtrain.data.task import Findings, Forward, Predict
from tdtrain.errors import UsageError

from .examples import SHOP_COLUMNS, shop_sales
from .margins import drop_margins
from .panel import Panel
from .pivot import Duplicates, Rows
from .quantities import Decimal, read_quantities
from .sheets import Sheet, read_sheet
from .stamps import INTEGER, Spelling, read_stamps
from .task import Forecasting, listed
from .writers import table_writer


@dataclass(kw_only=True, eq=False)
class Table(Forecasting):
    """CSV, TSV, xlsx, Parquet or a `datasets` table. The fields added here settle what a file leaves open."""

    time_format: str | None = None
    dayfirst: bool | None = None
    decimal: Decimal | None = None
    duplicates: Duplicates | None = None
    encoding: str = "utf-8"
    sheet: str | int | None = None

    def read(self) -> Panel:
        return self._read()[0]

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        findings = super().findings(predict, batch_size)
        if self.path is None:
            findings.tables["example"] = shop_sales(self.seed)  # something to give to `predict`
        return findings

    def write_forecast(self, forward: Forward, target: Path) -> None:
        write = table_writer(target)
        panel, rows, spelling = self._read()
        sheet = rows.sheet
        forecast, layout = self.forecast(panel, forward), panel.layout
        given = ~np.isnan(forecast.values).all((1, 2, 3))
        keys, leads = np.nonzero(given[:, None].repeat(len(forecast.times), 1))
        times = spelling.write(forecast.times).iloc[leads]
        columns = [(sheet.headers[name], times[name].array) for name in times]
        for axis, labels in layout.axes.items():
            places = layout.places()[axis][keys * len(layout.targets)]
            columns.append((sheet.headers[axis], rows.as_given(axis, np.array(labels, object)[places])))
        for i, name in enumerate(layout.targets):
            columns += [
                (each, v[keys, leads]) for each, v in forecast.of_target(i, sheet.headers[name]).items()
            ]
        if len(dict(columns)) < len(columns):
            raise UsageError(f"A column of {sheet.name} has the name of a quantile's column. Rename it.")
        write(target, pd.DataFrame(dict(columns)))

    def _read(self) -> tuple[Panel, Rows, Spelling]:
        time, axes, targets, covariates = self._columns()
        wanted = [*time, *axes, *targets, *covariates]
        if self.path is None:
            sheet = Sheet("a generated example", shop_sales(self.seed), {name: name for name in wanted})
        else:
            sheet = read_sheet(
                self.path, wanted, self.encoding, None if self.sheet is None else str(self.sheet)
            )
        drop_margins(sheet, time, axes)
        counted = self.trained and self.trained.frequency.unit == "number"
        time_format = self.time_format or (INTEGER if counted else None)
        usually_dayfirst = self.trained.dayfirst if self.trained else None
        codes, stamps, spelling = read_stamps(sheet, time, time_format, self.dayfirst, usually_dayfirst)
        calendar = self.calendar_of(sheet.name, stamps)
        numbers = read_quantities(sheet, [*targets, *covariates], self.decimal, listed(self.missing))
        rows = Rows(sheet, axes, calendar, calendar.steps[codes], numbers)
        layout = self.trained.layout if self.trained else rows.layout(targets, covariates, self.max_values)
        history = rows.history(layout, self.duplicates, self.max_values)
        return Panel(sheet.name, layout, calendar, history, spelling.dayfirst), rows, spelling

    def _columns(self) -> tuple[list[str], list[str], list[str], list[str]]:
        """The names of the time, axis, target and covariate columns."""
        time, axes, targets, covariates = map(listed, (self.time, self.axes, self.target, self.covariates))
        if self.trained:
            layout = self.trained.layout
            return time or SHOP_COLUMNS[0], list(layout.axes), layout.targets, layout.covariates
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
