"""Small tables and grids, and forecasts from them without training."""

import numpy as np
import pandas as pd
import torch
import xarray as xr

from tdtrain.tasks import Table

KEYS = {"time": "day", "axes": ["shop"], "target": "units"}


def units(times=None, shops=("a", "b", "c"), seed=0):
    times = pd.date_range("2019-01-01", periods=40, freq="MS") if times is None else times
    table = pd.MultiIndex.from_product([times, shops], names=["day", "shop"]).to_frame(index=False)
    return table.assign(units=np.random.default_rng(seed).uniform(20, 30, len(table)).round(2))


def sea(steps=36, frequency="MS", lon=(0.0, 90.1, 180.2, 270.3), **calendar):
    field = np.random.default_rng(0).normal(size=(steps, 2, len(lon))).round(2) + 280
    coords = {
        "time": xr.date_range("2000-01-01", periods=steps, freq=frequency, **calendar),
        "lat": [-5.0, 5.0],
        "lon": list(lon),
    }
    return xr.Dataset({"sst": (("time", "lat", "lon"), field, {"units": "K"})}, coords)


def untrained(task):
    """What a run would give to `predict_data` and `predict_file`. Its forecast is the anchor's."""
    task.smoothers = []  # they take most of the time, and have no part in an untrained forecast
    trained = task.description
    return trained, task.given[1], lambda x, present: torch.zeros(*x.shape[:-1], trained.d_output)


def forecast(task, data=None):
    return task.predict_data(*untrained(task), task.path if data is None else data)


def assert_same_panel(found, expected, **tolerance):
    found, expected = (
        found.panel,
        (Table(expected, **KEYS) if isinstance(expected, pd.DataFrame) else expected).panel,
    )
    assert list(found.index.labels.values()) == list(expected.index.labels.values())
    assert found.summary()["time"] == expected.summary()["time"]
    values = [each.values[:].reshape(each.calendar.length, -1) for each in (found, expected)]
    np.testing.assert_allclose(*values, **tolerance)
