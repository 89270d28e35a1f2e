"""The user's own grid, with its gaps filled. `fills` is `(steps, keys, targets, 1 + quantiles)`."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from tdtrain.errors import UsageError

from ..panels.grids.coordinates import holds_dates
from ..panels.grids.files import decoded, months_since, open_stored, subgroups
from ..panels.grids.netcdf import Storage, unpacked, valid_range
from ..panels.grids.task import GridReading, GridTask, Selection
from ..panels.task import listed
from ..panels.time.calendars import Calendar
from ..panels.time.timestamps import Timestamps
from .absent import EXACT_INTEGERS, Arrangement


class FilledGrid:
    """One file or object stays as it is stored, but for its targets. Several files become one, decoded."""

    def __init__(self, task: GridTask, chosen: Selection, reading: GridReading) -> None:
        self.given, self.chosen, self.reading = task.path, chosen, reading
        self.codes = pd.to_numeric(listed(task.missing), errors="coerce")
        stored, time = list(open_stored(task.path).values()), chosen.time
        self.is_one_file = len(stored) == 1 and isinstance(task.path, str | Path)
        self.decoded = next(iter(chosen.parts.values())) if len(stored) == 1 else self._joined()
        self.dataset = (stored[0] if len(stored) == 1 else self.decoded).copy()
        known = [np.atleast_1d(chosen.parts[file][time].to_numpy()) for file in reading.steps]
        steps = pd.Series(np.concatenate([*reading.steps.values()]), np.concatenate(known))
        steps = steps[~steps.index.duplicated()].reindex(self.decoded[time].to_numpy(), fill_value=-1)
        self.frames = Arrangement.of_steps(steps.to_numpy(), reading.panel.calendar.length)
        self.groups = subgroups(self.dataset) if self.is_one_file else {}

    def fill(self, fills: np.ndarray, quantiles: Sequence[float], mark: bool) -> None:
        made = {name: self._as_frames(name, fills[:, :, i]) for i, name in enumerate(self.chosen.targets)}
        for name, layers in made.items():
            packing = Storage.of(self.decoded[name])
            is_plain = packing.dtype.kind == "f" and packing[1:] == (1, 0)
            if not is_plain and (layers[0].notnull().any() or quantiles):
                self.dataset[name] = unpacked(self.decoded[name], self.codes)
        self.dataset = self._with_every_step(self.dataset)
        self.groups = {
            name: group if self.chosen.time in group.variables else self._with_every_step(group)
            for name, group in self.groups.items()
        }
        for name, (value, *band) in made.items():
            own, is_made = self.dataset[name].variable, value.notnull()
            added = {
                f"{name}_q{level}": _filled(own, layer) for level, layer in zip(quantiles, band, strict=False)
            }
            if mark:
                is_made.attrs = {
                    key: own.attrs[key] for key in ("grid_mapping", "coordinates") if key in own.attrs
                }
                added[f"{name}_filled"] = is_made
            for taken in added.keys() & self.dataset.variables.keys():
                raise UsageError(
                    f"{self.chosen.source} has a variable {taken!r}, which would be lost. Rename it."
                )
            self.dataset = self.dataset.assign({name: _filled(own, value)} | added)

    def for_user(self) -> "xr.Dataset | xr.DataArray":
        if self.is_one_file:
            return decoded(self.chosen.source, self.dataset).load()
        if isinstance(self.given, xr.DataArray) and len(self.dataset.data_vars) == 1:
            return self.dataset[self.chosen.targets[0]].rename(self.given.name)
        return self.dataset

    def for_file(self) -> tuple[xr.Dataset, dict[str, xr.Dataset]]:
        """The root and the other groups. xarray would give each float a `_FillValue` that it lacked."""
        for dataset in (self.dataset, *self.groups.values()) if self.is_one_file else ():
            for variable in dataset.variables.values():
                if variable.dtype.kind == "f" and "_FillValue" not in variable.attrs:
                    variable.encoding.setdefault("_FillValue", None)
        return self.dataset, self.groups

    def _joined(self) -> xr.Dataset:
        """Each file may be packed in its own way, so none stays packed."""
        time, by_variables = self.chosen.time, defaultdict(list)
        for part in self.chosen.parts.values():
            packed = [name for name, values in part.data_vars.items() if Storage.of(values)[1:] != (1, 0)]
            part = part.assign({name: unpacked(part[name], np.zeros(0)) for name in packed})
            is_one_step = time in part.coords and time not in part.dims
            by_variables[frozenset(part.data_vars)].append(part.expand_dims(time) if is_one_step else part)
        rules: Any = {"data_vars": "different", "coords": "different", "compat": "equals", "join": "override"}
        wholes = [
            xr.concat(parts, time, **rules) if time in parts[0].dims else parts[0]
            for parts in by_variables.values()
        ]
        joined = xr.merge(wholes, "no_conflicts", "outer", combine_attrs="override")
        return joined.isel({time: np.argsort(joined[time].to_numpy())})

    def _as_frames(self, name: str, fills: np.ndarray) -> list[xr.Variable]:
        """The value and each quantile, laid out as the variable is, and NaN where nothing is made."""
        own, cells, steps = self.decoded[name], self.reading.cells, self.frames.steps
        shape = [len(steps), *(own.sizes[axis] for axis in self.chosen.axes)]
        made = np.full((len(steps), math.prod(shape[1:]), fills.shape[-1]), np.nan)
        made[np.ix_(steps >= 0, cells[cells >= 0])] = fills[steps[steps >= 0]][:, cells >= 0]
        made = made.clip(*valid_range(own))  # or it would be missing again
        dimensions = [self.chosen.time, *self.chosen.axes]
        return [
            xr.Variable(dimensions, layer.reshape(shape)).transpose(*own.dims)
            for layer in np.moveaxis(made, -1, 0)
        ]

    def _with_every_step(self, dataset: xr.Dataset) -> xr.Dataset:
        time, frames = self.chosen.time, self.frames
        if not frames.is_new.any() or dataset.sizes.get(time) != self.decoded.sizes[time]:
            return dataset
        longer = dataset.isel({time: frames.source})
        for name, stored in dataset.variables.items():
            if name == time and (index := self._pandas_index(dataset.indexes[time])) is not None:
                longer[time] = xr.IndexVariable(time, index, stored.attrs)
            elif time in stored.dims:
                by_time = stored.to_base_variable().transpose(time, ...)
                new = self._new_times(str(name), by_time)
                extended = (
                    _with_blanks(by_time, frames) if new is None else _with_values(by_time, new, frames)
                )
                longer[name] = extended.transpose(*stored.dims)
        return longer[list(dataset.variables)]

    def _pandas_index(self, given: pd.Index) -> pd.Index | None:
        """With every step, if it has periods or a zone, for which NumPy has no type."""
        new = self.reading.times(self.frames.steps[self.frames.is_new], self.decoded[self.chosen.time])
        if isinstance(given, pd.PeriodIndex):
            return given.append(new.to_period(given.freq))[self.frames.appended]
        if getattr(given, "tz", None):
            return given.append(new.tz_localize("UTC").tz_convert(given.tz))[self.frames.appended]
        return None

    def _new_times(self, name: str, stored: xr.Variable) -> Any:
        """The new steps of the time coordinate, of its bounds or of other dates beside it; else None."""
        time, frames = self.chosen.time, self.frames
        old, new = frames.steps[~frames.is_new], frames.steps[frames.is_new]
        main, clock = self.decoded[time], self.dataset.variables.get(time, stored)
        if (name == time or name == main.attrs.get("bounds")) and months_since(clock):
            order, counts = np.argsort(old), stored.to_numpy().reshape(len(old), -1).T
            return np.stack([np.interp(new, old[order], column[order]) for column in counts], 1)
        if name == time:
            return _as_stored(self.reading.times(new, main), stored, stored)
        if name in self.decoded.coords and holds_dates(
            dates := self.decoded[name].transpose(time, ...).to_numpy()
        ):
            with suppress(UsageError):  # they may be irregular
                own = [
                    Calendar.fit(Timestamps.of(pd.Index(column))) for column in dates.reshape(len(old), -1).T
                ]
                if all(np.array_equal(calendar.steps, old) for calendar in own):
                    columns = [pd.Index([calendar.time(step) for step in new]) for calendar in own]
                    return np.stack([_as_stored(column, stored, clock) for column in columns], 1)
        return None


def _as_stored(times: pd.Index, stored: xr.Variable, clock: xr.Variable) -> Any:
    """In the type of `stored`. Bounds count in the units of the `clock` that they belong to."""
    if stored.dtype.kind not in "iuf" or not holds_dates(times.to_numpy()):
        return times
    attrs = clock.attrs | stored.attrs
    encoding = {key: attrs[key] for key in ("units", "calendar") if key in attrs}
    with warnings.catch_warnings(action="ignore"):  # that a time needs a fraction
        return (
            xr.coders.CFDatetimeCoder().encode(xr.Variable("new", times.to_numpy(), encoding=encoding)).data
        )


def _with_values(stored: xr.Variable, new: Any, frames: Arrangement) -> xr.Variable:
    encoding = dict(stored.encoding)
    new = np.asarray(new).reshape(-1, *stored.shape[1:])
    if stored.dtype.kind in "iu" and (new % 1).any():
        encoding.pop("dtype", None)
    else:
        new = new.astype(stored.dtype)
    values = np.concatenate([stored.to_numpy(), new])
    return xr.Variable(stored.dims, values[frames.appended], stored.attrs, encoding)


def _with_blanks(stored: xr.Variable, frames: Arrangement) -> xr.Variable:
    """Integers have no NaN. As xarray has it, they are floats in memory and have a `_FillValue` on disk."""
    values, attrs, encoding = stored.to_numpy()[frames.source], dict(stored.attrs), dict(stored.encoding)
    kind, tag = values.dtype.kind, attrs.get("_FillValue", attrs.get("missing_value"))
    blank: Any = {"M": "NaT", "m": "NaT", "f": np.nan, "c": np.nan}.get(kind, "")
    if kind in "iuf" and np.asarray(tag).dtype.kind in "iuf":
        blank = np.asarray(tag).flat[0]
    elif kind in "iub":
        values = values.astype(np.int8) if kind == "b" else values
        blank = values.dtype.type(np.iinfo(values.dtype).max if kind == "u" else np.iinfo(values.dtype).min)
        if np.abs(values.astype(float)).max() >= EXACT_INTEGERS:
            attrs["_FillValue"] = blank
        else:
            is_free = blank not in values
            encoding |= (
                {"dtype": values.dtype, "_FillValue": blank} if is_free else {"dtype": np.dtype(float)}
            )
            values, blank = values.astype(float), np.nan
    values[frames.is_new] = blank
    return xr.Variable(stored.dims, values, attrs, encoding)


def _filled(own: xr.Variable, made: xr.Variable) -> xr.Variable:
    if made.isnull().all():
        return own
    return own.copy(data=np.where(made.notnull(), made, own).astype(own.dtype))
