"""What every task on a panel shares: the keys that say how to read it."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple, get_type_hints

import numpy as np
import pandas as pd
from pydantic import ConfigDict, PositiveInt, TypeAdapter, ValidationError

from tdtrain.data.task import Task
from tdtrain.errors import UsageError

from .calendars import Calendar, Frequency, Timestamps
from .panel import Panel, SeriesIndex

Names = str | int | Sequence[str | int] | None
"""One name or several. The command line reads a name such as 2020 as a number."""


class Schema(NamedTuple):
    """How a finished run read its data, and so how it reads any other."""

    series: SeriesIndex
    frequency: Frequency
    dayfirst: bool | None


@dataclass(eq=False)
class PanelTask(Task):
    """The fields are the `task.*` keys. The data is read when it is first needed."""

    path: Any = None
    _: KW_ONLY
    time: Names = None
    axes: Names = None
    target: Names = None
    covariates: Names = None
    frequency: str | int | None = None
    missing: str | float | Sequence[str | float] = ()
    max_values: PositiveInt = 100_000_000
    seed: int = 0

    def __post_init__(self) -> None:
        self.schema: Schema | None = None
        hints = get_type_hints(type(self), include_extras=True)
        for key in fields(self):
            setattr(self, key.name, _checked(key.name, getattr(self, key.name), hints[key.name]))

    def __getstate__(self) -> dict[str, Any]:
        """Another process reads the data for itself."""
        return {name: value for name, value in vars(self).items() if name != "panel"}

    @abstractmethod
    def read(self) -> Panel:
        """The data at `path`, or an example."""

    @cached_property
    def panel(self) -> Panel:
        return self.read()

    def calendar_of(self, source: str, stamps: Timestamps) -> Calendar:
        if not self.schema:
            return Calendar(stamps, None if self.frequency is None else Frequency.parse(str(self.frequency)))
        calendar = Calendar(stamps, self.schema.frequency)
        held = np.unique(calendar.steps)
        if len(held) > 3 and (apart := np.gcd.reduce(np.diff(held))) > 1:
            raise UsageError(
                f"The run was trained on steps of {calendar.frequency}, but the times of {source} are "
                f"{apart} such steps apart. Give data of the same frequency, or train again."
            )
        return calendar


def listed(names: str | float | Sequence[str | float] | None) -> list[str]:
    return [str(name) for name in ([names] if isinstance(names, str | int | float) else names or ())]


def _checked(key: str, value: Any, hint: Any) -> Any:
    if isinstance(value, pd.Index | np.ndarray | np.generic) and key != "path":
        value = value.tolist()
    try:
        return TypeAdapter(hint, config=ConfigDict(arbitrary_types_allowed=True)).validate_python(value)
    except ValidationError as error:
        if key == "path":
            raise UsageError(
                f"task.path cannot be a {type(value).__name__}. Give a path, a data frame to Table, "
                "or xarray to Grid."
            ) from None
        reasons = [each["msg"] for each in error.errors()]
        raise UsageError(f"task.{key}={value!r}: {max(reasons, key=len)}.") from None
