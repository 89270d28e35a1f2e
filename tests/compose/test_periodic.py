"""Periodic axes, the long convolution and overlapping patches."""

import itertools
import pickle

import pytest
import references
import torch
from emulation import cuda_autocast
from scenes import WIDTH, assert_exact, gradients, scene, small_mixer
from torch.nn import functional as F

from tdtrain import Lattice, LatticeModel, UsageError
from tdtrain.data import Description
from tdtrain.mixers import Rows, long_conv
from tdtrain.models.patches import OverlappingPatches
from tdtrain.models.positions import resample

XY = ("x", "y")


@pytest.mark.parametrize("longest", [0, 256], ids=["fft", "product"])
@pytest.mark.parametrize(("causal", "periodic"), [(True, False), (False, False), (False, True)])
@pytest.mark.parametrize(("length", "spacing"), [(1, 1.0), (6, 1.0), (7, 0.5), (45, 1.0)])
def test_the_long_convolution_equals_a_direct_sum(length, spacing, causal, periodic, longest, monkeypatch):
    monkeypatch.setattr(long_conv, "LONGEST_PRODUCT", longest)
    torch.manual_seed(length)
    mixer, x = small_mixer("longconv").double(), torch.randn(1, length, WIDTH).double().requires_grad_()
    y = mixer(x, Rows(causal, spacing=spacing, periodic=periodic))[0]
    expected, leaves = references.longconv(mixer, x[0], causal, spacing, periodic), [x, *mixer.parameters()]
    assert_exact((y, gradients(y, leaves)), (expected, gradients(expected, leaves)))


def shift_error(periodic, shape=(6, 4), by=2, **options):
    torch.manual_seed(0)
    options = {"positions": "none", "d_model": 8, "n_heads": 2, "n_layers": 2} | options
    model = LatticeModel(Lattice(shape, XY[: len(shape)], periodic=periodic), 1, 1, **options).double()
    x, present = torch.randn(2, *shape, 1).double(), torch.rand(2, *shape) < 0.8
    masked = model(x.roll(by, 1), present.roll(by, 1)) - model(x, present).roll(by, 1)
    return max(masked.abs().max(), (model(x.roll(by, 1)) - model(x).roll(by, 1)).abs().max())


@pytest.mark.parametrize(
    "options",
    [
        {"mixer": "longconv"},
        {"mixer": "longconv", "shape": (7,), "composition": "flatten"},
        {"mixer": "conv"},
        {"mixer": "s4d", "shape": (7, 3)},
        {"positions": "rotary"},
        {"positions": "relative"},
        {"positions": "relative", "composition": "kernel"},
        {"positions": "rotary", "composition": "flatten"},
        {"overlap": 2, "by": 1},
        {"mixer": "longconv", "patch": 2, "overlap": 1},
        {"patch": 2, "d_cell": 3},
    ],
    ids=str,
)
def test_a_shift_along_a_periodic_axis_shifts_the_output(options):
    assert shift_error(["x"], **options) < 1e-10 < 1e-4 < shift_error([], **options)


def test_on_a_ring_a_dilated_convolution_sees_what_it_would_in_the_middle_of_many_turns():
    mixer, x = small_mixer("conv").double(), torch.randn(2, 3, WIDTH).double()
    for spacing in (1.0, 0.5):
        turns = mixer(x.repeat(1, 9, 1), Rows(spacing=spacing))
        assert_exact(mixer(x, Rows(spacing=spacing, periodic=True)), turns[:, 12:15])


def test_positions_have_no_seam_on_a_periodic_axis():
    table = torch.randn(6, 3).double()
    assert_exact(resample(table.roll(1, 0), [12], [True]), resample(table, [12], [True]).roll(2, 0))
    spreads = []
    for periodic in (["x"], []):
        model = LatticeModel(Lattice([10], ["x"], periodic=periodic), 1, 1, positions="sincos")
        h = torch.zeros(1, 10, 64)
        waves = model.positions(h, model.stack.packing(h, None))[0]
        spreads.append((waves - waves.roll(1, 0)).norm(dim=1).std())
    assert spreads[0] < 1e-5 < spreads[1]


def test_periodic_axes_are_checked_kept_and_stored():
    lattice = Lattice((4, 3), XY, periodic=["y"])
    assert lattice != Lattice((4, 3), XY) and str(lattice) == "x=4 × y=3 (periodic)"
    assert Description.restore(*Description(lattice, 1, 1).stored()).lattice == lattice
    assert pickle.loads(pickle.dumps(lattice)).resized((8, 6)).periodic == ("y",)
    for wrong in (["time"], ["z"], "y"):
        with pytest.raises(UsageError, match="periodic"):
            Lattice((4, 3), XY, time=True, periodic=wrong)


@pytest.mark.parametrize("seed", range(8))
def test_overlapping_patches_read_their_windows_and_merging_is_the_transpose(seed):
    torch.manual_seed(seed)
    rank, overlap = 1 + seed % 4, 1 + seed // 4 * (seed % 4 < 2) * 3
    shape, names = torch.randint(2, 6, (rank,)).tolist(), list("abcd"[:rank])
    lattice = Lattice(shape, names, periodic=[name for name in names if torch.rand(()) < 0.5])
    patches = OverlappingPatches(lattice, torch.randint(1, 4, (rank,)).tolist(), None, overlap)
    x = torch.randn(1, *shape, 2).double().requires_grad_()
    windows = patches.split(x, None)[0]
    for token in ([0] * rank, [n - 1 for n in patches.grid]):
        spans = [
            range(i * n - overlap, (i + 1) * n + overlap) for i, n in zip(token, patches.sizes, strict=True)
        ]
        expected = []
        for cell in itertools.product(*spans):
            cell = [i % n if wraps else i for i, n, wraps in zip(cell, shape, lattice.wraps, strict=True)]
            inside = all(0 <= i < n for i, n in zip(cell, shape, strict=True))
            expected.append(x[(0, *cell)] if inside else x.new_zeros(2))
        assert torch.equal(windows[(0, *token)], torch.cat(expected))
    written = torch.randn_like(windows)
    assert_exact(patches.merge(written, None), patches.gain * torch.autograd.grad(windows, x, written)[0])


@pytest.mark.parametrize("periodic", [[], ["x"]])
def test_on_a_finer_grid_overlapping_cells_meet_their_neighbours_at_the_trained_distance(periodic):
    coarse = OverlappingPatches(Lattice((5, 4), XY, periodic=periodic), 1, None, 2)
    fine = OverlappingPatches(Lattice((10, 12), XY, periodic=periodic), 1, (5, 4), 2)
    x, written = torch.randn(2, 10, 12, 3).double(), torch.randn(2, 10, 12, 25).double()
    for i, j in itertools.product(range(2), range(3)):
        own = (slice(None), slice(i, None, 2), slice(j, None, 3))
        assert_exact(fine.split(x, None)[0][own], coarse.split(x[own], None)[0])
        assert_exact(fine.merge(written, None)[own], coarse.merge(written[own], None))


def test_the_overlapping_embedding_is_a_strided_convolution():
    model = LatticeModel(Lattice((6, 8), XY, periodic=XY), 3, 1, d_model=8, patch=2, overlap=1).double()
    x, weight = torch.randn(2, 6, 8, 3).double(), model.embed.weight.view(8, 4, 4, 3).movedim(-1, 1)
    image = F.pad(x.movedim(-1, 1), (1, 1, 1, 1), "circular")
    expected = F.conv2d(image, weight, model.embed.cell_bias.mean(0), stride=2).movedim(1, -1)
    assert_exact(model.embed(*model.patches.split(x, None)), expected)


@pytest.mark.parametrize("pool", [None, "cls"])
@pytest.mark.parametrize(("time", "mask"), [(False, "fixed"), (False, "per_sample"), (True, "per_step")])
def test_overlapping_patches_never_read_an_absent_cell(time, mask, pool):
    given = scene((5, 4), time, mask)
    lattice = Lattice((5, 4), XY, given.lattice.valid, time, ["y"])
    options = {"mixer": "longconv", "d_model": 8, "patch": 2, "overlap": 2, "pool": pool}
    model = LatticeModel(lattice, WIDTH, 2, **options).double()
    y, clean = (model(x, given.present) for x in (given.x, given.x.nan_to_num(7, 7, 7)))
    assert_exact((y, gradients(y, model.parameters())), (clean, gradients(clean, model.parameters())))
    assert pool or (y[given.exists].all() and not y[~given.exists].any())
    assert_exact(model(given.x[:1], None if given.present is None else given.present[:1]), y[:1])


@pytest.mark.parametrize("mixer", ["longconv", "conv"])
@pytest.mark.parametrize("d_cell", [0, 4])
@pytest.mark.slow
def test_the_new_parts_keep_the_rules_for_gpus(mixer, d_cell):
    torch.manual_seed(0)
    lattice = Lattice((12, 9), XY, periodic=["x"])
    model = LatticeModel(lattice, 2, 2, "axial", mixer, 16, patch=2, overlap=1, d_cell=d_cell)
    x, present = torch.randn(2, 12, 9, 2), torch.rand(2, 12, 9) < 0.8
    with cuda_autocast():
        y = model(x, present)
    low, exact = (
        torch.cat([g.flatten() for g in gradients(each, model.parameters())])
        for each in (y, model(x, present))
    )
    assert (low - exact).norm() < 0.05 * exact.norm()
    model.to("meta")(x.to("meta"), present).sum().backward()  # reading a value would raise
