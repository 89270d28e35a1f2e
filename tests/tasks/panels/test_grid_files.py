"""Grids as archives keep them: in several files, packed, unsigned, or cut short."""

import resource
import signal

import netCDF4
import numpy as np
import pytest
import torch
import xarray as xr
from panel_samples import assert_same_panel, forecast, sea, untrained

from tdtrain.errors import UsageError
from tdtrain.tasks import Grid
from tdtrain.tasks.panels.grids import task as grid_task

SEA = sea().assign(wind=lambda data: data["sst"] % 3, depth=lambda data: data["lat"] * data["lon"])
KEYS = {"target": "sst", "covariates": ["wind", "depth"]}
WESTERN = SEA.assign_coords(lon=((SEA["lon"] + 180) % 360 - 180).astype("f4")).sortby("lon")
SPLITS = {
    "by year": [SEA.sel(time=str(year)) for year in (2001, 2002, 2000)],
    "by step": [SEA.isel(time=step) for step in range(36)],
    "by variable": [
        SEA[["depth"]],
        SEA[["wind"]],
        SEA[["sst"]].sel(time="2000"),
        SEA[["sst"]].sel(time=slice("2001", None)),
    ],
    "in tiles": [SEA.isel(lon=[0, 1]), SEA.isel(lon=[2, 3])],
    "in other orders": [
        SEA.sel(time="2000"),
        WESTERN.sel(time=slice("2001", None)).isel(lat=[1, 0]).transpose(),
    ],
}


def saved(folder, parts):
    for number, part in enumerate(parts):
        part.to_netcdf(folder / f"{number}.nc")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("split", SPLITS)
def test_several_files_are_one_grid(tmp_path, caplog, split):
    (saved(tmp_path, SPLITS[split]) / "README").write_text("about the sea")
    assert_same_panel(Grid(tmp_path / "*.nc", **KEYS), Grid(SEA, **KEYS))
    task = Grid(tmp_path, **KEYS)
    np.testing.assert_array_equal(forecast(task)["sst"].transpose("time", ...), forecast(task, SEA)["sst"])
    assert "'README'" in caplog.text


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (sea().sel(time=slice("2000-12", None)), r"1\.nc has the time 2000-12 more than once, in 0\.nc"),
        (sea(lon=[1, 2, 3, 4]).sel(time="2001"), "other values of 'lon'"),
        (sea(calendar="360_day").sel(time="2001"), "different calendars"),
        (sea().assign(sst=sea()["sst"].assign_attrs(units="degC")).sel(time="2001"), r"degC in 1\.nc"),
    ],
)
def test_files_that_do_not_belong_together(tmp_path, second, message):
    with pytest.raises(UsageError, match=message):
        Grid(saved(tmp_path, [sea().sel(time="2000"), second])).read()


def test_longitudes_match_modulo_360():
    task = Grid(SEA, **KEYS)
    found = forecast(task, WESTERN)
    xr.testing.assert_equal(found["lon"], WESTERN["lon"])
    np.testing.assert_array_equal(found["sst"], forecast(task)["sst"].isel(lon=[2, 3, 0, 1]))


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("i1", {"_Unsigned": "true", "valid_range": np.array([2, 250], "u1").view("i1")}),
        (
            "i2",
            {
                "_Unsigned": "true",
                "valid_max": np.int16(-1000),
                "scale_factor": 0.5,
                "missing_value": np.int16(-2),
            },
        ),
        ("i2", {"scale_factor": -0.01, "add_offset": 7.0, "valid_min": np.int16(-20000)}),
    ],
)
def test_values_are_those_that_netcdf4_reads(tmp_path, dtype, attributes):
    if dtype == "i1":
        pytest.importorskip("netCDF4", minversion="1.7.6")  # earlier ones cannot mask unsigned bytes
    limits = np.iinfo(dtype)
    stored = np.random.default_rng(0).integers(limits.min + 2, limits.max, (200, 4)).astype(dtype)
    stored[5] = -2
    xr.Dataset({"v": (("time", "x"), stored, attributes)}).to_netcdf(
        tmp_path / "a.nc", format="NETCDF3_CLASSIC"
    )
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        expected = file["v"][:].astype(float).filled(np.nan)
    assert np.isnan(expected).any()
    np.testing.assert_allclose(Grid(tmp_path / "a.nc").panel.values[..., 0], expected)


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF4"])
@pytest.mark.parametrize("unlimited", [[], ["time"]])
@pytest.mark.parametrize("lost", [8, 1500])
def test_a_truncated_file_is_refused(tmp_path, format, unlimited, lost):
    sea().to_netcdf(tmp_path / "whole.nc", format=format, unlimited_dims=unlimited)
    assert_same_panel(Grid(tmp_path / "whole.nc"), Grid(sea()))
    (tmp_path / "cut.nc").write_bytes((tmp_path / "whole.nc").read_bytes()[:-lost])
    with pytest.raises(UsageError, match=r"truncated|Cannot read"):
        Grid(tmp_path / "cut.nc").read()


@pytest.mark.parametrize("opened", [lambda path: path, xr.open_dataset], ids=["path", "open dataset"])
def test_workers_read_what_the_parent_reads(tmp_path, monkeypatch, opened):
    monkeypatch.setattr(grid_task, "HELD_VALUES", 0)
    field = np.random.default_rng(0).normal(size=(100, 64, 64))
    xr.Dataset({"v": (("time", "y", "x"), field)}).to_netcdf(tmp_path / "a.nc", format="NETCDF3_CLASSIC")
    values = Grid(opened(tmp_path / "a.nc")).panel.values
    starts = np.random.default_rng(0).integers(0, 90, 300)

    def is_right(start):
        return np.array_equal(values[start : start + 10].ravel(), field[start : start + 10].ravel())

    loader = torch.utils.data.DataLoader(
        starts, None, collate_fn=is_right, num_workers=2, multiprocessing_context="fork"
    )
    assert all(loader)


def test_a_full_disk_is_an_os_error_and_keeps_the_earlier_forecast(tmp_path):
    run, output = untrained(Grid(sea())), tmp_path / "forecast.nc"
    sea().to_netcdf(tmp_path / "a.nc")
    output.write_text("earlier")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match="Is the disk full"):
            Grid.predict_file(*run, tmp_path / "a.nc", output)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert output.read_text() == "earlier"
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.nc", "forecast.nc"]


def test_a_file_is_free_once_it_is_read(tmp_path):
    sea().to_netcdf(tmp_path / "a.nc")
    task = Grid(tmp_path / "a.nc")
    found = forecast(task)
    sea(40).to_netcdf(tmp_path / "a.nc")
    assert forecast(task)["time"].item() > found["time"].item()
