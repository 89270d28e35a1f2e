"""NetCDF and Zarr: the same task as a table, read lazily and written back with coordinates."""

import tracemalloc

import numpy as np
import pytest
import torch
import xarray as xr
from forecast_samples import baseline_scores, random_network, task_of, whole

from tdtrain.errors import UsageError
from tdtrain.tasks.forecast.grid import Grid
from tdtrain.tasks.panels import observations
from tdtrain.tasks.panels.grids import task as grid_task

OPTIONS = {"context": 6, "horizon": 2}


def sea(calendar="standard", frequency="MS"):
    field = np.random.default_rng(0).normal(size=(40, 3, 4)).cumsum(0) + 280
    field[:, 0, 1] = field[5:9, 2, 2] = np.nan
    times = xr.date_range("2000-01-01", periods=40, freq=frequency, calendar=calendar)
    coords = {"time": times, "lat": [-0.1, 0.0, 0.1], "lon": [10, 20, 30, 40]}
    return xr.Dataset({"sst": (("time", "lat", "lon"), field, {"units": "K"})}, coords)


def grid_of(folder, dataset, **options):
    dataset.to_netcdf(folder / "data.nc")
    return Grid(path=str(folder / "data.nc"), **OPTIONS | options)


def forecast_of(folder, recent, trained_on):
    trained = grid_of(folder, trained_on).description
    recent.to_netcdf(folder / "recent.nc")
    Grid.predict_file(trained, OPTIONS, random_network(trained), folder / "recent.nc", folder / "forecast.nc")
    return xr.load_dataset(folder / "forecast.nc")


@pytest.mark.parametrize("held_values", [10**6, 0], ids=["in memory", "on disk"])
def test_a_grid_is_its_table(tmp_path, monkeypatch, held_values):
    monkeypatch.setattr(grid_task, "HELD_VALUES", held_values)
    dataset = sea().drop_isel(time=[11, 12, 34]).assign(wind=lambda data: data["sst"].mean("lon") % 2)
    rows = dataset.to_dataframe().reset_index()
    table = task_of(
        tmp_path, rows, time="time", axes=["lat", "lon"], target="sst", covariates="wind", **OPTIONS
    )
    shuffled = dataset.isel(time=np.random.default_rng(0).permutation(37)).transpose("lat", "time", "lon")
    task = grid_of(tmp_path, shuffled, covariates="wind", smoothing=False)
    assert task.description.lattice == table.description.lattice
    assert task.description.lattice.n_valid == 11
    for split in ("train", "test"):
        found, expected = whole(task, split), whole(table, split)
        assert found.extra.pop("climatology").shape == found.extra.pop("anomaly_persistence").shape
        torch.testing.assert_close(found, expected, equal_nan=True)


def test_zarr(tmp_path):
    sea().to_zarr(tmp_path / "data.zarr", consolidated=False)
    stored = Grid(path=str(tmp_path / "data.zarr"), **OPTIONS)
    assert baseline_scores(stored, "linear") == baseline_scores(grid_of(tmp_path, sea()), "linear")


@pytest.mark.slow
def test_a_large_grid_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(grid_task, "HELD_VALUES", 2**16)
    monkeypatch.setattr(observations, "CHUNK_VALUES", 2**14)
    field = np.random.default_rng(0).normal(size=(4000, 16, 16))
    task = grid_of(
        tmp_path, xr.Dataset({"v": (("time", "y", "x"), field)}), split=[20, 10, 3970], smoothing=False
    )
    tracemalloc.start()
    task.summary(), task.batch("test", torch.tensor([0, 3000]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < field.nbytes / 2


@pytest.mark.parametrize(
    ("calendar", "frequency", "following"),
    [
        ("standard", "MS", ["2003-05-01", "2003-06-01"]),
        ("360_day", "D", ["2000-02-11", "2000-02-12"]),
        ("noleap", "2D", ["2000-03-22", "2000-03-24"]),
        ("360_day", "ME", ["2003-05-30", "2003-06-30"]),
    ],
)
def test_the_forecast_continues_the_calendar(tmp_path, calendar, frequency, following):
    dataset = sea(calendar, frequency)
    forecast = forecast_of(tmp_path, dataset.isel(time=slice(-12, None)), dataset)
    assert forecast["time"].dt.strftime("%Y-%m-%d").values.tolist() == following
    assert forecast["time"].dt.calendar == dataset["time"].dt.calendar
    assert forecast["sst"].attrs == {"units": "K"}
    assert (forecast["sst"].isnull() == dataset["sst"].isnull().all("time")).all()


def test_cells_are_matched_by_their_coordinates(tmp_path):
    expected = forecast_of(tmp_path, sea(), sea())["sst"]
    turned = sea().isel(lat=[2, 1, 0], lon=[3, 0]).transpose("lon", "lat", "time")
    found = forecast_of(tmp_path, turned.assign_coords(lat=turned["lat"].astype("float32")), sea())["sst"]
    assert found.dims == ("lon", "lat", "time")
    assert found["lon"].values.tolist() == [40, 10]
    np.testing.assert_allclose(found, expected.isel(lat=[2, 1, 0], lon=[3, 0]).T)


@pytest.mark.parametrize(
    ("recent", "message"),
    [
        (sea().assign_coords(lon=[10, 20, 30, 45]), "lon 45, which the run was not trained on"),
        (sea().drop_vars("lon"), "'lon'.*has no coordinate"),
        (sea().rename(sst="air"), "no numeric variable in time 'sst'"),
    ],
)
def test_other_data_is_refused(tmp_path, recent, message):
    with pytest.raises(UsageError, match=message):
        forecast_of(tmp_path, recent, sea())


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (sea().assign(air=sea()["sst"]), {}, r"Set task.target.*\['sst', 'air'\]"),
        (sea(), {"axes": ["lat"]}, "dimensions.*task.axes"),
        (sea(), {"time": "date"}, "no dimension 'date'"),
        (sea(), {"max_values": 100}, "task.max_values=100"),
        (sea().isel(time=[0, 1, 1, 2]), {}, "2000-02 more than once"),
        (sea().assign_coords(time=np.arange(40) / 3), {}, "neither dates nor whole numbers"),
        (sea().fillna(np.inf), {}, "infinite"),
        (sea() * np.nan, {}, "has no values"),
    ],
)
def test_mistakes_are_named(tmp_path, dataset, options, message):
    with pytest.raises(UsageError, match=message):
        grid_of(tmp_path, dataset, **options).summary()


def test_a_file_of_another_kind(tmp_path):
    (tmp_path / "data.nc").write_text("date,sales\n")
    with pytest.raises(UsageError, match="as NetCDF or Zarr"):
        Grid(path=str(tmp_path / "data.nc")).read()


@pytest.mark.parametrize(
    ("code", "attrs", "encoding", "options"),
    [
        (9.969209968386869e36, {}, {"dtype": "float32"}, {}),
        (-999, {"valid_range": [0.0, 400.0]}, {}, {}),
        (-999.9, {}, {"dtype": "float32"}, {"missing": [-999.9]}),
        (
            600,
            {"valid_max": np.int16(12000)},
            {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0},
            {},
        ),
        (600, {"valid_max": 400.0}, {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0}, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:saving variable")
def test_every_mark_of_a_missing_value_is_missing(tmp_path, code, attrs, encoding, options):
    clean, coded = grid_of(tmp_path, sea()).panel, sea().fillna(code)
    coded["sst"].attrs |= attrs
    coded["sst"].encoding |= encoding | {"_FillValue": None}
    coded.to_netcdf(tmp_path / "coded.nc")
    panel = Grid(path=str(tmp_path / "coded.nc"), **OPTIONS | options).panel
    np.testing.assert_allclose(panel.values, clean.values, atol=0.006)


def test_other_units_are_refused(tmp_path):
    celsius = sea().assign(sst=(sea()["sst"] - 273.15).assign_attrs(units="degC"))
    with pytest.raises(UsageError, match="is in degC, but the run was trained on K"):
        forecast_of(tmp_path, celsius, sea())
    forecast_of(tmp_path, sea().assign(sst=sea()["sst"].assign_attrs(units="kelvin")), sea())
