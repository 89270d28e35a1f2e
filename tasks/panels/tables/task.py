"""The keys of a table, and the steps from its cells to a panel."""

from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError

from ..cells import RawTable, plain_name
from ..examples import SHOP_COLUMNS, shop_sales
from ..panel import Conventions, Panel, require_room, unknown_labels
from ..series import SeriesIndex
from ..task import PanelTask, listed
from ..time.formats import TimeFormat
from ..time.parsing import read_times
from .columns import Columns
from .covariates import Categories, category_codes, find_categories, static_values
from .numbers import Decimal, NumberHints, read_numbers
from .pivot import Duplicates, LongTable
from .sources import TableSource
from .wide import TIME, series_columns, unpivot
from .zero_rows import fill_absent_rows, listed_steps

VALUE = "value"
KEYS_OF_KINDS = {
    "sheet": ["workbook"],
    "encoding": ["text", "tsf"],
    "header": ["text", "workbook"],
    "config": ["hub", "card"],
    "revision": ["hub"],
}


class TableReading(NamedTuple):
    """A panel, and what is needed to write results as its table was written."""

    panel: Panel
    rows: LongTable
    time_format: TimeFormat
    times: RawTable
    timed_columns: dict[str, int]
    """Where the headers are times: each such column's step."""


@dataclass(eq=False)
class TableTask(PanelTask):
    """The fields added here settle what a file leaves open.

    Args:
        path: a DataFrame, or a file, folder, glob or `datasets` id. Unset, a generated example.
        absent_rows: what a step without a row is: `missing`, or `zero` for a table that lists only what was
            sold.
        dayfirst: whether `01/02/2024` is in February.
        decimal: `point` or `comma`.
        duplicates: join rows of the same labels and step by their `mean` or `sum`.
        encoding: of a text file.
        sheet: of a workbook.
        header: `false` says that the first row is data.
        config, revision: of a hub data set.
    """

    path: str | Path | pd.DataFrame | None = field(default=None, repr=False)
    _: KW_ONLY
    absent_rows: Literal["missing", "zero"] = "missing"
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

    def read_rows(self) -> TableReading:
        table, columns = self._table()
        usual = self.schema.conventions if self.schema else Conventions()
        hints = NumberHints(self.decimal, listed(self.missing), usual.decimal)
        time_hints = self.time_hints()._replace(dayfirst=self.dayfirst)
        across = not columns.time or columns.time[0] not in table.rows
        wide, timed_columns = not across and not columns.targets, {}
        categories = (
            self.schema.series.categories
            if self.schema
            else find_categories(table, columns.covariates, [*columns.static], hints)
        )
        if across:
            times, rows, places, numbers, decimal, names = unpivot(table, columns, self.time_format, hints)
            time, targets = list(times.rows), columns.targets or [VALUE]
            table.headers = table.headers | {name: name for name in (*time, *targets)}
            stamp_of, stamps, time_format = read_times(times, time, time_hints)
            timed_columns, stamp_of = dict(zip(names, stamp_of, strict=True)), stamp_of[places]
        else:
            times, rows = table, np.arange(len(table.rows))
            targets = columns.targets or self._series(table, columns, hints)
            stamp_of, stamps, time_format = read_times(table, columns.time, time_hints, columns.axes)
            numbers, decimal = _read_values(table, [*targets, *columns.covariates], categories, hints)
        calendar = self.calendar_of(table.name, stamps, time_format)
        long = LongTable(table, columns.axes, calendar, calendar.steps[stamp_of], numbers, rows)
        long.refuse_codes([*targets, *columns.covariates], hints.missing, self.real_values)
        if self.duplicates:
            long.drop_part_periods(stamp_of)
        index = self._index(long, targets, categories)
        observations = long.observations(index, self.duplicates)
        has_row = listed_steps(long, index)
        if self.absent_rows == "zero":
            fill_absent_rows(observations.values[:], has_row, index, self.schema and self.schema.series)
        attributes = _read_values(table, index.static, categories, hints._replace(usual_decimal=decimal))[0]
        found = Conventions(
            time_format.dayfirst,
            time_format.weeks,
            decimal if decimal == "comma" else None,
            wide,
            table.revision,
        )
        statics = static_values(long, index, attributes[rows])
        panel = Panel(table.name, index, calendar, observations, found, statics, has_row)
        steps = {name: int(calendar.steps[stamp]) for name, stamp in timed_columns.items()}
        return TableReading(panel, long, time_format, times, steps)

    def _index(self, long: LongTable, targets: list[str], categories: Categories) -> SeriesIndex:
        source, calendar, options = long.table.name, long.calendar, self.read_options
        if self.schema:
            index = self.schema.series
            index = long.extended(index, targets) if options.new_series else index
        else:
            if calendar.frequency.slots and self.frequency is None:
                long.require_shared_days()
            index = replace(
                long.series_index(targets, listed(self.covariates)),
                future=listed(self.future_covariates),
                static=listed(self.static_covariates),
                categories=categories,
                nested=long.nested_axes(),
            )
        sizes = {axis: size for axis, size in index.sizes.items() if axis not in index.nested}
        per_step = len(index.keys) * len(index.channels)
        require_room(source, sizes, calendar, per_step, self.max_values, options.lattice)
        return index

    def _table(self) -> tuple[RawTable, Columns]:
        time, axes, targets, static = map(listed, (self.time, self.axes, self.target, self.static_covariates))
        covariates, whole = (
            listed(self.covariates) + listed(self.future_covariates),
            self.read_options.other_columns,
        )
        columns = Columns(time, axes, targets, covariates, self.header, static, whole)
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
            covariates = index.covariates + index.future
            columns = Columns(time, list(index.axes), targets, covariates, self.header, index.static, whole)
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
                source = "a data frame" if kind == "frame" else self.path
                raise UsageError(f"task.{key} has no meaning for {source}. Leave it out.")

    def _series(self, table: RawTable, columns: Columns, hints: NumberHints) -> list[str]:
        """The columns of a wide table. Those of a finished run that it lacks are empty."""
        found = series_columns(table, columns, hints)
        if not self.schema:
            return found
        known = self.schema.series.targets
        spelled = {plain_name(name): name for name in known}
        names = {name: name if name in known else spelled.get(plain_name(name)) for name in found}
        unknown = [name for name, match in names.items() if match is None]
        if unknown and not self.read_options.new_series:
            raise unknown_labels(table.name, "the columns", unknown, known)
        known, names = [*known, *unknown], {name: match or name for name, match in names.items()}
        if table.untouched is not None:
            table.untouched = table.untouched.rename(columns=names)
            table.spellings = {names.get(key) or key: header for key, header in table.spellings.items()}
        table.rows = table.rows.rename(columns=names).reindex(columns=[*columns.named, *known])
        table.headers = {names.get(key) or key: header for key, header in table.headers.items()}
        return known


def _read_values(
    table: RawTable, names: list[str], categories: Categories, hints: NumberHints
) -> tuple[np.ndarray, Decimal]:
    numbers, decimal = read_numbers(table, [name for name in names if name not in categories], hints)
    for i, name in enumerate(names):
        if name in categories:
            numbers = np.insert(numbers, i, category_codes(table, name, categories[name], hints), axis=1)
    return numbers, decimal
