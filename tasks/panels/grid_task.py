"""The steps from a grid's variables to a panel."""

import math
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tdtrain.errors import UsageError, note

from . import require_extra
from .examples import drifting_waves
from .netcdf import (
    GridValues,
    XarrayObject,
    coordinate_labels,
    find_name,
    grid_times,
    label_places,
    open_grid,
    time_dimension,
)
from .panel import LazyObservations, Observations, Panel, SeriesIndex, chunks, require_room
from .task import PanelTask, listed

if TYPE_CHECKING:
    import xarray as xr

HELD_VALUES = 2**25  # a larger grid stays on disk


class Selection(NamedTuple):
    """The parts of a dataset that are used, under its own names."""

    source: str
    dataset: "xr.Dataset"
    time: str
    axes: list[str]
    targets: list[str]
    covariates: list[str]


@dataclass(eq=False)
class GridTask(PanelTask):
    """`time` and `axes` name dimensions; `target` and `covariates` name variables."""

    path: str | Path | XarrayObject | None = field(default=None, repr=False)

    def read(self) -> Panel:
        return self.panel_of(self.select())[0]

    def select(self) -> Selection:
        if self.path is None:
            require_extra("grid", "xarray")
            source, dataset = "a generated example", drifting_waves(self.seed)
        else:
            source, dataset = (
                Path(self.path).name if isinstance(self.path, str | Path) else "the xarray data",
                open_grid(self.path),
            )
        time = time_dimension(source, dataset, listed(self.time))
        axes, targets, covariates = map(listed, (self.axes, self.target, self.covariates))
        if self.schema:
            index = self.schema.series
            axes, targets, covariates = list(index.axes), index.targets, index.covariates
        numeric = [str(name) for name, variable in dataset.data_vars.items() if variable.dtype.kind in "iufb"]
        covariates = [
            find_name(source, "numeric variable", each, numeric, "task.covariates") for each in covariates
        ]
        timed = [name for name in numeric if time in dataset[name].dims and name not in covariates]
        if not targets and len(timed) != 1:
            raise UsageError(
                f"Set task.target to one or more of the variables of {source} that have time: {timed}."
            )
        targets = [
            find_name(source, "numeric variable in time", each, timed, "task.target")
            for each in targets or timed
        ]
        dimensions = [str(name) for name in dataset[targets[0]].dims if name != time]
        axes = [find_name(source, "dimension", each, dimensions, "task.axes") for each in axes] or dimensions
        if any(len(set(names)) < len(names) for names in (axes, targets, covariates)):
            raise UsageError("A name stands twice in task.axes, task.target or task.covariates.")
        for name in (*targets, *covariates):
            has, needs = set(dataset[name].dims), {time, *axes}
            if has - needs or (name in targets and has != needs):
                raise UsageError(
                    f"Variable {name!r} of {source} has the dimensions {list(dataset[name].dims)}, but the "
                    f"lattice has {[time, *axes]}. Check task.axes, task.target and task.covariates."
                )
        return Selection(source, dataset, time, axes, targets, covariates)

    def panel_of(self, chosen: Selection) -> tuple[Panel, np.ndarray]:
        """The panel, and each of its keys' place in one of the file's frames, or -1."""
        source, dataset, time, axes, targets, covariates = chosen
        calendar = self.calendar_of(source, grid_times(source, dataset[time]))
        sizes = {axis: dataset.sizes[axis] for axis in axes}
        if not (n_cells := math.prod(sizes.values())):
            raise UsageError(f"{source} has no cells: its dimensions are {sizes}.")
        # Frames stay on disk, so their number is free; but every step of a gap has to be walked through.
        mostly_gap = calendar.longest_gap()[0] > calendar.length / 2
        require_room(source, sizes, calendar, n_cells if mostly_gap else 1, self.max_values)
        cube = partial(
            GridValues,
            source,
            sizes={time: dataset.sizes[time]} | sizes,
            calendar=calendar,
            missing=listed(self.missing),
        )
        units = {name: str(dataset[name].attrs.get("units", "")) for name in (*targets, *covariates)}
        exists = _ever_observed(cube([dataset[name] for name in targets], cells=np.arange(n_cells)))
        if not exists.any(0).all():
            raise UsageError(f"Variable {targets[exists.any(0).argmin()]!r} of {source} has no values.")
        if self.schema:
            index = self.schema.series
            cells = _trained_cells(chosen, index)
            for name, now in zip((*index.targets, *index.covariates), units.values(), strict=True):
                if now and (then := index.units[name]) and now != then:
                    note(f"{name} is in {now}, but the run was trained on {then}. It is not converted.")
            if unknown := exists.sum() - (exists[cells] & index.exists)[cells >= 0].sum():
                note(
                    f"{source} has values in {unknown:,} cells that had none in training. They are left out."
                )
        else:
            cells = np.flatnonzero(exists.any(1))
            labels = {axis: coordinate_labels(source, dataset[axis]) for axis in axes}
            index = SeriesIndex(labels, targets, covariates, cells, exists[cells], units)
        values = cube([dataset[name] for name in (*targets, *covariates)], cells=cells)
        small = n_cells * calendar.length * values.shape[2] <= min(HELD_VALUES, self.max_values)
        return Panel(
            source, index, calendar, Observations(values[:]) if small else LazyObservations(values)
        ), cells


def _ever_observed(cube: GridValues) -> np.ndarray:
    exists = np.zeros(cube.shape[1:], bool)
    for steps in chunks(cube, 0, cube.shape[0]):
        exists |= ~np.isnan(cube[steps]).all(0)
        if exists.all():
            break
    return exists


def _trained_cells(chosen: Selection, index: SeriesIndex) -> np.ndarray:
    """Match the file's cells to a finished run's keys by their coordinates."""
    places = np.zeros(1, np.int64)
    for axis, known in zip(chosen.axes, index.axes.values(), strict=True):
        labels = coordinate_labels(chosen.source, chosen.dataset[axis])
        if axis not in chosen.dataset.coords and labels != known:
            raise UsageError(
                f"Dimension {axis!r} of {chosen.source} has no coordinate, so its {len(labels):,} cells "
                f"cannot be matched to the run's {len(known):,}. Give it the coordinate that the training "
                "file had."
            )
        places = (places[:, None] * len(known) + label_places(chosen.source, axis, labels, known)).ravel()
    cells = np.full(math.prod(index.sizes.values()), -1)
    cells[places] = np.arange(len(places))
    return cells[index.keys]
