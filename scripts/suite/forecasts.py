"""Forecasts. Every method learns from the steps before the first origin, and forecasts from each origin."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from problem import Keys, Outcome, Problem, Rival, with_task

import tdtrain

BAND = [0.1, 0.9]
SUFFIXES = ["", *(f"_q{level}" for level in BAND)]


@dataclass
class Forecasts(Problem):
    data: Any
    horizon: int
    season: int
    origins: np.ndarray
    """The first step of each forecast."""
    metric: str
    rivals: dict[str, Rival]
    known: pd.DataFrame = field(default_factory=pd.DataFrame)
    """Covariates that are known in advance."""

    @cached_property
    def values(self) -> np.ndarray:
        """`(steps, series)`."""
        return self.data.to_numpy(float)

    @cached_property
    def units(self) -> np.ndarray:
        """What each series' errors are divided by."""
        history = self.values[: self.origins[0]]
        if self.metric != "MASE":
            return np.ones(history.shape[1])
        changes = pd.DataFrame(np.abs(history[self.season :] - history[: -self.season])).mean()
        return changes.where(changes > 0).to_numpy()

    @cached_property
    def actual(self) -> np.ndarray:
        """`(origins, horizon, series)`, as forecasts are. NaN where there is nothing to score."""
        actual = self.values[self.origins[:, None] + np.arange(self.horizon)]
        return np.where(np.isnan(self.values[: self.origins[0]]).all(0), np.nan, actual)

    def error(self, forecast: np.ndarray) -> float:
        scored = ~np.isnan(self.actual * self.units)
        return float((np.abs(forecast - self.actual) / self.units)[scored].mean())

    def without_test(self) -> Self:
        return replace(self, origins=self.origins - (np.ptp(self.origins) + self.horizon))

    def solved(self, keys: Keys, out: Path) -> tuple[tdtrain.Run, Outcome]:
        task = {"path": self.before(self.origins[0]), "horizon": self.horizon, "quantiles": BAND}
        keys = with_task({"model": "axial"} | keys, **task | self.task_keys, refit=True)
        run = tdtrain.train(**keys, out=out)
        forecasts = [self.as_array(run.predict(self.before(at, self.horizon))) for at in self.origins]
        point, low, high = np.stack(forecasts, 1)
        is_covered = (low <= self.actual) & (self.actual <= high)
        return run, {"error": self.error(point), "coverage": is_covered[~np.isnan(self.actual)].mean()}

    @property
    def task_keys(self) -> Keys:
        columns = {"time": "time", "axes": list(self.data.columns.names), "target": "y"}
        return {"name": "table", "season": self.season, "future_covariates": list(self.known)} | columns

    def before(self, origin: int, ahead: int = 0) -> Any:
        """What is known then, as a user would give it."""
        ahead = ahead if len(self.known) else 0
        wide = self.data.iloc[: origin + ahead].astype(float).rename_axis("time")
        wide.iloc[origin:] = np.nan
        rows = wide.stack(wide.columns.names, future_stack=True).rename("y").reset_index()
        return rows.join(self.known, on="time") if len(self.known) else rows.dropna()

    def as_array(self, forecast: Any) -> np.ndarray:
        """`(3, horizon, series)`: the point forecast and the band."""
        names = list(self.data.columns.names)
        wide = (forecast.pivot(index="time", columns=names, values=f"y{suffix}") for suffix in SUFFIXES)
        return np.stack([part.reindex(columns=self.data.columns).to_numpy() for part in wide])


class GridForecasts(Forecasts):
    """`data` is a `Dataset` of the targets. With several, each is scored in its own standard deviations."""

    @cached_property
    def frames(self) -> np.ndarray:
        """`(steps, rows, columns, variables)`."""
        return self.data.to_dataarray().transpose("time", ..., "variable").to_numpy().astype(float)

    @cached_property
    def values(self) -> np.ndarray:
        return self.frames.reshape(len(self.frames), -1)

    @cached_property
    def units(self) -> np.ndarray:
        spreads = np.nanstd(self.frames[: self.origins[0]], (0, 1, 2))
        return np.resize(spreads if len(spreads) > 1 else 1.0, self.values.shape[1])

    @property
    def task_keys(self) -> Keys:
        return {"name": "grid", "target": list(self.data)}

    def before(self, origin: int, ahead: int = 0) -> xr.Dataset:
        return self.data.isel(time=slice(origin))

    def as_array(self, forecast: xr.Dataset) -> np.ndarray:
        parts = [[forecast[name + suffix].to_numpy() for name in self.data] for suffix in SUFFIXES]
        return np.moveaxis(np.array(parts), 1, -1).reshape(len(SUFFIXES), self.horizon, -1)
