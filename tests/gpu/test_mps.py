"""On a Mac a bare Trainer picks MPS, which has no float64."""

import numpy as np
import pytest
import torch
from emulation import emulated_mps
from lightning import Trainer
from small_tasks import TASKS, TINY_MODEL, slow_but

import tdtrain


def as_object(task):
    if isinstance(task, dict):
        options = {key: value for key, value in task.items() if key != "name"}
        return getattr(tdtrain.tasks, task["name"].title())(**options)
    return task


def test_the_emulation_refuses_float64():
    with emulated_mps(), pytest.raises(TypeError, match="float64"):
        torch.ones(2).to("mps").double()


@pytest.mark.parametrize("name", slow_but(["arrays"], TASKS))
def test_a_task_trains_and_is_tested_under_a_bare_trainer(name):
    task = as_object(TASKS[name]().task)
    module, data = tdtrain.LatticeModule.for_task(task, model=TINY_MODEL), tdtrain.LatticeDataModule(task, 4)
    with emulated_mps():
        trainer = Trainer(max_steps=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer.fit(module, data)
        (scores,) = trainer.test(module, data, verbose=False)
    assert trainer.strategy.root_device.type == "mps"
    assert np.isfinite(scores[f"test/{task.objective.metric}"])
