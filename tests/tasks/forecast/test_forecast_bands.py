"""How validation shapes a band, and how a band follows its series afterwards."""

import numpy as np
import pandas as pd
import pytest
import torch
from forecast_samples import COLUMNS, sales

from tdtrain.data import Batch
from tdtrain.tasks import Table
from tdtrain.tasks.forecast.calibration import fit_band, tempered

LEVELS = (0.1, 0.9)


def test_a_short_validation_moves_the_band_less_but_still_mends_a_bad_one():
    stretch = np.array([[-0.25, 0.25], [0.05, -0.05], [-5.0, 5.0]])
    found = tempered(stretch, 2, LEVELS)
    np.testing.assert_allclose(found, [[-0.15, 0.15], [0, 0], [-4.85, 4.85]], atol=1e-12)
    np.testing.assert_allclose(tempered(stretch, 1e6, LEVELS), stretch, rtol=1e-5)
    assert tempered(np.zeros((1, 1)), 1, [0.5]) == 0


@pytest.mark.parametrize(("telling", "weight"), [(True, 0.5), (False, 0)])
def test_a_band_follows_volatility_unless_validation_shows_harm(telling, weight):
    torch.manual_seed(0)
    volatility = torch.randn(4000, 1, 1, 1).double().exp()
    y = torch.randn(4000, 1, 2, 1).double() * (volatility if telling else 1)
    forecast = torch.tensor([0, -1.28, 1.28]).double().expand(4000, 1, 2, 3)
    batch = Batch(forecast, y, None, {"scale": torch.ones_like(volatility), "volatility": volatility})
    scaling, _ = fit_band(forecast, batch, LEVELS)
    assert scaling.weight == weight


def test_volatility_is_the_mean_of_the_latest_seasonal_changes():
    table = sales(["a"], 100)
    table.loc[table.index % 9 == 0, "sales"] = np.nan
    task = Table(table, **COLUMNS, context=28, quantiles=LEVELS, smoothing=False)
    extra = task.batch("test", torch.tensor([0])).extra
    past = table["sales"][: int(extra["origin"])]
    changes = (past - past.ffill().shift(7)).abs()[-10:].dropna()
    assert float(extra["volatility"]) == pytest.approx(np.mean([*changes, float(extra["scale"])]))


@pytest.mark.parametrize("weights", [(0.5,), (0.0,)])
def test_a_band_widens_soon_after_a_storm_begins(monkeypatch, weights):
    monkeypatch.setattr("tdtrain.tasks.forecast.calibration.VOLATILITY_WEIGHTS", weights)
    table = sales([f"s{i}" for i in range(20)], 200)
    task = Table(table, **COLUMNS, context=70, quantiles=LEVELS, smoothing=False, mix=False)

    def untrained(x, present):
        return torch.zeros(len(x), 1, 3)

    task = task.calibrated(untrained, 64)

    def width(data):
        found = task.predict_data(task.description, task.given[1], untrained, data)
        return (found["sales_q0.9"] - found["sales_q0.1"]).mean()

    lately = table["date"] > table["date"].max() - pd.Timedelta(days=10)
    stormy = table.assign(sales=table["sales"] + lately * np.random.default_rng(0).normal(0, 10, len(table)))
    assert (width(stormy) / width(table) > 2.2) == bool(weights[0]), width(stormy) / width(table)
