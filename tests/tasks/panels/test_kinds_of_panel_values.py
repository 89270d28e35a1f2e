"""Each kind of value arrives whole, in memory and from a file, or is refused by name."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from panel_samples import KEYS, forecast, sea, units

from tdtrain.errors import UsageError
from tdtrain.tasks import Grid, Table

ERRORS = [
    "#DIV/0!",
    "#VALUE!",
    "#REF!",
    "#NAME?",
    "#NUM!",
    "#NULL!",
    "#N/A",
    "#SPILL!",
    "#WERT!",
    "#NV",
    "Err:502",
]
CLEAN = sea()["sst"].to_numpy()
HOLES = np.random.default_rng(0).random(CLEAN.shape) < 0.1
COUNTS = np.round(100 * (CLEAN - 270))


def saved(data, folder, suffix):
    path = folder / f"data.{suffix}"
    if suffix == "memory":
        return data
    if isinstance(data, xr.Dataset):
        data.to_netcdf(path, auto_complex=True) if suffix == "nc" else data.to_zarr(path, consolidated=False)
    else:
        getattr(data, "to_excel" if suffix == "xlsx" else f"to_{suffix}")(path, index=False)
    return path


def grid_of(values, **attrs):
    return sea().assign(sst=(("time", "lat", "lon"), values, attrs))


def coded(values, code, dtype):
    return np.where(HOLES, code, values).astype(dtype)


GRIDS = {
    "masked": (grid_of(np.ma.array(coded(CLEAN, 1e6, "f8"), mask=HOLES)), CLEAN),
    "a large offset": (grid_of(coded(1e12 + CLEAN, np.nan, "f8")), 1e12 + CLEAN),
    "16 bits": (grid_of(coded(COUNTS + 60_000, 0, "u2"), _FillValue=np.uint16(0)), COUNTS + 60_000),
    "packed": (
        grid_of(coded(COUNTS, -1, "i2"), scale_factor=0.01, add_offset=270.0, missing_value=-1),
        CLEAN,
    ),
    "unsigned": (
        grid_of(coded(COUNTS + 40_000, 0, "u2").view("i2"), _Unsigned="true", missing_value=0),
        COUNTS + 40_000,
    ),
    "a packed range": (
        grid_of(coded(COUNTS, -7, "i2"), scale_factor=-2.0, valid_min=np.int16(0)),
        -2 * COUNTS,
    ),
    "several codes": (grid_of(coded(CLEAN, 300, "f8"), missing_value=[290.0, 300.0]), CLEAN),
    "a code as text": (grid_of(coded(CLEAN, 300, "f8"), missing_value="300.f"), CLEAN),
    "GDAL's tag": (grid_of(coded(CLEAN, 0, "f8"), nodata=0), CLEAN),
    "a range as text": (grid_of(coded(CLEAN, 301, "f8"), valid_range="250, 300"), CLEAN),
}


@pytest.mark.parametrize("suffix", ["memory", "nc"])
@pytest.mark.parametrize("kind", GRIDS)
def test_a_grids_values(tmp_path, kind, suffix):
    grid, expected = GRIDS[kind]
    found = Grid(saved(grid, tmp_path, suffix)).panel.values[:].reshape(CLEAN.shape)
    np.testing.assert_allclose(found, np.where(HOLES, np.nan, expected), rtol=0, atol=1e-9)


def test_a_saturated_sensor_is_data():
    counts = np.minimum(COUNTS + 64_450, 65_535).astype("u2")
    assert Grid(grid_of(counts)).panel.values[:].max() == 65_535


@pytest.mark.parametrize("suffix", ["memory", "nc", "zarr"])
def test_a_complex_grid_is_refused(tmp_path, suffix):
    with pytest.raises(UsageError, match=r"'sst' of .* holds complex numbers"):
        Grid(saved(grid_of(CLEAN * 1j), tmp_path, suffix)).read()


def test_a_range_that_no_value_is_in_is_named():
    with pytest.raises(UsageError, match="no values within its valid range, 0 to 40"):
        Grid(grid_of(CLEAN, valid_range=[0.0, 40.0])).read()


def test_a_dimension_is_checked_against_its_coordinates():
    bare = sea().drop_isel(time=[5]).rename(time="record", lat="row").drop_vars("row")
    bare = bare.assign_coords(date=bare["record"], lat=("row", [-5.0, 5.0])).drop_vars("record")
    task = Grid(bare, context=4)
    assert task.panel.calendar.length == 36 and task.panel.index.axes["row"] == [-5, 5]
    flipped = forecast(task, bare.isel(row=[1, 0]))
    np.testing.assert_array_equal(flipped["sst"][:, ::-1], forecast(task)["sst"])
    with pytest.raises(UsageError, match="space, not time"):
        Grid(sea().assign_coords(lat=("lat", [-5, 5], {"units": "degrees_north"})), time="lat").read()


@pytest.mark.parametrize("form", ["memory", "nc", "decoded"])
def test_a_forecast_keeps_what_describes_its_grid(tmp_path, form):
    described = {"grid_mapping": "crs", "cell_measures": "area: area", "cell_methods": "time: mean"}
    grid = grid_of(CLEAN, **described, actual_range=[270, 290]).assign(
        crs=((), 0, {"grid_mapping_name": "latitude_longitude"}),
        area=(("lat", "lon"), np.ones((2, 4))),
        lat_bnds=(("lat", "edge"), [[-10, 0], [0, 10]]),
    )
    grid["lat"].attrs["bounds"] = "lat_bnds"
    data = xr.decode_cf(grid, decode_coords="all") if form == "decoded" else saved(grid, tmp_path, form)
    found = forecast(Grid(data, context=4, quantiles=[0.1, 0.9]))
    found = xr.load_dataset(saved(found, tmp_path, "nc").rename(tmp_path / "out.nc"))
    assert found["sst"].attrs == found["sst_q0.1"].attrs == described
    for name in ("crs", "area", "lat_bnds", "lat"):
        xr.testing.assert_identical(found[name].variable, grid[name].variable)


@pytest.mark.parametrize("suffix", ["memory", "csv", "xlsx"])
def test_a_spreadsheets_errors_are_missing(tmp_path, suffix):
    table = units().astype({"units": object})
    table.loc[3 : 2 + len(ERRORS), "units"] = ERRORS
    found = Table(saved(table, tmp_path, suffix), **KEYS).panel.values[:].ravel()
    np.testing.assert_array_equal(found, pd.to_numeric(table["units"], errors="coerce"))


@pytest.mark.parametrize("suffix", ["memory", "csv", "parquet"])
@pytest.mark.parametrize(
    ("dtype", "offset"),
    [("float16", 0), ("uint16", 65_000), ("float64", 1e12), ("int64", 2**52), ("Int16", -32_000)],
)
def test_a_tables_values(tmp_path, suffix, dtype, offset):
    numbers = units()["units"] + offset if dtype == "float64" else units()["units"].round() + offset
    found = Table(saved(units().assign(units=numbers.astype(dtype)), tmp_path, suffix), **KEYS).panel
    np.testing.assert_array_equal(found.values[:].ravel(), numbers)


@pytest.mark.parametrize(
    "keys", [KEYS, {"time": "day", "axes": "shop"}, KEYS | {"target": "other", "covariates": "units"}]
)
def test_a_complex_column_is_refused(keys):
    with pytest.raises(UsageError, match="'units' holds complex numbers"):
        Table(units().assign(other=units()["units"], units=units()["units"] * 1j), **keys).read()
