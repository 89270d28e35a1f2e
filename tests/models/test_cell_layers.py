"""`d_cell`: convolutions on the cells, before the patches and after them."""

import itertools

import pytest
import torch
from scenes import WIDTH, assert_exact, gradients, scene
from torch.nn import functional as F

from tdtrain import Lattice, LatticeModel, UsageError
from tdtrain.models.cell_layers import CellConv
from tdtrain.models.patches import Patches


def convolution(lattice, trained_shape=None):
    torch.manual_seed(0)
    return CellConv(lattice, Patches(lattice, 1, trained_shape), 2, 3).double()


@pytest.mark.parametrize("seed", range(9))
def test_a_cell_gets_the_weighted_sum_of_its_present_neighbours(seed):
    torch.manual_seed(seed)
    rank = 1 + seed % 3
    shape, names = torch.randint(1, 5, (rank,)).tolist(), list("abc"[:rank])
    lattice = Lattice(shape, names, periodic=[name for name in names if torch.rand(()) < 0.5])
    x, present = torch.randn(1, *shape, 2).double(), torch.rand(1, *shape) < 0.8
    layer = convolution(lattice)
    expected = layer.conv.bias.repeat(*shape, 1)
    offsets = [(-1, 0, 1) if length > 1 else (0,) for length in shape]
    for cell in itertools.product(*map(range, shape)):
        for offset, weight in zip(
            itertools.product(*offsets), layer.conv.weight.flatten(2).unbind(2), strict=True
        ):
            axes = zip(cell, offset, shape, lattice.wraps, strict=True)
            other = [(i + by) % n if wraps else i + by for i, by, n, wraps in axes]
            if all(0 <= i < n for i, n in zip(other, shape, strict=True)) and present[(0, *other)]:
                expected[cell] += weight @ x[(0, *other)]
    assert_exact(layer(x, present)[0], expected)


def test_on_a_finer_grid_cells_meet_their_neighbours_at_the_trained_distance():
    names, x = ("x", "y"), torch.randn(2, 10, 12, 2).double()
    coarse = convolution(Lattice((5, 4), names, periodic=["x"]))
    fine = convolution(Lattice((10, 12), names, periodic=["x"]), (5, 4))
    assert_exact(fine(x, None)[:, 1::2, 2::3], coarse(x[:, 1::2, 2::3], None))


def test_the_cells_own_features_reach_the_output_past_the_tokens():
    model = LatticeModel(Lattice((6, 8)), 2, 1, d_model=8, patch=2, d_cell=4).double()
    for weight in model.refinement.head.parameters():
        torch.nn.init.zeros_(weight)
    x = torch.randn(2, 6, 8, 2).double()
    features = x.movedim(-1, 1)
    for conv in (model.stem.conv, model.refinement.join.conv):
        features = F.gelu(F.conv2d(features, conv.weight, conv.bias, padding=1))
    assert_exact(model(x), model.head(features.movedim(1, -1)))


@pytest.mark.parametrize(
    "options", [{"patch": 1}, {"patch": 2, "overlap": 1}, {"patch": 2, "pool": "cls"}], ids=str
)
@pytest.mark.parametrize(("time", "mask"), [(False, "fixed"), (False, "per_sample"), (True, "per_step")])
def test_no_absent_cell_is_read_or_written_and_samples_stay_apart(time, mask, options):
    given = scene((5, 4), time, mask)
    model = LatticeModel(given.lattice, WIDTH, 2, d_model=8, d_cell=3, **options).double()
    y, clean = (model(x, given.present) for x in (given.x, given.x.nan_to_num(7, 7, 7)))
    assert_exact((y, gradients(y, model.parameters())), (clean, gradients(clean, model.parameters())))
    assert "pool" in options or (y[given.exists].all() and not y[~given.exists].any())
    assert_exact(model(given.x[:1], None if given.present is None else given.present[:1]), y[:1])


def test_no_step_sees_a_later_one():
    model = LatticeModel(Lattice((4, 4), time=True), 1, 1, d_model=8, patch=2, d_cell=3).double()
    x = torch.randn(2, 5, 4, 4, 1).double()
    assert_exact(model(x)[:, :3], model(x[:, :3]))


@pytest.mark.parametrize(
    ("shape", "d_cell", "message"),
    [((2,) * 4, 4, "1 to 3 axes"), ((4,), 2000, "at most 1,024"), ((4,), -1, "d_cell")],
)
def test_what_cannot_be_built_is_refused(shape, d_cell, message):
    with pytest.raises(UsageError, match=message):
        LatticeModel(Lattice(shape), 1, 1, d_cell=d_cell)
