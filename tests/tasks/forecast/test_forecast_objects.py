"""Data frames and xarray objects, given from Python."""

import copy
import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
import yaml
from forecast_samples import COLUMNS, TOGETHER, random_network, sales, task_of, whole
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tdtrain.errors import UsageError
from tdtrain.tasks import Grid, Table
from tdtrain.tasks.panels.examples import drifting_waves

MONTHS = sales(shops=(7, 10, 11), frequency="MS").assign(sales=lambda rows: rows["sales"].round())
MONTHS.loc[20, "sales"] = np.nan
FRAMES = {
    "plain": MONTHS,
    "index": MONTHS.set_index("date"),
    "index and column": MONTHS.set_index("date", drop=False),
    "two levels": MONTHS.set_index(["shop", "date"]),
    "periods": MONTHS.assign(date=MONTHS["date"].dt.to_period("M")),
    "dates": MONTHS.assign(date=MONTHS["date"].dt.date),
    "text": MONTHS.astype({"date": "string", "shop": object}),
    "zone": MONTHS.assign(date=MONTHS["date"].dt.tz_localize("Asia/Tokyo").dt.as_unit("s")),
    "categories": MONTHS.astype({"shop": pd.CategoricalDtype([11, 10, 7, 99]), "sales": "category"}),
    "text categories": MONTHS.astype({"date": str}).astype({"date": "category"}),
    "sparse": MONTHS.astype({"sales": pd.SparseDtype(float)}),
    "nullable": MONTHS.convert_dtypes(),
    "arrow": MONTHS.convert_dtypes(dtype_backend="pyarrow"),
}


def forecast_from(task, data, **options):
    options = task.given[1] | {"path": "<DataFrame>"} | options
    return task.predict_data(task.description, options, random_network(task.description), data)


@pytest.mark.parametrize("form", FRAMES)
def test_a_frame_is_its_file_and_keeps_its_types(tmp_path, form):
    frame, before = FRAMES[form], copy.deepcopy(FRAMES[form])
    task, from_file = Table(frame, **COLUMNS | TOGETHER), task_of(tmp_path, MONTHS)
    assert task.description.facts["axes"] == from_file.description.facts["axes"]
    torch.testing.assert_close(whole(task, "train"), whole(from_file, "train"), equal_nan=True)

    forecast = forecast_from(task, frame)
    flat = frame.reset_index(drop="date" in frame)
    assert (str(forecast["date"].dtype), forecast["shop"].dtype) == (
        str(flat["date"].dtype),
        flat["shop"].dtype,
    )
    assert str(forecast["date"][0])[:7] == "2026-02"
    assert forecast["shop"].tolist() == [7, 10, 11]
    np.testing.assert_array_equal(forecast["sales"], forecast_from(task, tmp_path / "data.csv")["sales"])
    pd.testing.assert_frame_equal(frame, before)


def test_integer_column_names():
    frame = MONTHS.set_axis([0, 1, 2], axis=1)
    assert list(forecast_from(Table(frame, time=0, axes=[1], target=2), frame)) == [0, 1, 2]


@pytest.mark.slow
def test_xarray_is_its_file_and_gives_xarray(tmp_path):
    dataset = drifting_waves(0).isel(time=slice(60))
    dataset.to_netcdf(tmp_path / "sea.nc")
    task = Grid(tmp_path / "sea.nc")
    expected = forecast_from(task, tmp_path / "sea.nc")
    assert expected["time"].values == np.datetime64("2022-03-02")
    xr.testing.assert_identical(forecast_from(Grid(dataset), dataset), expected)
    unnamed = dataset["temperature"].rename(None)
    xr.testing.assert_identical(forecast_from(Grid(unnamed), unnamed), expected["temperature"].rename(None))
    xr.testing.assert_identical(dataset, drifting_waves(0).isel(time=slice(60)))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (Table, {"horizon": 0}, "task.horizon=0.*greater than 0"),
        (Table, {"anchor": "persistance"}, "task.anchor='persistance'.*'persistence'"),
        (Table, {"quantiles": [10, 90]}, "task.quantiles.*less than 1"),
        (Table, {"path": [1, 2]}, "task.path.*a data frame"),
        (Grid, {"path": MONTHS}, "task.path.*xarray"),
    ],
)
def test_bad_arguments_are_named(kind, options, message):
    with pytest.raises(UsageError, match=message):
        kind(**options)


@pytest.mark.parametrize("kind", [Table, Grid])
def test_defaults_are_those_of_the_config(kind):
    name = kind.__name__.lower()
    keys = yaml.safe_load((Path(__file__).parents[3] / f"conf/task/{name}.yaml").read_text())["task"]
    assert keys.keys() == {"name", *(key.name for key in dataclasses.fields(kind))}
    usual, configured = kind(), kind(**{key: value for key, value in keys.items() if key != "name"})
    for key in keys.keys() - {"name"}:
        assert np.array_equal(getattr(configured, key), getattr(usual, key)), key


def test_a_pickled_task_leaves_its_file_behind(tmp_path):
    task = task_of(tmp_path, sales(steps=3000))
    batch, pickled = whole(task, "val"), pickle.dumps(task)
    assert len(pickled) < task.panel.values.nbytes / 2
    torch.testing.assert_close(whole(pickle.loads(pickled), "val"), batch)


@pytest.mark.parametrize("loss", ["mae", "z_mse"])
def test_the_loss_needs_nothing_from_the_host_after_its_first_step(loss):
    class OnDeviceAlone(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            assert all(each.is_meta for each in tree_leaves((args, result)) if torch.is_tensor(each))
            return result

    task = Table(MONTHS, **COLUMNS, quantiles=[0.1, 0.9], loss=loss)
    batch = whole(task, "val").to(torch.device("meta"))
    output = torch.zeros(batch.size, 3, 3, device="meta", requires_grad=True)
    with torch.inference_mode():
        task.objective.loss(output, batch)
    with OnDeviceAlone():
        task.objective.loss(output, batch).total.sum().backward()
    assert output.grad.shape == output.shape
