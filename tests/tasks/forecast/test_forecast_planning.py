"""What a planner knows and gets: plans, attributes, new products, zeros and backtests."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from forecast_samples import COLUMNS, random_network, sales, whole

import tdtrain
from tdtrain.data.draws import Draw
from tdtrain.errors import UsageError
from tdtrain.tasks import Grid, Table
from tdtrain.tasks.forecast.windows import Picks
from tdtrain.tasks.panels.examples import drifting_waves, promoted_sales, shop_sales
from tdtrain.testing import check_task

pytestmark = pytest.mark.usefixtures("no_figures")
QUICK = COLUMNS | {"context": 14, "horizon": 3, "smoothing": False}
PLANS = {"future_covariates": ["price", "event"], "static_covariates": ["kind", "size"], "covariates": "sky"}


def planned(steps=80, shops="abcd"):
    table = sales(list(shops), steps)
    rng, place = np.random.default_rng(1), table["shop"].map(ord)
    return table.assign(
        price=rng.uniform(1, 2, len(table)).round(2),
        event=rng.choice(["", "", "fair", "match"], len(table)),
        sky=rng.choice(["sun", "rain"], len(table)),
        kind=np.where(place % 2, "mall", "street"),
        size=place - 90.0,
    )


def until(table, step, ahead=3):
    """What is known at a cutoff."""
    steps = (table["date"] - table["date"].min()).dt.days
    known = table.assign(
        **{name: table[name].where(steps < step) for name in ("sales", "sky") if name in table}
    )
    return known[steps < step + ahead]


def forecast(task, data):
    return task.predict_data(task.description, task.given[1], random_network(task.description), data)


def backtest(task, path):
    forward = random_network(task.description)
    task.write_predictions(lambda batch: task.objective.predict(forward(batch.x, None), batch), 8, path)
    return pd.read_parquet(path) if path.suffix == ".parquet" else path


@pytest.mark.parametrize("mix", [False, True])
@pytest.mark.parametrize("plans", [{}, PLANS], ids=["bare", "plans"])
def test_the_task_keeps_the_contract(mix, plans):
    check_task(Table(planned(), **QUICK | plans, mix=mix, quantiles=[0.1, 0.9], time_tokens=2))


@pytest.mark.parametrize("mix", [False, True])
def test_a_backtest_is_what_predict_gives_from_the_data_up_to_its_cutoff(tmp_path, mix):
    """So nothing after a cutoff reaches its forecast: not a target, a past covariate or a statistic."""
    table = planned()
    task = Table(table, **QUICK | PLANS | {"smoothing": True}, mix=mix, quantiles=[0.1, 0.9])
    task = task.calibrated(random_network(task.description), 8)
    rows = backtest(task, tmp_path / "backtest.parquet")
    assert list(rows) == ["date", "shop", "cutoff", "sales", "sales_q0.1", "sales_q0.9", "sales_actual"]
    assert len(rows) == 4 * 3 * (16 - 2)
    merged = rows.merge(table, on=["date", "shop"], suffixes=("", "_given"))
    assert merged["sales_actual"].equals(merged["sales_given"])
    for step in (64, 70):
        cutoff = table["date"].min() + pd.Timedelta(days=step - 1)
        tested = (
            rows[rows["cutoff"] == cutoff].drop(columns=["cutoff", "sales_actual"]).reset_index(drop=True)
        )
        pd.testing.assert_frame_equal(forecast(task, until(table, step)), tested, rtol=1e-5)


@pytest.mark.parametrize("mix", [False, True])
@pytest.mark.parametrize(("step", "same"), [(64, True), (63, False)])
def test_nothing_that_a_run_keeps_has_seen_the_test_steps(step, same, mix):
    def kept(table):
        task = Table(table, **QUICK | PLANS, mix=mix, quantiles=[0.1, 0.9])
        description = task.calibrated(random_network(task.description), 8).description
        return description.facts, list(description.arrays.values())

    table = planned()
    later = table["date"] >= table["date"].min() + pd.Timedelta(days=step)
    altered = table.assign(sales=table["sales"] - 1e4 * later, price=table["price"] + 9 * later)
    (facts, arrays), (other_facts, others) = kept(table), kept(altered)
    equal = all(np.array_equal(a, b, equal_nan=True) for a, b in zip(arrays, others, strict=True))
    assert (equal and facts == other_facts) == same


def test_training_has_no_target_past_its_steps():
    batch = whole(Table(planned(), **QUICK, mix=False), "train")
    steps = batch.extra["origin"] + torch.arange(3)[:, None]
    assert torch.equal(batch.y.isnan(), steps >= 56)
    assert batch.size == 4 * 55


def test_plans_change_the_forecast_and_must_be_given(caplog):
    table = planned()
    task, known = Table(table, **QUICK | PLANS), until(table, 77)
    waiting = known["sales"].isna()
    changed = known.assign(event=known["event"].mask(waiting & (known["shop"] == "b"), "fair"))
    moved = forecast(task, changed)["sales"] != forecast(task, known)["sales"]
    assert set(forecast(task, known)["shop"][moved]) == {"b"}
    forecast(task, known.assign(event=known["event"].mask(waiting & (known["shop"] == "b"), "strike")))
    assert "'strike', new to the run" in caplog.text
    with pytest.raises(UsageError, match=r"no 'price' for 2021-03-24 to 2021-03-24.*the 3 steps after"):
        forecast(task, until(table, 77, ahead=2))


def test_rows_of_plans_are_no_part_of_the_split():
    assert Table(until(planned(), 70, 10), **QUICK | PLANS).steps == Table(planned(70), **QUICK).steps


def test_a_stored_run_whose_split_counted_those_rows_keeps_it():
    task = Table(until(planned(), 70, 10), **QUICK | PLANS)
    stored = replace(task.preprocessor, splits_blank_end=True, seen=[]).describe()
    assert task.resuming(stored).steps == Table(planned(80), **QUICK).steps != task.steps


def test_an_attribute_that_changes_is_named():
    with pytest.raises(UsageError, match=r"'price' is in task.static_covariates, but changes within a in"):
        Table(planned(), **QUICK, static_covariates="price").read()


def test_a_hierarchy_of_labels_fits_where_its_product_would_not():
    table = sales([f"s{i}" for i in range(200)], 30)
    number = table["shop"].str[1:].astype(int)
    table = table.assign(town=number // 2, county=number // 4, state=number // 8)
    keys = QUICK | {"axes": ["state", "county", "town", "shop"], "anchor": "persistence", "context": 4}
    task = Table(table, **keys, mix=True)
    assert task.description.lattice.shape == (200,)
    found = task.predict_data(task.description, keys, lambda x, present: torch.zeros(1, 200, 3), table)
    last = found.merge(table[-200:], on=keys["axes"])
    assert len(last) == 600 and last["sales_x"].equals(last["sales_y"])


@pytest.mark.parametrize("mix", [False, True])
def test_new_series_get_forecasts_and_leave_the_others_alone(mix, caplog):
    table, more = planned(), planned(shops="abcdef")
    task = Table(table, **QUICK | PLANS, mix=mix, quantiles=[0.1, 0.9])
    short, blank = (until(more, 77).query(f"shop == '{shop}'") for shop in "ef")
    found = forecast(task, pd.concat([until(table, 77), short[-4:], blank[-3:]]))
    assert "new since training: e." in caplog.text and "those of like series: f." in caplog.text
    pd.testing.assert_frame_equal(found[:12], forecast(task, until(table, 77)), rtol=1e-5)
    width = (found["sales_q0.9"] - found["sales_q0.1"]).groupby(found["shop"]).mean()
    assert width["e"] > 1 and width["f"] > 10 * width["a"]


def test_a_product_without_a_past_has_the_size_that_its_attributes_suggest():
    shops, kinds = {"small": 1, "middle": 3, "large": 10}, {"cheap": 50, "dear": 5}
    parts = [
        pd.DataFrame(
            {"day": range(40), "shop": shop, "item": f"{kind}{i}", "kind": kind, "units": size * rate}
        )
        for shop, size in shops.items()
        for kind, rate in kinds.items()
        for i in range(6)
    ]
    task = Table(
        pd.concat(parts),
        time="day",
        axes=["shop", "item"],
        target="units",
        static_covariates="kind",
        smoothing=False,
    )
    launch = pd.DataFrame({"day": 40, "shop": ["large", "small"], "item": "new", "kind": "dear"})
    found = forecast(task, pd.concat([*parts, launch])).query("item == 'new'")
    assert found["units"].tolist() == pytest.approx([50, 5], rel=0.15)


@pytest.mark.slow
def test_a_model_learns_what_a_promotion_does_even_to_a_new_product(tmp_path):
    table = promoted_sales(0, n_products=13, n_days=300)
    keys = {"time": "date", "axes": "product", "target": "units", "horizon": 7, "context": 28, "loss": "mse"}
    task = Table(
        table[table["product"] != "p12"],
        **keys,
        future_covariates="promotion",
        static_covariates="category",
        smoothing=False,
    )
    quick = {"max_steps": 250, "val_check_interval": 250}
    run = tdtrain.train(
        task, trainer=quick, batch_size=32, model={"d_model": 32, "n_layers": 1}, out=tmp_path
    )
    ahead = table["date"] > table["date"].max() - pd.Timedelta(days=7)
    plan = table["promotion"].mask(ahead, table["date"].dt.day % 2)
    found = run.predict(table.assign(units=table["units"].mask(ahead), promotion=plan))
    found = found.merge(table.assign(promotion=plan).drop(columns="units"))
    ratios = found["units"] / (found["usual"] * found["uplift"] ** found["promotion"])
    assert ratios.groupby([found["product"] == "p12", found["promotion"]]).mean().tolist() == pytest.approx(
        [1] * 4, abs=0.12
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_series_that_was_never_negative_stays_so(seed):
    table = sales(steps=80).assign(sales=np.random.default_rng(seed).poisson(0.3, 240).astype(float))
    table.loc[5, "sales"] = -1.0
    task = Table(table, **QUICK, quantiles=[0.1, 0.5, 0.9])
    found = task.predict_data(
        task.description,
        task.given[1],
        lambda x, present: -50 * torch.randn(len(x), 1, 12).abs(),
        table[-60:],
    )
    values = found.set_index("shop").iloc[:, 1:]
    assert (values.loc[["a", "b"]] >= 0).all(axis=None) and (values.loc["c"] < 0).any(axis=None)
    assert (values.iloc[:, 1:].diff(axis=1).iloc[:, 1:] >= 0).all(axis=None)


def test_a_table_without_its_zero_rows_is_the_whole_table():
    table = sales(steps=80).assign(sales=np.random.default_rng(0).poisson(0.6, 240).astype(float))
    table.loc[[0, 239], "sales"], table.loc[100, "sales"] = 1.0, np.nan
    listed = Table(table[table["sales"] != 0], **QUICK, absent_rows="zero", frequency="day")
    np.testing.assert_array_equal(listed.panel.values, Table(table, **QUICK).panel.values)


@pytest.mark.parametrize(
    "dates", [["2021-02-01", "2021-02-15"], [pd.Timestamp("2021-01-31 12:00"), "2021-2-15"]]
)
def test_a_split_by_dates(dates):
    assert [each.start for each in Table(sales(), **QUICK, split=dates).steps.values()] == [0, 28, 42]
    with pytest.raises(UsageError, match="start of validation and then that of the test"):
        Table(sales(), **QUICK, split=dates[::-1]).summary()


def test_shares_leave_room_for_a_long_horizon():
    assert [*map(len, Table(sales(), **COLUMNS, horizon=14).steps.values())] == [32, 14, 14]


def test_series_mix_only_where_validation_shows_a_gain():
    keys = {"time": "date", "axes": ["shop", "product"], "target": "sales"}
    related = shop_sales(0)
    unrelated = pd.concat(
        shop_sales(i).query(f"shop == '{shop}' and product == 'bread'")
        for i, shop in enumerate(related["shop"].unique())
    )
    assert Table(related, **keys).mixes and not Table(unrelated, **keys).mixes


def test_a_step_and_a_test_do_not_grow_with_the_series(caplog):
    tasks = [Table(sales(list(map(str, range(n)))), **QUICK, mix=False, max_forecasts=900) for n in (3, 300)]
    assert len({task.train_batch(Draw(0, 0, 16)).x.shape for task in tasks}) == 1
    assert [task.size("test") for task in tasks] == [30, 900]
    assert "at 3 of its 10 cutoffs" in caplog.text


def test_a_grid_has_plans_attributes_and_a_backtest(tmp_path):
    data = drifting_waves(0).isel(time=slice(60), lat=slice(2), lon=slice(3))
    data = data.assign(tide=np.sin(data["time"].dt.day), depth=data["lat"] * data["lon"])
    keys = {"target": "temperature", "future_covariates": "tide", "static_covariates": "depth", "horizon": 2}
    task = Grid(data, **keys, smoothing=False)
    tested = xr.load_dataset(backtest(task, tmp_path / "backtest.nc"))
    assert dict(tested["temperature"].sizes) == {"cutoff": 11, "lead": 2, "lat": 2, "lon": 3}
    last = tested.isel(cutoff=-1)
    np.testing.assert_array_equal(last["temperature_actual"], data["temperature"][-2:])
    found = forecast(
        task, data.assign(temperature=data["temperature"].where(data["time"] <= last["cutoff"].data))
    )
    np.testing.assert_allclose(found["temperature"], last["temperature"], rtol=1e-6)
    rows = pd.read_csv(backtest(task, tmp_path / "backtest.csv"))
    assert (
        list(rows) == ["time", "lat", "lon", "cutoff", "temperature", "temperature_actual"]
        and len(rows) == 132
    )


@pytest.mark.parametrize(("values", "earlier"), [([91, 1, 2, 3, 4, 5, 6, 70, 80], 16), ([90, 1, 2], 31)])
def test_a_new_series_is_extended_back_by_the_mean_of_its_first_season(values, earlier):
    table = sales(["a", "b"], 80)
    table.loc[table["shop"] == "b", "sales"] = [np.nan] * (80 - len(values)) + values
    windows, _ = Table(table, **QUICK, mix=False).batcher.cut(Picks(np.array([80]), np.array([1])), 80)
    assert windows.filled.ravel().tolist() == [earlier] * (14 - len(values)) + values
    assert windows.begun.sum() == len(values)
