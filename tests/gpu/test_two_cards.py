"""`trainer=ddp` as it is shipped, on two cards."""

import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from commands import weight_bytes, weight_gap
from lightning import Callback
from own_modules import Regressor, Sums
from small_tasks import TASKS, TINY_MODEL, keys

import tdtrain

pytestmark = [pytest.mark.gpu(cards=2), pytest.mark.slow]


def on_two(trainer=None, **others):
    return keys("ddp", trainer={"devices": 2} | (trainer or {}), **others)


class OnLastRank(Callback):
    """Acts once, in the last process alone, during the second step."""

    def __init__(self, action):
        self.action = action

    def on_before_backward(self, trainer, module, loss):
        if trainer.global_step == 1 and trainer.global_rank == trainer.world_size - 1:
            self.action(trainer)


@pytest.mark.parametrize("name", TASKS)
def test_a_task_trains(name):
    run = tdtrain.train(TASKS[name]().task, **keys("ddp", batch_size=8))
    assert run.config["trainer"]["accelerator"] == "cuda"
    assert run.config["trainer"]["devices"] == torch.cuda.device_count()
    assert np.isfinite(run.result["test"][run.result["metric"]])


def test_a_module_and_a_datamodule_of_your_own_train():
    run = tdtrain.train(module=Regressor(), datamodule=Sums(), trainer={"name": "ddp", "max_steps": 12})
    assert run.config["trainer"]["accelerator"] == "cuda"
    assert run.result["val"]["loss"] < run.history["val/loss"].dropna().iloc[0]


def test_two_cards_train_as_one_does():
    task, exact = TASKS["cumsum"]().task, {"precision": "64-true"}
    one, two = tdtrain.train(task, **keys(trainer=exact)), tdtrain.train(task, **on_two(exact))
    assert weight_gap(one.path, two.path) < 1e-6
    assert two.result["test"] == pytest.approx(one.result["test"], rel=1e-5)


def test_a_resume_is_exact():
    task = TASKS["cumsum"]().task
    exact = on_two({"deterministic": True}, model=TINY_MODEL | {"dropout": 0.2})
    tdtrain.train(task, **exact, out="whole")
    stop = OnLastRank(lambda trainer: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(tdtrain.Interrupted):
        tdtrain.train(task, **exact, callbacks={"stop": stop}, out="broken")
    tdtrain.train(task, **exact, callbacks={"stop": None}, out="broken")
    assert weight_bytes(Path("broken")) == weight_bytes(Path("whole"))


def test_an_error_on_one_card_is_reported_and_leaves_no_process():
    """The other waits in a collective, so this one would wait for ever if it tried to leave the group."""

    def fail(trainer):
        raise ValueError(f"raised by process {psutil.Process().pid}")

    with pytest.raises(ValueError, match="raised by process") as raised:
        tdtrain.train(TASKS["cumsum"]().task, **on_two(), callbacks=[OnLastRank(fail)])
    assert not psutil.pid_exists(int(str(raised.value).split()[-1]))


@pytest.mark.parametrize(
    "way",
    [{"lattice_parallel": 2}, {"strategy": "fsdp"}, {"lattice_parallel": 2, "strategy": "fsdp"}],
    ids=["split", "sharded", "both"],
)
def test_a_split_or_sharded_run_trains_as_one_card_does(way):
    task, exact = TASKS["cumsum"]().task, {"precision": "64-true"}
    one, two = tdtrain.train(task, **keys(trainer=exact)), tdtrain.train(task, **on_two(exact | way))
    assert weight_gap(one.path, two.path) < 1e-6
    assert two.result["test"] == pytest.approx(one.result["test"], rel=1e-5)


@pytest.mark.parametrize("composition", ["flatten", "kernel", "window"])
def test_a_composition_splits_in_half_precision(composition):
    model = TINY_MODEL | {"name": composition}
    run = tdtrain.train(TASKS["cumsum"]().task, **on_two({"lattice_parallel": 2}, model=model))
    assert run.config["trainer"]["precision"] == "bf16-mixed" or not torch.cuda.is_bf16_supported()
    assert np.isfinite(run.result["test"]["mse"])
