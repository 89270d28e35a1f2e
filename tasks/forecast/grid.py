"""Forecasting from a grid."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from tdtrain.data.description import Description
from tdtrain.data.task import Forward

from ..panels.grid_task import GridTask
from ..panels.tables import RawTable
from ..panels.writers import grid_writer
from .task import Forecasting

if TYPE_CHECKING:
    import xarray as xr

KEPT_ATTRIBUTES = ("units", "long_name", "standard_name")


@dataclass(kw_only=True, eq=False)
class Grid(GridTask, Forecasting):
    """Forecast the variables of an xarray `Dataset` or `DataArray`, a NetCDF file or a Zarr store.

    `Grid(dataset, target="temperature", horizon=3)`. The keywords are the `task.*` keys.
    """

    @classmethod
    def predict_file(
        cls, trained: Description, options: dict[str, Any], forward: Forward, source: Path, target: Path
    ) -> None:
        grid_writer(target)(target, cls.predict_data(trained, options, forward, source))

    def forecast_data(self, forward: Forward) -> "xr.Dataset | xr.DataArray":
        import xarray as xr

        _, _, variables, time, axes, targets, _ = chosen = self.select()
        panel, cells, time_format = self.read_cells(chosen)
        forecast, first = self.forecast(panel, forward), variables[targets[0]]
        times: Any = forecast.times
        if time_format:  # the coordinate holds numbers or text
            like = RawTable(
                "", pd.DataFrame(), {}, originals={time: pd.Series(first[time].to_numpy().ravel())}
            )
            times = time_format.write(times, like)[time].to_numpy()
        lasting = {
            name: each.variable.compute()
            for name, each in first.coords.items()
            if time not in (name, *each.dims)
        }
        result = xr.Dataset(
            coords=lasting | {time: (time, times, first[time].attrs)},
            attrs=next(iter(chosen.parts.values())).attrs,
        ).drop_encoding()
        shape = [len(times), *(first.sizes[axis] for axis in axes)]
        for i, name in enumerate(targets):
            attributes = {
                key: value for key, value in variables[name].attrs.items() if key in KEPT_ATTRIBUTES
            }
            for each, values in forecast.of_target(i, name).items():
                frames = np.full((shape[0], math.prod(shape[1:])), np.nan)
                frames[:, cells[cells >= 0]] = values[cells >= 0].T
                result[each] = ([time, *axes], frames.reshape(shape), attributes)
                result[each] = result[each].transpose(..., *variables[name].dims)
        if isinstance(self.path, xr.DataArray) and not forecast.quantiles:  # a band needs more variables
            return result[targets[0]].rename(self.path.name)
        return result
