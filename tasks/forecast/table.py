"""Forecasting from a table."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tdtrain.data.description import Description
from tdtrain.data.task import Findings, Forward, Predict
from tdtrain.errors import UsageError

from ..panels.examples import shop_sales
from ..panels.table_task import TableTask
from ..panels.writers import table_writer
from .task import Forecasting


@dataclass(kw_only=True, eq=False)
class Table(TableTask, Forecasting):
    """Forecast the series in a data frame, a CSV, TSV, xlsx or Parquet file, or a `datasets` table.

    `Table(frame, time="month", axes=["store"], target="units", horizon=12)`.
    The keywords are the `task.*` keys.
    """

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
        panel, rows, time_format, old_times = self.read_rows()
        table, index, forecast = rows.table, panel.index, self.forecast(panel, forward)
        given = ~np.isnan(forecast.values).all((1, 2, 3))
        keys, leads = np.nonzero(given[:, None].repeat(len(forecast.times), 1))
        times = time_format.write(forecast.times, old_times, date_cells).iloc[leads]
        columns = [(table.headers[name], times[name].array) for name in times]
        for axis, labels in index.axes.items():
            places = index.places()[axis][keys * len(index.targets)]
            columns.append((table.headers[axis], rows.as_given(axis, np.array(labels, object)[places])))
        targets = list(enumerate(index.targets))
        if panel.conventions.wide:  # those that the input has, in its order
            order = {name: place for place, name in enumerate(table.headers)}
            targets = sorted((each for each in targets if each[1] in order), key=lambda each: order[each[1]])
        for i, name in targets:
            columns += [
                (each, v[keys, leads]) for each, v in forecast.of_target(i, table.headers[name]).items()
            ]
        if len(dict(columns)) < len(columns):
            raise UsageError(f"A column of {table.name} has the name of a quantile's column. Rename it.")
        return pd.DataFrame({name: pd.Series(values, dtype=values.dtype) for name, values in columns})
