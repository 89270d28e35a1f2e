"""Nothing that a model has seen, and no gap in a table, tells it the targets that it is tested on."""

import numpy as np
import pandas as pd
import pytest
from forecast_samples import COLUMNS, sales
from hypothesis import given, settings
from hypothesis import strategies as st

import tdtrain
from tdtrain.errors import UsageError
from tdtrain.tasks import Table

pytestmark = pytest.mark.usefixtures("no_figures")
KEYS = COLUMNS | {"context": 7, "horizon": 2, "smoothing": False}
TINY = {"model": {"d_model": 16, "n_layers": 1}, "batch_size": 64}


def coin_flips(seed=0, shops="abcdef", steps=200, chance=0.4):
    table, rng = sales(list(shops), steps), np.random.default_rng(seed)
    return table.assign(sales=3.0 * (rng.random(len(table)) < chance), price=rng.uniform(1, 2, len(table)))


def noise(kind, seed):
    """A table whose values are noise about `truth`, which is the best forecast that there can be."""
    table, rng = sales(list("abcdef"), 240), np.random.default_rng(seed)
    step, shop = np.divmod(table.index, 6)
    truth = {"repeated": 0.0 * step, "drifting": step / 20, "grouped": 10.0 * (shop // 2)}[kind]
    draws = rng.normal(size=(240, 6))
    errors = {"repeated": draws[step, 0], "drifting": draws[step, shop], "grouped": draws[step, shop // 2]}
    return table.assign(sales=truth + errors[kind], truth=truth, price=rng.normal(size=len(table)))


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        pytest.param("repeated", {"mix": True}, marks=pytest.mark.slow),
        pytest.param("drifting", {"mix": False, "future_covariates": "price"}, marks=pytest.mark.slow),
        ("grouped", {"mix": True, "covariates": "price"}),
        pytest.param("repeated", {"mix": False}, marks=pytest.mark.slow),
        pytest.param("grouped", {"mix": False, "refit": True}, marks=pytest.mark.slow),
        pytest.param(
            "grouped",
            {"mix": False, "future_covariates": "sales_again"},
            id="a leak is caught",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_noise_is_forecast_no_better_than_by_its_true_mean(tmp_path, kind, keys):
    table = noise(kind, seed=len(kind)).assign(sales_again=lambda rows: rows["sales"])
    task = Table(table, **KEYS | keys, loss="mse", fallback=False)
    run = tdtrain.train(task, **TINY, trainer={"max_steps": 60}, optim={"lr": 0.02}, out=tmp_path / "run")
    rows = run.evaluate(output=tmp_path / "rows.parquet") and pd.read_parquet(tmp_path / "rows.parquet")
    rows = rows.merge(table[["date", "shop", "truth"]])
    chance = ((rows["sales_actual"] - rows["truth"]) ** 2).mean()
    assert (run.result["test"]["mse"] < 0.9 * chance) == ("sales_again" in keys.values())


@given(st.integers(0, 999), st.floats(0.1, 0.85), st.sampled_from(["packs", "counts", "amounts"]))
@settings(max_examples=6, derandomize=True, deadline=None)
def test_a_list_of_sales_is_refused_until_its_absent_rows_are_explained(seed, chance, kind):
    table, rng = coin_flips(seed, chance=chance * (0.8 if kind == "amounts" else 1)), np.random.default_rng(0)
    sizes = {"packs": 1, "counts": 1 + rng.poisson(2, len(table)), "amounts": rng.lognormal(size=len(table))}
    table = table.assign(sales=table["sales"] * sizes[kind]).query("sales > 0")
    with pytest.raises(UsageError, match="absent_rows=zero if no row means"):
        Table(table, **KEYS).summary()
    assert "zero" not in Table(table, **KEYS, absent_rows="missing").baselines()


def test_outages_and_dropped_readings_are_no_list_of_sales():
    readings, counts = sales(steps=200), coin_flips().assign(sales=lambda rows: rows["sales"] / 3 + 1)
    for table in (readings.sample(frac=0.6, random_state=0), counts.drop(index=range(200, 600))):
        assert Table(table, **KEYS).choices()["absent_rows"] == "missing"


@pytest.mark.parametrize(
    ("shops", "price"),
    [
        ("abcdef", lambda rows: rows["price"]),
        ("abcdef", lambda rows: rows["shop"].map(ord) + rows["date"].dt.month),
        ("abcdef", lambda rows: np.where(rows["price"] > 1.5, "offer", "list")),
        ("a", lambda rows: rows["price"]),
        ("ab", lambda rows: rows["date"].dt.day),
    ],
    ids=["own", "monthly", "text", "one series", "shared by few"],
)
def test_a_plan_that_is_listed_only_with_a_sale_is_refused(shops, price):
    table = coin_flips(shops=shops).assign(price=price).query("sales > 0")
    with pytest.raises(UsageError, match="'price' only in the rows of a sale"):
        Table(table, **KEYS, absent_rows="zero", future_covariates="price").summary()


def test_a_plan_that_all_series_share_is_known_without_their_own_rows():
    table = coin_flips(shops="abcdefghijklmnop", steps=60).assign(price=lambda rows: rows["date"].dt.day)
    listed = Table(table.query("sales > 0"), **KEYS, absent_rows="zero", future_covariates="price")
    assert listed.size("train") and listed.summary()
    np.testing.assert_array_equal(
        listed.panel.values, Table(table, **KEYS, future_covariates="price").panel.values
    )


@pytest.mark.parametrize("kind", ["covariates", "static_covariates"])
def test_other_covariates_of_a_list_show_nothing_of_the_sales_to_come(kind):
    table = coin_flips(steps=100).assign(
        **{"price": lambda rows: rows["shop"].map(ord)} if "static" in kind else {}
    )
    later = table["date"] >= table["date"].min() + pd.Timedelta(days=80)
    inputs = []
    for rows in (table, table.assign(sales=table["sales"].mask(later, 3 - table["sales"]))):
        task = Table(
            rows.query("sales > 0"),
            **KEYS,
            absent_rows="zero",
            split=[70, 10, 10],
            mix=True,
            **{kind: "price"},
        )
        inputs.append(next(task.batches("test", 1)).x)
    assert inputs[0].equal(inputs[1])


@pytest.mark.parametrize(
    ("blank", "as_text", "refused"),
    [
        ("sales == 0", False, True),
        ("sales > 0", False, True),
        ("sales == 0", True, True),
        ("price < 1.4", False, False),
    ],
)
def test_a_plan_that_is_blank_by_the_target_is_refused(blank, as_text, refused):
    table = coin_flips()
    table["price"] = (table["price"].round().map("tier {}".format) if as_text else table["price"]).mask(
        table.eval(blank)
    )
    task = Table(table, **KEYS, future_covariates="price")
    if refused:
        with pytest.raises(UsageError, match="whether 'price' is blank depends on 'sales'"):
            task.summary()
    else:
        assert task.summary()["known ahead"] == "price"


@given(
    st.integers(40, 120), st.sampled_from([[0.7, 0.1, 0.2], [0.2, 0.1, 0.7], [0, 0, 1]]), st.integers(0, 30)
)
@settings(max_examples=10, derandomize=True, deadline=None)
def test_evaluation_scores_no_step_that_the_run_has_seen(steps, split, dropped):
    trained = Table(sales(steps=100), **KEYS, anchor="mean", mix=True).description  # it has seen 80 steps
    task = Table.for_evaluation(trained, path=sales(steps=steps)[3 * dropped :], split=split, **KEYS)
    if steps < 82:
        with pytest.raises(UsageError, match="trained or validated on"):
            task.size("test")
    else:
        first = dropped + int((1 - split[2]) * (steps - dropped) + 1e-9)
        assert dropped + task.picks("test").origins[0] == max(80, min(first, steps - 2))


def test_earlier_times_and_other_series_are_fair_to_test_on():
    trained = Table(sales(steps=200)[300:], **KEYS).description
    assert Table.for_evaluation(trained, path=sales(steps=120), **KEYS).steps["test"] == range(96, 100)
    assert Table(sales(list("xyz"), 150), **KEYS).starting_from(trained).steps["test"] == range(120, 150)


def test_a_run_is_not_tested_on_what_its_forebears_saw():
    first = Table(sales(steps=200), **KEYS, refit=True)
    second = Table(sales(list("xyz")), **KEYS).starting_from(first.description)
    third = Table(sales(steps=180), **KEYS).starting_from(second.description)
    assert third.steps["test"] == range(160, 180)
    assert Table(sales(steps=180), **KEYS).resuming(third.description).steps == third.steps
    assert (
        Table(sales(steps=210), **KEYS).starting_from(first.for_refit().description).steps["test"].start
        == 200
    )
    weekly = Table(
        sales(steps=210), **KEYS | {"context": 2}, frequency="week", duplicates="sum", split=[0.5, 0.1, 0.4]
    )
    assert 23 <= weekly.starting_from(first.description).steps["test"].start <= 24


def test_init_from_keeps_its_shorter_test_when_it_is_evaluated(tmp_path, caplog):
    keys = TINY | {"trainer": {"max_steps": 1}}
    first = tdtrain.train(Table(sales(steps=200), **KEYS), **keys, out=tmp_path / "first")
    run = tdtrain.train(
        Table(sales(steps=180), **KEYS), **keys, init_from=first.path, out=tmp_path / "second"
    )
    assert "The test is 2021-06-13 to 2021-07-02" in caplog.text
    assert run.result["test"]["count"] == 3 * 19 * 2 == run.evaluate()["test"]["count"]
    assert tdtrain.Run(run.path).evaluate(sales(steps=180), split=[0, 0, 1])["test"] == run.result["test"]
