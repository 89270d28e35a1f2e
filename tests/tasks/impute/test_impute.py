"""Filling gaps: the estimates against pandas, what is held out, and the user's own data coming back."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from impute_samples import LONG, filled, levels, long_form, untrained

import tdtrain
from tdtrain.cli.main import main
from tdtrain.data.draws import Draw
from tdtrain.errors import UsageError
from tdtrain.tasks import Impute
from tdtrain.tasks.impute import estimates, tiles
from tdtrain.tasks.impute.masks import Hider
from tdtrain.tasks.panels.examples import drifting_waves
from tdtrain.testing import check_task


@given(st.integers(0, 10**6), st.floats(0, 0.95), st.sampled_from([(30, 3), (4, 20)]))
@settings(max_examples=25, derandomize=True, deadline=None)
def test_interpolation_and_climatology_equal_pandas(seed, missing, shape):
    rng = np.random.default_rng(seed)
    values = pd.DataFrame(np.where(rng.random(shape) < missing, np.nan, rng.random(shape)))
    np.testing.assert_allclose(
        estimates.interpolate(values.to_numpy()), values.interpolate(limit_direction="both").fillna(0)
    )
    means = values.groupby(values.index % 4).transform("mean")
    np.testing.assert_allclose(
        means.fillna(pd.DataFrame(estimates.climatology(values.to_numpy(), 4))),
        estimates.climatology(values.to_numpy(), 4),
    )


def test_eofs_restore_a_field_of_low_rank():
    rng = np.random.default_rng(0)
    field = rng.normal(size=(80, 2)) @ rng.normal(size=(2, 30))
    fills = dict(estimates.fills_by_eofs(np.where(rng.random(field.shape) < 0.2, np.nan, field), 3))
    assert np.abs(fills[2] - field).max() < 0.01 < np.abs(fills[1] - field).mean()


def test_hidden_values_have_the_shape_of_the_gaps():
    seen = np.ones((1000, 3), bool)
    seen[100:300, 1] = seen[600:700, 1] = False
    hidden = Hider(4).hide(seen, np.random.default_rng(0))
    assert not (hidden & ~seen).any() and not hidden[:, [0, 2]].any()
    assert (hidden[1:, 1] & hidden[:-1, 1]).sum() > 0.95 * hidden.sum() > 200
    assert 0.07 < Hider(4).hide(np.ones((1000, 3), bool), np.random.default_rng(0)).mean() < 0.13


@pytest.mark.parametrize("cells", [256, 20])
def test_a_grid_keeps_the_contract_and_scores_each_held_value_once(monkeypatch, cells):
    monkeypatch.setattr(tiles, "TILE_CELLS", cells)
    task = Impute(drifting_waves(0).isel(time=slice(40)), quantiles=[0.1, 0.9], context=6)
    check_task(task)
    scored = task.batch("test", torch.arange(task.size("test"))).y
    np.testing.assert_array_equal(np.sort(scored[~scored.isnan()]), np.sort(task.values[task.held["test"]]))


@pytest.mark.parametrize(("split", "same"), [("test", True), ("train", False)])
def test_no_test_value_reaches_training_or_its_own_fill(split, same):
    def seen(wide):
        task = Impute(wide, time="day", quantiles=[0.1, 0.9])
        task = task.calibrated(untrained(task)[2], 4)
        train, test = task.train_batch(Draw(0, 0, 4)), task.batch("test", torch.arange(task.size("test")))
        return [*task.filler.stored()[1].values(), train.x, train.y, test.x, *test.extra.values()]

    wide = levels()
    held = Impute(wide, time="day").held
    altered = wide + 100 * (held["test"] if split == "test" else ~held["test"] & ~held["val"])
    assert (
        all(np.array_equal(a, b, equal_nan=True) for a, b in zip(seen(wide), seen(altered), strict=True))
        == same
    )


def test_a_wide_frame_comes_back_with_its_index_and_its_other_columns():
    wide = levels().assign(remark="fine").astype({"a": "float32"})
    before, found = wide.copy(), filled(Impute(wide, time="day", anchor="linear"))
    pd.testing.assert_frame_equal(wide, before)
    expected = wide.drop(columns="remark").interpolate().assign(remark="fine")
    pd.testing.assert_frame_equal(found, expected, rtol=1e-6, check_freq=False)
    pd.testing.assert_frame_equal(found.where(wide.notna()), wide, check_exact=True, check_freq=False)


@pytest.mark.parametrize("order", [["day", "site"], ["site", "day"]])
def test_absent_rows_are_added_in_their_places_and_marked(order):
    table = long_form(levels()).sort_values(order, ignore_index=True)
    found = filled(
        Impute(table.dropna().assign(by="me"), **LONG, anchor="linear", mark=True, quantiles=[0.1, 0.9])
    )
    assert list(found) == ["day", "site", "level", "by", "level_q0.1", "level_q0.9", "level_filled"]
    assert found[order[0]].is_monotonic_increasing
    found = found.sort_values(order, ignore_index=True)
    expected = long_form(levels().interpolate()).sort_values(order, ignore_index=True)
    pd.testing.assert_frame_equal(found[list(table)], expected, rtol=1e-6)
    assert found["level_filled"].equals(table["level"].isna())
    assert (found["level_q0.1"] < found["level_q0.9"]).equals(found["level_filled"])


def test_a_file_keeps_its_spelling(tmp_path):
    table = long_form(levels()).assign(code="007", day=lambda rows: rows["day"].dt.strftime("%d.%m.%Y"))
    text = table.to_csv(sep=";", decimal=",", float_format="%.4f", index=False, na_rep="n/a")
    (source := tmp_path / "in.csv").write_text(text)
    task = Impute(source, **LONG, anchor="linear")
    task.predict_file(*untrained(task), source, tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert all(old == new or "n/a" in old for old, new in zip(text.splitlines(), lines, strict=True))
    found = pd.read_csv(io.StringIO("\n".join(lines)), sep=";", decimal=",")
    np.testing.assert_allclose(found["level"], long_form(levels().interpolate())["level"], rtol=1e-6)
    np.testing.assert_allclose(filled(task)["level"], found["level"])


def test_times_across_keep_their_columns():
    across = levels().set_axis(range(1900, 2020)).T.rename_axis(columns=None)
    across[1950] = np.nan
    found = filled(Impute(across.reset_index(), axes="site", anchor="linear"))
    pd.testing.assert_frame_equal(found, across.interpolate(axis=1).reset_index(), rtol=1e-6)


def test_land_stays_land_and_observations_stay_as_they_were(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_CELLS", 30)
    truth = drifting_waves(0).isel(time=slice(40)).transpose("lat", "time", "lon")
    clouds = np.random.default_rng(0).random(truth["temperature"].shape) < 0.2
    packing = {"temperature": {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -1}}
    truth.where(~clouds).assign(depth=truth["lat"] * 2).to_netcdf(
        source := tmp_path / "in.nc", encoding=packing
    )
    task = Impute(source, mark=True)
    task.predict_file(*untrained(task), source, tmp_path / "out.nc")
    given, found = xr.load_dataset(source), xr.load_dataset(tmp_path / "out.nc")
    assert found["temperature"].isnull().equals(truth["temperature"].isnull())
    assert found["temperature"].where(~found["temperature_filled"]).equals(given["temperature"])
    assert found["depth"].equals(given["depth"])
    assert abs(found - truth)["temperature"].where(clouds).mean() < 0.35
    assert filled(task, given["temperature"]).equals(found.drop_vars("depth"))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Impute(drifting_waves(0), decimal="comma"), "task.decimal has no meaning for a grid"),
        (Impute(levels()[:1], time="day", frequency="day"), "too few values"),
        (Impute(levels(), time="day", max_values=1000), "480 values with its gaps"),
    ],
)
def test_refusals(task, message):
    with pytest.raises(UsageError, match=message):
        task.summary()


@pytest.mark.slow
def test_a_run_learns_and_resumes_and_fills_from_the_command_line(tmp_path, stop_at):
    levels(600).to_csv(data := tmp_path / "data.csv")

    def train(name):
        task = Impute(data, time="day", anchor="linear", context=8, quantiles=[0.1, 0.9])
        keys = {"model": {"d_model": 8, "n_layers": 2}, "optim": {"lr": 0.02}, "batch_size": 16}
        return tdtrain.train(task, **keys, trainer={"max_steps": 40}, out=tmp_path / name)

    run = train("whole")
    assert run.result["test"]["mae"] < 0.7 * run.result["baselines"]["linear"]["test"]["mae"]
    assert run.result["val"]["coverage"] == pytest.approx(0.8, abs=0.04)
    assert tdtrain.Run(run.path).evaluate()["test"] == run.result["test"]
    stop_at(13)
    with pytest.raises(tdtrain.Interrupted):
        train("stopped")
    assert train("stopped").result["test"] == run.result["test"]
    assert (
        main(["predict", f"run={run.path}", f"input={data}", f"output={tmp_path}/out.xlsx", "task.mark=true"])
        == 0
    )
    found = pd.read_excel(tmp_path / "out.xlsx")
    assert found.notna().all(axis=None) and found["a_filled"].sum() == levels(600)["a"].isna().sum()
