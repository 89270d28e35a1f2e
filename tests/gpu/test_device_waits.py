"""What training does to spare a GPU, shown without one."""

from types import SimpleNamespace

import lightning
import pytest
import torch
from commands import TINY_KEYS
from emulation import OperatorLog

import tdtrain
from tdtrain import LatticeDataModule, LatticeModule
from tdtrain.comparison import session
from tdtrain.data.datamodule import MASK_INDEX
from tdtrain.tasks import Cumsum, Diffusion, Recall, Segmentation, Table, Trajectories

META = torch.device("meta")
SMALL = {"n_val": 4, "n_test": 4}


def loader_on(device, task, module):
    data = LatticeDataModule(task, 4)
    data.trainer = SimpleNamespace(
        lightning_module=module,
        strategy=SimpleNamespace(root_device=device),
        **{"accumulate_grad_batches": 1, "global_rank": 0, "world_size": 1, "max_steps": -1},
        limit_train_batches=1.0,
    )
    return data, data.train_dataloader()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Cumsum(occupancy=0.5, **SMALL),
        lambda: Recall(occupancy=0.8, mask="fixed", **SMALL),
        lambda: Diffusion(**SMALL),
        lambda: Table(quantiles=[0.1, 0.9]),
        lambda: Trajectories(unroll=2),
        lambda: Segmentation(split=[4, 1, 1]),
    ],
    ids=["a mask per sample", "classes", "time", "a forecast", "a rollout", "crops"],
)
def test_from_the_loader_to_the_gradient_nothing_is_read_back(make):
    """On `meta`, reading a value raises."""
    task = make()
    module = LatticeModule.for_task(task, model="axial").to(META)
    data, loader = loader_on(META, task, module)
    for step in range(2):  # the first may move constants
        batch = loader.dataset[step]
        assert batch.present is None or MASK_INDEX in batch.extra  # built in the loader
        with OperatorLog() as log:
            module.training_step(data.transfer_batch_to_device(batch, META, 0), step).backward()
    crossings = [call for call in log.calls if len(call.devices) > 1]
    assert crossings and all(call.non_blocking for call in crossings)


def test_batches_are_pinned_for_a_gpu_alone():
    task = Cumsum(**SMALL)
    pinned = [loader_on(torch.device(name), task, None)[1].pin_memory for name in ("cpu", "cuda")]
    assert pinned == [False, True]


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("optim", ["adamw", "muon"])
def test_the_loss_is_read_only_at_the_steps_that_log_it(tmp_path, optim):
    reads = []

    class Watch(lightning.Callback):
        def on_train_batch_start(self, *arguments):
            self.log_of_step = OperatorLog().__enter__()

        def on_train_batch_end(self, *arguments):
            self.log_of_step.__exit__(None, None, None)
            reads.append(any(call.name == "_local_scalar_dense" for call in self.log_of_step.calls))

    trainer = {"max_steps": 7, "log_every_n_steps": 4}
    tdtrain.train(Cumsum(**SMALL), optim=optim, trainer=trainer, callbacks=[Watch()], out=tmp_path)
    assert reads[1:6] == [False, False, True, False, False]


def test_compare_sizes_its_candidates_for_a_gpu_in_another_process(tmp_path, monkeypatch):
    class Elsewhere(Exception):
        pass

    def call_in_workers(function, environments):
        raise Elsewhere(environments[0]["CUDA_VISIBLE_DEVICES"])

    on_a_gpu = {"accelerator": "cuda", "precision": "32-true"}
    monkeypatch.setattr(session, "resolve_devices", lambda trainer, _: trainer.model_copy(update=on_a_gpu))
    monkeypatch.setattr(session, "_visible_gpus", lambda: ["3", "5"])
    monkeypatch.setattr("tdtrain.comparison.executors.call_in_workers", call_in_workers)
    with pytest.raises(Elsewhere, match="3"):  # here, any use of CUDA would raise something else
        tdtrain.compare(Cumsum(**SMALL), ["axial"], **TINY_KEYS, out=tmp_path)
