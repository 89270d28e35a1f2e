"""The benchmark suite scores what it says, and tunes without the test."""

from dataclasses import replace
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from commands import ROOT

xr = pytest.importorskip("xarray")


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/suite")
    return import_module


def test_a_third_is_set_aside(suite):
    sets = suite("data_sets")
    assert len(sets.ALL) == 3 * len(sets.SET_ASIDE) == len(sets.TUNING) + len(sets.SET_ASIDE) >= 20


def test_a_rival_is_tuned_without_the_test_and_a_stencil_follows_a_drift(suite):
    first = np.random.default_rng(0).normal(size=(6, 80))
    frames = np.stack([first[:, step : step + 30] for step in range(40)])
    fields = xr.Dataset({"u": (("time", "y", "x"), frames)})
    problem = suite("forecasts").GridForecasts(fields, 1, 1, np.arange(32, 40), "MAE", {})
    spoilt = replace(problem, data=fields.where(fields["time"] < 32, 1e6))
    errors = [
        suite("forecast_rivals").stencil_ridge(own, frames=1, seasonal=False, penalty=1e-5)
        for own in (problem, problem.without_test(), spoilt.without_test())
    ]
    assert errors[0] < 0.3 * np.abs(np.diff(frames, axis=0)).mean() and errors[1] == errors[2]


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_a_forecast_is_scored_against_the_steps_that_follow_each_origin(suite):
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(90, 3)).cumsum(0), columns=["c", "a", "b"])
    problem = suite("forecasts").Forecasts(
        wide.rename_axis(columns="item"), 2, 1, np.array([80, 85]), "MAE", {}
    )
    untrained = {"task": {"anchor": "persistence", "fallback": False, "bounds": [None, None]}}
    outcome = problem.outcome(untrained | {"optim": {"lr": 1e-12}, "trainer": {"max_steps": 1}})
    expected = np.mean([np.abs(wide[at : at + 2] - wide.loc[at - 1]) for at in (80, 85)])
    assert outcome["error"] == pytest.approx(expected)
