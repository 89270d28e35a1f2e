"""A code for a missing value is never trained on."""

import re

import numpy as np
import pytest
from panel_samples import KEYS, sea, units

from tdtrain.errors import UsageError
from tdtrain.tasks import Grid, Table


def advised(task):
    with pytest.raises(UsageError, match="looks like a code") as refusal:
        task.read()
    return [float(each) for each in re.search(r"task\.missing=\[(.*?)\]", str(refusal.value))[1].split(",")]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["float64", "float32", "widened", "text", "object"])
@pytest.mark.parametrize("code", [-9999, -999.9, -99, -99.99, 999.9, 9999, -32768, 1e20, -3.4028235e38])
def test_one_code_is_refused_and_the_advice_is_right(tmp_path, form, code):
    table = units()
    table.loc[50, "units"] = code
    single = table.astype({"units": "f4"})
    single.to_csv(tmp_path / "a.csv", float_format="%.9g")
    data = {"widened": single.astype({"units": "f8"}), "text": tmp_path / "a.csv"}.get(form)
    data = table.astype({"units": form}) if data is None else data
    values = Table(data, **KEYS, missing=advised(Table(data, **KEYS))).panel.values
    assert np.flatnonzero(np.isnan(values)).tolist() == [50]


def test_codes_are_found_among_series_of_many_sizes_and_before_rows_are_summed():
    table = units().assign(price=1)
    table.loc[table["shop"] == "c", "units"] *= 1000
    table.loc[9, "units"], table.loc[[4, 5], "price"] = 9999, [-9999, -999]
    keys = KEYS | {"covariates": "price", "frequency": "quarter", "duplicates": "sum"}
    assert advised(Table(table, **keys)) == [9999]
    assert advised(Table(table, **keys, missing=[9999])) == [9999, -9999, -999]


def test_real_values_that_are_nines_pass():
    rng = np.random.default_rng(0)
    for values in (rng.integers(0, 1000, 120), rng.integers(-1200, 1200, 120), np.tile([999, 49, 199], 40)):
        values[0] = 999 if values.min() >= 0 else -999
        assert Table(units().assign(units=values), **KEYS).panel.values[0, 0, 0] == values[0]
    spike = units().assign(units=[999] + [1] * 119)
    assert Table(spike, **KEYS, not_missing=[999]).panel.values[0, 0, 0] == 999


@pytest.mark.parametrize(
    ("value", "encoding", "code"),
    [
        (-999.9, {"dtype": "f4"}, -999.9),
        (1e20, {"dtype": "f4"}, 1e20),
        (-9999, {"dtype": "i2"}, -9999),
        (273.15 - 99.99, {"dtype": "i2", "scale_factor": 0.01, "add_offset": 273.15}, -9999),
    ],
)
@pytest.mark.filterwarnings("ignore:saving variable")
def test_codes_in_a_grid(tmp_path, value, encoding, code):
    grid = sea()
    grid["sst"][7, 1, 1] = value
    grid.to_netcdf(tmp_path / "a.nc", encoding={"sst": encoding | {"_FillValue": None}})
    assert advised(Grid(tmp_path / "a.nc")) == [code]
    assert np.argwhere(np.isnan(Grid(tmp_path / "a.nc", missing=code).panel.values)).tolist() == [[7, 5, 0]]


def test_a_missing_value_of_another_precision_than_its_variable():
    grid = sea().astype("f4")
    grid["sst"][7, 1, 1] = -12.3
    grid["sst"].attrs["missing_value"] = np.float64(-12.3)
    assert np.isnan(Grid(grid).panel.values).sum() == 1
