"""Forecasts and their bands keep to the bounds that the data sits at, or that the user gives."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tdtrain.errors import UsageError
from tdtrain.tasks import Table

KEYS = {"time": "t", "context": 6, "horizon": 3, "smoothing": False, "anchor": "persistence"}
STEPS = np.arange(200)


def table_of(*series):
    parts = [pd.DataFrame({"t": range(len(y)), "id": i, "y": y}) for i, y in enumerate(series)]
    return pd.concat(parts, ignore_index=True)


def task_of(table, **keys):
    return Table(table, **KEYS | keys, axes="id", target="y")


def pushed(task, data, push, **changes):
    """The forecasts of a model whose every output is `push`, as `(series, horizon, 1 + quantiles)`."""

    def model(x, present):
        return torch.full((*x.shape[:-1], task.description.d_output), float(push))

    found = task.predict_data(task.description, task.given[1] | changes, model, data)
    return found.drop(columns=["t", "id"]).to_numpy().reshape(data["id"].nunique(), 3, -1)


def waves(seed):
    return 2 * np.sin(STEPS / 3) + np.random.default_rng(seed).normal(0, 0.3, 200)


@given(st.floats(-50, 50), st.floats(0.01, 100), st.booleans())
@settings(max_examples=4, derandomize=True, deadline=None)
def test_each_series_keeps_to_the_values_at_which_it_stands(low, width, mix):
    table = table_of(*(low + width * size * waves(size).clip(0, 1) for size in (1, 3)))
    task = task_of(table, mix=mix, quantiles=[0.1, 0.9])
    assert pushed(task, table, 99).max((1, 2)) == pytest.approx([low + width, low + 3 * width])
    assert pushed(task, table, -99).min((1, 2)) == pytest.approx([low, low])


def test_a_bound_that_values_only_approach_holds_for_every_series():
    shares = [1 / (1 + np.exp(-3 * waves(seed))) for seed in range(3)]
    table = table_of(*shares, shares[0] / 2)
    task = task_of(table)
    assert 0.99 < task.choices()["bounds"][1] < 1
    assert (pushed(task, pd.concat([table, table[:200].assign(id=9)]), 99) < 1).all()


@pytest.mark.parametrize(
    "values", [np.log1p(STEPS), 1.0 * STEPS, waves(0).cumsum(), np.random.default_rng(0).poisson(4, 200)]
)
def test_trends_walks_and_counts_have_no_ceiling(values):
    assert task_of(table_of(values)).choices()["bounds"][1] is None


def test_a_bound_goes_once_the_series_has_passed_it():
    values = waves(0).clip(-1, 1)
    task = task_of(table_of(values))
    assert pushed(task, table_of([*values, 1.5, 0.5]), 99).min() > 2


def test_a_falling_balance_stops_at_0_with_a_note_unless_bounds_say_otherwise(caplog):
    table = table_of(200.5 - STEPS + waves(0) / 10)
    task = task_of(table, anchor="local")
    assert pushed(task, table, 0).min() == 0
    assert "never touched it: 0. If they can go below 0, set task.bounds=[null,null]" in caplog.text
    caplog.clear()
    assert pushed(task, table, 0, bounds=[None, None]).ravel() == pytest.approx([0.5, -0.5, -1.5], abs=0.5)
    assert pushed(task, table, 0, bounds=[-1, None]).min() == -1
    assert pushed(task, table, 0, bounds=[0, None]).min() == 0
    pushed(task, table_of(waves(0).clip(0)), -99)
    assert "never touched" not in caplog.text


def test_given_bounds_hold_whatever_the_data_does():
    table = table_of(waves(0))
    assert pushed(task_of(table, bounds=[None, 1], quantiles=[0.9]), table, 99).max() == 1


@pytest.mark.parametrize("bounds", [[1, 0], [0], [0, 1, 2], [0, float("nan")], "none"])
def test_bad_bounds_are_named(bounds):
    with pytest.raises(UsageError, match=r"task\.bounds"):
        Table(bounds=bounds)
