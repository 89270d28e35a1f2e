"""Covariates that training could not teach, categories spelled anew, short panels, and keys left open."""

import numpy as np
import pandas as pd
import pytest
import torch
from forecast_samples import COLUMNS, random_network, sales, whole

from tdtrain.data.draws import Draw
from tdtrain.errors import UsageError
from tdtrain.tasks import Table

KEYS = COLUMNS | {"context": 7, "horizon": 2, "smoothing": False}
TABLE = sales()
IS_AHEAD, IS_LATE = TABLE.index >= 174, TABLE.index >= 150


def forecast(task, table):
    table = table.assign(sales=table["sales"].mask(IS_AHEAD))
    return task.predict_data(task.description, task.given[1], random_network(task.description), table)[
        "sales"
    ]


@pytest.mark.parametrize("mix", [False, True])
@pytest.mark.parametrize("kind", ["covariates", "future_covariates", "static_covariates"])
@pytest.mark.parametrize(("usual", "other"), [(0.0, 5e4), ("calm", "fair")])
def test_a_covariate_that_never_varied_moves_no_forecast(caplog, mix, kind, usual, other):
    changed = TABLE.assign(extra=np.where(IS_LATE | (kind == "static_covariates"), other, usual))
    task = Table(TABLE.assign(extra=usual), **KEYS, mix=mix, **{kind: "extra"})
    assert forecast(task, changed).equals(forecast(task, TABLE.assign(extra=usual)))
    assert "'extra' never varies in training" in caplog.text


@pytest.mark.parametrize("kind", ["covariates", "future_covariates"])
def test_nor_does_one_that_varies_only_between_series_or_after_training(kind):
    table = TABLE.assign(extra=TABLE["shop"].map(ord) + 9.0 * IS_LATE)
    task = Table(table, **KEYS, **{kind: "extra"})
    assert forecast(task, table).equals(forecast(task, table.assign(extra=table.index)))


def test_a_category_that_comes_only_after_training_is_unknown():
    events = np.where(TABLE.index % 4, "fair", "match")
    task = Table(
        TABLE.assign(event=np.where(TABLE.index == 160, "strike", events)), **KEYS, future_covariates="event"
    )
    strike, new, fair = (
        forecast(task, TABLE.assign(event=np.where(TABLE.index == 175, event, events)))
        for event in ("strike", "flood", "fair")
    )
    assert strike.equals(new) and not strike.equals(fair)


@pytest.mark.parametrize("kind", ["covariates", "future_covariates", "static_covariates"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([1, 2, 3], ["1.0", "2.0", "3.0"]),
        (["1.0", "2.5", "03"], [1, 2.5, 3]),
        (["Sun", "rain", "fog"], ["SUN", "Rain", "fog"]),
    ],
)
def test_a_category_is_known_however_it_comes_back(caplog, kind, before, after):
    places = TABLE.index % 3 if kind == "static_covariates" else np.random.default_rng(0).integers(0, 3, 180)
    table = TABLE.assign(sky=pd.Categorical(np.array(before)[places]))
    task = Table(table, **KEYS, **{kind: "sky"})
    assert forecast(task, table.assign(sky=np.array(after)[places])).equals(forecast(task, table))
    assert "new to the run" not in caplog.text


@pytest.mark.parametrize("mix", [False, True])
@pytest.mark.parametrize(("steps", "horizon"), [(39, 12), (36, 12), (26, 12), (20, 8), (9, 3)])
def test_a_short_panel_trains_on_horizons_that_its_splits_cut_short(steps, horizon, mix):
    task = Table(
        sales(steps=steps, frequency="MS"),
        **COLUMNS,
        horizon=horizon,
        mix=mix,
        quantiles=[0.1, 0.9],
        smoothing=False,
    )
    for split, own in task.steps.items():
        batch = whole(task, split)
        scored = (batch.extra["origin"] + torch.arange(horizon)[:, None])[~batch.y.isnan()]
        assert len(scored) and own.start <= scored.min() and scored.max() == own.stop - 1
    assert not batch.y.isnan().any()
    network = random_network(task.description)
    assert task.calibrated(network, 8).objective.predict(network(batch.x, None), batch).isfinite().all()


@pytest.mark.parametrize("steps", [10, 16])
def test_a_panel_that_is_too_short_names_only_keys_that_were_given(steps):
    with pytest.raises(UsageError, match=r"Lower task\.horizon=12, or"):
        Table(sales(steps=steps), **COLUMNS, horizon=12).summary()


def test_an_open_context_suits_the_time_tokens():
    assert Table(TABLE, **COLUMNS, time_tokens=5, smoothing=False).spec.context % 5 == 0


def test_the_choices_given_as_keys_make_the_same_task():
    task = Table(TABLE, **COLUMNS, context="auto", smoothing=False)
    chosen = task.choices()
    assert {
        "context",
        "season",
        "bounds",
        "anchor",
        "mix",
        "recency",
        "metric",
        "absent_rows",
    } <= chosen.keys()
    same = Table(TABLE, **COLUMNS | chosen, smoothing=False)
    torch.testing.assert_close(*(own.train_batch(Draw(0, 0, 8)) for own in (task, same)), equal_nan=True)
    assert not same.choices()


def test_series_that_see_each_other_obey_recency_and_max_forecasts():
    usual, task = (
        Table(TABLE, **KEYS, mix=True, **keys) for keys in ({}, {"recency": 9, "max_forecasts": 12})
    )
    assert (usual.size("test"), task.size("test")) == (11, 4)
    before, after = (own.train_batch(Draw(0, 0, 64)).extra["origin"].double().mean() for own in (usual, task))
    assert after > before + 8
