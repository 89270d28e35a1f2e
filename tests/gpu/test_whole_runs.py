"""`trainer=gpu` as it is shipped, through every task, model and command."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from commands import ROOT, weight_bytes
from lightning import Callback
from own_modules import Mine, Regressor, Sums, TwoPlayers
from own_parts import SignalAt
from small_tasks import TASKS, TINY_MODEL, keys, slow_but

import tdtrain
from tdtrain.compose import COMPOSITIONS
from tdtrain.data import Task
from tdtrain.mixers import MIXERS
from tdtrain.tasks import Cumsum

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_figures")]
RIVALS = sorted({file.stem for file in (ROOT / "conf/model").glob("*.yaml")} - set(COMPOSITIONS))


def numbers(predictions):
    if isinstance(predictions, pd.DataFrame):
        return predictions.select_dtypes("number").to_numpy(float)
    return np.asarray(predictions.to_array() if hasattr(predictions, "to_array") else predictions, float)


def assert_trained_on_the_card(run):
    assert run.config["trainer"]["accelerator"] == "cuda"
    assert run.result["steps"] == 4
    assert np.isfinite(run.result["test"][run.result["metric"]])


def test_every_shipped_task_has_a_small_instance():
    assert TASKS.keys() >= {file.stem for file in (ROOT / "conf/task").glob("*.yaml")}


def test_the_preset_computes_in_bf16_with_tf32_allowed():
    seen = set()

    class Watch(Callback):
        def on_train_start(self, trainer, module):
            def note(layer, inputs, output):
                if layer.training:
                    seen.add((output.device.type, output.dtype, torch.backends.cuda.matmul.allow_tf32))

            module.get_submodule("model.model.head").register_forward_hook(note)

    run = tdtrain.train(TASKS["cumsum"]().task, **keys(), callbacks=[Watch()])
    if run.config["trainer"]["precision"] == "32-true":
        pytest.skip("this card has no bf16")
    assert seen == {("cuda", torch.bfloat16, True)}
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("name", slow_but(["diffusion"], TASKS))
def test_a_task_trains_resumes_evaluates_predicts_and_exports(name, stop_at):
    task, new_data = TASKS[name]()
    stop_at(3)
    with pytest.raises(tdtrain.Interrupted):
        tdtrain.train(task, **keys(), out="run")
    assert_trained_on_the_card(tdtrain.train(task, **keys(), out="run"))

    on_card, on_cpu = (tdtrain.Run("run", device=device, trust_code=True) for device in ("auto", "cpu"))
    assert on_card.device.type == "cuda"
    scores = [run.evaluate(task if isinstance(task, Task) else None)["test"] for run in (on_card, on_cpu)]
    assert scores[0] == pytest.approx(scores[1], rel=0.02, abs=0.02, nan_ok=True)  # cuDNN uses TF32
    found, expected = (numbers(run.predict(new_data)) for run in (on_card, on_cpu))
    assert np.isclose(found, expected, rtol=0.01, atol=0.01, equal_nan=True).mean() > 0.95  # classes may tie
    if not isinstance(new_data, tuple):  # a run with a mask for each sample cannot be exported
        program = torch.export.load(on_card.export("model.pt2"))
        assert all(weight.is_cpu for weight in program.state_dict.values())


@pytest.mark.slow
@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("composition", COMPOSITIONS)
def test_each_composition_trains_with_each_mixer(composition, mixer):
    model = TINY_MODEL | {"name": composition}
    assert_trained_on_the_card(tdtrain.train(TASKS["diffusion"]().task, **keys(model=model), mixer=mixer))


@pytest.mark.parametrize("rival", slow_but(["unet"], RIVALS))
def test_each_rival_trains(rival):
    task = TASKS["cumsum"]().task | {"shape": [4, 4]}
    assert_trained_on_the_card(tdtrain.train(task, **keys(model={"name": rival, "d_model": 8})))


def test_a_task_may_give_expanded_tensors():
    class SameTargets(Cumsum):
        def train_batch(self, draw):
            batch = super().train_batch(draw)
            return batch._replace(y=batch.y[:1].expand_as(batch.y))

    assert_trained_on_the_card(tdtrain.train(SameTargets(shape=[3, 4], n_val=5, n_test=5), **keys()))


def worst_error(prediction, target):
    return float(np.abs(prediction.numpy() - target.numpy()).max())


OPTIONS = {
    "a NumPy metric": {"metrics": {"worst": worst_error}},
    "a loss module": {"loss": "huber"},
    "recomputation": {"model": TINY_MODEL | {"name": "axial", "checkpoint": True, "dropout": 0.1}},
    "patches": {"model": TINY_MODEL | {"patch": 2, "overlap": 1, "d_cell": 4, "positions": "rotary"}},
    "accumulation": {"trainer": {"accumulate_grad_batches": 2}},
    "AdamW with an average": {"optim": {"name": "adamw", "ema": 0.9}},
    "float16": {"trainer": {"precision": "16-mixed"}},
    "workers": {"num_workers": 1},
}


@pytest.mark.parametrize("option", slow_but(["a NumPy metric"], OPTIONS))
def test_an_option_trains(option):
    assert_trained_on_the_card(tdtrain.train(TASKS["cumsum"]().task, **keys(**OPTIONS[option])))


@pytest.mark.slow
def test_a_run_starts_from_another_and_is_extended():
    task = TASKS["cumsum"]().task
    source = tdtrain.train(task, **keys("cpu"))
    assert_trained_on_the_card(tdtrain.train(task, **keys(), init_from=str(source.path), out="run"))
    assert tdtrain.train(out="run", trainer={"max_steps": 6}).result["steps"] == 6


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["auto", "16-mixed"])
def test_a_resume_is_exact(precision, stop_at):
    """With dropout, whose noise comes from the card's own generator."""
    exact = keys(model=TINY_MODEL | {"dropout": 0.2}, trainer={"precision": precision, "deterministic": True})
    task = TASKS["cumsum"]().task
    tdtrain.train(task, **exact, out="whole")
    stop_at(1)
    with pytest.raises(tdtrain.Interrupted):
        tdtrain.train(task, **exact, out="broken")
    tdtrain.train(task, **exact, out="broken")
    assert weight_bytes(Path("broken")) == weight_bytes(Path("whole"))


@pytest.mark.slow
def test_a_subclass_of_the_module_trains():
    assert_trained_on_the_card(tdtrain.train(TASKS["transpose"]().task, module=Mine, **keys()))


@pytest.mark.parametrize("kind", [Regressor, pytest.param(TwoPlayers, marks=pytest.mark.slow)])
def test_a_module_and_a_datamodule_of_your_own_train_resume_and_predict(kind):
    def train(out, **more):
        torch.manual_seed(0)
        trainer = {"name": "gpu", "max_steps": 12, "deterministic": True}
        return tdtrain.train(module=kind(), datamodule=Sums(), trainer=trainer, out=out, **more)

    whole = train("whole")
    with pytest.raises(tdtrain.Interrupted):
        train("broken", callbacks={"stop": SignalAt(4)})
    assert weight_bytes(train("broken", callbacks={"stop": None}).path) == weight_bytes(whole.path)
    x = torch.randn(3, 2)
    on_card, on_cpu = (tdtrain.Run("whole", device=device, trust_code=True) for device in ("cuda", "cpu"))
    torch.testing.assert_close(on_card.predict(x), on_cpu.predict(x), atol=1e-4, rtol=1e-4)


def test_cost_measures_on_the_card():
    table = tdtrain.cost(TASKS["cumsum"]().task, ["axial/lstm", "kernel"], **keys())
    assert table.attrs["device_name"] == torch.cuda.get_device_name()
    assert table["fits"].all()
    assert (table[["flops", "tensor_memory", "step_seconds"]] > 0).all(axis=None)


@pytest.mark.slow
def test_compare_trains_its_candidates_on_the_card():
    tdtrain.compare(
        TASKS["cumsum"]().task, ["axial", "flatten"], seeds=1, lrs=[0.01], **keys(), out="compared"
    )
    runs = [tdtrain.Run(file.parent) for file in Path("compared/runs").rglob("result.json")]
    assert len(runs) == 2
    for run in runs:
        assert_trained_on_the_card(run)
