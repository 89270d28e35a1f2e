import pytest
import torch
from lightning import Trainer
from torch._dynamo.testing import CompileCounterWithBackend

import tdtrain
from tdtrain import Lattice, LatticeModel
from tdtrain.data import Description
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.training.compiling import compile_in_place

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


@pytest.fixture
def counter(monkeypatch):
    """Of the graphs of whatever is compiled in place, which may hold no break."""
    counter, original = CompileCounterWithBackend("eager"), torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda *given, **options: original(*given, **options, backend=counter, fullgraph=True),
    )
    return counter


@pytest.mark.parametrize(
    "options",
    [
        {"composition": "flatten", "pool": "cls", "patch": 2},
        {"composition": "flatten", "mixer": "mamba"},
        {"composition": "axial", "positions": "relative", "n_layers": 2},
        {"composition": "window", "mixer": ["mamba", "attention"], "stages": [1, 1], "n_layers": None},
        {"composition": "kernel", "kernel": "per_line", "gate": "linear", "mixer": "mamba"},
    ],
    ids=str,
)
def test_one_graph_serves_masks_from_sparse_to_full(options):
    model = LatticeModel(Lattice((24,), time=True), 1, 1, **{"d_model": 8, "n_layers": 1} | options).double()
    counter, indexer = CompileCounterWithBackend("eager"), model.mask_indexer(bucketed=True)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for share in (0.5, 0.05, 1, 0.2, 0.8):
        x, present = torch.randn(3, 2, 24, 1, dtype=torch.float64), torch.rand(3, 2, 24) < share
        found = outputs_and_gradients(compiled, x, indexer(present))
        torch.testing.assert_close(found, outputs_and_gradients(model, x, present))
    assert counter.frame_count == 1


def test_a_bare_mask_is_indexed_before_the_graph():
    model, counter = (
        LatticeModel(Lattice((6, 6)), 1, 1, d_model=8, n_layers=2),
        CompileCounterWithBackend("eager"),
    )
    compiled = torch.compile(model, backend=counter)
    for share in (0.5, 0.1, 0.9):
        x, present = torch.randn(8, 6, 6, 1), torch.rand(8, 6, 6) < share
        torch.testing.assert_close(compiled(x, present), model(x, present))
    assert counter.frame_count == 1


def test_a_run_with_a_mask_for_each_sample_has_one_graph(counter, tmp_path, no_figures):
    task = {"name": "occupancy", "shape": [6, 6]}
    model = {"name": "axial", "d_model": 8, "n_layers": 2}
    tdtrain.train(task, model=model, compile=True, trainer={"max_steps": 30}, out=tmp_path)
    assert counter.frame_count == 1


def test_mixers_that_take_rows_are_compiled_alone_and_stop_recompiling(counter):
    lattice = Lattice((6, 6))
    network = LatticeModel(lattice, 1, 1, mixer="longconv", d_model=8, n_layers=2)
    compile_in_place(predictor := ScaledModel(network, Description(lattice, 1, 1)), varying_mask=True)
    counts = []
    for _ in range(12):
        predictor(torch.randn(8, 6, 6, 1), torch.rand(8, 6, 6) < 0.5)
        counts.append(counter.frame_count)
    assert 0 < counts[3] == counts[-1] < 6


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("trainer", "off", "mode"),
    [({}, "", "reduce-overhead"), ({"accumulate_grad_batches": 2}, "", None), ({}, "cuda graphs", None)],
)
def test_cuda_graphs_are_asked_for_unless_gradients_outlive_a_batch(trainer, off, mode, monkeypatch):
    modes, task = [], tdtrain.tasks.Occupancy(shape=(4, 4))
    monkeypatch.setattr(ScaledModel, "compile", lambda self, mode: modes.append(mode))
    monkeypatch.setenv("TDTRAIN_ROUTES_OFF", off)
    quiet = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0}
    module = tdtrain.LatticeModule.for_task(task, model="axial", compile=True)
    Trainer(accelerator="cuda", devices=1, max_steps=2, **quiet | trainer).fit(
        module, tdtrain.LatticeDataModule(task)
    )
    assert modes == [mode]
