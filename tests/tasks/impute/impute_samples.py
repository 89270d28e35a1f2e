"""Small panels with gaps, and fills of them without training."""

import numpy as np
import pandas as pd
import torch

LONG = {"time": "day", "axes": "site", "target": "level"}


def levels(steps=120, seed=0):
    """A column for each site. They share a walk, and have runs of gaps."""
    rng = np.random.default_rng(seed)
    values = 50 + rng.normal(size=(steps, 1)).cumsum(0) + rng.normal(0, 0.2, (steps, 4)) + np.arange(4)
    gaps = (rng.random((steps // 3, 4)) < 0.2).repeat(3, 0)
    gaps[[0, -1]] = False
    days = pd.date_range("2021-01-04", periods=steps, name="day")
    return pd.DataFrame(np.where(gaps, np.nan, values.round(2)), days, pd.Index(list("abcd"), name="site"))


def long_form(wide):
    return wide.reset_index().melt("day", value_name="level").sort_values(["day", "site"], ignore_index=True)


def untrained(task):
    trained = task.description
    keys = {key: each for key, each in task.given[1].items() if key != "path"}
    return trained, keys, lambda x, present: torch.zeros(*x.shape[:-1], trained.d_output)


def filled(task, data=None):
    return task.predict_data(*untrained(task), task.path if data is None else data)


def filled_file(task, name):
    target = task.path.with_name(name)
    task.predict_file(*untrained(task), task.path, target)
    return target
