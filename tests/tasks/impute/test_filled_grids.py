"""Filling a grid's gaps changes no other value, variable or attribute, and leaves no step out."""

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from impute_samples import filled, filled_file

from tdtrain.tasks import Impute

KEYS = {"target": "sst", "anchor": "linear", "context": 4}
ABSENT = [7, 8, 20]
MONTH_EDGES = pd.date_range("2000-01", periods=31, freq="MS")
CLOCKS = {
    "days": ((MONTH_EDGES - MONTH_EDGES[0]).days.to_numpy("i4"), {"units": "days since 2000-01-01 00:00:00"}),
    "months": (np.arange(31.0), {"units": "months since 2000-01-01"}),
    "360 days": (30.0 * np.arange(31), {"units": "days since 2000-1-1", "calendar": "360_day"}),
    "steps": (np.arange(31, dtype="i2"), {}),
}


def stored(seed=0, clock="days"):
    """Thirty months as a file holds them, with a variable of each awkward kind."""
    rng, (edges, units) = np.random.default_rng(seed), CLOCKS[clock]
    sst = np.where(rng.random((30, 3, 4)) < 0.15, -999, rng.normal(280, 3, (30, 3, 4))).astype("f4")
    sst[:, 0, 0] = -999
    tags = {"_FillValue": np.float32(-999), "missing_value": np.float32(1e20), "grid_mapping": "crs"}
    packing = {
        "scale_factor": 0.01,
        "add_offset": 5.0,
        "_FillValue": np.int16(-1),
        "missing_value": np.int16(-2),
    }
    variables = {
        "sst": (("time", "y", "x"), sst, tags | {"units": "K", "valid_range": np.float32([200, 400])}),
        "wind": (("x", "time"), rng.integers(-2, 999, (4, 30), "i2"), packing),
        "record": ("time", 2**60 + np.arange(30)),
        "tagged": ("time", 2**60 + np.arange(30), {"_FillValue": -1}),
        "quality": (
            ("time", "y"),
            rng.integers(9, size=(30, 3), dtype="u1"),
            {"flag_values": np.uint8([1, 2])},
        ),
        "remark": ("time", rng.choice(["007", "=1"], 30).astype(object)),
        "depth": (("y", "x"), rng.random((3, 4))),
        "crs": ((), np.int32(0), {"grid_mapping_name": "polar_stereographic"}),
    }
    if units:
        variables["time_bnds"] = ("time", "edge"), np.stack([edges[:-1], edges[1:]], 1)
    coords = {
        "time": ("time", edges[:-1], units and units | {"bounds": "time_bnds"}),
        "x": [1.5, 2.5, 3.5, 4.5],
    }
    return xr.Dataset(variables, coords, {"title": "Sea"})


def save(dataset, path, **options):
    untagged = [name for name, values in dataset.variables.items() if "_FillValue" not in values.attrs]
    dataset.to_netcdf(path, encoding={name: {"_FillValue": None} for name in untagged}, **options)
    return path


@pytest.mark.parametrize("clock", CLOCKS)
@settings(max_examples=2)
@given(seed=st.integers(0, 10**6), direction=st.sampled_from([1, -1]))
def test_a_file(tmp_path_factory, clock, seed, direction):
    truth = stored(seed, clock).isel(time=slice(None, None, direction))
    path = save(truth.drop_isel(time=ABSENT), tmp_path_factory.mktemp("in") / "in.nc")
    save(xr.Dataset({"gain": ("band", [1, 2])}, attrs={"by": "us"}), path, mode="a", group="sensor")
    out = filled_file(Impute(path, **KEYS), "out.nc")
    found, kept = xr.load_dataset(out, decode_cf=False), np.setdiff1d(range(30), ABSENT)
    assert found.attrs == truth.attrs and set(found.variables) == set(truth.variables)
    for name, old in truth.variables.items():
        new = found[name].variable
        if name in ("record", "quality"):
            assert (new[ABSENT] == new.attrs.pop("_FillValue")).all()
        if name == "sst":
            assert ((new == -999) == (old == -999).all("time")).all()
            new = new.copy(data=np.where(old == -999, old, new))
        steps = {} if name.startswith("time") else {"time": kept}
        xr.testing.assert_identical(new.isel(steps, "ignore"), old.isel(steps, "ignore"))
        assert new.dtype == old.dtype or name == "remark"
    with netCDF4.Dataset(out) as file:
        assert file["sensor"].by == "us" and file["sensor/gain"][:].tolist() == [1, 2]
        assert file["wind"][:, ABSENT].mask.all() and file["tagged"][ABSENT].mask.all()


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2021-03-15", periods=30, tz="Europe/Berlin"),
        pd.date_range("2021-10-30 19:00", periods=30, freq="h", tz="Europe/Berlin"),
        pd.period_range("2000-01", periods=30, freq="M"),
        xr.date_range("2000-02-20", periods=30, calendar="noleap", use_cftime=True),
        pd.Index(pd.date_range("2000", periods=30, freq="MS").strftime("%Y-%m"), object),
    ],
)
def test_an_object_gets_every_step_in_its_own_kind_of_time(times):
    truth = stored()[["sst", "record", "quality", "crs"]].assign_coords(time=times)
    gappy = truth.drop_isel(time=ABSENT)
    before, found = gappy.copy(deep=True), filled(Impute(gappy, **KEYS))
    xr.testing.assert_identical(gappy, before)
    pd.testing.assert_index_equal(found.indexes["time"], truth.indexes["time"], exact=False)
    assert found["record"].drop_isel(time=ABSENT).to_numpy().tolist() == gappy["record"].to_numpy().tolist()
    assert found["quality"][ABSENT].isnull().all() and found["quality"].drop_isel(time=ABSENT).equals(
        gappy["quality"]
    )
    assert (found["sst"][:, 1:] > 200).all() and found["sst"].attrs[
        "grid_mapping"
    ] == "crs" in found.data_vars


def test_dates_beside_a_bare_dimension_are_its_times():
    days = pd.date_range("2020", periods=30)
    truth = stored()[["sst"]].drop_vars("time").rename(time="record").assign_coords(valid=("record", days))
    found = filled(Impute(truth.drop_isel(record=ABSENT), **KEYS))
    assert found["valid"].equals(truth["valid"]) and "record" not in found.coords


def test_files_that_are_packed_each_in_its_own_way(tmp_path):
    (tmp_path / "in").mkdir()
    truth = xr.decode_cf(stored()[["sst", "record", "crs"]]).drop_encoding()
    truth["sst"].attrs.pop("valid_range")
    truth["wind"] = "time", np.repeat([1.0, 5000.0], 15)
    for i, scale in enumerate([0.01, 10.0]):
        encoding = {"wind": {"dtype": "i2", "scale_factor": scale, "_FillValue": -1}}
        truth.isel(time=slice(15 * i, 15 * i + 15)).to_netcdf(tmp_path / f"in/{1 - i}.nc", encoding=encoding)
    found = xr.load_dataset(filled_file(Impute(tmp_path / "in", **KEYS, mark=True), "out.nc"))
    assert found["sst"].where(~found["sst_filled"]).variable.identical(truth["sst"].variable)
    assert found["wind"].variable.equals(truth["wind"].variable) and found["record"].dtype == "i8"
    assert found["sst_filled"].attrs["grid_mapping"] == "crs" and found["crs"].attrs == truth["crs"].attrs


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_zarr_store_with_nested_attributes(tmp_path):
    truth = stored()[["sst", "record"]].assign_attrs(sensor={"bands": 2})
    del truth["sst"].attrs["valid_range"], truth["sst"].attrs["missing_value"], truth["time"].attrs["bounds"]
    xr.decode_cf(truth).to_zarr(path := tmp_path / "in.zarr")
    found = xr.load_dataset(filled_file(Impute(path, **KEYS), "out.nc"))
    assert found.attrs["sensor"] == '{"bands": 2}' and (found["record"].data == truth["record"].data).all()
    assert found["sst"][:, 1:].notnull().all()
