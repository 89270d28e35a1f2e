"""Exported models, with a mask as an input."""

import numpy as np
import pytest
import torch

import tdtrain
from tdtrain import Lattice, LatticeModel, UsageError
from tdtrain.cli.main import main

HOLED = torch.arange(20).view(4, 5) % 7 > 0


@pytest.mark.parametrize("valid", [None, HOLED], ids=["dense", "holed"])
@pytest.mark.parametrize(
    "options",
    [
        {"composition": "flatten", "positions": "rotary", "n_heads": 1},
        {"composition": "flatten", "mixer": "mamba", "scan": "hilbert"},
        {"composition": "axial", "mixer": ["gru", "attention", "conv", "s4d"], "n_layers": 12},
        {"composition": "axial", "pool": "cls", "patch": 2, "overlap": 1, "d_cell": 4},
        {"composition": "window", "window": 2, "stages": [1, 1], "time_patch": 2},
        {"composition": "window", "window": 3, "mixer": "lstm", "stages": [1, 1], "pool": "mean"},
        {"composition": "kernel"},
        {"composition": "kernel", "kernel": "per_line"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_the_traced_form_of_a_mask_equals_the_packed_one(options, valid, monkeypatch):
    torch.manual_seed(0)
    model = LatticeModel(Lattice((4, 5), valid=valid, time=True), 2, 3, d_model=8, **options).double()
    present = torch.rand(4, 3, 4, 5) < torch.tensor([0.0, 0.15, 0.6, 1.0]).view(-1, 1, 1, 1)
    x = torch.where(present[..., None], torch.randn(4, 3, 4, 5, 2).double(), torch.nan)
    with torch.no_grad():
        packed = model(x, present)
        monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
        monkeypatch.setattr("tdtrain.models.mask_indexer.sample_layouts", None)
        torch.testing.assert_close(model(x, present), packed)


def small_run(task=None, **keys):
    task = {"name": "cumsum", "shape": [3, 4], "n_val": 2, "n_test": 2} | (task or {})
    model = {"name": "axial", "d_model": 8, "n_layers": 2} | keys.pop("model", {})
    return tdtrain.train(task, model=model, trainer={"max_steps": 2}, out="run", check_memory=False, **keys)


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(
    ("keys", "flags"),
    [({"task": {"occupancy": 0.6}}, []), ({"mixer": "conv", "model": {"patch": 2}}, ["mask=true"])],
)
def test_onnx_runs_with_any_mask_and_batch(keys, flags):
    onnxruntime = pytest.importorskip("onnxruntime")
    run = small_run(**keys)
    assert main(["export", "run=run", "output=model.onnx", *flags]) == 0
    session, rng = onnxruntime.InferenceSession("model.onnx"), np.random.default_rng(0)
    present = rng.random((7, 3, 4)) < np.linspace(0, 1, 7)[:, None, None]
    shape = (7, 3, 4, run.model.description.d_input)
    x = np.where(present[..., None], rng.normal(size=shape), np.nan).astype(np.float32)
    (y,) = session.run(["y"], {"x": x, "present": present})
    expected = run.model.infer(torch.from_numpy(x), torch.from_numpy(present))
    torch.testing.assert_close(torch.from_numpy(y), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_a_file_that_differs_from_the_model_is_not_written(monkeypatch, tmp_path):
    run = small_run({"occupancy": 0.6})
    monkeypatch.setattr("tdtrain.lattice.traced_packing._only", lambda kept, values: values)
    with pytest.raises(UsageError, match="not close"):
        run.export("model.pt2")
    assert not (tmp_path / "model.pt2").exists()
