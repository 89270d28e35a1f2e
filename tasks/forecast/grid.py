"""Forecasting from a grid."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np

from tdtrain.data.description import Description
from tdtrain.data.task import Forward, Predict
from tdtrain.errors import UsageError
from tdtrain.lattice.slab import Slab

from ..panels.cells import plain_name
from ..panels.grids.coordinates import find_name
from ..panels.grids.globe import cell_areas, wrapping_axes
from ..panels.grids.task import GridReading, GridTask, Selection
from ..panels.panel import Panel
from ..panels.task import Auto, Names, listed
from ..panels.writers import grid_writer, table_writer
from .climatology import CLIMATIC
from .future import CUTOFF, Forecast
from .preprocessor import Preprocessor
from .task import Forecasting

if TYPE_CHECKING:
    import xarray as xr

WIDEST_STENCIL = 2048  # values


@dataclass(kw_only=True, eq=False)
class Grid(GridTask, Forecasting):
    """Forecast the variables of an xarray `Dataset` or `DataArray`, a NetCDF file or a Zarr store.

    `Grid(dataset, target="temperature", horizon=3)`. The keywords are the `task.*` keys.

    Args:
        periodic: the axes that wrap round. `auto` takes longitudes that go round the globe.
        weights: `latitude` weights the loss and the scores by each cell's area, the cosine of its latitude.
    """

    mix: bool | Literal["auto"] = True
    is_map = True
    periodic: Annotated[Names, Auto] = None
    weights: Literal["latitude"] | None = None

    @cached_property
    def further_baselines(self) -> list[str]:
        return [*super().further_baselines, *CLIMATIC]

    @cached_property
    def wrapping_axes(self) -> list[str]:
        if self.stored:
            return self.stored.periodic
        if self.periodic is None:
            return wrapping_axes(self._reading.frame) if self.mixes else []
        if listed(self.periodic) and not self.mixes:
            raise UsageError(
                "task.periodic has no effect on cells that are forecast alone. Set task.mix=true."
            )
        source, axes = self.panel.source, list(self.panel.index.axes)
        return [find_name(source, "axis", name, axes, "task.periodic") for name in listed(self.periodic)]

    @cached_property
    def areas(self) -> np.ndarray | None:
        if not self.weights:
            return None
        cells = self._reading.cells
        areas = cell_areas(self.panel.source, self._reading.frame)[cells]
        return areas / areas[cells >= 0].mean()

    def read(self) -> Panel:
        return self._reading.panel

    def defaults(self) -> dict[str, Any]:
        """Each token also reads the cells round its own, unless that would make it very wide."""
        described = self.description
        is_narrow = self.mixes and 3**described.lattice.rank * described.d_input <= WIDEST_STENCIL
        return super().defaults() | ({"model": {"overlap": 1}} if is_narrow else {})

    def choices(self) -> dict[str, Any]:
        return super().choices() | ({"periodic": self.wrapping_axes} if self.periodic is None else {})

    def obey(self, trained: Preprocessor) -> None:
        super().obey(trained)
        asked, known = (
            str(sorted(map(plain_name, listed(own)))) for own in (self.periodic, trained.periodic)
        )
        self.require_trained({"periodic": (self.periodic is not None and asked, known)})

    @cached_property
    def _reading(self) -> GridReading:
        return self.read_cells(self.select())

    @property
    def makes_slabs(self) -> bool:
        """Unless the longest axis is that of the targets or of the leads."""
        axis = Slab(self.description.lattice.shape).axis
        return type(self) is Grid and self.mixes and axis < len(self.panel.index.axes)

    @classmethod
    def predict_file(
        cls, trained: Description, options: dict[str, Any], forward: Forward, source: Path, target: Path
    ) -> None:
        grid_writer(target)(target, cls.predict_data(trained, options, forward, source))

    def forecast_data(self, forward: Forward) -> "xr.Dataset | xr.DataArray":
        import xarray as xr

        reading = self._reading = self.read_cells(chosen := self.select())
        result = _as_dataset(chosen, reading, forecast := self.forecast(reading.panel, forward))
        if isinstance(self.path, xr.DataArray) and not forecast.quantiles:  # a band needs more variables
            return result[chosen.targets[0]].rename(self.path.name)
        return result

    def write_predictions(self, predict: Predict, batch_size: int, target: Path) -> None:
        as_netcdf, chosen = target.suffix.lower().startswith(".nc"), self.select()
        write: Any = grid_writer(target) if as_netcdf else table_writer(target)
        result = _as_dataset(chosen, self._reading, self.backtest(predict, batch_size))
        if not as_netcdf:
            table = (
                result[list(result.data_vars)]
                .to_dataframe()
                .reset_index()
                .dropna(subset=chosen.targets, how="all")
            )
            table = table[[chosen.time, *chosen.axes, CUTOFF, *result.data_vars]]
            # Other calendars' dates become text.
            result = table.astype({name: str for name in table if table[name].dtype == object})
        write(target, result)


def _as_dataset(chosen: Selection, reading: GridReading, forecast: Forecast) -> "xr.Dataset":
    """A backtest has the dimensions `cutoff` and `lead` in place of time, which varies along both."""
    import xarray as xr

    _, _, variables, time, axes, targets, _ = chosen
    panel, cells, first = reading.panel, reading.cells, variables[targets[0]]

    def times(steps: np.ndarray) -> np.ndarray:
        return reading.times(steps.ravel(), first[time]).to_numpy().reshape(steps.shape)

    leads = np.arange(forecast.values.shape[3])
    steps, dimensions, coords = forecast.origins[0] + leads, [time], dict[str, Any]()
    if forecast.actual is not None:
        steps, dimensions = forecast.origins[:, None] + leads, [CUTOFF, "lead"]
        coords = {CUTOFF: times(forecast.origins - 1), "lead": leads + 1}
        for name in {*coords} & {*first.coords, *first.dims, *targets}:
            raise UsageError(
                f"A backtest has the dimension {name!r}, and so has {panel.source}. Rename that."
            )
    result = xr.Dataset(
        coords=chosen.lasting_coordinates()
        | coords
        | {time: (dimensions, times(steps), chosen.attributes(time))},
        attrs=next(iter(chosen.parts.values())).attrs,
    ).drop_encoding()
    shape = [first.sizes[axis] for axis in axes]
    for i, name in enumerate(targets):
        attributes = chosen.attributes(name)
        for column, values in forecast.of_target(i, name):
            frames = np.full((len(values), len(leads), math.prod(shape)), np.nan)
            frames[..., cells[cells >= 0]] = values[:, cells >= 0].swapaxes(1, 2)
            result[column] = ([*dimensions, *axes], frames.reshape(*steps.shape, *shape), attributes)
            result[column] = result[column].transpose(
                ..., *(d for d in variables[name].dims if d in result.dims)
            )
    return result
