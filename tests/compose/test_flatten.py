"""Flatten's contract, clause by clause. `AxialScan` shares most of it."""

import pickle
import warnings

import pytest
import torch
from scenes import WIDTH, assert_exact, scene
from torch import nn
from torch.nn import functional as F

from tdtrain import AxialScan, Flatten, Lattice, ScanPlan
from tdtrain.mixers import LSTM, Attention

GRID = Lattice((2, 3), ("row", "column"))
either_stack = pytest.mark.parametrize("kind", [Flatten, AxialScan])


class Spy(nn.Module):
    """A running sum that keeps what it is given."""

    def __init__(self):
        super().__init__()
        self.inputs = []

    def forward(self, x):
        self.inputs.append(x)
        return x.cumsum(1)


def build(mixer, lattice=GRID, layers=1, kind=Flatten, **options):
    return kind(mixer, ScanPlan.cyclic(lattice.axis_names, layers), lattice, WIDTH, **options).double()


@pytest.mark.parametrize("residual", [True, False])
@pytest.mark.parametrize("norm", [True, False])
def test_a_layer_is_a_pre_norm_residual_in_row_major_order(norm, residual):
    x = scene(GRID.shape).x
    h = x.flatten(1, 2)
    for _ in range(2):
        h = residual * h + (F.layer_norm(h, (WIDTH,)) if norm else h).cumsum(1)
    assert_exact(build(Spy, layers=2, norm=norm, residual=residual)(x), h.view_as(x))


@either_stack
def test_dropout_acts_on_the_update_and_only_in_training(kind):
    given = scene((50,))
    stack = build(nn.Identity, given.lattice, kind=kind, dropout=0.5, norm=False)
    assert set((stack(given.x) / given.x).round(decimals=6).unique().tolist()) == {1, 3}
    assert_exact(stack.eval()(given.x), 2 * given.x)


@either_stack
def test_a_factory_gives_each_layer_a_mixer_and_a_module_is_shared(kind):
    def count(mixer):
        return len(list(build(mixer, layers=3, kind=kind, norm=False).parameters()))

    assert (count(lambda: nn.Linear(WIDTH, WIDTH)), count(nn.Linear(WIDTH, WIDTH))) == (6, 2)


def test_the_plan_gives_the_depth_only():
    spy, x = Spy(), scene(GRID.shape).x
    with warnings.catch_warnings(action="error"):
        y = Flatten(spy, ScanPlan([("row", "backward")] * 3), GRID, WIDTH).double()(x)
    assert len(spy.inputs) == 3
    assert_exact(y, build(Spy, layers=3)(x))
    with pytest.raises(ValueError, match="Unknown axis 'rows'"):
        Flatten(Spy, ScanPlan(["rows"]), GRID, WIDTH)
    with pytest.warns(UserWarning, match="'column' is never swept"):
        AxialScan(Spy, ScanPlan(["row"]), GRID, WIDTH)


@pytest.mark.parametrize("mask", ["dense", "fixed"])
def test_joined_time_is_one_time_major_sequence_of_present_cells(mask):
    given, spy = scene((2, 3), True, mask), Spy()
    stack = build(spy, given.lattice, layers=1, norm=False)
    y = stack(given.x)
    assert stack.seq_len == given.lattice.n_valid
    assert torch.equal(spy.inputs[0], given.x[given.exists].view(2, 3 * stack.seq_len, WIDTH))
    assert (y[~given.exists] == 0).all()
    assert_exact(stack(given.x[:, :2]), y[:, :2])


@pytest.mark.parametrize("mask", ["dense", "fixed", "per_step"])
@pytest.mark.parametrize("mixer", [Spy, lambda: Attention(WIDTH), lambda: LSTM(WIDTH)])
def test_unjoined_time_mixes_each_step_alone(mixer, mask):
    given, mixer = scene((2, 3), True, mask), mixer()
    y = build(mixer, given.lattice, layers=2, join_time=False)(given.x, given.present)
    for step in range(3):
        assert_exact(y[:, step], build(mixer, layers=2)(given.x[:, step], given.exists[:, step]))


@either_stack
@pytest.mark.parametrize("mask", ["dense", "fixed", "per_sample"])
def test_chunk_caps_the_rows_and_changes_nothing(kind, mask):
    given, spy = scene((2, 3), mask=mask, batch=9), Spy()
    y = build(spy, given.lattice, 2, kind, chunk=2)(given.x, given.present)
    assert max(map(len, spy.inputs)) == 2
    assert_exact(y, build(Spy, given.lattice, 2, kind)(given.x, given.present))


@either_stack
@pytest.mark.parametrize(
    ("mixer", "x", "present", "message"),
    [
        (None, (1, 2, 3, WIDTH), None, "needs a mixer"),
        (Spy, (1, 2, 3, 5), None, "feature width"),
        (Spy, (1, 3, 2, WIDTH), None, "channels-last"),
        (Spy, (0, 2, 3, WIDTH), None, "at least one sample"),
        (Spy, (1, 2, 3, WIDTH), torch.ones(1, 2, 3), "boolean"),
        (Spy, (1, 2, 3, WIDTH), torch.ones(2, 3, dtype=torch.bool), "shape"),
        (lambda: nn.Linear(WIDTH, 3), (1, 2, 3, WIDTH), None, "changed shape"),
        (lambda: nn.ZeroPad2d((0, 0, 0, 1)), (1, 2, 3, WIDTH), None, "changed shape"),
        (lambda: nn.GRU(WIDTH, WIDTH), (1, 2, 3, WIDTH), None, "tuple"),
    ],
)
def test_a_mistake_raises_a_value_error_that_says_so(kind, mixer, x, present, message):
    with pytest.raises(ValueError, match=message):
        build(mixer, layers=2, kind=kind)(torch.zeros(x, dtype=torch.float64), present)


@pytest.mark.parametrize(
    "options", [{"chunk": 0}, {"dropout": 1.5}, {"mlp_ratio": -1}, {"encoding": "x"}], ids=str
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        build(Spy, **options)


def test_unjoined_time_needs_a_spatial_axis():
    with pytest.raises(ValueError, match="join_time"):
        build(Spy, Lattice((), time=True), join_time=False)


def test_the_repr_shows_the_settings():
    lattice = Lattice((2, 2), ("a", "b"), torch.eye(2, dtype=torch.bool), time=True)
    text = repr(build(Spy, lattice, layers=3, join_time=False))
    for part in ("d_model=8", "layers=3", "tokens=2", "join_time=False", repr(lattice)):
        assert part in text


def test_it_adds_no_position():
    x, order = scene(GRID.shape).x.float(), torch.randperm(6)
    stack = build(lambda: Attention(WIDTH), layers=3).float()

    def shuffled(cells):
        return cells.flatten(1, 2)[:, order].view_as(cells)

    torch.testing.assert_close(stack(shuffled(x)), shuffled(stack(x)), atol=2e-6, rtol=0)


def test_a_stack_made_from_a_lambda_can_be_pickled():
    given = scene((2, 3), mask="fixed")
    stack = build(lambda: Attention(WIDTH), given.lattice)
    assert_exact(pickle.loads(pickle.dumps(stack))(given.x), stack(given.x))
