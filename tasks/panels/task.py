"""What every task on a panel shares: the keys that say how to read it."""

import copy
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, PositiveInt

from tdtrain.data.arguments import checked_keys
from tdtrain.data.task import Task
from tdtrain.errors import UsageError, note

from .cells import plain_name
from .panel import Panel, Schema
from .time.calendars import Calendar
from .time.formats import INTEGER, TimeFormat
from .time.frequencies import Frequency
from .time.parsing import TimeHints
from .time.timestamps import Timestamps

Names = str | int | Sequence[str | int] | None
"""One name or several. The command line reads a name such as 2020 as a number."""
Auto = BeforeValidator(lambda value: None if isinstance(value, str) and value == "auto" else value)
"""For a key that the data decides if it is None."""


class ReadOptions(NamedTuple):
    """What a task asks of the reader."""

    lattice: bool = True
    """The series will lie on a lattice, which must fit in memory."""
    new_series: bool = False
    """Series that a finished run does not know are added to its own."""
    other_columns: bool = False
    """A table's columns are all read, to be written back."""
    seeded: bool = False
    """`seed` chooses among the user's own data too."""


@dataclass(eq=False)
class PanelTask(Task):
    """The fields are the `task.*` keys. The data is read when it is first needed.

    Args:
        time: the column of dates or integer steps, or several, as in `[year,month,day,hour]`. An unnamed
            first column is `index`. A grid's is found.
        axes: the columns of labels, if any. A grid's are its other dimensions.
        target: one or more columns or variables. Several become one more axis. Unset, every numeric column of
            a table is a series.
        covariates: inputs of which only the past is known. Covariates of any kind may be text.
        future_covariates: inputs that are known in advance too, such as a price or a holiday.
        static_covariates: attributes that are constant in each series.
        time_format: a `strptime` format, `integer`, `isoweek`, `epiweek`, or `excel` for serial numbers.
        timezone: a table's times without a zone are local to it, and a grid's dates are UTC.
        frequency: a word, such as `hour` or `month`, or a pandas alias. `auto` infers it.
        missing: codes and texts that stand for a missing value, as in `[-9999]`.
        not_missing: real values that look like such codes. `spikes` says so of all but the usual codes.
        max_values: the limit on values in the data, and in one window.
        seed: of the generated example, and of the values that `impute` holds out.
    """

    path: Any = None
    _: KW_ONLY
    time: Names = None
    axes: Names = None
    target: Names = None
    covariates: Names = None
    future_covariates: Names = None
    static_covariates: Names = None
    time_format: str | None = None
    timezone: str | None = None
    frequency: Annotated[str | int | None, Auto] = None
    missing: str | float | Sequence[str | float] = ()
    not_missing: float | Literal["spikes"] | Sequence[float | Literal["spikes"]] = ()
    max_values: PositiveInt = 100_000_000
    seed: int = 0

    def __post_init__(self) -> None:
        self.schema: Schema | None = None
        keys = {key.name: getattr(self, key.name) for key in fields(self)}
        try:
            checked_keys(type(self), {"path": keys.pop("path")})
        except UsageError:
            raise UsageError(
                f"task.path cannot be a {type(self.path).__name__}. Give a path, a data frame to Table, "
                "or xarray to Grid."
            ) from None
        lists = {key: value.tolist() for key, value in keys.items() if hasattr(value, "tolist")}
        vars(self).update(checked_keys(type(self), keys | lists))
        try:
            self.timezone and ZoneInfo(self.timezone)
        except (LookupError, ValueError, OSError):
            raise UsageError(
                f"task.timezone={self.timezone} is not a time zone, such as Europe/Berlin."
            ) from None

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions()

    def __getstate__(self) -> dict[str, Any]:
        """Another process reads the data for itself."""
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }

    def changed(self, kept: Iterable[str], **values: Any) -> Self:
        """A copy with these values. Of what has been worked out, it keeps the panel and what `kept` names."""
        task = copy.copy(self)
        vars(task).update({name: getattr(self, name) for name in ("panel", *kept)} | values)
        return task

    @abstractmethod
    def read(self) -> Panel:
        """The data at `path`, or an example."""

    @cached_property
    def panel(self) -> Panel:
        if self.seed and self.path is not None and not (self.schema or self.read_options.seeded):
            raise UsageError(
                "task.seed has no effect on your own data, which is split by time. Set seed instead."
            )
        return self.read()

    def choices(self) -> dict[str, Any]:
        found = self.panel.calendar.frequency
        spelled = str(found) if found.slots else str(found).replace(" ", "")  # as the key takes it
        return {} if self.frequency else {"frequency": spelled}

    @property
    def real_values(self) -> list[float | str]:
        return [value if value == "spikes" else float(value) for value in listed(self.not_missing)]

    def require_trained(self, settings: dict[str, tuple[Any, Any]]) -> None:
        """Refuse a key that a finished run cannot obey. `settings` pair what is asked with what was."""
        assert self.schema
        index, given = self.schema.series, self.given_frequency
        settings = settings | {"frequency": (given and str(given), str(self.schema.frequency))}
        for key, known in {
            "axes": index.axes,
            "target": index.targets,
            "covariates": index.covariates,
            "future_covariates": index.future,
            "static_covariates": index.static,
        }.items():
            settings[key] = (
                sorted(map(plain_name, listed(getattr(self, key)))),
                sorted(map(plain_name, known)),
            )
        for key, (asked, trained) in settings.items():
            if asked and asked != trained:
                raise UsageError(
                    f"The run was trained with task.{key}={trained}, so it cannot take {getattr(self, key)}. "
                    "Leave that key out, or train again."
                )

    def time_hints(self) -> TimeHints:
        if not self.schema:
            return TimeHints(self.time_format, zone=self.timezone)
        counted, usual = self.schema.frequency.unit == "number", self.schema.conventions
        return TimeHints(
            self.time_format or (INTEGER if counted else None),
            None,
            self.timezone,
            usual.dayfirst,
            usual.weeks,
        )

    @property
    def given_frequency(self) -> Frequency | None:
        return None if self.frequency is None else Frequency.parse(str(self.frequency))

    def calendar_of(self, source: str, stamps: Timestamps, spelling: TimeFormat | None) -> Calendar:
        if self.time_format and stamps.calendar and not (spelling and spelling.format) and not self.schema:
            note(f"task.time_format has no meaning for {source}, whose times are dates already.")
        if self.timezone and not stamps.in_pandas:
            raise UsageError(f"task.timezone needs dates of the standard calendar, and {source} has none.")
        if not self.schema:
            return Calendar.fit(stamps, self.given_frequency, self.timezone)
        trained, is_placed = self.schema.frequency, not spelling or spelling.offset
        if is_placed and self.timezone and self.timezone != trained.clock.zone:
            raise UsageError(
                f"The run was not trained with task.timezone={self.timezone}, and {source} says its own "
                "zone. Leave that key out, or train again."
            )
        return Calendar.like(trained, stamps, source, may_bin=self.frequency is not None)


def listed(names: str | float | Sequence[str | float] | None) -> list[str]:
    return [str(name) for name in ([names] if isinstance(names, str | int | float) else names or ())]
