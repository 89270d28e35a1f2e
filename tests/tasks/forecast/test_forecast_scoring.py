"""Windows, baselines and metrics against plain loops, and what must never reach them."""

import numpy as np
import pandas as pd
import pytest
import torch
from forecast_samples import baseline_scores, random_network, sales, scores, task_of, whole
from hypothesis import given, settings
from hypothesis import strategies as st

from tdtrain.tasks.forecast.splits import split_steps
from tdtrain.tasks.panels import observations

CONTEXT, HORIZON, SEASON = 8, 3, 7


def ragged():
    """With holes, a long gap, a late start, an early end, and a series that starts in the test steps."""
    table = sales(shops=list("abcde"), steps=100)
    step = (table["date"] - table["date"].min()).dt.days
    shop, holes = table["shop"], np.random.default_rng(1).random(len(table)) < 0.1
    gone = (shop == "b") & step.between(70, 88) | (shop == "c") & (step < 30) | (shop == "d") & (step > 85)
    return table[~(gone | (shop == "e") & (step < 90) | holes & (shop != "a"))]


def by_loop(table, name):
    wide = table.pivot(index="date", columns="shop", values="sales").reset_index(drop=True)
    rows = []
    for shop in wide:
        series, trained = wide[shop], wide[shop][:70]
        for origin in range(80, 100 - HORIZON + 1):
            past = series[:origin].ffill()
            for lead in range(HORIZON):
                if np.isnan(series[origin + lead]) or np.isnan(last := past.iloc[-1]):
                    continue
                guesses = {
                    "seasonal": past[origin + lead - SEASON],
                    "mean": series[origin - CONTEXT : origin].mean(),
                }
                guess = guesses.get(name, last)
                error = abs(series[origin + lead] - (last if np.isnan(guess) else guess))
                rows.append((error, error / trained.std(ddof=0), error / trained.diff(SEASON).abs().mean()))
    error, z, scaled = pd.DataFrame(rows).T.to_numpy()
    means = {"mae": error, "mse": error**2, "z_mae": z, "z_mse": z**2, "mase": scaled}
    return {key: np.nanmean(values) for key, values in means.items()} | {"count": len(error)}


@pytest.mark.parametrize("name", ["persistence", "seasonal", "mean"])
def test_baselines_and_metrics_equal_a_loop(tmp_path, name):
    found = baseline_scores(task_of(tmp_path, ragged(), context=CONTEXT, horizon=HORIZON), name)
    expected = by_loop(ragged(), name)
    assert {key: found[key] for key in expected} == pytest.approx(expected)


def test_linear_is_a_ridge_regression_on_standardised_series(tmp_path):
    wide = sales().pivot(index="date", columns="shop", values="sales").to_numpy()
    z = (wide - wide[:42].mean(0)) / wide[:42].std(0)

    def windows(origins):
        return np.array([[*z[t - 4 : t, s], 1] for t in origins for s in range(3)]), z[origins].ravel()

    x, y = windows(range(4, 42))
    weights = np.linalg.lstsq(np.vstack([x, np.eye(4, 5)]), np.append(y, np.zeros(4)))[0]
    x, y = windows(range(48, 60))
    found = baseline_scores(task_of(tmp_path, sales(), context=4), "linear")
    assert found["z_mse"] == pytest.approx(np.mean((x @ weights - y) ** 2))


def altered_from(table, step):
    later = table["date"] >= table["date"].min() + pd.Timedelta(days=step)
    return table.assign(sales=table["sales"] + 1e4 * later, price=table["price"] - 5 * later)


@pytest.mark.parametrize(("step", "same"), [(70, True), (69, False)])
def test_training_sees_the_training_steps_and_no_others(tmp_path, step, same):
    table = ragged().assign(price=lambda rows: rows["sales"] % 3)
    options = {"context": CONTEXT, "horizon": HORIZON, "covariates": "price", "quantiles": [0.1, 0.9]}
    seen = []
    for name, rows in {"a.csv": table, "b.csv": altered_from(table, step)}.items():
        task = task_of(tmp_path, rows, name, **options)
        batch = whole(task, "train")
        seen.append([*task.description.arrays.values(), batch.x, batch.y, *batch.extra.values()])
    assert all(np.array_equal(a, b, equal_nan=True) for a, b in zip(*seen, strict=True)) == same


@pytest.mark.parametrize("time_tokens", [1, 4])
@pytest.mark.parametrize(("step", "same"), [(85, True), (84, False)])
def test_a_forecast_sees_the_steps_before_its_origin_and_no_others(tmp_path, step, same, time_tokens):
    table = ragged().assign(price=lambda rows: rows["sales"] % 3)
    options = {"context": CONTEXT, "horizon": HORIZON, "covariates": "price", "time_tokens": time_tokens}
    seen = []
    for name, rows in {"a.csv": table, "b.csv": altered_from(table, step)}.items():
        batch = task_of(tmp_path, rows, name, **options).batch("test", torch.tensor([85 - 80]))
        seen.append([batch.x, batch.present, *batch.extra.values()])
    assert all(np.array_equal(a, b, equal_nan=True) for a, b in zip(*seen, strict=True)) == same


def forecasts(task):
    batch = whole(task, "test")
    return task.objective.predict(random_network(task.description)(batch.x, batch.present), batch)


def test_a_series_a_thousand_times_larger_looks_the_same(tmp_path):
    larger = sales().assign(sales=lambda rows: rows["sales"] * np.where(rows["shop"] == "b", 1000, 1))
    plain, scaled = (forecasts(task_of(tmp_path, rows, anchor="local")) for rows in (sales(), larger))
    torch.testing.assert_close(scaled, plain * torch.tensor([1, 1000, 1]).view(3, 1, 1), rtol=1e-5, atol=0)


@pytest.mark.parametrize("level", [0.0, 0.1, 1e9])
def test_a_constant_series_is_forecast_as_itself(tmp_path, level):
    task = task_of(
        tmp_path,
        sales().assign(sales=lambda rows: rows["sales"].mask(rows["shop"] == "b", level)),
        not_missing=level,
    )
    batch = whole(task, "test")
    assert (forecasts(task)[:, 1] == level).all()
    assert batch.x.abs().max() < 10
    assert task.objective.tally(forecasts(task), batch)["z_mse"].n.sum() == 2 * task.size("test")


def test_a_trend_keeps_inputs_in_the_range_of_training(tmp_path):
    table = sales(steps=200).assign(sales=lambda rows: rows["sales"] * 1.03 ** (rows.index // 3))
    task = task_of(tmp_path, table)
    assert whole(task, "test").x.abs().max() < 2 * whole(task, "train").x.abs().max()
    assert task.preprocessor.anchor == "local"


def test_missing_targets_give_no_gradient(tmp_path):
    task = task_of(tmp_path, ragged(), context=CONTEXT, horizon=HORIZON)
    batch = whole(task, "train")
    output = torch.full((batch.size, 5, HORIZON), 0.1, requires_grad=True)
    task.objective.loss(output, batch).total.sum().backward()
    assert torch.equal(output.grad == 0, batch.y[..., 0].isnan())


def test_quantiles_are_ordered_and_their_coverage_is_counted(tmp_path):
    task = task_of(tmp_path, ragged(), quantiles=[0.9, 0.1, 0.5])
    batch, forecast = whole(task, "test"), forecasts(task)
    assert (forecast[..., 1:].diff() >= 0).all()
    y = batch.y[..., 0]
    inside = (forecast[..., 1] <= y) & (y <= forecast[..., 3])
    assert scores(task, forecast, batch)["coverage"] == pytest.approx(inside.sum() / (~y.isnan()).sum())


def test_an_untrained_band_covers_its_share(tmp_path):
    task = task_of(tmp_path, sales(steps=3000), quantiles=[0.1, 0.9])
    batch = whole(task, "test")
    forecast = task.objective.predict(torch.zeros(batch.size, 3, 3), batch)
    assert scores(task, forecast, batch)["coverage"] == pytest.approx(0.8, abs=0.04)


@given(st.integers(1, 10**6))
@settings(max_examples=100, derandomize=True)
def test_splits_start_at_whole_steps_rounded_down(n):
    starts = [steps.start for steps in split_steps([0.7, 0.1, 0.2], n).values()]
    assert starts == [0, 7 * n // 10, 8 * n // 10]


@given(st.integers(0, 10**6), st.floats(0, 0.95), st.integers(1, 12))
@settings(max_examples=40, derandomize=True, deadline=None)
def test_windows_from_disk_and_from_memory_equal_pandas(seed, missing, length):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((40, 3, 1)) < missing, np.nan, rng.random((40, 3, 1)))
    starts = rng.integers(0, 41 - length, 5)
    filled = pd.DataFrame(values[..., 0]).ffill().to_numpy()[..., None]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(observations, "CHUNK_VALUES", 21)
        patch.setattr(observations, "CHECKPOINT_VALUES", 25)
        for kind in (observations.Observations, observations.LazyObservations):
            for found, source in zip(kind(values).read(starts, length), (values, filled), strict=True):
                np.testing.assert_array_equal(
                    found, [np.moveaxis(source[s : s + length], 0, -1) for s in starts]
                )
