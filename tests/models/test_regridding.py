"""A model that stays on its trained grid, and interpolates the data."""

import math

import numpy as np
import pytest
import torch

import tdtrain
from tdtrain import Lattice, LatticeModel, UsageError
from tdtrain.models.regridding import Regridding

PLACES = {
    "centres": lambda i, n: (i + 0.5) / n,
    "starts": lambda i, n: i / n,
    "ends": lambda i, n: i / (n - 1),
}


def sampled(places, *shape):
    """A cubic along the first axis, which a spline holds exactly, times a wave round the second."""
    u, v = (PLACES[places](torch.arange(n).double(), n) for n in shape)
    return torch.outer(u**3 - u + 1, torch.cos(math.tau * v))[None, ..., None]


@pytest.mark.parametrize("places", PLACES)
def test_a_smooth_field_is_found_again_on_either_grid(places):
    regridding = Regridding(Lattice((11, 50), ("u", "v"), periodic=["v"]), (5, 32), places)
    fine, coarse = sampled(places, 11, 50), sampled(places, 5, 32)
    torch.testing.assert_close(regridding(fine, "there"), coarse, atol=1e-4, rtol=0)
    torch.testing.assert_close(regridding(coarse, "back"), fine, atol=1e-4, rtol=0)


def test_absent_cells_and_unknown_places_are_refused():
    present = torch.eye(4, dtype=torch.bool)
    with pytest.raises(UsageError, match="all of them present"):
        LatticeModel(Lattice((4, 4), valid=present), 1, 1, trained_shape=(2, 2), regrid="starts")
    model = LatticeModel(Lattice((4, 4)), 1, 1, trained_shape=(2, 2), regrid="starts")
    with pytest.raises(UsageError, match="all of them present"):
        model(torch.zeros(1, 4, 4, 1), present[None])
    with pytest.raises(UsageError, match="centres"):
        LatticeModel(Lattice((4, 4)), 1, 1, regrid="centers")


@pytest.mark.slow
def test_a_regridded_run_predicts_a_finer_grid_through_its_own(tmp_path):
    fine = np.random.default_rng(0).normal(size=(20, 8, 8, 1)).astype("float32")
    coarse = fine[:, ::2, ::2]
    run = tdtrain.train(
        tdtrain.tasks.Arrays(x=coarse, y=coarse.cumsum(1)),
        model={"name": "axial", "d_model": 8, "patch": 2, "regrid": "starts"},
        trainer={"name": "cpu", "max_steps": 2},
        out=tmp_path,
    )
    np.testing.assert_allclose(run.predict(fine)[:, ::2, ::2], run.predict(coarse), atol=1e-5)


def test_a_regridding_model_holds_no_float64_for_a_device():
    """Apple's GPUs have none."""
    model = LatticeModel(Lattice((4, 4)), 1, 1, trained_shape=(2, 2), regrid="starts")
    assert torch.float64 not in {tensor.dtype for tensor in (*model.parameters(), *model.buffers())}
