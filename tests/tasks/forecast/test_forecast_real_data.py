"""Baselines on public data equal figures that were computed without tdtrain."""

from pathlib import Path

import pytest
from forecast_samples import baseline_scores

from tdtrain.tasks.forecast.grid import Grid
from tdtrain.tasks.forecast.table import Table

DATA = Path(__file__).parents[4] / "shared" / "data"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not DATA.is_dir(), reason="needs ../shared/data")]


def test_retail():
    path = str(DATA / "panels/aus_retail.csv.gz")
    task = Table(path=path, time="Month", axes=["State", "Industry"], target="Turnover", context=24, mix=True)
    found = baseline_scores(task, "persistence")
    assert (round(found["mae"], 3), found["count"], task.description.lattice.n_valid) == (25.523, 13_218, 152)


def test_tourism_with_nested_keys():
    path = str(DATA / "panels/tourism.csv.gz")
    task = Table(
        path=path,
        time="Quarter",
        axes=["State", "Region", "Purpose"],
        target="Trips",
        context=8,
        smoothing=False,
    )
    found = [baseline_scores(task, name) for name in ("persistence", "seasonal", "linear")]
    assert [each["mae"] for each in found] == pytest.approx([23.112, 16.72, 19.31], abs=0.005)
    assert found[0]["count"] == 4_864


def test_ostia():
    task = Grid(path=str(DATA / "grids/ostia_monthly.nc"), context=12, smoothing=False)
    found = [baseline_scores(task, name)["z_mse"] for name in ("persistence", "seasonal", "linear")]
    assert found == pytest.approx([0.639, 2.01, 0.482], abs=0.005)
