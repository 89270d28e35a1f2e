"""A series' usual season, as an input beside a short context."""

import numpy as np
import pandas as pd
import pytest
import torch
from forecast_samples import COLUMNS, random_network, sales, whole
from hypothesis import given, settings
from hypothesis import strategies as st

from tdtrain.tasks import Table
from tdtrain.tasks.forecast.profiles import MEMORY, Profiles, fit_profile
from tdtrain.tasks.forecast.windows import Picks

SHORT = COLUMNS | {"context": 7, "horizon": 2, "smoothing": False, "mix": False, "split": [60, 10, 20]}


def usual(values, step, season):
    """From the steps before `step`, one by one."""
    above = [
        values[t] - np.nanmean(earlier)
        for t in range(step - season, -1, -season)
        if t < len(values)
        and not np.isnan(values[t])
        and np.isfinite(earlier := values[max(t - season, 0) : t]).sum() > season / 2
    ]
    weights = MEMORY ** np.arange(len(above))
    return weights @ above / (weights.sum() + 1)


@given(st.integers(2, 9), st.integers(15, 60), st.integers(0, 6), st.integers(0, 99))
@settings(max_examples=15, derandomize=True, deadline=None)
def test_a_profile_is_the_weighted_mean_of_the_earlier_training_steps_in_its_phase(season, stop, late, seed):
    table = sales(steps=97, seed=seed)[3 * late :].reset_index(drop=True)
    table.loc[table[3:-3].sample(frac=0.15, random_state=seed).index, "sales"] = np.nan
    task = Table(table, **SHORT | {"horizon": season, "season": season})
    profiles = Profiles(fit_profile(task.panel, stop, season), task.panel, task.spec, stop)
    values, origins = table[table["shop"] == "b"]["sales"].to_numpy()[:stop], np.arange(1, 80)
    expected = [[usual(values, origin + lead, season) for lead in range(season)] for origin in origins]
    found = profiles.at(Picks(origins, np.ones_like(origins)))[:, 0, 0]
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_a_training_window_is_shown_nothing_of_its_own_targets():
    table = sales(steps=90)
    raised = table.copy()
    raised.loc[3 * 40, "sales"] += 100
    origins = np.arange(30, 58)
    picks = Picks(origins, np.zeros_like(origins))
    shown = [Table(each, **SHORT).batcher._profiles.at(picks) for each in (table, raised)]
    assert origins[(shown[0] != shown[1]).any((1, 2, 3))][0] == 41


@pytest.mark.parametrize("start", [0, 73, 75])
def test_predict_needs_only_the_context_wherever_its_file_starts(start):
    table = sales(steps=90)
    task = Table(table, **SHORT)
    assert task.preprocessor.inputs.profile
    network, batch = random_network(task.description), whole(task, "test")
    at_cutoff = batch.extra["origin"].flatten() == 82
    tested = task.objective.predict(network(batch.x, None), batch)[at_cutoff].reshape(3, 2)
    recent = table[3 * start : 3 * 82]
    forecast = task.predict_data(task.description, task.given[1], network, recent)
    torch.testing.assert_close(
        torch.tensor(forecast.pivot(index="shop", columns="date", values="sales").to_numpy()), tested
    )


def test_a_new_series_has_no_profile_and_leaves_the_others_theirs():
    table = sales(steps=90)
    task = Table(table, **SHORT)
    network = random_network(task.description)
    alone, beside = (
        task.predict_data(task.description, task.given[1], network, each)
        for each in (table, pd.concat([sales(["aa"], 90), table]))
    )
    assert np.isfinite(beside["sales"]).all()
    pd.testing.assert_frame_equal(beside[beside["shop"] != "aa"].reset_index(drop=True), alone, rtol=1e-5)
