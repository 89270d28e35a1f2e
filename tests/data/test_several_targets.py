"""Scores of several targets, in one unit and in different ones."""

import numpy as np
import pytest
import torch

from tdtrain.data import Batch, Regression, Scaling

RNG = np.random.default_rng(0)
Y = RNG.normal(size=(30, 7, 2))
Y[0, :3, 1] = np.nan
GUESS = np.nan_to_num(Y) * [1, 0] + 0.1 * RNG.normal(size=Y.shape)  # the second target is not learned


def scores(units, **keys):
    y, guess = (torch.tensor(values * units + 5 * np.array(units)) for values in (Y, GUESS))
    objective = Regression(Scaling.fit([y.numpy()]), relative=True, **keys)
    tallies = objective.tally(guess, Batch(y, y))
    counts = {name: int(tallies[name].n.sum()) for name in objective.names}
    means = {name: float(tallies[name].total.sum()) / counts[name] for name in objective.names}
    return objective.metric, objective.summarise(means, counts)


def test_each_target_has_its_own_scores_in_its_own_unit():
    _, found = scores([1000, 1])
    for target, unit in enumerate([1000, 1]):
        error = unit * (GUESS - Y)[..., target]
        expected = (
            np.nanmean(error**2),
            np.nanmean(np.abs(error)),
            1 - np.nanmean(error**2) / np.nanvar(unit * Y[..., target]),
        )
        assert [found[f"{kind}_{target}"] for kind in ("mse", "mae", "r2")] == pytest.approx(expected)


def test_no_pooled_score_depends_on_the_units():
    (metric, first), (_, second) = scores([1000, 1]), scores([0.01, 30])
    pooled = [name for name in first if not name[-1].isdigit() or name in ("r2", "rel_l2")]
    assert metric == "z_mse" and pooled == ["z_mse", "z_mae", "rel_l2", "r2"]
    assert [first[name] for name in pooled] == pytest.approx([second[name] for name in pooled])
    assert first["r2"] == pytest.approx(0.5, abs=0.05) and scores([1000, 1], same_units=True)[1]["r2"] > 0.98


def test_targets_in_one_unit_are_pooled_as_they_are():
    metric, found = scores([3, 3])
    assert (metric, found["mse"]) == ("mse", pytest.approx(9 * np.nanmean((GUESS - Y) ** 2)))
