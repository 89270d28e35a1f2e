"""The user's own table or grid, with its gaps filled. `fills` is `(steps, keys, targets, 1 + quantiles)`."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError
from tdtrain.files import write_csv

from ..panels.cells import TEXT, RawTable
from ..panels.grids import task as grid_task
from ..panels.tables import task as table_task
from ..panels.tables.numbers import NumberHints, read_numbers
from ..panels.task import listed
from ..panels.writers import table_writer

if TYPE_CHECKING:
    import xarray as xr

PACKING = ("dtype", "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
RANGES = ("valid_range", "valid_min", "valid_max")


def write_table(path: Path) -> Callable[[Path, pd.DataFrame], None]:
    if (write := table_writer(path)) is not write_csv:
        return write
    return lambda path, table: write_csv(path, table, table.attrs["separator"] or ",")


def filled_table(
    task: table_task.TableTask,
    reading: table_task.Reading,
    fills: np.ndarray,
    quantiles: Sequence[float],
    mark: bool,
    as_text: bool,
) -> pd.DataFrame:
    """`as_text` keeps the spelling of observed numbers, for a file that is text again."""
    panel, long, _, _, timed_columns = reading
    table, index = long.table, panel.index
    assert table.untouched is not None
    cells = table.untouched.loc[table.rows.index]
    keys, steps = np.full((2, len(cells)), -1)
    keys[long.rows], steps[long.rows] = long.keys(index), long.steps
    if timed_columns:
        places = {name: (np.full(len(keys), step), 0) for name, step in timed_columns.items()}
    else:
        cells, keys, steps = _with_absent_rows(reading, cells, keys, steps, fills)
        places = {name: (steps, i) for i, name in enumerate(index.targets) if name in cells}
    hints = NumberHints(task.decimal, listed(task.missing), panel.conventions.decimal)
    numbers, decimal = read_numbers(
        RawTable(table.name, _blanked(cells[list(places)]), {}, table.separator), list(places), hints
    )
    columns = [(table.spellings[name], cells[name]) for name in cells]
    for observed, (name, (at, target)) in zip(numbers.T, places.items(), strict=True):
        made = np.where(((keys >= 0) & (at >= 0))[:, None], fills[at, keys, target], np.nan)
        if task.duplicates == "sum":  # the rows of a step share it
            made /= pd.Series(keys).groupby([keys, at]).transform("size").to_numpy()[:, None]
        header, is_made = table.spellings[name], ~np.isnan(made[:, 0])
        values = np.where(is_made[:, None], made, observed[:, None])
        added = [pd.Series(each, cells.index) for each in values.T]
        if as_text and table.separator:
            texts = (pd.Series(each, cells.index).map(repr) for each in made.T.astype(object))
            added = [
                cells[name].mask(is_made, each.str.replace(".", "," if decimal == "comma" else "."))
                for each in texts
            ]
        elif cells[name].dtype.kind == "f":
            added = [each.astype(cells[name].dtype) for each in added]
        columns[cells.columns.get_loc(name)] = header, added[0]
        columns += [(f"{header}_q{level}", each) for level, each in zip(quantiles, added[1:], strict=True)]
        columns += [(f"{header}_filled", pd.Series(is_made, cells.index))] * mark
    if len(dict(columns)) < len(columns):
        raise UsageError(f"The result would have two columns of one name. Rename those of {table.name}.")
    result = pd.DataFrame(dict(columns))
    if isinstance(task.path, pd.DataFrame):
        return _indexed_as(result, task.path)
    result = result.reset_index(drop=True)
    result.attrs = {"separator": table.separator} if as_text else {}
    return result


def _blanked(cells: pd.DataFrame) -> pd.DataFrame:
    texts = {name: each.str.strip() for name, each in cells.items() if each.dtype == TEXT}
    return cells.assign(**{name: each.mask(each.isin([""])) for name, each in texts.items()})


def _with_absent_rows(
    reading: table_task.Reading, cells: pd.DataFrame, keys: np.ndarray, steps: np.ndarray, fills: np.ndarray
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """A row for each step that a series lacks between its first row and its last, after the row before it."""
    panel, long, time_format, times, _ = reading
    row_at = np.full(fills.shape[:2], -1)
    used = np.flatnonzero((keys >= 0) & (steps >= 0))
    row_at[steps[used], keys[used]] = used
    has = row_at >= 0
    inside = np.maximum.accumulate(has) & np.maximum.accumulate(has[::-1])[::-1]
    new_steps, new_keys = np.nonzero(inside & ~has & ~np.isnan(fills[..., 0]).all(-1))
    if cells.index.nlevels > 1 or not long.table.originals:
        cells = cells.reset_index(drop=True)
    if not len(new_steps):
        return cells, keys, steps
    latest = np.maximum.accumulate(np.where(has, np.arange(len(has))[:, None], 0))
    earlier = row_at[latest[new_steps, new_keys], new_keys]
    kept = [*panel.index.axes, *panel.index.static]
    added = cells[kept].iloc[earlier].set_axis(-1 - np.arange(len(earlier)))
    distinct, which = np.unique(new_steps, return_inverse=True)
    stamps = time_format.write([panel.calendar.time(step) for step in distinct], times).iloc[which]
    for name in stamps.columns.intersection(cells.columns):
        column = stamps[name].set_axis(added.index)
        added[name] = column.astype(str) if cells[name].dtype == TEXT else column
    if (np.diff(steps[used]) >= 0).all():  # in order of time, which the new rows keep
        earlier = used[np.searchsorted(steps[used], new_steps, "right") - 1]
    order = np.argsort(np.concatenate([np.arange(len(cells)), earlier]), kind="stable")
    keys, steps = np.concatenate([keys, new_keys]), np.concatenate([steps, new_steps])
    return pd.concat([cells, added]).iloc[order], keys[order], steps[order]


def _indexed_as(result: pd.DataFrame, frame: pd.DataFrame) -> pd.DataFrame:
    """`result` has the frame's row numbers, from 1, and negative ones for the rows that were added."""
    names = ["index" if name is None else name for name in frame.index.names]
    if all(name in result and name not in frame for name in names):
        return result.set_index(names).rename_axis(index=frame.index.names, columns=frame.columns.names)
    if (result.index > 0).all():
        return result.set_axis(frame.index[result.index - 1])
    return result.reset_index(drop=True)


def filled_grid(
    given: Any,
    chosen: grid_task.Selection,
    reading: grid_task.Reading,
    fills: np.ndarray,
    quantiles: Sequence[float],
    mark: bool,
) -> "xr.Dataset | xr.DataArray":
    import xarray as xr

    time, panel, parts = chosen.time, reading.panel, []
    for file, part in chosen.parts.items():
        parts.append(
            part := part.expand_dims(time) if time in part.coords and time not in part.dims else part.copy()
        )
        for i, name in enumerate(chosen.targets):
            if name not in part:
                continue
            own, steps, found = part[name], reading.steps[file], reading.cells >= 0
            shape = [len(steps), *(own.sizes[axis] for axis in chosen.axes)]
            made = np.full((len(steps), math.prod(shape[1:]), fills.shape[-1]), np.nan)
            made[:, reading.cells[found]] = fills[steps][:, found, i]
            layers = [
                xr.Variable([time, *chosen.axes], each.reshape(shape)).transpose(*own.dims)
                for each in np.moveaxis(made, -1, 0)
            ]
            is_made, dtype = layers[0].notnull(), np.result_type(own.dtype, np.float32)
            for level, layer in zip(["", *(f"_q{level}" for level in quantiles)], layers, strict=True):
                filled = own.copy(data=np.where(is_made, layer, own).astype(dtype))
                if "scale_factor" in own.encoding or np.dtype(own.encoding.get("dtype", dtype)).kind != "f":
                    # Packing would round the new values, and could wrap them round.
                    filled.encoding = {key: each for key, each in own.encoding.items() if key not in PACKING}
                    filled.attrs = {key: each for key, each in own.attrs.items() if key not in RANGES}
                _add(part, name + level, filled, replaces=not level, source=panel.source)
            if mark:
                _add(part, f"{name}_filled", is_made, replaces=False, source=panel.source)
    result: Any = (
        parts[0] if len(parts) == 1 else xr.merge(parts, "no_conflicts", "outer", combine_attrs="override")
    )
    if isinstance(given, xr.DataArray) and not (quantiles or mark):
        return result[chosen.targets[0]].rename(given.name)
    return result


def _add(part: "xr.Dataset", name: str, values: Any, replaces: bool, source: str) -> None:
    if name in part and not replaces:
        raise UsageError(f"{source} has a variable {name!r} already, which would be lost. Rename it.")
    part[name] = values
