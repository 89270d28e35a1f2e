"""Windows, scans, hybrids, stages, tubelets and conditions give the CPU's numbers on a card."""

import pytest
import torch
from scenes import WIDTH, gradients, scene
from small_tasks import TASKS, keys

import tdtrain
from tdtrain import LatticeModel

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.usefixtures("no_figures")]
BLOCKS = {"norm": "rms", "mlp": "swiglu", "stages": [2, 1], "time_patch": 2, "d_model": 16}
PARTS = {
    "window": BLOCKS | {"window": 2, "scan": "hilbert"},
    "flatten": BLOCKS | {"scan": "cyclic"},
    "axial": BLOCKS | {"pool": "mean"},
}


@pytest.mark.parametrize("mask", ["dense", "fixed", "per_step"])
@pytest.mark.parametrize("composition", PARTS)
def test_outputs_and_gradients_are_equal_in_float64_and_close_in_bf16(composition, mask):
    given, condition, results = scene((3, 5), True, mask, steps=7), torch.randn(2, 2), []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        options = PARTS[composition] | {"d_condition": 2, "positions": "relative"}
        model = LatticeModel(given.lattice, WIDTH, 2, composition, ["mamba", "attention"], **options)
        y = model.to(device, torch.float64)(given.x.to(device), given.present, condition.to(device))
        results.append([value.cpu() for value in (y, *gradients(y, model.parameters()))])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)

    with torch.autocast("cuda", torch.bfloat16):
        y = model.float()(given.x.float().cuda(), given.present, condition.cuda())
    assert (y.cpu() - results[0][0]).norm() < 0.05 * results[0][0].norm()
    assert all(gradient.isfinite().all() for gradient in gradients(y, model.parameters()))


def test_a_run_with_stochastic_depth_resumes_exactly(stop_at):
    model = PARTS["window"] | {"name": "window", "mixers": ["conv", "attention"], "drop_path": 0.5}
    model |= {"stages": [1, 1]}
    exact, task = keys(model=model, trainer={"deterministic": True}), TASKS["diffusion"]().task
    whole = tdtrain.train(task, **exact)
    stop_at(3)
    with pytest.raises(tdtrain.Interrupted):
        tdtrain.train(task, **exact, out="run")
    resumed = tdtrain.train(task, **exact, out="run")
    assert resumed.config["trainer"]["accelerator"] == "cuda"
    assert resumed.history["train/loss"].equals(whole.history["train/loss"])
