"""From a table's rows to series on a calendar."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import permutations
from typing import Any, Literal

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError, note

from ...missing_codes import is_code, suspects_in_series, unnamed_codes
from ..cells import RawTable, rows_text
from ..observations import Observations
from ..panel import in_order, unknown_labels
from ..series import SeriesIndex
from ..time.calendars import Calendar

Duplicates = Literal["mean", "sum"]


class LongTable:
    """A table's rows, each with its step, labels and numbers."""

    def __init__(
        self,
        table: RawTable,
        axes: list[str],
        calendar: Calendar,
        steps: np.ndarray,
        numbers: np.ndarray,
        rows: np.ndarray,
    ) -> None:
        """`rows` is the place in `table` that each row of `steps` and `numbers` comes from."""
        self.table, self.calendar, self.steps, self.numbers, self.rows = table, calendar, steps, numbers, rows
        self.codes: dict[str, np.ndarray] = {}
        self.labels: dict[str, pd.Index] = {}
        for axis in axes:
            codes, spellings = pd.factorize(table.rows[axis])
            if (blank := codes < 0).any():
                where = rows_text(table.rows.index[blank])
                raise UsageError(
                    f"Column {axis!r} of {table.name} has no label in {where}. Fill it in or remove it."
                )
            same, self.labels[axis] = pd.factorize(as_labels(spellings))
            self.codes[axis] = same[codes][rows]

    @cached_property
    def series(self) -> np.ndarray:
        """A number for each row's combination of labels."""
        series = np.zeros(len(self.steps), np.int64)
        for axis, codes in self.codes.items():
            series = pd.factorize(series * len(self.labels[axis]) + codes)[0]
        return series

    def refuse_codes(
        self, names: list[str], missing: Sequence[str], not_missing: Sequence[float | str]
    ) -> None:
        for name, values in zip(names, self.numbers.T, strict=True):
            if suspects := suspects_in_series(values, self.series, not_missing):
                where = self._rows_text(is_code(values, suspects))
                raise unnamed_codes(f"Column {name!r} of {self.table.name}, in {where},", suspects, missing)

    def drop_part_periods(self, stamps: np.ndarray) -> None:
        """Before finer rows are joined into steps. `stamps` is each row's place among the calendar's."""
        calendar, name = self.calendar, self.table.name
        if not calendar.binned:
            return
        # A series that has nearly every time of the file may also start or end in mid-step by itself.
        _, firsts, order = np.unique(calendar.stamps.instants, return_index=True, return_inverse=True)
        step_at = np.concatenate([[-1], calendar.steps[firsts], [-1]])
        cut = np.zeros(self.numbers.shape, bool)
        for column, values in zip(cut.T, self.numbers.T, strict=True):
            seen = ~np.isnan(values)
            times = pd.Series(order[stamps[seen]]).groupby(self.series[seen]).agg(["min", "max", "nunique"])
            times = times[times["nunique"] > 0.9 * (times["max"] - times["min"] + 1)]
            first, last = step_at[times["min"] + 1], step_at[times["max"] + 1]
            for edge, beyond in ((first, step_at[times["min"]]), (last, step_at[times["max"] + 2])):
                parts = np.full(self.series.max() + 1, -1)
                parts[times.index] = np.where((edge == beyond) & (last - first > 1), edge, -1)
                column |= seen & (parts[self.series] == self.steps)
        if periods := calendar.drop_part_periods():
            note(f"Left out, because {name} has only a part of the period: {' and '.join(periods)}.")
        self.steps = calendar.steps[stamps]
        if (rows := cut.any(1) & (self.steps >= 0)).any():
            row = int(rows.argmax())
            note(
                "Left out, because a series starts or ends part of the way through a period: "
                f"{self._rows_text(rows)} of {name}, such as "
                f"{calendar.name(self.steps[row])}{self._key(row)}."
            )
        self.numbers[cut] = np.nan

    def require_shared_days(self) -> None:
        """One series on Mondays and another on Thursdays are weekly, though the file has two days a week."""
        spans = pd.Series(self.steps % len(self.calendar.frequency.slots)).groupby(self.series).nunique()
        if len(spans) > 1 and spans.max() == 1:
            period = "month" if self.calendar.frequency.unit == "monthday" else "week"
            raise UsageError(
                f"The series of {self.table.name} have different times, each of them once a {period}. Set "
                f"task.frequency={period} to put each time in the step that holds it."
            )

    def as_given(self, axis: str, labels: np.ndarray) -> Any:
        """These labels in the table's own spelling and type."""
        _, first_rows = np.unique(self.codes[axis], return_index=True)
        column = self.table.rows[axis].iloc[self.rows[first_rows[self.labels[axis].get_indexer(labels)]]]
        return self.table.as_given(axis, column)

    def nested_axes(self) -> list[str]:
        """Those whose label follows from the label of another axis, which stays."""
        nested: list[str] = []
        sizes = {axis: len(labels) for axis, labels in self.labels.items()}
        for outer, inner in permutations(sorted(sizes, key=sizes.__getitem__), 2):
            if 1 < sizes[outer] <= sizes[inner] and not {outer, inner} & {*nested}:
                parents = np.zeros(sizes[inner], np.int64)
                parents[self.codes[inner]] = self.codes[outer]
                if (parents[self.codes[inner]] == self.codes[outer]).all():
                    nested.append(outer)
        return nested

    def series_index(self, targets: list[str], covariates: list[str]) -> SeriesIndex:
        """The series of these rows. Labels are sorted, so that the order of the rows does not matter."""
        axes = {axis: in_order(labels) for axis, labels in self.labels.items()}
        for axis, labels in self.labels.items():
            if alike := _look_alikes(labels):
                note(f"In column {axis!r}, {alike} are different labels. If they are not, spell them alike.")
        seen, cells = ~np.isnan(self.numbers[:, : len(targets)]), self._cells(axes)
        if not (filled := seen.any(0)).all():
            name = targets[filled.argmin()]
            raise UsageError(f"Column {name!r} of {self.table.name} has no values. Check task.target.")
        exists = pd.DataFrame(seen).groupby(cells).any()
        exists = exists[exists.any(axis=1)]
        return SeriesIndex(axes, targets, covariates, exists.index.to_numpy(), exists.to_numpy())

    def extended(self, trained: SeriesIndex, targets: list[str]) -> SeriesIndex:
        """A finished run's series and those of these rows, even if one has no value yet."""
        axes = {}
        for axis, known in trained.axes.items():
            labels = _respelled(self.labels[axis], known)
            axes[axis] = [*known, *in_order(labels[~labels.isin(known)])]
        old, cells = trained.with_labels(axes).keys, self._cells(axes)
        seen = pd.DataFrame(~np.isnan(self.numbers[:, : len(targets)])).groupby(cells).any()
        keys = np.union1d(old, seen.index)
        exists = np.zeros((len(keys), len(targets)), bool)
        exists[np.searchsorted(keys, seen.index)] = seen
        exists[np.searchsorted(keys, old), : len(trained.targets)] |= trained.exists
        exists[~exists.any(1)] = True
        return replace(trained, axes=axes, targets=targets, keys=keys, exists=exists)

    def keys(self, index: SeriesIndex) -> np.ndarray:
        """Each row's place among the keys, or -1."""
        return pd.Index(index.keys).get_indexer(self._cells(index.axes))

    def observations(self, index: SeriesIndex, duplicates: Duplicates | None) -> Observations:
        """The numbers on `index`, which may be that of a finished run."""
        n_keys, width, keys = len(index.keys), self.numbers.shape[1], self.keys(index)
        kept = keys >= 0
        seen = ~np.isnan(self.numbers[:, : len(index.targets)])
        if not seen.any():
            raise UsageError(f"{self.table.name} has no values of {', '.join(index.targets)}.")
        if (unknown := seen & ~(index.exists[keys] & kept[:, None])).any():
            row, target = np.argwhere(unknown)[0]
            raise UsageError(
                f"{self.table.name} has {index.targets[target]}{self._key(row)}, a series that the run was "
                f"not trained on, in {self._rows_text(unknown.any(1))}. Remove it, or train "
                "again."
            )
        if (idle := ~kept & ~np.isnan(self.numbers).all(1)).any():
            note(
                f"Left out, because their labels never have a target: {self._rows_text(idle)} of "
                f"{self.table.name}."
            )
        # A spare last row takes whatever is not kept.
        places = np.where(kept & (self.steps >= 0), self.steps * n_keys + keys, -1)
        values = np.full((self.calendar.length * n_keys + 1, width), np.nan)
        if duplicates:
            groups = pd.DataFrame(self.numbers).groupby(places)
            joined = groups.mean() if duplicates == "mean" else groups.sum(min_count=1)
            for i, name in enumerate(index.channels):
                if name in index.categories:
                    joined[i] = groups[i].max()
                elif name in index.future:  # a price or a flag is not added up
                    joined[i] = groups[i].mean()
            values[joined.index] = joined
        else:
            self._require_distinct(places, len(values))
            values[places] = self.numbers
        return Observations(values[:-1].reshape(self.calendar.length, n_keys, width))

    def _cells(self, axes: dict[str, list[str]]) -> np.ndarray:
        """Each row's place among all combinations of labels."""
        if math.prod(map(len, axes.values())) > 2**48:
            raise UsageError(
                f"The labels of {list(axes)} in {self.table.name} have too many combinations. Name those "
                "that only describe a series in task.static_covariates."
            )
        cells = np.zeros(len(self.steps), np.int64)
        for axis, known in axes.items():
            self.labels[axis] = _respelled(self.labels[axis], known)
            places = pd.Index(known).get_indexer(self.labels[axis])
            if (places < 0).any():
                raise unknown_labels(self.table.name, axis, self.labels[axis][places < 0].tolist(), known)
            cells = cells * len(known) + places[self.codes[axis]]
        return cells

    def _require_distinct(self, places: np.ndarray, size: int) -> None:
        taken = np.zeros(size, bool)
        taken[places] = True
        if taken[:-1].sum() == (places >= 0).sum():
            return
        row = int((pd.Index(places).duplicated() & (places >= 0)).argmax())
        time = self.calendar.time(self.steps[row])
        at_night = (
            self.calendar.frequency.unit == "microsecond"
            and not time.tzinfo
            and time.hour in (23, 0, 1, 2, 3)
        )
        clocks = " If the clocks went back then, set task.timezone, as in Europe/Berlin." if at_night else ""
        raise UsageError(
            f"{self.table.name} has the time {self.calendar.name(self.steps[row])} more than "
            f"once{self._key(row)}, in {self._rows_text(places == places[row])}. Add the "
            "column that tells them apart to task.axes, or join duplicates with task.duplicates=mean or "
            f"task.duplicates=sum.{clocks}"
        )

    def _rows_text(self, which: np.ndarray) -> str:
        return rows_text(self.table.rows.index[np.unique(self.rows[which])])

    def _key(self, row: int) -> str:
        labels = [f"{axis} {self.labels[axis][codes[row]]!r}" for axis, codes in self.codes.items()]
        return f" for {', '.join(labels)}" if labels else ""


def as_labels(values: pd.Index) -> pd.Index:
    """As text, so that Parquet's 7 is a CSV file's 7, and without the differences that nobody can see."""
    text = values.astype(str).str.replace("[\u00a0\u202f]", " ", regex=True)
    text = text.str.replace("[\x00\u200b\ufeff]", "", regex=True).str.normalize("NFC")
    return text.str.removesuffix(".0") if values.dtype.kind == "f" else text


def _respelled(labels: pd.Index, known: list[str]) -> pd.Index:
    """A column of floats has 7 in a Parquet file, and 7.0 once it is saved as CSV."""
    other = labels.str.removesuffix(".0").where(labels.str.endswith(".0"), labels + ".0")
    respelled = labels.where(labels.isin(known) | ~other.isin(known), other)
    return respelled if respelled.is_unique else labels


def _look_alikes(labels: pd.Index) -> list[str]:
    """A few labels that differ only in case, width, spaces or a full stop. Co and CO may both be meant."""
    plain = labels.str.normalize("NFKC").str.casefold().str.replace(r"\s|\.$", "", regex=True)
    return sorted(labels[plain.duplicated(keep=False)], key=str.casefold)[:6]
