"""What a forecast says when its data is not what it seems, and the limits on its size."""

import tracemalloc

import numpy as np
import pytest
import xarray as xr
from forecast_samples import COLUMNS, baseline_scores, random_network, sales, whole

from tdtrain.errors import UsageError
from tdtrain.tasks import Grid, Table

LEVELS = [0.1, 0.25, 0.75, 0.9]
PRICED = sales().assign(price=lambda rows: rows["sales"] % 3)


def later(task, data, **changes):
    return Table.for_evaluation(task.description, **task.given[1] | changes, path=data)


@pytest.mark.parametrize("noisy", [[0.3, 0.1 + 0.2], [0.0, 1e-17], np.array([0.3, 0.30000004], "f4")])
def test_a_series_that_varies_by_rounding_is_constant(noisy):
    def scores(values):
        table = sales()
        table.loc[table["shop"] == "b", "sales"] = np.resize(np.array(values, float), 60)
        table.loc[178, "sales"] = 1.0  # it moves at last, in the test steps
        found = baseline_scores(Table(table, **COLUMNS), "persistence")
        return [found["z_mae"], found["mase"]]

    assert scores(noisy) == pytest.approx(scores([0.25]))


@pytest.mark.parametrize(
    ("blank", "said"),
    [(slice(None), "'price' is blank in the data frame"), (slice(178, 178), r"blank in the latest steps")],
)
def test_a_blank_covariate_is_noted(caplog, blank, said):
    task, table = Table(PRICED, **COLUMNS, covariates="price"), PRICED.copy()
    later(task, table).forecast_data(random_network(task.description))
    assert not caplog.text
    table.loc[blank, "price"] = np.nan
    later(task, table).forecast_data(random_network(task.description))
    later(task, table).size("test")
    assert caplog.text.count(said) == 2


def test_values_of_another_size_are_noted(caplog):
    task = Table(sales(), **COLUMNS)
    later(task, sales().assign(sales=lambda rows: 1000 * rows["sales"])).size("test")
    assert "times its size in training" in caplog.text


def test_steps_that_a_counted_split_leaves_out_are_noted(caplog):
    task = Table(sales(), **COLUMNS, split=[40, 10, 10], mix=True)
    assert task.size("test") == 10
    assert not caplog.text
    assert later(task, sales(steps=67)).size("test") == 10
    assert "newest 7 of the data frame are left out: 2021-03-05 to 2021-03-11" in caplog.text


@pytest.mark.parametrize(
    "change",
    [{"frequency": "week"}, {"calendar_features": False}, {"recency": 5}, {"refit": True}, {"loss": "mse"}],
)
def test_a_key_that_a_finished_run_cannot_obey_is_refused(change):
    with pytest.raises(UsageError, match=f"trained with task.{next(iter(change))}"):
        later(Table(sales(), **COLUMNS), sales(), **change)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_a_long_context_needs_no_square_matrix():
    task = Table(sales(["a"], 30_400, "h"), **COLUMNS, context=30_000, split=[30_200, 100, 100])
    assert peak_bytes(lambda: whole(task, "val")) < 2**29
    assert baseline_scores(task, "linear")["mae"] < baseline_scores(task, "mean")["mae"]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Table(sales(["a"], 100), **COLUMNS, frequency="500ms"), "100 times among 17,107,201 steps"),
        (Table(sales(), **COLUMNS, context=10**12), r"Lower task\.context"),
        (Table(sales(), **COLUMNS, horizon=10**12), r"task\.horizon"),
        (
            Table(
                sales(steps=900),
                **COLUMNS,
                context=600,
                horizon=99,
                quantiles=LEVELS,
                mix=True,
                max_values=3000,
            ),
            "One window of 3 cells",
        ),
        (Grid(xr.DataArray(np.broadcast_to(1.0, (50, 10**5, 10**5)), dims=["time", "y", "x"])), "max_values"),
        (Grid(xr.DataArray(np.broadcast_to(1.0, (10**10, 2)), dims=["time", "x"])), "limit for a grid"),
    ],
)
def test_limits_are_checked_before_allocating(task, message):
    def refuse():
        with pytest.raises(UsageError, match=message):
            task.summary()

    assert peak_bytes(refuse) < 2**25


@pytest.mark.parametrize("write", ["csv", "parquet"])
def test_a_file_with_too_many_values_is_refused_as_it_is_read(tmp_path, write):
    getattr(sales(), f"to_{write}")(tmp_path / f"a.{write}")
    with pytest.raises(UsageError, match=r"180 values or more.*task\.max_values=100"):
        Table(tmp_path / f"a.{write}", **COLUMNS, max_values=100).read()
