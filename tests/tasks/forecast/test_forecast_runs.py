"""Whole runs from the command line."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from forecast_samples import COLUMNS, QUICK, sales, succeed
from safetensors.torch import load_file

from tdtrain.tasks import Table
from tdtrain.tasks.panels.examples import drifting_waves


def result_of(run):
    return json.loads((run / "result.json").read_text())


@pytest.mark.slow
def test_the_example_learns_what_no_baseline_can(tmp_path):
    run = tmp_path / "run"
    succeed(
        "train",
        "task=table",
        "model=axial",
        "trainer.max_steps=400",
        "task.quantiles=[0.1,0.9]",
        f"out={run}",
    )
    result = result_of(run)
    assert result["test"]["mae"] < 0.8 * min(each["test"]["mae"] for each in result["baselines"].values())
    assert 0.7 < result["test"]["coverage"] < 0.9
    succeed("predict", f"run={run}", f"input={run}/tables/example.csv", f"output={tmp_path}/forecast.csv")
    assert pd.read_csv(tmp_path / "forecast.csv")["date"].tolist() == ["2024-01-01"] * 11


def test_train_evaluate_and_predict_on_a_ragged_table(tmp_path, capsys):
    table = sales(shops=("$a_{$", "=b", "c"), steps=120).rename(columns={"shop": "time"})
    table = table.drop(index=range(90, 135)).drop(index=range(2, 60, 3))  # all pause; one starts late
    data, run = tmp_path / "data.csv", tmp_path / "run"
    table.to_csv(data, index=False)
    columns = ["task.time=date", "task.axes=[time]", "task.target=sales", "task.context=8", "task.horizon=3"]
    succeed("train", "task=table", f"task.path={data}", *columns, "task.time_tokens=2", *QUICK, f"out={run}")
    said = " ".join(capsys.readouterr().out.split())
    assert "120 steps, 2021-01-04 to 2021-05-03, 15 of them missing" in said

    result = result_of(run)
    assert {each["test"]["count"] for each in result["baselines"].values()} == {result["test"]["count"]}
    assert set(result["baselines"]) == {"persistence", "seasonal", "mean", "linear", "ets", "theta"}
    for name in ("errors_by_horizon", "errors_by_label"):
        errors = pd.read_csv(run / "tables" / f"{name}.csv")
        assert len(errors) == 3
        assert np.average(errors["mae_model"], weights=errors["count"]) == pytest.approx(
            result["test"]["mae"]
        )
        assert (run / "figures" / f"{name}.png").stat().st_size
    assert "'=b" in errors["label"].tolist()

    succeed("evaluate", f"run={run}", f"output={tmp_path}/again.json")
    assert json.loads((tmp_path / "again.json").read_text())["test"] == pytest.approx(result["test"])

    data.unlink()
    table[-24:].to_csv(tmp_path / "recent.csv", index=False)
    succeed("predict", f"run={run}", f"input={tmp_path}/recent.csv", f"output={tmp_path}/forecast.csv")
    assert pd.read_csv(tmp_path / "forecast.csv")["sales"].notna().sum() == 9


@pytest.mark.slow
def test_a_grid_from_example_to_netcdf(tmp_path):
    run = tmp_path / "run"
    succeed("train", "task=grid", *QUICK, "model=kernel", "task.split=[100,10,10]", f"out={run}")
    assert (run / "figures" / "error_map.png").stat().st_size
    drifting_waves(1).to_netcdf(tmp_path / "recent.nc")
    succeed("predict", f"run={run}", f"input={tmp_path}/recent.nc", f"output={tmp_path}/forecast.nc")
    forecast = xr.load_dataset(tmp_path / "forecast.nc")["temperature"]
    assert dict(forecast.sizes) == {"time": 1, "lat": 8, "lon": 12}
    assert forecast.notnull().sum() == 90


@pytest.mark.parametrize("positions", ["factorized", "full"])
@pytest.mark.usefixtures("no_figures")
@pytest.mark.slow
def test_fine_tuning_matches_series_by_label(tmp_path, positions):
    def positions_of(name, shops, *keys):
        sales(shops=shops).to_csv(tmp_path / f"{name}.csv", index=False)
        columns = [
            f"task.path={tmp_path / name}.csv",
            "task.time=date",
            "task.axes=[shop]",
            "task.target=sales",
            "task.mix=true",
        ]
        succeed("train", "task=table", *columns, *QUICK, *keys, f"out={tmp_path / name}")
        return load_file(tmp_path / name / "model.safetensors")["positions.tables.0"].numpy()

    first = positions_of("first", ("b", "c", "d"), f"model.positions={positions}", "seed=1")
    second = positions_of("second", ("a", "b", "d", "e"), f"init_from={tmp_path / 'first'}", "optim.lr=0")
    np.testing.assert_array_equal(second[[1, 2]], first[[0, 2]])
    assert not np.isin(second[[0, 3]], first).any()


@pytest.mark.parametrize(("mix", "labels"), [(True, {"shop": ["a", "b", "c"]}), (False, {})])
def test_labels_are_given_for_series_that_have_a_place_on_the_lattice(mix, labels):
    assert Table(sales(), **COLUMNS, mix=mix, smoothing=False).description.labels == labels


def test_a_forecasting_run_of_format_1_still_gives_its_forecast(tmp_path):
    run = Path(__file__).parents[2] / "fixtures" / "forecast_format1"
    succeed("predict", f"run={run}", f"input={run}/recent.csv", f"output={tmp_path}/forecast.csv")
    now, then = (pd.read_csv(folder / "forecast.csv") for folder in (tmp_path, run))
    pd.testing.assert_frame_equal(now, then, rtol=1e-4)


@pytest.mark.parametrize(
    ("n_shops", "steps", "batch_size", "rate"),
    [(3, 12_000, 32, 0.004), (3, 600, None, 0.002), (170, 6_000, None, 0.002)],
)
@pytest.mark.slow
def test_a_long_panel_of_few_series_gets_larger_batches(n_shops, steps, batch_size, rate):
    table = sales([f"shop {i}" for i in range(n_shops)], steps)
    defaults = Table(table, **COLUMNS, context=2, mix=True, smoothing=False, anchor="persistence").defaults()
    assert (defaults.get("batch_size"), defaults["optim"]["lr"]) == (batch_size, rate)
