"""Forecasting from a table."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from tdtrain.data.description import Description
from tdtrain.data.task import Findings, Forward, Predict
from tdtrain.errors import UsageError

from ..panels.examples import shop_sales
from ..panels.tables.task import TableReading, TableTask
from ..panels.writers import as_dataset, grid_writer, table_writer
from .future import CUTOFF, Forecast
from .leaks import refuse_list_of_sales, refuse_plans_from_sales
from .task import Forecasting


@dataclass(kw_only=True, eq=False)
class Table(TableTask, Forecasting):
    """Forecast the series in a data frame, a CSV, TSV, xlsx or Parquet file, or a `datasets` table.

    `Table(frame, time="month", axes=["store"], target="units", horizon=12)`.
    The keywords are the `task.*` keys.

    Args:
        absent_rows: what a step without a row is: `missing`, or `zero` for a table that lists only what was
            sold. `auto` is `missing`, but refuses a table that looks like such a list.
    """

    absent_rows: Literal["auto", "missing", "zero"] = "auto"  # type: ignore[assignment]

    def refuse_leaks(self) -> None:
        if self.absent_rows == "auto":
            refuse_list_of_sales(self.panel)
        elif self.absent_rows == "zero":
            refuse_plans_from_sales(self.panel)
        super().refuse_leaks()

    def choices(self) -> dict[str, Any]:
        return super().choices() | ({"absent_rows": "missing"} if self.absent_rows == "auto" else {})

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        findings = super().findings(predict, batch_size)
        if self.path is None:
            findings.tables["example"] = shop_sales(self.seed)  # something to give to `predict`
        return findings

    @classmethod
    def predict_file(
        cls, trained: Description, options: dict[str, Any], forward: Forward, source: Path, target: Path
    ) -> None:
        write, task = table_writer(target), cls.for_evaluation(trained, **options | {"path": source})
        write(target, task.forecast_data(forward, date_cells=target.suffix.lower() == ".xlsx"))

    def forecast_data(self, forward: Forward, date_cells: bool = False) -> pd.DataFrame:
        reading = self.read_rows()
        return _as_table(reading, self.forecast(reading.panel, forward), date_cells)

    def write_predictions(self, predict: Predict, batch_size: int, target: Path) -> None:
        as_netcdf, date_cells = target.suffix.lower().startswith(".nc"), target.suffix.lower() == ".xlsx"
        write: Any = grid_writer(target) if as_netcdf else table_writer(target)
        table = _as_table(self.read_rows(), self.backtest(predict, batch_size), date_cells)
        write(target, as_dataset(table) if as_netcdf else table)


def _as_table(reading: TableReading, forecast: Forecast, date_cells: bool) -> pd.DataFrame:
    panel, rows, time_format, old_times, _ = reading
    table, index, calendar = rows.table, panel.index, panel.calendar
    windows, keys, leads = np.nonzero(~np.isnan(forecast.values[..., 0]).all(2))

    def spelled(steps: np.ndarray) -> pd.DataFrame:
        distinct, which = np.unique(steps, return_inverse=True)
        return time_format.write([calendar.time(step) for step in distinct], old_times, date_cells).iloc[
            which
        ]

    times = spelled(forecast.origins[windows] + leads)
    columns = [(table.headers[name], times[name].array) for name in times]
    for axis, labels in index.axes.items():
        places = index.places()[axis][keys * len(index.targets)]
        columns.append((table.headers[axis], rows.as_given(axis, np.array(labels, object)[places])))
    if forecast.actual is not None:
        cutoffs = forecast.origins - 1
        in_one = (
            spelled(cutoffs).iloc[:, 0] if times.shape[1] == 1 else pd.Series(map(calendar.name, cutoffs))
        )
        columns.append((CUTOFF, in_one.array[windows]))
    targets = list(enumerate(index.targets))
    if panel.conventions.wide:  # those that the input has, in its order
        order = {name: place for place, name in enumerate(table.headers)}
        targets = sorted(((i, name) for i, name in targets if name in order), key=lambda pair: order[pair[1]])
    for i, name in targets:
        for column, values in forecast.of_target(i, table.headers[name]):
            columns.append((column, values[windows, keys, leads]))
    if len(names := dict(columns)) < len(columns):
        twice = next(name for name, values in columns if names[name] is not values)
        raise UsageError(f"The result would have two columns named {twice!r}. Rename that of {table.name}.")
    return pd.DataFrame({name: pd.Series(values, dtype=values.dtype) for name, values in columns})
