"""A GPU's way through a sparse lattice: the CPU's results, from few more slots than cells."""

import math
from functools import partial

import pytest
import torch
from emulation import OperatorLog, gpu_paths
from scenes import assert_exact, gradients
from torch.nn import functional as F

from tdtrain import Lattice, LatticeModel
from tdtrain.mixers import Attention, Conv, Mixer
from tdtrain.ops import attend_ragged
from tdtrain.ops.ragged_attention import HAS_VARLEN
from tdtrain.ops.routes import Route, failed_routes, forget_use, routes_in_use

MODELS = [
    {},
    {"directions": "backward", "causal": False, "positions": "rotary"},
    {"positions": "relative"},
    {"mixer": "mamba"},
    {"composition": "flatten", "positions": "relative", "pool": "cls"},
    {"composition": "flatten", "mixer": "mamba", "scan": "snake"},
    {"composition": "window", "window": 2, "positions": "relative"},
    {"composition": "window", "window": 3, "mixer": "mamba", "join_time": False},
    {"composition": "kernel", "kernel": "per_line", "n_layers": 1},
    {"composition": "kernel", "kernel": "per_line", "gate": "linear", "positions": "rotary", "n_layers": 1},
    {"stages": [3, 1], "n_layers": None},
    {"mixer": "gru"},
    {"mixer": "conv"},
    {"mixer": "conv", "directions": "backward", "causal": False},
    {"mixer": partial(Conv, kernel_size=4, levels=3), "pool": "cls"},
    {"composition": "window", "window": 3, "mixer": "conv"},
]


def sparse_mask(shape, share, full_line=False):
    mask = torch.rand(shape, generator=torch.Generator().manual_seed(0)) < share
    mask[(0,) * (len(shape) - 1)] |= full_line
    return mask


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("options", MODELS, ids=lambda options: str(options)[:48])
def test_outputs_and_gradients_are_the_cpus(options, fixed):
    torch.manual_seed(0)
    lattice = Lattice(
        (3, 9), valid=sparse_mask((3, 9), 0.5, True) if fixed else None, time=True, periodic=["axis1"]
    )
    model = LatticeModel(lattice, 1, 2, **{"d_model": 24, "n_layers": 3, "mlp_ratio": 0} | options).double()
    x = torch.randn(3, 3, 3, 9, 1, dtype=torch.float64)
    present = (
        None if fixed else sparse_mask(x.shape[:-1], 0.3, True) & (torch.arange(3) != 1).view(3, 1, 1, 1)
    )
    expected = model(x, present)
    with gpu_paths():
        y = model(x, present)
    assert_exact((y, gradients(y, model.parameters())), (expected, gradients(expected, model.parameters())))


@pytest.mark.parametrize("mixer", ["attention", "mamba", "conv"])
def test_a_nan_stays_in_its_sample(mixer):
    model, x = LatticeModel(Lattice((3, 5)), 1, 1, mixer=mixer, d_model=8), torch.randn(3, 3, 5, 1)
    x[1, 0, 0], present = torch.nan, sparse_mask((3, 3, 5), 0.8)
    present[1, 0, 0] = True
    y = model(x, model.mask_indexer(bucketed=True)(present))
    assert y.isnan().flatten(1).any(1).tolist() == [False, True, False]


def test_a_subclass_or_a_replacement_of_attention_gets_rows():
    class Reversed(Attention):
        def forward(self, x, rows):
            assert rows.ragged is None
            return super().forward(x, rows)

    model = LatticeModel(
        Lattice((3, 5)), 1, 1, mixer=[Reversed, "attention"], d_model=8, directions="forward"
    )
    model.stack.branches[2].op.mixer = Reversed(8)
    x, present = torch.randn(2, 3, 5, 1), sparse_mask((2, 3, 5), 0.5)
    torch.testing.assert_close(model(x, model.mask_indexer(bucketed=True)(present)), model(x, present))


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(("share", "full_line"), [(0.5, False), (0.1, False), (0.05, True)])
@pytest.mark.parametrize(
    ("composition", "mixer"),
    [
        ("axial", "attention"),
        ("window", "attention"),
        ("axial", "mamba"),
        ("axial", "gru"),
        ("axial", "conv"),
    ],
)
def test_at_most_13_slots_are_computed_for_10_cells(composition, mixer, share, full_line, fixed, monkeypatch):
    mask, layers, attended = sparse_mask((16, 32, 64), share, full_line), [], []
    model = LatticeModel(Lattice(mask.shape, valid=mask if fixed else None), 1, 1, composition, mixer, 8, 3)

    monkeypatch.setattr(
        "tdtrain.mixers.recurrent.recurrence", lambda x, cell: cell(x[:, :1])[0].expand(-1, x.shape[1], -1)
    )

    def count(mixer, inputs, output):
        layers[-1] += math.prod(inputs[0].shape[:2])

    for block in model.stack.branches[::2]:
        block.register_forward_pre_hook(lambda *_: layers.append(0))
        assert isinstance(block.op.mixer, Mixer)
        block.op.mixer.register_forward_hook(count)
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda q, *_, **__: attended.append(q.shape[0] * q.shape[2]) or q
    )
    with torch.no_grad():
        model.to("meta")(torch.empty(1, *mask.shape, 1, device="meta"), None if fixed else mask[None])
    print(f"{max(layers) / mask.sum():.2f} in the mixer, and {sum(attended) / 3 / mask.sum():.2f} in buckets")
    assert mask.sum() <= max(layers) <= 1.3 * mask.sum()
    assert bool(attended) == (mixer == "attention") and sum(attended) <= 3 * 1.3 * mask.sum()


@pytest.mark.skipif(not HAS_VARLEN, reason="needs torch 2.11")
@pytest.mark.parametrize("composition", ["flatten", "axial", "window"])
def test_half_precision_goes_to_varlen_straight_from_the_packed_cells(composition):
    present = sparse_mask((2, 16, 16), 0.3)
    model = LatticeModel(Lattice((16, 16)), 1, 1, composition, d_model=32, n_layers=2).to(
        "meta", torch.bfloat16
    )
    index, x = model.mask_indexer()(present), torch.empty(2, 16, 16, 1, device="meta", dtype=torch.bfloat16)
    with OperatorLog() as log:
        model(x, index).sum().backward()
    shapes = [call.shapes[0] for call in log.calls if "varlen" in call.name or "scaled_dot" in call.name]
    assert shapes == [(len(index.layouts[0].index), 4, 8)] * 4


def test_long_dense_rows_are_offered_to_a_gpus_routes_if_they_need_a_bias(monkeypatch):
    monkeypatch.setattr("tdtrain.mixers.attention.QUERY_BLOCK", 4)
    monkeypatch.setattr(attend_ragged, "routes", [Route(attend_ragged.twin, "gpu", (), "stand-in")])
    model = LatticeModel(
        Lattice((2, 3), time=True), 1, 1, "flatten", d_model=8, positions="relative"
    ).double()
    x = torch.randn(2, 3, 2, 3, 1, dtype=torch.float64)
    forget_use()
    with gpu_paths():
        y = model(x)
    assert routes_in_use()["attend_ragged"] == ["stand-in"]
    assert_exact(y, model(x))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"positions": "relative"}, {"composition": "flatten", "mixer": "mamba"}], ids=str
)
def test_a_cards_routes_give_the_cpus_gradients_and_none_fails(options):
    torch.manual_seed(0)
    model = LatticeModel(Lattice((24, 24)), 1, 1, d_model=64, n_layers=2, **options)
    x, present, found = torch.randn(4, 24, 24, 1), sparse_mask((4, 24, 24), 0.4, True), []
    for device in ("cpu", "cuda"):
        with torch.autocast("cuda", torch.bfloat16, enabled=device == "cuda"):
            y = model.to(device)(x.to(device), present).float()
        slopes = torch.autograd.grad(y.square().mean(), [*model.parameters()])
        found.append(torch.cat([slope.flatten().cpu() for slope in slopes]))
    assert (found[1] - found[0]).norm() < 0.05 * found[0].norm()
    assert not failed_routes()
