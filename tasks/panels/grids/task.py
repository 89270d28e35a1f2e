"""The steps from a grid's variables to a panel."""

import math
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import chain, product
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError, note

from .. import require_extra
from ..cells import RawTable, plain_name
from ..examples import drifting_waves
from ..observations import LazyObservations, Observations
from ..panel import Conventions, Panel, require_room, unknown_labels
from ..series import SeriesIndex
from ..task import PanelTask, listed
from ..time.formats import TimeFormat
from .coordinates import (
    aligned,
    coordinate_labels,
    find_name,
    grid_times,
    label_places,
    time_dimension,
    with_indexes,
)
from .files import UNNAMED, XarrayObject, open_grid
from .netcdf import STORAGE_TAG, GridValues, Piece, valid_range

if TYPE_CHECKING:
    import xarray as xr

MOST_STEPS = 10**7
HELD_VALUES = 2**25  # a larger grid stays on disk
OF_PAST_VALUES = f"{STORAGE_TAG}|actualrange|ancillaryvariables|bounds|climatology|flag.*|coordinates"


class Selection(NamedTuple):
    """The parts of a grid that are used, under its own names."""

    source: str
    parts: dict[str, "xr.Dataset"]
    variables: dict[str, "xr.DataArray"]
    """Each as the first file that holds it has it."""
    time: str
    axes: list[str]
    targets: list[str]
    covariates: list[str]
    """Past, then future, then static."""

    def lasting_coordinates(self) -> dict[Hashable, "xr.Variable"]:
        """The first target's that do not vary in time, with those that describe it, as a cell's bounds do."""
        part = next(part for part in self.parts.values() if self.targets[0] in part)
        unused = {name for values in part.data_vars.values() for name in values.dims} - {*self.axes}
        return {
            name: coord.variable.compute()
            for name, coord in part.coords.items()
            if not {name, *coord.dims} & {self.time, *unused}
            and name != part.get(self.time, coord).attrs.get("bounds")
        }

    def blank_frame(self) -> "xr.DataArray":
        """One step's cells with their coordinates, which keeps no file open."""
        import xarray as xr

        first = self.variables[self.targets[0]]
        coords = {
            name: own.variable.compute() for name, own in first.coords.items() if {*own.dims} <= {*self.axes}
        }
        return xr.DataArray(np.broadcast_to(0, [first.sizes[axis] for axis in self.axes]), coords, self.axes)

    def attributes(self, name: str) -> dict[str, Any]:
        """Those of a variable, or of time, that hold for later values too."""
        attrs = (
            self.variables[self.targets[0]][name].attrs if name == self.time else self.variables[name].attrs
        )
        return {
            key: value for key, value in attrs.items() if not re.fullmatch(OF_PAST_VALUES, plain_name(key))
        }


class GridReading(NamedTuple):
    """A panel, and what is needed to write results as its grid was written."""

    panel: Panel
    cells: np.ndarray
    """Each of the panel's keys' place in one of the file's frames, or -1."""
    time_format: TimeFormat | None
    steps: dict[str, np.ndarray]
    """For each file, the step of each of its times."""
    frame: "xr.DataArray"

    def times(self, steps: np.ndarray, like: "xr.DataArray") -> pd.Index:
        """As a decoded coordinate has them: dates, numbers or text."""
        found = [self.panel.calendar.time(step) for step in steps]
        if not self.time_format:
            return pd.Index(found)
        name, given = str(like.name), pd.Series(like.to_numpy().ravel())
        return pd.Index(
            self.time_format.write(found, RawTable("", pd.DataFrame(), {}, originals={name: given}))[name]
        )


@dataclass(eq=False)
class GridTask(PanelTask):
    """`time` and `axes` name dimensions; `target` and `covariates` name variables.

    Args:
        path: an xarray object, or NetCDF or Zarr as a file, folder or glob. Unset, a generated example.
    """

    path: str | Path | XarrayObject | None = field(default=None, repr=False)

    def read(self) -> Panel:
        return self.read_cells(self.select()).panel

    def select(self) -> Selection:
        if self.path is None:
            require_extra("grid", "xarray")
        parts = (
            {"a generated example": drifting_waves(self.seed)} if self.path is None else open_grid(self.path)
        )
        source = Path(self.path).name if isinstance(self.path, str | Path) else next(iter(parts))
        parts = {name: with_indexes(part, self._numbered_dimensions(part)) for name, part in parts.items()}
        time = time_dimension(source, list(parts.values()), listed(self.time))
        parts = aligned(source, parts, time, self.max_values) if len(parts) > 1 else parts
        variables = {
            str(name): values for part in reversed(parts.values()) for name, values in part.data_vars.items()
        }
        axes, targets, covariates = listed(self.axes), listed(self.target), [*chain(*self._covariates())]
        numeric = [name for name, variable in variables.items() if variable.dtype.kind in "iufb"]
        if self.schema:
            index = self.schema.series
            axes, targets = list(index.axes), index.targets
            if list(variables) == [UNNAMED] and len(targets) == 1:  # arithmetic drops a DataArray's name
                targets = [UNNAMED]
        _refuse_complex(source, variables, [*targets, *covariates] if targets or numeric else variables)
        covariates = [
            find_name(source, "numeric variable", name, numeric, "task.covariates") for name in covariates
        ]
        timed = [name for name in numeric if name not in covariates and _varies(variables[name], time)]
        if not targets and len(timed) != 1:
            raise UsageError(
                f"Set task.target to one or more of the variables of {source} that have time: {timed}."
            )
        targets = [
            find_name(source, "numeric variable in time", name, timed, "task.target")
            for name in targets or timed
        ]
        dimensions = [str(name) for name in variables[targets[0]].dims if name != time]
        axes = [find_name(source, "dimension", name, dimensions, "task.axes") for name in axes] or dimensions
        if any(len(set(names)) < len(names) for names in (axes, targets, covariates)):
            raise UsageError("A name stands twice in task.axes, task.target or task.covariates.")
        chosen = Selection(source, parts, variables, time, axes, targets, covariates)
        _require_one_lattice(chosen)
        return chosen

    def _numbered_dimensions(self, part: "xr.Dataset") -> set[str]:
        """Those that a finished run knows by position alone."""
        if not self.schema:
            return set()
        axes = self.schema.series.axes
        numbered = {axis for axis, labels in axes.items() if labels == list(range(len(labels)))}
        counts_steps = self.schema.frequency.unit == "number"
        return numbered | (set(map(str, part.sizes)) - set(axes) if counts_steps else set())

    def _covariates(self) -> list[list[str]]:
        if self.schema:
            return [self.schema.series.covariates, self.schema.series.future, self.schema.series.static]
        return [listed(names) for names in (self.covariates, self.future_covariates, self.static_covariates)]

    def read_cells(self, chosen: Selection) -> GridReading:
        source, _, variables, time, axes, targets, covariates = chosen
        if np.isnan(pd.to_numeric(listed(self.missing), errors="coerce")).any():
            note(f"A grid holds numbers alone, so the text in task.missing={self.missing} marks nothing.")
        first, names = variables[targets[0]], [*targets, *covariates]
        past, future, static = map(
            list, np.split(np.array(covariates, object), np.cumsum([*map(len, self._covariates())])[:2])
        )
        for name in (name for name in static if time in variables[name].dims):
            raise UsageError(f"{name!r} is in task.static_covariates, but has the dimension {time!r}.")
        sizes = {axis: first.sizes[axis] for axis in axes}
        if not (n_cells := math.prod(sizes.values())):
            raise UsageError(f"{source} has no cells: its dimensions are {sizes}.")
        if (n_steps := first.sizes.get(time, 1)) > MOST_STEPS:
            raise UsageError(f"{source} has {n_steps:,} steps, and the limit for a grid is {MOST_STEPS:,}.")
        timed = {
            file: part[time]
            for file, part in chosen.parts.items()
            if time in (*part.dims, *part.coords) and part.keys() & names
        }
        stamp_of, stamps, time_format = grid_times(source, list(timed.values()), self.time_hints())
        calendar = self.calendar_of(source, stamps, time_format)
        # Frames stay on disk, so their number is free; but every step of a gap has to be walked through.
        mostly_gap = calendar.longest_gap()[0] > calendar.length / 2
        require_room(source, sizes, calendar, n_cells if mostly_gap else 1, self.max_values)
        ends = np.cumsum([times.size for times in timed.values()])
        steps = dict(zip(timed, np.split(calendar.steps[stamp_of], ends[:-1]), strict=True))
        pieces = [
            [
                Piece(file, part[name], steps.get(file) if _varies(part[name], time) else None)
                for file, part in chosen.parts.items()
                if name in part
            ]
            for name in names
        ]
        values = GridValues(pieces, time, sizes, calendar, listed(self.missing))
        exists = values.survey(self.real_values)[:, : len(targets)]
        if not exists.any(0).all():
            empty = targets[exists.any(0).argmin()]
            low, high = valid_range(variables[empty])
            within = f" within its valid range, {low:g} to {high:g}" if np.isfinite([low, high]).any() else ""
            raise UsageError(f"Variable {empty!r} of {source} has no values{within}.")
        units = {name: _units(variables[name]) for name in names}
        if self.schema:
            index = self.schema.series
            values.cells = _trained_cells(chosen, index, exists, list(units.values()))
        else:
            values.cells = np.flatnonzero(exists.any(1))
            labels = {axis: coordinate_labels(source, first[axis]) for axis in axes}
            index = SeriesIndex(
                labels, targets, past, values.cells, exists[values.cells], units, future, static
            )
        statics = np.zeros((len(values.cells), 0))
        if static:
            statics = values[calendar.held[0] : calendar.held[0] + 1][0, :, -len(static) :]
            del values.variables[-len(static) :], values.places[-len(static) :]
        small = n_cells * calendar.length * len(names) <= min(HELD_VALUES, self.max_values)
        observations = Observations(values[:]) if small else LazyObservations(values)
        found = Conventions(time_format.dayfirst, time_format.weeks) if time_format else Conventions()
        panel = Panel(source, index, calendar, observations, found, statics)
        return GridReading(panel, values.cells, time_format, steps, chosen.blank_frame())


def _varies(variable: "xr.DataArray", time: str) -> bool:
    """Along time, or from one file of a single time to the next."""
    return time in variable.dims or (time in variable.coords and variable.ndim > 0)


def _refuse_complex(source: str, variables: dict[str, "xr.DataArray"], used: Iterable[str]) -> None:
    """NetCDF stores a complex number as a compound of two."""
    wanted = set(map(plain_name, used))
    for name, variable in variables.items():
        if plain_name(name) in wanted and (
            variable.dtype.kind == "c" or len(variable.dtype.names or ()) == 2
        ):
            raise UsageError(
                f"Variable {name!r} of {source} holds complex numbers. Give each part a variable."
            )


def _units(variable: "xr.DataArray") -> str:
    return str(variable.attrs.get("units", ""))


def _symbol(units: str) -> str:
    """Without the usual differences of spelling, as between degC and Celsius, or m s-1 and m s**-1."""
    return re.sub(r"(?i)deg(rees?)?|elsius|elvin|[°*^_ ]", "", units).casefold()


def _require_one_lattice(chosen: Selection) -> None:
    time, first = chosen.time, chosen.variables[chosen.targets[0]]
    sizes = {axis: first.sizes[axis] for axis in chosen.axes}
    for (file, part), name in product(chosen.parts.items(), (*chosen.targets, *chosen.covariates)):
        if name not in part:
            continue
        has = {axis: size for axis, size in part[name].sizes.items() if axis != time}
        if not has.items() <= sizes.items() or (name in chosen.targets and has != sizes):
            raise UsageError(
                f"Variable {name!r} of {file} has the dimensions {has} beside time, but the lattice has "
                f"{sizes}. Check task.axes, task.target and task.covariates."
            )
        if (own := _units(part[name])) and (usual := _units(chosen.variables[name])) and own != usual:
            raise UsageError(f"Variable {name!r} is in {own} in {file}, but in {usual} in an earlier file.")


def _trained_cells(chosen: Selection, index: SeriesIndex, exists: np.ndarray, units: list[str]) -> np.ndarray:
    """Match the file's cells to a finished run's keys by their coordinates."""
    source, first, places = chosen.source, chosen.variables[chosen.targets[0]], np.zeros(1, np.int64)
    for axis, known in zip(chosen.axes, index.axes.values(), strict=True):
        labels = coordinate_labels(source, first[axis])
        if axis not in first.coords and labels != known:
            raise UsageError(
                f"Dimension {axis!r} of {source} has no coordinate, so its {len(labels):,} cells cannot be "
                f"matched to the run's {len(known):,}. Give it the coordinate that the training file had."
            )
        if ((along := label_places(source, first[axis], known)) < 0).any():
            raise unknown_labels(source, axis, [labels[i] for i in np.flatnonzero(along < 0)], known)
        places = (places[:, None] * len(known) + along).ravel()
    cells = np.full(math.prod(index.sizes.values()), -1)
    cells[places] = np.arange(len(places))
    cells = cells[index.keys]
    for name, now in zip((*index.channels, *index.static), units, strict=True):
        if now and (then := index.units[name]) and _symbol(now) != _symbol(then):
            raise UsageError(
                f"Variable {name!r} of {source} is in {now}, but the run was trained on {then}. Convert it "
                f"or, if those are the same, set its units attribute to {then!r}."
            )
    if unknown := exists.sum() - (exists[cells] & index.exists)[cells >= 0].sum():
        note(f"{source} has values in {unknown:,} cells that had none in training. They are left out.")
    return cells
