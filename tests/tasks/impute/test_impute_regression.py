"""The estimate of a long gap from the other series."""

import numpy as np
import pandas as pd
import pytest

from tdtrain.errors import UsageError
from tdtrain.tasks import Impute
from tdtrain.tasks.impute.estimates import interpolate, regression


def test_it_follows_a_drifting_relation_and_ignores_a_series_that_fails_too():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 4000))
    wanted = np.linspace(-1, 2, 4000) * first - second
    values = np.column_stack([wanted, wanted, first, second])
    values[3500:3560, :2] = values[400:460, :2] = np.nan
    gap = np.isnan(values[:, 0])
    found = regression(values, interpolate(values))[gap, 0]
    constant = values[gap, 2:] @ np.linalg.lstsq(values[~gap, 2:], wanted[~gap])[0]
    assert np.abs(found - wanted[gap]).mean() < 0.25 * np.abs(constant - wanted[gap]).mean()


def test_a_lone_series_has_none():
    frame = pd.DataFrame({"t": range(300), "a": np.sin(np.arange(300)), "b": np.cos(np.arange(300))})
    assert "regression" in Impute(frame, time="t").baselines()
    assert "regression" not in Impute(frame[["t", "a"]], time="t").baselines()
    with pytest.raises(UsageError, match="needs a table of 2"):
        Impute(frame[["t", "a"]], time="t", anchor="regression").baselines()
