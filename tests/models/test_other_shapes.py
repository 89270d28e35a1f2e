"""What weights make of a lattice that is larger, and not finer, than theirs."""

import pytest
import torch
from scenes import assert_exact

from tdtrain import FNO, Lattice, LatticeModel, UNet, UsageError
from tdtrain.compose import COMPOSITIONS
from tdtrain.mixers import MIXERS
from tdtrain.models.positions import POSITIONS, extend

XY = ("x", "y")


def pair(small, large, other_shape, periodic=(), **options):
    """A model, and its weights on another lattice."""
    torch.manual_seed(0)
    options = {"d_model": 16, "n_layers": 2} | options
    trained, other = (
        LatticeModel(
            Lattice(shape, XY, periodic=periodic),
            1,
            1,
            trained_shape=small,
            other_shape=other_shape,
            **options,
        ).double()
        for shape in (small, large)
    )
    other.load_state_dict(trained.state_dict())
    return trained, other


@pytest.mark.parametrize(
    "options",
    [
        *({"mixer": name} for name in MIXERS),
        *({"composition": kind, "positions": name} for kind in COMPOSITIONS for name in POSITIONS),
        {"overlap": 1},
        {"d_cell": 2},
        {"patch": 2},
        {"pool": "mean"},
    ],
    ids=str,
)
@torch.no_grad()
def test_a_corner_of_a_larger_lattice_is_the_trained_one(options):
    x, present = torch.randn(2, 8, 12, 1, dtype=torch.float64), torch.zeros(2, 8, 12, dtype=torch.bool)
    present[:, :4, :6] = True
    if options.get("composition") == "window":  # one that covers an axis does not shift along it
        options = options | {"window": 3}

    def gap(other_shape):
        trained, large = pair((4, 6), (8, 12), other_shape, **options)
        y = large(x, present)
        return ((y if y.ndim == 2 else y[:, :4, :6]) - trained(x[:, :4, :6])).abs().max()

    assert gap("larger") < 1e-6
    assert gap("finer") > 1e-4 or options.get("positions") == "none"


@pytest.mark.parametrize("positions", POSITIONS)
@torch.no_grad()
def test_a_smaller_lattice_is_a_corner_of_the_trained_one(positions):
    trained, small = pair((4, 6), (3, 2), "larger", positions=positions, directions="forward")
    x = torch.randn(2, 4, 6, 1, dtype=torch.float64)
    assert_exact(small(x[:, :3, :2]), trained(x)[:, :3, :2])


@pytest.mark.parametrize("positions", ["rotary", "relative"])
@pytest.mark.parametrize("length", [4, 9, 12])
@torch.no_grad()
def test_a_ring_of_another_length_has_no_seam(length, positions):
    model = pair((6, 2), (length, 2), "larger", ["x"], positions=positions)[1]
    x = torch.randn(1, length, 2, 1, dtype=torch.float64)
    assert_exact(model(x.roll(2, 1)), model(x).roll(2, 1))


@pytest.mark.parametrize("positions", ["factorized", "full", "sincos", "rotary"])
@torch.no_grad()
def test_two_turns_of_the_trained_ring_give_its_output_twice(positions):
    trained, twice = pair((6, 2), (12, 2), "larger", ["x"], positions=positions)
    x = torch.randn(1, 6, 2, 1, dtype=torch.float64)
    torch.testing.assert_close(twice(x.repeat(1, 2, 1, 1)), trained(x).repeat(1, 2, 1, 1), atol=1e-5, rtol=0)


def test_new_cells_take_the_last_learned_position():
    assert extend(torch.arange(3).view(3, 1), [5], [False]).flatten().tolist() == [0, 1, 2, 2, 2]


@torch.no_grad()
def test_a_unet_runs_on_each_coarse_subgrid_of_a_finer_lattice():
    finer, larger = (UNet(Lattice((8, 6)), 1, 1, 4, other_shape=way).double() for way in ("finer", "larger"))
    larger.load_state_dict(finer.state_dict())
    x = torch.randn(2, 16, 18, 1, dtype=torch.float64)
    assert_exact(finer(x)[:, 1::2, 2::3], larger(x[:, 1::2, 2::3]))
    assert not torch.allclose(finer(x), larger(x))


def test_what_has_no_larger_form_is_refused():
    with pytest.raises(UsageError, match="other_shape=finer"):
        FNO(Lattice((8,)), 1, 1, other_shape="larger")(torch.ones(1, 16, 1))
    with pytest.raises(UsageError, match="regrid"):
        LatticeModel(Lattice((8,)), 1, 1, other_shape="larger", regrid="centres")
