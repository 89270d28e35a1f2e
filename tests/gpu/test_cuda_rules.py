"""CUDA's autocast, its kernels' limits and its cost per launch, emulated on the CPU."""

import copy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import references
import torch
from emulation import OperatorLog, cuda_autocast, gpu_paths
from scenes import WIDTH, assert_exact, gradients, scene, small_mixer
from torch import nn
from torch.nn import functional as F

from tdtrain import Lattice, LatticeModel
from tdtrain.compose import COMPOSITIONS
from tdtrain.mixers import GRU, LSTM, MIXERS, Attention
from tdtrain.ops import attention, precision, recurrent

GRIDS = Path(__file__).parents[3] / "shared" / "data" / "grids"


def generated_fields(size):
    """Blobs of two kinds, and a smooth function of them that vanishes at the edges."""
    blur = partial(F.avg_pool2d, kernel_size=size // 4 + 1, stride=1, padding=size // 8)
    x = blur(torch.randn(2, size, size)) > 0
    bump = torch.linspace(0, torch.pi, size).sin()
    return x, blur(blur(2 - x.float())) * bump * bump[:, None]


def darcy_fields(size):
    if not GRIDS.is_dir():
        pytest.skip("needs the reference data")
    with np.load(GRIDS / f"darcy_test_{size}.npz") as data:
        return torch.tensor(data["x"][:2]), torch.tensor(data["y"][:2])


@pytest.mark.slow
@pytest.mark.parametrize(("fields", "size"), [(generated_fields, 16), (darcy_fields, 16), (darcy_fields, 32)])
@pytest.mark.parametrize("mixer", MIXERS)
def test_bf16_gradients_are_close_to_float32s(mixer, fields, size):
    torch.manual_seed(0)
    x, y = (field.float().unsqueeze(-1) for field in fields(size))
    model = LatticeModel(Lattice((size, size)), 1, 1, "axial", mixer, d_model=32, n_layers=6)

    def scaled_loss():
        prediction = model((x - x.mean()) / x.std()).float() * y.std() + y.mean()
        relative = (prediction - y).flatten(1).norm(dim=1) / y.flatten(1).norm(dim=1)
        return relative.sum() / 2**14  # bf16 must not care for the loss's scale, as float16 does

    with cuda_autocast():
        loss = scaled_loss()
    low, exact = (
        nn.utils.parameters_to_vector(
            each.contiguous() for each in torch.autograd.grad(value, model.parameters())
        )
        for value in (loss, scaled_loss())
    )
    error = (low - exact).norm() / exact.norm()
    print(f"{mixer}, {fields.__name__}, {size}²: {error:.2%}")
    assert error < 0.05


def test_the_emulation_follows_cudas_rules():
    x = torch.ones(1, 2, 2)
    with cuda_autocast():
        product = x @ x
        kinds = [product, product.sum(), product.exp(), product.sin(), nn.LSTM(2, 2)(x)[0]]
    assert [each.dtype for each in kinds] == [
        torch.bfloat16,
        torch.float32,
        torch.float32,
        torch.bfloat16,
        torch.float16,
    ]


@pytest.fixture
def fused_calls(monkeypatch):
    """The shape of the queries in each call of PyTorch's attention."""
    shapes, original = [], F.scaled_dot_product_attention

    def spy(q, *others, **options):
        shapes.append(q.shape)
        return original(q, *others, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    return shapes


@pytest.fixture
def small_grid(monkeypatch):
    monkeypatch.setattr(attention, "MOST_ROWS", 4)
    monkeypatch.setattr(recurrent, "MOST_STEPS", 4)


def test_attention_takes_at_most_65535_rows_at_once(fused_calls):
    model = LatticeModel(Lattice((64, 64, 64)), 1, 1, n_layers=3).to("meta")
    model(torch.empty(16, 64, 64, 64, 1, device="meta"))
    assert [shape[0] for shape in fused_calls] == [65_535, 1] * 3


@pytest.mark.parametrize("positions", ["none", "relative"])
@pytest.mark.parametrize("mask", ["dense", "per_step"])
def test_attention_in_pieces_and_with_padded_heads_is_the_same(mask, positions, small_grid, fused_calls):
    given = scene((3, 4), True, mask)
    model = LatticeModel(given.lattice, WIDTH, 1, d_model=12, n_layers=3, positions=positions).double()
    expected = model(given.x, given.present)  # rows this short take the CPU's own products
    assert not fused_calls
    with gpu_paths():
        y = model(given.x, given.present)
    assert {(shape[0] <= 4, shape[-1]) for shape in fused_calls} == {(True, 8)}
    assert_exact((y, gradients(y, model.parameters())), (expected, gradients(expected, model.parameters())))


@pytest.mark.parametrize(("d_model", "padded"), [(24, 8), (40, 16), (64, 16)])
def test_heads_are_padded_and_keep_their_scale(d_model, padded, fused_calls):
    mixer, x = Attention(d_model).double(), torch.randn(1, 5, d_model).double()
    with gpu_paths():
        assert_exact(mixer(x)[0], references.attention(mixer, x[0], False))
    assert fused_calls[0][-1] == padded


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_long_recurrence_carries_its_state_from_piece_to_piece(name, small_grid):
    mixer, x, lengths = small_mixer(name).double(), torch.randn(1, 11, WIDTH).double(), []
    expected = references.recurrent(mixer, x[0], False)
    mixer.first.cell.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    with gpu_paths():
        y = mixer(x)[0]
    assert lengths == [4, 4, 3]
    assert_exact((y, gradients(y, mixer.parameters())), (expected, gradients(expected, mixer.parameters())))


@pytest.mark.parametrize("kind", [LSTM, GRU])
def test_a_recurrence_in_eval_mode_tells_cudnn_of_the_backward_pass(kind):
    mixer, modes = kind(WIDTH).eval(), []
    mixer.first.cell.register_forward_pre_hook(lambda cell, _: modes.append(cell.training))
    for mode in (torch.enable_grad, torch.no_grad):
        with gpu_paths(), mode():
            mixer(torch.randn(1, 3, WIDTH))
    assert modes == [True, False]
    assert not any(module.training for module in mixer.modules())


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [LSTM, GRU])
def test_a_recurrence_leaves_autocast(kind):
    mixer, seen = kind(WIDTH).cuda(), []
    mixer.first.cell.register_forward_pre_hook(
        lambda _, inputs: seen.append((inputs[0].dtype, torch.is_autocast_enabled("cuda")))
    )
    with torch.autocast("cuda", torch.bfloat16):
        mixer(torch.randn(1, 3, WIDTH, device="cuda", dtype=torch.bfloat16))
    assert seen == [(torch.float32, False)]


@pytest.mark.parametrize(
    ("composition", "mixer", "budget"),
    [
        ("flatten", "attention", 175),
        ("kernel", "attention", 400),
        ("axial", "mamba", 730),
        ("axial", "s4d", 670),
    ],
)
def test_a_default_step_keeps_to_its_budget_of_launches(composition, mixer, budget):
    model, x = LatticeModel(Lattice((8, 8)), 1, 1, composition, mixer, 32, 4), torch.randn(2, 8, 8, 1)
    with OperatorLog() as log:
        with cuda_autocast():
            loss = (model(x) - x).square().mean()
        loss.backward()
    launches = sum(call.launches for call in log.calls)
    print(f"{composition}, {mixer}: {launches} launches, and {len(log.calls)} operators with the views")
    assert budget / 2 < launches <= budget


@pytest.mark.parametrize(("composition", "mixer"), [("kernel", "attention"), ("axial", "mamba")])
def test_casting_weights_together_gives_autocasts_own_bits(composition, mixer, monkeypatch):
    model, x = LatticeModel(Lattice((3, 3)), 1, 1, composition, mixer, 12), torch.randn(2, 3, 3, 1)
    model.stack.branches[0].requires_grad_(False)
    model.stack.branches[-1].forward = lambda h, _: h  # its weights must get no gradient, and not zeros
    results = []
    for limit in (precision.SMALL_MODEL, 0):
        monkeypatch.setattr(precision, "SMALL_MODEL", limit)
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16), OperatorLog() as log:
            y = model(x)
        y.sum().backward()
        assert any(call.name == "_foreach_copy_" for call in log.calls) == bool(limit)
        results.append([y, *(p.grad for p in model.parameters())])
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_weights_cast_together_can_accumulate_gradients_be_clipped_and_infer():
    model, x = LatticeModel(Lattice((3,)), 1, 1, d_model=8), torch.randn(2, 3, 1)
    norms = []
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            y = model(x)
        y.sum().backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1e9))
    torch.testing.assert_close(norms[1], 2 * norms[0])
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        assert torch.equal(model(x), y)


@pytest.mark.slow
@pytest.mark.parametrize("mixer", ["s4d", "mamba"])
def test_state_spaces_compile_to_one_graph_under_autocast(mixer):
    torch._dynamo.reset()
    mixer, x = MIXERS[mixer](WIDTH), torch.randn(3, 4, WIDTH)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = torch.compile(mixer, backend="aot_eager", fullgraph=True)(x), mixer(x)
    compiled, eager = (torch.cat([g.flatten() for g in gradients(y, mixer.parameters())]) for y in outputs)
    assert (compiled - eager).norm() < 0.02 * eager.norm()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("mixer", MIXERS)
def test_a_model_can_be_converted_to_another_precision(mixer, dtype):
    given = scene((3, 35), True, "per_step", steps=2, share=0.95)
    for composition, paths in zip(COMPOSITIONS, (gpu_paths, torch.enable_grad) * 2, strict=True):
        positions = "rotary" if mixer == "attention" else "factorized"
        model = LatticeModel(given.lattice, WIDTH, 1, composition, mixer, 16, 3, 2, 0, positions)
        converted = copy.deepcopy(model).to(dtype)
        with paths():
            y = converted(given.x.to(dtype), given.present)
        assert y.dtype == dtype
        assert (y - model(given.x.float(), given.present)).norm() < 0.05 * y.norm()
        assert all(gradient.isfinite().all() for gradient in gradients(y, converted.parameters()))
