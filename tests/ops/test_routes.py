"""Models take the C++ kernels, and nothing that users do with a model can tell."""

import copy
import ctypes
import os

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from tdtrain import Lattice, LatticeModel
from tdtrain.ops import library, linear

pytestmark = pytest.mark.skipif(
    library.instruction_set() is None, reason="the kernels do not suit this machine"
)
KINDS = {
    "axial": {},
    "flatten": {"composition": "flatten"},
    "wide": {"d_model": 72},
    "class token": {"pool": "cls"},
    "per line": {"composition": "kernel", "kernel": "per_line"},
    "one head": {"composition": "kernel", "kernel": "per_line", "n_heads": 1},
    "backward": {"directions": "backward", "causal": False},
    "lstm": {"mixer": "lstm"},
    "gru": {"mixer": "gru"},
    "conv": {"mixer": "conv"},
}


def small_model(**options):
    torch.manual_seed(0)
    lattice = Lattice((3, 4), time=True, valid=torch.arange(12).view(3, 4) % 5 > 0)
    return LatticeModel(lattice, 2, 3, **{"d_model": 8, "n_layers": 3} | options), torch.randn(2, 3, 3, 4, 2)


def kernels_behind(y):
    nodes, found = {y.grad_fn}, set()
    while nodes:
        found |= nodes
        nodes = {source for node in nodes for source, _ in node.next_functions if source is not None} - found
    return {type(node.kernel).__name__ for node in found if hasattr(node, "kernel")}


def assert_as_in_float64(results, model, x):
    expected = results(copy.deepcopy(model).double(), x.double())
    torch.testing.assert_close(results(model, x), expected, rtol=1e-3, atol=1e-4, check_dtype=False)


@pytest.fixture
def fresh_library():
    library.library.cache_clear()
    yield
    library.library.cache_clear()


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("axial", {"_AttentionBlock", "_MLPBlock"}),
        ("flatten", {"_AttentionBlock"}),
        ("wide", {"_Attention", "Affine"}),
        ("per line", {"_Attention"}),
        ("lstm", {"_Steps"}),
        ("gru", {"_Steps"}),
        ("conv", {"_GatedConv"}),
    ],
)
def test_the_kernels_are_taken(kind, expected):
    model, x = small_model(**KINDS[kind])
    assert kernels_behind(model(x)) >= expected
    assert not kernels_behind(model.double()(x.double()))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_gives_the_outputs_and_gradients_of_float64(kind, masked):
    model, x = small_model(**KINDS[kind])
    present = torch.rand(x.shape[:-1]) < 0.7 if masked else None

    def results(model, x):
        y = model(x, present)
        return y, *torch.autograd.grad(y.sin().sum(), [*model.parameters()])

    assert_as_in_float64(results, model, x)


@pytest.mark.parametrize("kind", ["axial", "wide", "per line", "lstm", "gru", "conv"])
def test_a_loss_may_hold_a_derivative(kind):
    def results(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return slope, *torch.autograd.grad(slope.square().mean(), [*model.parameters()])

    assert_as_in_float64(results, *small_model(**KINDS[kind]))


@pytest.mark.parametrize(
    "results",
    [
        lambda model, x: torch.autograd.functional.jacobian(
            lambda x: model(x).sum((0, 1, 2, 3)), x, vectorize=True
        ),
        lambda model, x: torch.func.jvp(model, (x,), (x.cos(),)),
        lambda model, x: torch.vmap(model)(x.unsqueeze(1)),
    ],
    ids=["batched gradients", "forward mode", "vmap"],
)
def test_pytorchs_transforms_apply(results):
    assert_as_in_float64(results, *small_model())


@pytest.mark.parametrize("kind", ["axial", "per line", "lstm"])
@pytest.mark.slow
def test_a_hook_on_any_layer_is_called(kind):
    model, x = small_model(**KINDS[kind])

    def hooked(model, x):
        called = set()
        for name, module in model.named_modules():
            with module.register_forward_hook(lambda *_, name=name: called.add(name)):
                model(x)
        return called

    assert hooked(model, x) == hooked(model.double(), x.double())


def test_layers_that_a_user_changes_are_respected():
    model, x = small_model()
    attention, mlp, other = (model.stack.branches[i] for i in (0, 1, 3))
    parametrizations.weight_norm(attention.op.mixer.qkv)
    mlp.op.up = nn.Sequential(mlp.op.up, nn.Tanh())
    other.norm = nn.LayerNorm(8, bias=False)
    with torch.no_grad():
        prune.l1_unstructured(model.stack.branches[5].op.down, "weight", 0.5)
    model.embed.requires_grad_(False)
    assert_as_in_float64(lambda model, x: model(x), model, x)


def test_dropout_drops_the_update_and_not_the_stream():
    model, x = small_model(dropout=1.0)
    bare = copy.deepcopy(model)
    del bare.stack.branches[:]
    assert torch.equal(model(x), bare(x))


def test_wrong_shapes_get_pytorchs_own_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        linear(torch.ones(2, 3), torch.ones(4, 5))


def test_the_switch_turns_the_kernels_off(fresh_library, monkeypatch):
    monkeypatch.setenv("TDTRAIN_NATIVE", "0")
    model, x = small_model()
    assert not kernels_behind(model(x))


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_working_compiler_a_model_says_so_once_and_runs(compiler, fresh_library, monkeypatch):
    model, x = small_model()
    expected = model(x)
    monkeypatch.setenv("CXX", compiler)
    library.library.cache_clear()
    with pytest.warns(UserWarning, match="could not compile.*" + compiler) as warned:
        actual = model(x)
    assert len(warned) == 1 and not kernels_behind(actual)
    torch.testing.assert_close(actual, expected)


def test_the_kernels_are_compiled_once_for_each_source(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "SOURCES", tmp_path)
    (tmp_path / "only.cpp").write_text("int one;")
    first = library.built("AVX2")
    os.utime(first, (0, 0))
    assert library.built("AVX2").stat().st_mtime == 0
    (tmp_path / "only.cpp").write_text("int another;")
    assert library.built("AVX2") != first


@pytest.mark.parametrize(
    "damage", [lambda data: data[:5000], lambda data: b"", lambda data: b"\0" + data[1:]]
)
def test_a_damaged_library_is_compiled_again(damage, tmp_path, monkeypatch):
    monkeypatch.setattr(library, "SOURCES", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "only.cpp").write_text('extern "C" int seven() { return 7; }')
    path = library.built("AVX2")
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert library.built("AVX2").read_bytes() != damaged
    assert ctypes.CDLL(path).seven() == 7
