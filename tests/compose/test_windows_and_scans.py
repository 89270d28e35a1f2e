"""Windows, scan orders and a user's own groups, against lists of cells that are made one by one."""

import itertools
import math
import pickle

import hypothesis
import pytest
import references
import torch
from hypothesis import strategies as st
from scenes import SETTINGS, WIDTH, assert_exact, gradients, scene, small_mixer
from test_compositions import Smear, assert_agrees
from torch import nn

from tdtrain import Lattice, LatticeModel, ScanPlan, UsageError
from tdtrain.compose import Composition
from tdtrain.costs.meter import FlopMeter, MemoryMeter
from tdtrain.lattice.packing import Packing
from tdtrain.lattice.scans import SCANS
from tdtrain.mixers import MIXERS
from tdtrain.ops.gate import suits_kernels
from tdtrain.testing import check_composition


def build(lattice, composition="window", mixer="attention", **options):
    torch.manual_seed(0)
    sizes = {"d_model": 12, "n_heads": 2, "n_layers": 2, "mlp_ratio": 0}
    return LatticeModel(lattice, WIDTH, 2, composition, mixer, **sizes | options).double()


def layers(count):
    return ScanPlan(["axis0"] * count)


@hypothesis.settings(max_examples=30, derandomize=True, deadline=None, database=None)
@hypothesis.given(st.data())
def test_any_window_agrees_with_a_naive_loop(data):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=3).filter(lambda s: math.prod(s) < 50))
    time, mask = data.draw(st.sampled_from(SETTINGS))
    rings = data.draw(st.sets(st.integers(0, len(shape) - 1)).filter(lambda _: len(shape) > 1) | st.just(()))
    sizes = st.lists(st.integers(1, 5), min_size=len(shape), max_size=len(shape) + time)
    options = {
        "window": data.draw(st.integers(1, 4) | sizes),
        "scan": data.draw(st.sampled_from(SCANS if len(shape) < 3 else SCANS[:3])),
        "causal": data.draw(st.booleans()),
    }
    given = scene(shape, time, mask, steps=data.draw(st.integers(1, 6)), rings=rings)
    assert_agrees("window", data.draw(st.sampled_from(["attention", "conv", Smear])), given, **options)


@pytest.mark.parametrize("mask", ["dense", "fixed", "per_step"])
def test_each_step_can_have_windows_of_its_own(mask):
    assert_agrees("window", "attention", scene((3, 5), True, mask), join_time=False)


@pytest.mark.parametrize(
    "options",
    [{"window": 2}, {"window": [3, 2]}, {"window": [3, 1, 4], "causal": False}, {"join_time": False}],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_in_float32_attention_takes_windows_without_rows_and_gives_the_same(options, monkeypatch):
    for time, mask in SETTINGS[3 * (options != {"window": 2}) :]:
        given = scene((5, 6), time, mask, steps=6, rings=[1])
        model = build(given.lattice, **options)
        expected = model(given.x, given.present)
        expected = expected, *gradients(expected, model.parameters())
        with monkeypatch.context() as patch:
            if suits_kernels(given.x.float()):
                patch.delattr(Packing, "map_rows")
            y = model.float()(given.x.float(), given.present)
        found = [part.double() for part in (y, *gradients(y, model.parameters()))]
        torch.testing.assert_close(found, list(expected), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("scan", SCANS)
def test_a_scan_agrees_with_a_naive_loop(scan):
    for (time, mask), mixer in zip(SETTINGS, itertools.cycle([Smear, "gru", "conv"])):
        assert_agrees("flatten", mixer, scene((3, 5), time, mask, steps=2), scan=scan, plan=layers(4))


@pytest.mark.parametrize(
    ("mixer", "positions", "scan"),
    [
        ("attention", "rotary", "raster"),
        ("attention", "relative", "raster"),
        ("gru", "full", "hilbert"),
        *(pytest.param(name, "sincos", "cyclic", marks=pytest.mark.slow) for name in list(MIXERS)[1:]),
    ],
)
@torch.no_grad()
def test_a_window_that_covers_the_lattice_equals_flatten(mixer, positions, scan):
    for (time, mask), window in zip(SETTINGS, itertools.cycle([4, [3, 4], 50])):
        given = scene((3, 4), time, mask, steps=4, rings=[1])
        flatten = build(given.lattice, "flatten", mixer, positions=positions, scan=scan)
        windows = build(given.lattice, "window", mixer, positions=positions, scan=scan, window=window)
        windows.load_state_dict(flatten.state_dict())
        assert_exact(windows(given.x, given.present), flatten(given.x, given.present))


def cells_that_reach(model, cell):
    x = torch.randn(1, *model.lattice.shape, WIDTH, dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(model(x)[0, cell].sum(), x)
    return gradient[0].abs().sum(-1).nonzero().flatten().tolist()


def test_windows_shift_and_wrap_on_a_periodic_axis_alone():
    line, ring = Lattice([16], ["x"]), Lattice([16], ["x"], periodic=["x"])
    assert cells_that_reach(build(ring, n_layers=1), 0) == cells_that_reach(build(line), 0) == [0, 1, 2, 3]
    assert cells_that_reach(build(line), 3) == [*range(8)]
    assert cells_that_reach(build(ring), 0) == [0, 1, 2, 3, 12, 13, 14, 15]


@pytest.mark.parametrize("positions", ["rotary", "relative"])
def test_on_a_torus_a_shift_by_whole_windows_shifts_the_output(positions):
    given = scene((8, 6), rings=[0, 1])
    model = build(given.lattice, window=[4, 2], positions=positions)
    assert_exact(model(given.x.roll((4, 2), (1, 2))), model(given.x).roll((4, 2), (1, 2)))


def order_of(shape, scan, n_layers=1):
    """The cells, in the order in which each layer's mixer is given them."""
    seen = []

    class Spy(nn.Module):
        def forward(self, x):
            seen.append(x[0].long())
            return torch.zeros_like(x)

    stack = build(Lattice(shape), "flatten", Spy, scan=scan, n_layers=n_layers, norm=False).stack
    cells = torch.ones(shape).nonzero().double()
    stack(nn.functional.pad(cells, (0, 12 - len(shape))).view(1, *shape, 12))
    return [cells[:, : len(shape)] for cells in seen]


@pytest.mark.parametrize(
    ("scan", "shape"),
    [
        *(("snake", shape) for shape in [(3, 5), (2, 3, 3), (3, 2, 1, 3)]),
        *(("hilbert", shape) for shape in [(8, 8), (8, 4), (4, 4, 4), (4, 1, 4), (4, 4, 4, 4)]),
    ],
    ids=str,
)
def test_a_curve_visits_each_cell_once_and_steps_to_a_neighbour(scan, shape):
    (cells,) = order_of(shape, scan)
    assert len(cells.unique(dim=0)) == math.prod(shape)
    assert (cells.diff(dim=0).abs().sum(1) == 1).all()
    if scan == "hilbert":  # it fills each box of two cells a side before it goes on
        assert len((cells // 2).unique_consecutive(dim=0)) == len((cells // 2).unique(dim=0))


def test_the_cyclic_scan_runs_along_each_axis_both_ways():
    first_moves = [tuple(cells.diff(dim=0)[0].tolist()) for cells in order_of((2, 3, 4), "cyclic", 6)]
    assert sorted(first_moves) == sorted(map(tuple, torch.cat([torch.eye(3), -torch.eye(3)]).tolist()))


@pytest.mark.parametrize("occupancy", [1, 0.5])
def test_eight_times_the_cells_cost_at_most_ten_times_the_work_and_memory(occupancy):
    def cost(side, composition):
        torch.manual_seed(0)
        model = LatticeModel(Lattice((side,) * 3), 1, 1, composition, d_model=8, n_layers=2, n_heads=2)
        x = torch.randn(1, side, side, side, 1)
        present = None if occupancy == 1 else torch.rand(x.shape[:-1]) < occupancy
        with MemoryMeter() as memory:
            model(x, present).sum().backward()
        with FlopMeter() as work, torch.no_grad():
            model(x, present)
        return torch.tensor([memory.peak, sum(work.flops.values())])

    assert (cost(16, "window") <= 10 * cost(8, "window")).all()
    assert not (cost(8, "flatten") <= 10 * cost(4, "flatten")).all()


class Rings(Composition):
    """Cells at the same distance from the first make a row, from the last column to the first."""

    follows_plan = False

    def build_layer(self, index, step):
        return [self.sweep_groups(self.new_mixer(), lambda cells: cells.sum(1), lambda cells: -cells[:, -1])]


@pytest.mark.parametrize("mixer", ["attention", "gru", Smear])
@torch.no_grad()
def test_a_users_groups_agree_with_a_naive_loop(mixer):
    for time, mask in SETTINGS:
        given, mixers = scene((3, 4), time, mask), []
        made = lambda: mixers.append(small_mixer(mixer)) or mixers[-1]  # noqa: B023, E731
        stack = pickle.loads(pickle.dumps(Rings(made, layers(1), given.lattice, WIDTH).double()))
        times = [(step,) for step in range(3)] if time else [()]
        rows = [
            [(sample, *step, i, far - i) for step in times for i in range(3) if 0 <= far - i < 4]
            for sample, far in itertools.product(range(2), range(6))
        ]
        h = torch.where(given.exists[..., None], given.x, 0)
        update = references.mix_rows(mixers[0], references.normed(h), given.exists, rows, time)
        assert_exact(stack(given.x, given.present), h + update)


@pytest.mark.slow
def test_groups_and_axes_in_one_stack_keep_the_guarantees():
    class Both(Rings):
        def build_layer(self, index, step):
            return [*super().build_layer(index, step), self.sweep(self.new_mixer(), step.axis)]

    check_composition(Both)
    check_composition(Both, "conv")


@pytest.mark.parametrize(
    ("order", "complaint"),
    [
        (lambda cells: cells[1:], "a key for each"),
        (lambda cells: cells / 0, "NaN"),
        ([0, 1], "a function of the cells"),
    ],
)
def test_keys_that_give_no_order_are_refused(order, complaint):
    class Faulty(Rings):
        def build_layer(self, index, step):
            return [self.sweep_groups(self.new_mixer(), order=order)]

    with pytest.raises(UsageError, match=complaint):
        build(Lattice((2, 3)), Faulty)


@pytest.mark.parametrize("window", [0, 1.5, "4", True, [2], [2, 2, 2, 2], [2, -1], None], ids=str)
def test_a_window_that_is_no_size_is_refused(window):
    with pytest.raises(UsageError, match="window"):
        build(Lattice((4, 4), time=True), window=window)


def test_a_class_token_that_would_see_one_window_is_refused():
    with pytest.raises(UsageError, match="Pool by the mean"):
        build(Lattice((8, 8)), pool="cls")


def test_buckets_change_nothing_in_windows_of_time():
    given = scene((5, 6), True, "per_step", steps=5, batch=3)
    model = build(given.lattice, window=2, positions="relative")
    outputs = model(given.x, given.present), model(given.x, model.mask_indexer(bucketed=True)(given.present))
    assert_exact(*((y, gradients(y, model.parameters())) for y in outputs))
