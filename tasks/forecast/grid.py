"""Forecasting from a NetCDF file or Zarr store."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tdtrain.data.task import Forward
from tdtrain.errors import UsageError, note
from tdtrain.files import replacing

from .cubes import Cube, coordinate_labels, find_name, grid_stamps, label_places, open_grid, time_dimension
from .examples import drifting_waves
from .extras import require_extra
from .history import History, LazyHistory, chunks
from .panel import Layout, Panel, require_room
from .task import Forecasting, listed

if TYPE_CHECKING:
    import xarray as xr

HELD_VALUES = 2**25  # a larger grid stays on disk
KEPT_ATTRIBUTES = ("units", "long_name", "standard_name")


class Selection(NamedTuple):
    """The parts of a dataset that are used, under its own names."""

    source: str
    dataset: "xr.Dataset"
    time: str
    axes: list[str]
    targets: list[str]
    covariates: list[str]


@dataclass(kw_only=True, eq=False)
class Grid(Forecasting):
    """`time` and `axes` name dimensions; `target` and `covariates` name variables."""

    def read(self) -> Panel:
        return self._panel(self._select())[0]

    def write_forecast(self, forward: Forward, target: Path) -> None:
        if target.suffix.lower() not in (".nc", ".nc4"):
            raise UsageError(f"output={target} must end in .nc: a grid's forecast is written as NetCDF.")
        require_extra("grid", "netCDF4")
        _, dataset, time, axes, targets, _ = chosen = self._select()
        panel, cells = self._panel(chosen)
        forecast = self.forecast(panel, forward)
        result = dataset[targets].drop_dims(time).drop_encoding()
        result = result.assign_coords({time: (time, forecast.times, dataset[time].attrs)})
        shape = [len(forecast.times), *(dataset.sizes[axis] for axis in axes)]
        for i, name in enumerate(targets):
            attributes = {key: value for key, value in dataset[name].attrs.items() if key in KEPT_ATTRIBUTES}
            for each, values in forecast.of_target(i, name).items():
                frames = np.full((shape[0], math.prod(shape[1:])), np.nan)
                frames[:, cells[cells >= 0]] = values[cells >= 0].T
                result[each] = ([time, *axes], frames.reshape(shape), attributes)
                result[each] = result[each].transpose(*dataset[name].dims)
        with replacing(target) as partial_file:
            result.to_netcdf(partial_file, engine="netcdf4")

    def _select(self) -> Selection:
        if self.path is None:
            require_extra("grid", "xarray")
            source, dataset = "a generated example", drifting_waves(self.seed)
        else:
            source, dataset = Path(self.path).name, open_grid(self.path)
        time = time_dimension(source, dataset, listed(self.time))
        axes, targets, covariates = map(listed, (self.axes, self.target, self.covariates))
        if self.trained:
            layout = self.trained.layout
            axes, targets, covariates = list(layout.axes), layout.targets, layout.covariates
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

    def _panel(self, chosen: Selection) -> tuple[Panel, np.ndarray]:
        """The panel, and each of its keys' place in one of the file's frames, or -1."""
        source, dataset, time, axes, targets, covariates = chosen
        calendar = self.calendar_of(source, grid_stamps(source, dataset[time]))
        sizes = {axis: dataset.sizes[axis] for axis in axes}
        if not (n_cells := math.prod(sizes.values())):
            raise UsageError(f"{source} has no cells: its dimensions are {sizes}.")
        # Frames stay on disk, so their number is free; but every step of a gap has to be walked through.
        mostly_gap = calendar.longest_gap()[0] > calendar.length / 2
        require_room(source, sizes, calendar, n_cells if mostly_gap else 1, self.max_values)
        cube = partial(
            Cube,
            source,
            sizes={time: dataset.sizes[time]} | sizes,
            calendar=calendar,
            missing=listed(self.missing),
        )
        units = {name: str(dataset[name].attrs.get("units", "")) for name in (*targets, *covariates)}
        exists = _ever_observed(cube([dataset[name] for name in targets], cells=np.arange(n_cells)))
        if not exists.any(0).all():
            raise UsageError(f"Variable {targets[exists.any(0).argmin()]!r} of {source} has no values.")
        if self.trained:
            layout = self.trained.layout
            cells = _trained_cells(chosen, layout)
            for name, now in zip((*layout.targets, *layout.covariates), units.values(), strict=True):
                if now and (then := layout.units[name]) and now != then:
                    note(f"{name} is in {now}, but the run was trained on {then}. It is not converted.")
            if unknown := exists.sum() - (exists[cells] & layout.exists)[cells >= 0].sum():
                note(
                    f"{source} has values in {unknown:,} cells that had none in training. They are left out."
                )
        else:
            cells = np.flatnonzero(exists.any(1))
            labels = {axis: coordinate_labels(source, dataset[axis]) for axis in axes}
            layout = Layout(labels, targets, covariates, cells, exists[cells], units)
        values = cube([dataset[name] for name in (*targets, *covariates)], cells=cells)
        small = n_cells * calendar.length * values.shape[2] <= min(HELD_VALUES, self.max_values)
        return Panel(source, layout, calendar, History(values[:]) if small else LazyHistory(values)), cells


def _ever_observed(cube: Cube) -> np.ndarray:
    exists = np.zeros(cube.shape[1:], bool)
    for steps in chunks(cube, 0, cube.shape[0]):
        exists |= ~np.isnan(cube[steps]).all(0)
        if exists.all():
            break
    return exists


def _trained_cells(chosen: Selection, layout: Layout) -> np.ndarray:
    """Match the file's cells to a finished run's keys by their coordinates."""
    places = np.zeros(1, np.int64)
    for axis, known in zip(chosen.axes, layout.axes.values(), strict=True):
        labels = coordinate_labels(chosen.source, chosen.dataset[axis])
        if axis not in chosen.dataset.coords and labels != known:
            raise UsageError(
                f"Dimension {axis!r} of {chosen.source} has no coordinate, so its {len(labels):,} cells "
                f"cannot be matched to the run's {len(known):,}. Give it the coordinate that the training "
                "file had."
            )
        places = (places[:, None] * len(known) + label_places(chosen.source, axis, labels, known)).ravel()
    cells = np.full(math.prod(layout.sizes.values()), -1)
    cells[places] = np.arange(len(places))
    return cells[layout.keys]
