"""Labelled series on one calendar: what a table and a grid both become."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from tdtrain.data.description import Description
from tdtrain.errors import UsageError, suggestion

from .observations import Observations, Values, chunks
from .series import SeriesIndex
from .time.calendars import Calendar
from .time.frequencies import Frequency

MOST_EMPTY_STEPS = 10**7
VALUES_PER_CELL = 64  # what a small batch of windows holds for each cell, present or not


class Conventions(NamedTuple):
    """What training found in its data, and a few later rows may not reveal."""

    dayfirst: bool | None = None
    weeks: str | None = None
    decimal: Literal["point", "comma"] | None = None
    wide: bool = False
    """Each target is a series, because none was named."""
    revision: str | None = None
    """The commit of a data set on the hub."""


class Schema(NamedTuple):
    """How a run read its data, and so how it reads any other. Its facts are a stored format."""

    series: SeriesIndex
    frequency: Frequency
    conventions: Conventions

    @classmethod
    def restore(cls, description: Description) -> "Schema":
        facts = description.facts
        conventions = Conventions(**{name: facts[name] for name in Conventions._fields if name in facts})
        return cls(SeriesIndex.restore(description), Frequency.restore(facts["frequency"]), conventions)

    def facts(self) -> dict[str, Any]:
        found = {
            name: value for name, value in self.conventions._asdict().items() if value or name == "dayfirst"
        }
        return self.series.facts() | {"frequency": self.frequency.facts()} | found


@dataclass(frozen=True)
class Panel:
    source: str
    index: SeriesIndex
    calendar: Calendar
    observations: Observations
    """Its channels are the targets, then the past and the future covariates."""
    conventions: Conventions
    statics: np.ndarray
    """`(keys, static covariates)`."""
    listed: np.ndarray | None = None
    """`(steps, keys)`: where a table has a row."""

    @property
    def schema(self) -> Schema:
        return Schema(self.index, self.calendar.frequency, self.conventions)

    @property
    def values(self) -> Values:
        return self.observations.values

    def summary(self) -> dict[str, str]:
        index, calendar = self.index, self.calendar
        series, cells = index.exists.sum(), math.prod(index.lattice_sizes.values())
        lacking = calendar.length - len(calendar.held)
        gaps = f"{lacking:,} of them missing; {calendar.longest_gap()[1]}" if lacking else "no gaps"
        missing = sum(
            (np.isnan(self.values[steps][..., : len(index.targets)]) & index.exists).sum()
            for steps in chunks(self.values, 0, calendar.length)
        )
        return {
            "data": self.source,
            "axes": " × ".join(f"{name}={size:,}" for name, size in index.lattice_sizes.items()),
            "nested axes": ", ".join(index.nested),
            "targets": ", ".join(index.targets),
            "covariates": ", ".join(index.covariates),
            "known ahead": ", ".join(index.future),
            "attributes": ", ".join(index.static),
            "frequency": str(calendar.frequency),
            "time": f"{calendar.length:,} steps, {calendar.span(range(calendar.length))}, {gaps}",
            "occupancy": f"{series:,} series in {cells:,} cells ({series / cells:.1%})",
            "missing": f"{missing / (calendar.length * series):.1%} of the series' values",
        }


def unknown_labels(source: str, axis: str, unknown: list[Any], known: list[Any]) -> UsageError:
    more = f" and {len(unknown) - 5:,} more" if len(unknown) > 5 else ""
    hint = suggestion(unknown[0], map(str, known[:1000])) if isinstance(unknown[0], str) else ""
    return UsageError(
        f"{source} has {axis} {', '.join(map(repr, unknown[:5]))}{more}, which the run was not trained "
        f"on.{hint} Correct or remove that data, or train again with it."
    )


def in_order(labels: pd.Index) -> list[str]:
    """By value where all are numbers: to a recurrence or a convolution, 10 should follow 9."""
    labels = labels.sort_values()
    numbers = pd.to_numeric(labels, errors="coerce")
    return (labels if numbers.isna().any() else labels[np.argsort(numbers, kind="stable")]).tolist()


def require_values(source: str, values: int, limit: int) -> None:
    if values > limit:
        raise UsageError(
            f"{source} has {values:,} values or more, and the limit is task.max_values={limit}. Use fewer, "
            "or raise the limit if you have the memory."
        )


def fits_a_lattice(sizes: dict[str, int], limit: int) -> bool:
    return math.prod(sizes.values()) * VALUES_PER_CELL <= limit


def require_room(
    source: str, sizes: dict[str, int], calendar: Calendar, per_step: int, limit: int, lattice: bool = True
) -> None:
    """Refuse a lattice, or a history of `per_step` values a step, past `limit`. Name the likeliest cause."""
    values = max(lattice * math.prod(sizes.values()) * VALUES_PER_CELL, calendar.length * per_step)
    stray = calendar.length > max(MOST_EMPTY_STEPS, 100 * len(calendar.held))
    if values <= limit and stray:
        raise UsageError(
            f"{source} has {len(calendar.held):,} times among {calendar.length:,} steps of "
            f"{calendar.frequency}, with {calendar.longest_gap()[1]}. Mend any stray date, or set a coarser "
            "task.frequency."
        )
    if values <= limit:
        return
    gap, where = calendar.longest_gap()
    cause = "Use fewer series or a coarser task.frequency, or raise the limit."
    if gap > calendar.length / 2:
        cause = f"There is {where}: is one of those dates a mistake?"
    elif sizes:
        axis = max(sizes, key=sizes.__getitem__)
        cause = f"Axis {axis!r} has {sizes[axis]:,} labels: if it is an id, take it out of task.axes. {cause}"
    shape = " × ".join([f"{calendar.length:,} steps", *(f"{name}={size:,}" for name, size in sizes.items())])
    raise UsageError(
        f"{source} makes a lattice of {shape}, too large for memory: it needs {values:,} values at once, "
        f"and the limit is task.max_values={limit}.\n{cause}"
    )
