"""What a grid of the globe gets: periodic longitude, weights by area, climatology and a map."""

import numpy as np
import pandas as pd
import pytest
import torch
from forecast_samples import whole
from hypothesis import given, settings
from hypothesis import strategies as st

import tdtrain
from tdtrain.errors import UsageError
from tdtrain.tasks import Grid

xr = pytest.importorskip("xarray")
KEYS = {"context": 4, "horizon": 2, "smoothing": False, "split": [36, 6, 12]}


def globe(longitudes=(0, 90, 180, 270), frequency="MS", steps=54, seed=0):
    rng = np.random.default_rng(seed)
    coords = {"time": pd.date_range("2001", periods=steps, freq=frequency), "lat": [-80, 0, 50.0]}
    values = rng.normal(size=(steps, 3, len(longitudes))) * np.array([[5], [1], [2]])
    values += 3 * np.sin(np.arange(steps) * np.pi / 6)[:, None, None]
    return xr.DataArray(values, coords | {"lon": list(longitudes)}, name="t")


@pytest.mark.parametrize(
    ("longitudes", "wraps"),
    [
        ((0, 90, 180, 270), True),
        ((-135, -45, 45, 135), True),
        ((180, 270, 0, 90), True),
        ((270, 180, 90, 0), True),
        ((0, 60, 120, 180), False),
        ((0, 120, 240, 360), False),
    ],
)
def test_longitude_wraps_only_if_it_goes_round_the_globe(longitudes, wraps):
    task = Grid(globe(longitudes), **KEYS)
    assert task.description.lattice.wraps == (False, wraps)
    assert task.choices()["periodic"] == ["lon"] * wraps


def test_periodic_axes_may_be_named_or_turned_off():
    assert Grid(globe(), **KEYS, periodic=[]).description.lattice.wraps == (False, False)
    assert Grid(globe(), **KEYS, periodic="Lat").description.lattice.wraps == (True, False)
    for keys, message in (
        ({"periodic": ["level"]}, "no axis 'level'"),
        ({"periodic": "lon", "mix": False}, "alone"),
    ):
        with pytest.raises(UsageError, match=message):
            _ = Grid(globe(), **KEYS, **keys).description


@given(st.integers(0, 99), st.sampled_from([("MS", 12, 36), ("6h", 4, 60)]), st.booleans())
@settings(max_examples=6, derandomize=True, deadline=None)
def test_climatology_and_anomaly_persistence_are_those_of_xarray(seed, calendar, mix):
    frequency, season, stop = calendar
    field = globe(frequency=frequency, steps=stop + 18, seed=seed)
    field[stop + 8, 0, 0] = np.nan
    task = Grid(field, **KEYS | {"split": [stop, 6, 12]}, mix=mix, bounds=[None, None])
    phase = "time.month" if season == 12 else "time.hour"
    anomaly = field.groupby(phase) - field[:stop].groupby(phase).mean()
    usual = (
        field.fillna(0) - (field.fillna(0).groupby(phase) - field[:stop].groupby(phase).mean())
    ).to_numpy()
    latest = pd.DataFrame(anomaly.to_numpy().reshape(len(field), -1)).ffill().to_numpy()
    extra = {name: own.numpy()[..., 0] for name, own in whole(task, "test").extra.items()}
    origin, series = extra["origin"], extra["series"]
    expected = usual.reshape(len(field), -1)[origin + np.arange(2), series]
    np.testing.assert_allclose(extra["climatology"], expected, atol=1e-9)
    np.testing.assert_allclose(extra["anomaly_persistence"], expected + latest[origin - 1, series], atol=1e-9)


def test_scores_and_loss_are_weighted_by_area_and_the_forecast_is_drawn(tmp_path):
    field = globe()
    field[45:, 1, :2] = np.nan
    task = Grid(field, **KEYS, weights="latitude")
    run = tdtrain.train(
        task, model={"d_model": 8, "n_layers": 1}, trainer={"max_steps": 2}, out=tmp_path / "run"
    )
    run.evaluate(output=tmp_path / "backtest.nc")
    tested = xr.load_dataset(tmp_path / "backtest.nc")
    errors, area = abs(tested["t"] - tested["t_actual"]), np.cos(np.deg2rad(tested["lat"]))
    assert run.result["test"]["mae"] == pytest.approx(float(errors.weighted(area).mean()))
    assert run.result["test"]["count"] == errors.count()
    by_lead = pd.read_csv(run.path / "tables/errors_by_horizon.csv")["mae_model"]
    np.testing.assert_allclose(by_lead, errors.weighted(area).mean(["cutoff", "lat", "lon"]))
    assert run.evaluate(weights=None)["test"]["mae"] == pytest.approx(float(errors.mean()))
    assert run.evaluate(field.isel(lat=[2, 0, 1]))["test"]["mae"] == pytest.approx(run.result["test"]["mae"])
    assert (run.path / "figures/forecast_map.png").exists()
    with pytest.raises(UsageError, match=r"task\.periodic"):
        run.evaluate(periodic=[])

    batch = task.batch("train", torch.arange(1))
    output = torch.zeros(1, 3, 4, 2, requires_grad=True)
    task.objective.loss(output, batch).total.sum().backward()
    pulls = output.grad[0].abs().flatten(0, 1)[:, 0] * (batch.extra["std"] / batch.extra["scale"]).ravel()
    np.testing.assert_allclose(pulls, (area / area.mean()).to_numpy().repeat(4), rtol=1e-5)


def test_weights_need_a_latitude():
    with pytest.raises(UsageError, match="one coordinate of latitudes"):
        _ = Grid(globe().rename(lat="y"), **KEYS, weights="latitude").objective


def test_the_model_corrects_anomaly_persistence_where_anomalies_last(tmp_path):
    rng, field = np.random.default_rng(0), globe(steps=120)
    cycles = np.tile(5 * rng.normal(size=(12, 3, 4)), (10, 1, 1))  # each cell has its own
    field = field.copy(data=cycles + 0.1 * rng.normal(size=field.shape).cumsum(0))
    task = Grid(field, **KEYS | {"split": [96, 12, 12]}, fallback=False, refit=True)
    assert task.choices()["anchor"] == "anomaly_persistence"
    run = tdtrain.train(task, optim={"lr": 1e-12}, trainer={"max_steps": 1}, out=tmp_path)
    usual = field.groupby("time.month").mean().to_numpy()
    np.testing.assert_allclose(run.predict(field), usual[:2] + field[-1].to_numpy() - usual[-1], atol=1e-5)
    with pytest.raises(UsageError, match="is for task=grid"):
        _ = tdtrain.tasks.Table(anchor="anomaly_persistence").description
