import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tdtrain import Lattice, LatticeModel
from tdtrain.data import Description
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.training.module import compile_in_place

pytestmark = pytest.mark.slow
HOLES = torch.tensor([[1, 1, 1, 1], [0, 1, 0, 0], [1, 0, 1, 0]], dtype=torch.bool)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    torch.manual_seed(0)


def outputs_and_gradients(model, *inputs):
    y = model(*inputs)
    return y, torch.autograd.grad(y.square().sum(), list(model.parameters()))


@pytest.mark.parametrize(
    ("composition", "mixer", "valid"),
    [
        ("flatten", "attention", None),
        ("axial", "attention", HOLES),
        ("kernel", "attention", HOLES),
        ("axial", "conv", HOLES),
        ("axial", "s4d", None),
        ("axial", "mamba", HOLES),
    ],
)
def test_one_graph_serves_every_batch_and_agrees_with_the_eager_paths(composition, mixer, valid):
    model = LatticeModel(Lattice((3, 4), valid=valid, time=True), 1, 1, composition, mixer, 8, 3, 2).double()
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=False)
    for x in torch.randn(2, 2, 3, 3, 4, 1, dtype=torch.float64):
        torch.testing.assert_close(outputs_and_gradients(compiled, x), outputs_and_gradients(model, x))
    assert counter.frame_count == 1


def test_a_mask_per_sample_stops_recompiling(monkeypatch):
    counter, original = CompileCounterWithBackend("eager"), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda *given, **options: original(*given, **options, backend=counter)
    )
    lattice = Lattice((6, 6))
    predictor = ScaledModel(LatticeModel(lattice, 1, 1, d_model=8, n_layers=2), Description(lattice, 1, 1))
    compile_in_place(predictor, varying_mask=True)
    counts = []
    for _ in range(12):
        predictor(torch.randn(8, 6, 6, 1), torch.rand(8, 6, 6) < 0.5)
        counts.append(counter.frame_count)
    assert 0 < counts[3] == counts[-1] < 6
