import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def frame():
    months = pd.date_range("2010-01-01", periods=144, freq="MS")
    table = pd.MultiIndex.from_product([months, ["north", "south"]], names=["month", "store"]).to_frame(
        index=False
    )
    return table.assign(
        units=100 + 10 * np.sin(np.arange(288) / 4) + np.random.default_rng(0).normal(size=288)
    )


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
