"""What validation decides, the baselines that it chooses among, and the refit that follows."""

import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from forecast_samples import COLUMNS, sales, succeed
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import tdtrain
from tdtrain.data.draws import Draw
from tdtrain.errors import Interrupted
from tdtrain.tasks import Table
from tdtrain.tasks.forecast import smoothing
from tdtrain.tasks.forecast.calibration import choose
from tdtrain.tasks.forecast.preprocessor import Choice
from tdtrain.tasks.panels.bands import fit_stretch, stretched

pytestmark = pytest.mark.usefixtures("no_figures")
KEYS = COLUMNS | {"context": 7, "horizon": 2, "smoothing": False}
TINY = {"model": {"d_model": 8, "n_layers": 1}, "batch_size": 16}


def seasonal_series(seed, n=61):
    steps = np.arange(n)
    walk = np.random.default_rng(seed).normal(0.4, 1, n).cumsum()
    return (100 + walk) * (1 + 0.2 * np.sin(steps * np.pi / 6)) + np.random.default_rng(seed + 9).normal(
        0, 1, n
    )


@pytest.mark.parametrize("season", [12, 7])
@pytest.mark.parametrize("shift", [0, -120])
def test_the_decomposition_is_that_of_statsmodels(season, shift):
    from statsmodels.tsa.seasonal import seasonal_decompose

    values = seasonal_series(0) + 60 * np.sin(np.arange(61) * 2 * np.pi / season) + shift
    expected = seasonal_decompose(values, "add" if shift else "mul", period=season).seasonal
    late = np.concatenate([np.full(5, np.nan), values])
    np.testing.assert_allclose(smoothing.Season.find(late[None], season).indices[0], expected[-season:])


@pytest.mark.parametrize("seed", range(2))
def test_the_recursion_is_that_of_statsmodels(seed):
    from statsmodels.tsa.exponential_smoothing.ets import ETSModel

    values, constants = (
        seasonal_series(seed),
        {"smoothing_level": 0.15, "smoothing_trend": 0.02, "damping_trend": 0.95},
    )
    model = ETSModel(values, trend="add", damped_trend=True)
    with model.fix_params(constants), warnings.catch_warnings(action="ignore"):
        expected = model.fit(disp=False).states[-1]
    late = np.concatenate([np.full(5, np.nan), values])
    found = smoothing._last_states(late[None], *np.array([*constants.values()])[:, None])
    np.testing.assert_allclose(np.ravel(found), expected, atol=0.01)


def test_smoothing_reads_only_the_end_of_a_long_window(monkeypatch):
    def forecasts(values):
        windows = SimpleNamespace(
            filled=values[None], begun=np.isfinite(values[None]), seasonal=np.zeros((1, 3))
        )
        return smoothing.smoothed_forecasts(windows, np.array(smoothing.USUAL), 12, ["theta"])["theta"]

    values = seasonal_series(0, 200)
    whole, end = forecasts(values), forecasts(values[-36:])
    monkeypatch.setattr(smoothing, "MOST_STEPS", 20)
    assert (forecasts(values) == end).all() and (whole != end).all()


@pytest.mark.parametrize("seed", range(2))
def test_theta_is_near_that_of_statsmodels(seed):
    from statsmodels.tsa.forecasting.theta import ThetaModel

    values = seasonal_series(seed, 96)
    task = Table(
        pd.DataFrame({"t": range(96), "y": values}),
        time="t",
        target="y",
        season=12,
        horizon=6,
        context=84,
        split=[84, 6, 6],
        anchor="local",
    )
    expected = ThetaModel(values[:84], period=12).fit().forecast(6)
    np.testing.assert_allclose(
        task.batch("val", torch.arange(1)).extra["theta"].ravel(), expected, rtol=0.005
    )


@given(st.integers(0, 10**6), st.floats(0.1, 5))
@settings(max_examples=10, derandomize=True, deadline=None)
def test_a_calibrated_band_covers_its_share_at_each_step(seed, width):
    rng, levels = torch.Generator().manual_seed(seed), [0.1, 0.5, 0.9]
    held, later = torch.randn(2, 2000, 3, 1, generator=rng).double() * torch.tensor([[1], [3], [9]])
    band, scale = width * torch.tensor([0.0, -1, 0.3, 1]).double().expand(2000, 3, 4), torch.ones(2000, 3, 1)
    found = stretched(band, torch.tensor(fit_stretch(band, held, scale, levels)), scale, levels)
    below = (later <= found[..., 1:]).double().mean(0)
    torch.testing.assert_close(below, torch.tensor(levels).double().expand(3, 3), atol=0.05, rtol=0)
    assert (found[..., 1:].diff() >= 0).all()


CHOICES = [Choice("persistence", 1), Choice("theta", 1), Choice(), Choice("theta", 0.5), Choice("linear", 1)]
CHOICES += [Choice("persistence", 0.5)]


@pytest.mark.parametrize(
    ("means", "horizon", "chosen"),
    [
        ([10, 8, 9, 8.5, 20], 1, 1),
        ([10, 9, 7, 8, 20], 1, 2),
        ([10, 9, 7.9, 8, 20], 1, 3),
        ([10, 9, 7.7, 8, 20], 1, 2),
        ([10, 11, 9.9, 9.95, 20], 1, 0),
        ([10, 9, 7, 8, 6.9], 1, 2),
        ([10, 9, 7, 8, 5], 99, 4),
        ([10, 9, 7, 8, 5], 100, 2),
    ],
)
def test_a_lead_that_luck_explains_does_not_count(means, horizon, chosen):
    noise = np.random.default_rng(0).normal(size=(100, 6))  # a standard error of about 0.14
    errors = noise - noise.mean(0) + [*means, 9.99]
    assert choose(CHOICES, errors, errors, horizon) == CHOICES[chosen]


@pytest.mark.slow
def test_a_baseline_that_wins_is_tested_and_used_and_named(tmp_path, caplog):
    table = sales(steps=200)
    task = Table(table, **KEYS, anchor="mean", quantiles=[0.1, 0.9])
    run = tdtrain.train(task, **TINY, trainer={"max_steps": 2}, out=tmp_path / "run")
    result = run.result
    assert result["forecaster"] == "persistence"
    assert result["test"]["mae"] == result["baselines"]["persistence"]["test"]["mae"]
    assert result["val"]["coverage"] == pytest.approx(0.8, abs=0.03)
    assert run.evaluate()["test"] == result["test"] == tdtrain.Run(run.path).evaluate(table)["test"]
    assert not task.preprocessor.choice.baseline
    caplog.clear()
    assert run.predict(table)["sales"].tolist() == table["sales"][-3:].repeat(2).tolist()
    assert "persistence baseline's forecast" in caplog.text


def test_the_anchor_is_chosen_on_validation():
    table = sales(steps=200)
    wave = 20 * np.sin(table["date"].dt.day_of_week) * (table.index >= 3 * 130)
    table = table.assign(sales=table["sales"] + wave)
    assert [
        Table(table, **KEYS, anchor=each).preprocessor.anchor == "seasonal" for each in ("auto", "best")
    ] == [True, False]


def weekly(steps=120):
    table = sales(steps=steps)
    return table.assign(sales=table["sales"] + 9 * np.sin(table["date"].dt.day_of_week))


def refitted(out, table, refit=True, steps=8):
    task = Table(table, **KEYS, anchor="persistence", fallback=False, refit=refit, mix=False)
    keys = {"trainer": {"max_steps": steps, "val_check_interval": 4}, "checkpoint": {"every_n_steps": 2}}
    return tdtrain.train(task, **TINY | keys, out=out)


@pytest.mark.slow
def test_a_refit_changes_the_forecast_and_no_score(tmp_path):
    table = weekly()
    plain, run = refitted(tmp_path / "plain", table, refit=False), refitted(tmp_path / "run", table)
    assert run.result["test"] == plain.result["test"] == tdtrain.Run(run.path).evaluate(table)["test"]
    assert run.result["refit_steps"] == 8
    assert not run.predict(table).equals(plain.predict(table))
    # Only a refit learns from the newest steps.
    newest = table.assign(sales=table["sales"].mask(table.index > 320, 0.0))
    assert refitted(tmp_path / "other", newest, refit=False).predict(table).equals(plain.predict(table))
    assert not refitted(tmp_path / "another", newest).predict(table).equals(run.predict(table))
    assert refitted(tmp_path / "run", table, steps=12).result["refit_steps"] == 12
    assert (run.path / "earlier/steps_8/refit/model.safetensors").exists()


@pytest.mark.slow
def test_a_refit_that_is_stopped_resumes_to_the_same_bits(tmp_path, monkeypatch, stop_at):
    whole, original = refitted(tmp_path / "whole", weekly()), Table.for_refit
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="Saved at step 3"):
        patch.setattr(Table, "for_refit", lambda task: stop_at(3) or original(task))
        refitted(tmp_path / "stopped", weekly())
    assert not (tmp_path / "stopped/result.json").exists()
    resumed = refitted(tmp_path / "stopped", weekly())
    weights = [load_file(each.path / "refit/model.safetensors") for each in (whole, resumed)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.slow
def test_the_command_line_and_python_agree_and_a_backtest_gives_the_score(tmp_path, refused):
    weekly().to_csv(data := tmp_path / "data.csv", index=False)
    run = tdtrain.train(Table(data, **KEYS), trainer={"max_steps": 4}, out=tmp_path / "python")
    keys = [f"task.{key}={each}".replace("'", "") for key, each in KEYS.items()]
    succeed("train", "task=table", f"task.path={data}", *keys, "trainer.max_steps=4", f"out={tmp_path}/line")
    assert (tmp_path / "line/model.safetensors").read_bytes() == (run.path / "model.safetensors").read_bytes()
    readers = {"csv": pd.read_csv, "xlsx": pd.read_excel, "nc": pytest.importorskip("xarray").load_dataset}
    for suffix, read in readers.items():
        succeed("evaluate", f"run={run.path}", f"output={tmp_path}/backtest.{suffix}")
        rows = read(tmp_path / f"backtest.{suffix}")
        assert float(abs(rows["sales"] - rows["sales_actual"]).mean()) == pytest.approx(
            run.result["test"]["mae"]
        )
    assert "data.csv" in refused("evaluate", f"run={run.path}", f"output={data}", "overwrite=true")


@pytest.mark.parametrize(("days", "favoured"), [(400, False), (1500, True)])
def test_recent_origins_are_favoured_only_if_training_sees_each_season_twice(days, favoured):
    table = pd.DataFrame({"day": pd.date_range("2020", periods=days), "y": np.sin(np.arange(days))})
    task = Table(table, time="day", target="y", smoothing=False)
    origins = task.train_batch(Draw(0, 0, 2000)).extra["origin"].double()
    middle = (origins.min() + origins.max()) / 2
    assert ((origins > middle).double().mean() > 0.6) == favoured
