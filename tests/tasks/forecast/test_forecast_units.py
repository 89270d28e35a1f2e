"""Scores that mean what they seem to: for several targets, sparse demand and series that hardly vary."""

import numpy as np
import pytest
from forecast_samples import COLUMNS, baseline_scores, random_network, sales, whole

from tdtrain.data.draws import Draw
from tdtrain.tasks import Grid, Table
from tdtrain.tasks.panels.examples import drifting_waves

KEYS = COLUMNS | {"context": 7, "smoothing": False}
BOTH = KEYS | {"target": ["sales", "weight"]}


def two_targets(factor):
    """`sales` is a walk, and `weight` a weekly pattern, so that they favour different forecasts."""
    table = sales(steps=100)
    pattern = 3 * np.sin(table["date"].dt.day_of_week) + np.random.default_rng(1).normal(20, 0.5, len(table))
    return table.assign(sales=table["sales"] * factor, weight=pattern)


@pytest.mark.parametrize("mix", [False, True])
def test_each_target_has_its_own_scores(mix):
    table = two_targets(1000)
    found, own = baseline_scores(Table(table, **BOTH, mix=mix), "persistence"), []
    for name in BOTH["target"]:
        actual, before = table[name].to_numpy()[240:], table[name].to_numpy()[237:-3]
        own.append(1 - np.mean((actual - before) ** 2) / actual.var())
        assert found[f"mae_{name}"] == pytest.approx(np.abs(actual - before).mean())
        assert found[f"r2_{name}"] == pytest.approx(own[-1])
        assert found[f"bias_{name}"] == pytest.approx(before.sum() / actual.sum() - 1)
    assert found["r2"] == pytest.approx(np.mean(own))
    assert not {"mae", "mse"} & found.keys()


@pytest.mark.parametrize("mix", [False, True])
@pytest.mark.parametrize("loss", ["z_mae", "mse"])
def test_a_target_s_unit_sways_no_choice_and_no_pooled_score(mix, loss):
    def outcome(factor):
        task = Table(two_targets(factor), **BOTH, mix=mix, loss=loss, quantiles=[0.1, 0.9])
        network, batch = random_network(task.description), task.train_batch(Draw(0, 0, 64))
        choice = task.calibrated(network, 64).preprocessor.choice
        pooled = {k: v for k, v in baseline_scores(task, "mean").items() if not k.endswith("_sales")}
        loss_sum = task.objective.loss(network(batch.x, None), batch).total.sum().item()
        return (task.preprocessor.anchor, choice), pooled | {"loss": loss_sum}

    (chosen, scores), (other_chosen, other_scores) = outcome(1e-3), outcome(1e3)
    assert chosen == other_chosen
    assert scores == pytest.approx(other_scores, rel=0.02)


def test_errors_are_pooled_as_they_are_only_in_one_unit():
    wide = sales().pivot(index="date", columns="shop", values="sales")
    assert "mae" in baseline_scores(Table(wide, time="date", smoothing=False), "mean")
    assert "mae" not in baseline_scores(Table(wide * [1, 1, 1e4], time="date", smoothing=False), "mean")
    assert "mae" in baseline_scores(Table(two_targets(1000), **BOTH, metric="mae"), "mean")
    field = drifting_waves(0)["temperature"][:60, :2, :2]
    for unit in ("K", "m/s"):
        data = field.assign_attrs(units="K").to_dataset().assign(other=field.assign_attrs(units=unit))
        task = Grid(data, target=["temperature", "other"], smoothing=False)
        assert ("mae" in baseline_scores(task, "mean")) == (unit == "K")


def test_the_tables_of_errors_are_scaled_too():
    task = Table(two_targets(1000), **BOTH)
    table = task.findings(task.baselines()["persistence"], 64).tables["errors_by_label"]
    assert table["scaled_mae_model"].between(0.05, 2).all()


@pytest.mark.parametrize(("rate", "sparse"), [(0.3, True), (5, False)])
def test_sparse_demand_has_a_zero_baseline(rate, sparse):
    table = sales(steps=100).assign(sales=np.random.default_rng(0).poisson(rate, 300))
    task = Table(table, **KEYS)
    assert ("zero" in task.baselines()) == sparse
    if sparse:
        found = baseline_scores(task, "zero")
        assert (found["mae"], found["bias"]) == pytest.approx((table["sales"][240:].mean(), -1))


def test_values_of_both_signs_have_no_bias():
    table = sales(steps=100).assign(sales=np.random.default_rng(0).normal(size=300))
    assert "bias" not in baseline_scores(Table(table, **KEYS), "mean")


@pytest.mark.parametrize("quiet", ["b", "bc"])
def test_a_series_that_hardly_varied_cannot_swamp_the_scaled_scores(quiet):
    table = sales(steps=100)
    tremor = 1e-7 * (table.index % 7) + 0.5 * (table.index // 3 % 5 == 0) * (table.index > 210)
    task = Table(
        table.assign(sales=table["sales"].mask(table["shop"].isin([*quiet]), tremor)), **KEYS, metric="z_mse"
    )
    for name in task.baselines():
        found = baseline_scores(task, name)
        assert max(found["z_mse"], found["z_mae"], found["mase"]) < 10
    assert task.objective.units(whole(task, "test"))["z_mse"].isfinite().all()


def test_a_small_series_keeps_its_own_unit():
    table = sales(steps=100)
    small = table.assign(sales=table["sales"] * np.where(table["shop"] == "b", 1e-6, 1))
    found = [baseline_scores(Table(rows, **KEYS), "persistence")["z_mse"] for rows in (table, small)]
    assert found[0] == pytest.approx(found[1])
