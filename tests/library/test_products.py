"""The route through oneDNN, forced on whatever the CPU, against PyTorch's own in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from tdtrain import Lattice, LatticeModel
from tdtrain.costs.meter import Meter
from tdtrain.mixers import products
from tdtrain.mixers.products import linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True, scope="module")
def _through_onednn():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "PREFERS_ONEDNN", True)
        patch.setattr(products, "LEAST_WORK", 1)
        yield


def two_derivatives(function, *inputs):
    inputs = [each.clone().requires_grad_() for each in inputs]
    y = function(*inputs).sin_()
    first = torch.autograd.grad(y.sum(), inputs, create_graph=True)
    return y, *first, *torch.autograd.grad(sum(each.square().mean() for each in first), inputs)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.integers(1, 5), max_size=3), st.integers(1, 40), st.integers(1, 40), st.booleans())
def test_outputs_and_two_derivatives_are_pytorchs(leading, d_input, d_output, has_bias):
    torch.manual_seed(0)
    inputs = [torch.randn(*leading, d_input), torch.randn(d_output, d_input) / d_input]
    inputs += [torch.randn(d_output)] * has_bias
    expected = two_derivatives(F.linear, *(each.double() for each in inputs))
    actual = two_derivatives(linear, *inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_the_route_is_taken_and_its_arithmetic_is_counted():
    with Meter() as meter:
        linear(torch.randn(3, 5, 7), torch.randn(11, 7))
    assert meter.flops == {"_linear_pointwise": 2 * 3 * 5 * 7 * 11}


def test_autocast_and_vmap_still_apply():
    x, weight = torch.randn(3, 5, 7), torch.randn(11, 7)
    with torch.autocast("cpu", torch.bfloat16):
        assert linear(x, weight).dtype == torch.bfloat16
    torch.testing.assert_close(torch.vmap(linear, (0, None))(x, weight), x @ weight.T)


@pytest.mark.parametrize("mixer", ["attention", "mamba", "longconv"])
def test_a_model_gives_the_same_by_either_route(mixer, monkeypatch):
    model, x = LatticeModel(Lattice((4, 5)), 2, 3, "axial", mixer=mixer, d_model=16), torch.randn(2, 4, 5, 2)

    def output_and_gradients():
        y = model(x)
        return y, *torch.autograd.grad(y.square().mean(), list(model.parameters()))

    by_onednn = output_and_gradients()
    monkeypatch.setattr(products, "PREFERS_ONEDNN", False)
    torch.testing.assert_close(by_onednn, output_and_gradients())
