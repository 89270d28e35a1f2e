"""How an operation picks its route, and the routes that are written in PyTorch."""

import pytest
import torch
from emulation import gpu_paths
from scenes import assert_exact, gradients

from tdtrain import Lattice, LatticeModel
from tdtrain.mixers import MIXERS
from tdtrain.ops import attend, rms_norm
from tdtrain.ops.routes import Operation


def test_a_call_takes_the_first_route_for_its_device_and_dtype_that_does_not_decline():
    name = Operation(lambda x: "twin")
    name.route("cpu", torch.float32)(lambda x: "short" if len(x) < 3 else None)
    name.route("gpu", torch.float32, torch.bfloat16)(lambda x: "gpu")
    name.route("any", torch.float32)(lambda x: "any")
    inputs = [torch.ones(2), torch.ones(3), torch.ones(2).bfloat16(), torch.ones(2).double()]
    assert [name(x) for x in inputs] == ["short", "any", "twin", "twin"]
    with gpu_paths():
        assert [name(x) for x in inputs] == ["gpu", "gpu", "gpu", "twin"]


@pytest.mark.parametrize("paths", [torch.enable_grad, gpu_paths])
@pytest.mark.parametrize("length", [5, 20])
@pytest.mark.parametrize("seen", ["all", "causal", "mask", "bias"])
def test_each_route_of_attention_has_its_twins_first_and_second_derivatives(seen, length, paths):
    torch.manual_seed(0)
    leaves = torch.randn(3, 2, 2, length, 3, dtype=torch.float64).requires_grad_().unbind()
    bias = torch.randn(2, 1, length, length, dtype=torch.float64)
    mask = {"mask": (bias > 0) | torch.eye(length, dtype=torch.bool), "bias": bias}.get(seen)

    def results(function):
        y = function(*leaves, mask, seen == "causal")
        slopes = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        first = torch.autograd.grad(y.sin().sum(), leaves, retain_graph=True)
        return y, first, gradients(torch.stack(slopes), leaves)

    with paths():
        actual = results(attend)
    assert_exact(actual, results(attend.twin))


def test_the_rms_norms_derivatives_agree_with_differences():
    x = torch.randn(3, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    assert_exact(rms_norm(x, 0.1), rms_norm.twin(x, 0.1))
    assert torch.autograd.gradcheck(rms_norm, (x, 0.1))
    assert torch.autograd.gradgradcheck(rms_norm, (x, 0.1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        *({"mixer": name} for name in MIXERS),
        {"positions": "rotary"},
        {"positions": "relative", "composition": "flatten"},
        {"composition": "kernel"},
        {"composition": "kernel", "kernel": "per_line"},
    ],
    ids=str,
)
def test_a_second_derivative_agrees_with_differences_of_the_first(options, dtype):
    torch.manual_seed(0)
    model = LatticeModel(Lattice((2, 35)), 1, 1, d_model=16, n_layers=2, **options)
    x, direction = torch.randn(2, 1, 2, 35, 1, dtype=torch.float64)

    def slope(x, again):
        loss = model.to(x.dtype)(x.requires_grad_()).sin().sum()
        return torch.autograd.grad(loss, x, create_graph=again)[0]

    expected = (slope(x + 1e-6 * direction, False) - slope(x - 1e-6 * direction, False)) / 2e-6
    x = x.to(dtype)
    (curvature,) = torch.autograd.grad((slope(x, True) * direction).sum(), x)
    assert (curvature - expected).norm() < 1e-3 * expected.norm()
