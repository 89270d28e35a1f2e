"""A task's slabs are the bits of its whole samples, and no more than they hold is read."""

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lone_slab import Alone
from patchy import patchy_grid
from torch.nn import functional as F

from tdtrain.data import Regression, Scaling
from tdtrain.data.draws import Draw
from tdtrain.data.share import WHOLE
from tdtrain.tasks import Arrays, Grid, Trajectories
from tdtrain.tasks.panels.grids import netcdf
from tdtrain.tasks.samples.simple_models import Examples, _averaged_down
from tdtrain.tasks.values import ValueRules

DRAW = Draw(0, 3, 5)
RNG = np.random.default_rng(0)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def bytes_read(monkeypatch):
    """Stored values all pass through one of these two."""
    counts, numbers, without_codes = [], ValueRules.numbers, netcdf.without_codes

    def counted(values):
        counts.append(values.nbytes)
        return values

    monkeypatch.setattr(
        ValueRules, "numbers", lambda self, values, *rest: numbers(self, counted(values), *rest)
    )
    monkeypatch.setattr(netcdf, "without_codes", lambda values, *rest: without_codes(counted(values), *rest))
    return counts


def array_files(folder):
    x = RNG.normal(size=(12, 2, 3, 24)).astype("f")
    for name, values in {"x": x, "y": x.cumsum(-1), "present": x[:, 0] > -1}.items():
        np.save(folder / f"{name}.npy", values)
    return Arrays(folder, channels_first=True)


def pdebench_file(folder):
    with h5py.File(folder / "flow.h5", "w") as file:
        for name in ("density", "pressure"):
            file[name] = RNG.normal(size=(4, 6, 5, 24)).astype("f")
        for name, length in {"t": 6, "x": 5, "y": 24}.items():
            file[f"{name}-coordinate"] = np.arange(length, dtype="f")
    return Trajectories(folder / "flow.h5", context=2, rollout=2, split=[2, 1, 1], periodic=[])


def grid_file(folder, **keys):
    patchy_grid((3, 24)).to_netcdf(folder / "grid.nc")
    return Grid(folder / "grid.nc", **{"target": "u", "context": 4, "smoothing": False} | keys)


@pytest.mark.parametrize("build", [array_files, pdebench_file, grid_file])
def test_a_process_reads_no_more_than_its_share(build, bytes_read, tmp_path, monkeypatch):
    monkeypatch.setattr("tdtrain.tasks.panels.grids.task.HELD_VALUES", 0)
    task = build(tmp_path)

    def read(task):
        task.train_batch(DRAW._replace(step=99))  # a grid first looks once for its gaps and bounds
        bytes_read.clear()
        batches = task.train_batch(DRAW), task.batch("val", torch.arange(1))
        return batches, sum(bytes_read)

    wholes, total = read(task)
    assert task.makes_slabs and total
    for count in (2, 3, 4):
        for share in (Alone(task.description.lattice.shape, index, count) for index in range(count)):
            parts, own = read(task.shared(share))
            assert own <= 1.2 * total / count
            for part, whole in zip(parts, wholes, strict=True):
                assert_same((part.x, part.present), (share.cut(whole.x, 1), whole.present))
                assert build is grid_file or part.y.nan_to_num().equal(share.cut(whole.y, 1).nan_to_num())


@pytest.mark.parametrize(
    "keys",
    [
        {"target": ["u", "v"], "covariates": "heat", "time_tokens": 2, "quantiles": [0.1, 0.9]},
        {"target": "u", "future_covariates": "heat", "horizon": 2},
    ],
)
def test_the_slabs_of_a_grid_hold_each_series_once_even_if_one_is_all_land(keys):
    grid = patchy_grid((3, 9))
    grid["u"][..., 6:8] = grid["v"][..., 6:8] = np.nan
    task = Grid(grid, context=4, smoothing=False, **keys)
    lattice, samples = task.description.lattice, torch.arange(task.size("train"))
    whole, shares = task.batch("train", samples), [Alone(lattice.shape, index, 9) for index in range(9)]
    output = torch.randn(*whole.x.shape[:-1], task.description.d_output, dtype=torch.float64)
    losses, lead = [], 1 + lattice.time
    for share in shares:
        part, exists = task.shared(share).batch("train", samples), share.cut(lattice.mask, 0)
        assert_same(part.x[..., exists, :], share.cut(whole.x, lead)[..., exists, :])
        assert_same(part.present, whole.present)
        losses.append(torch.stack(task.objective.loss(share.cut(output, lead), part)))
    assert not losses[6].any()
    torch.testing.assert_close(sum(losses), torch.stack(task.objective.loss(output, whole)))


def test_a_subclass_gets_whole_samples_unless_it_says_otherwise():
    class Centred(Arrays):
        pass

    class Smooth(Regression):
        pass

    x = RNG.normal(size=(12, 3, 5))
    assert Arrays(x=x, y=x).makes_slabs and not Centred(x=x, y=x).makes_slabs
    assert Regression(Scaling([0], [1])).takes_slabs and not Smooth(Scaling([0], [1])).takes_slabs


@settings(max_examples=12)
@given(shape=st.tuples(st.integers(3, 70), st.integers(1, 40), st.integers(1, 3)))
def test_the_features_of_slabs_add_up_to_those_of_the_halved_sample(shape):
    halved = x = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    while halved[0].numel() > 1024:
        kernel = [2 if axis == halved.shape[1:].index(max(halved.shape[1:])) else 1 for axis in range(3)]
        halved = F.avg_pool3d(halved, kernel, ceil_mode=True)
    torch.testing.assert_close(_averaged_down(x, WHOLE, 1), halved)
    shares = [Alone(shape[:2], index, 3) for index in range(3)]
    torch.testing.assert_close(sum(_averaged_down(own.cut(x, 1), own, 1) for own in shares), halved)


def test_the_regression_of_few_large_samples_keeps_no_weight_for_each_feature_and_cell():
    x = RNG.normal(size=(24, 1, 1)) * RNG.normal(size=(20, 20)) + 0.1 * RNG.normal(size=(24, 20, 20))
    task = Arrays(x=x, y=2 * x, allow_copies=True)
    examples, batch = Examples.of(task), task.batch("test", torch.arange(2))
    assert (examples.linear(batch) - batch.y).square().mean() < 0.05
    assert sum(factor.numel() for factor in examples._ridge) <= 2 * 24 * 400
