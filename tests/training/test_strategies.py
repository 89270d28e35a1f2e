"""Whole runs that split each sample or shard the weights, on real processes."""

import os
import shutil
import signal
from pathlib import Path

import lightning
import pytest
import torch
from commands import result, weight_bytes, weight_gap
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import distributed
from warm import cold_workers

import tdtrain
from tdtrain.config.keys import merge
from tdtrain.processes import Killed, call_on_devices
from tdtrain.tasks import Cumsum
from tdtrain.training import results

BASE = {
    "task": {"name": "cumsum", "shape": [5, 4], "occupancy": 0.7, "n_val": 3, "n_test": 3},
    "model": {"name": "axial", "d_model": 8, "n_layers": 2, "n_heads": 2},
    "batch_size": 3,
    "optim": {"name": "muon", "ema": 0.9},
    "trainer": {"name": "cpu", "precision": "64-true", "max_steps": 6, "val_check_interval": 3},
    "check_memory": False,
}
SPLIT, SHARDED = {"lattice_parallel": 2}, {"strategy": "fsdp"}


def train(out, trainer=None, **keys):
    return tdtrain.train(**merge(BASE, keys | {"trainer": trainer or {}}), out=out)


def on_processes(count, job):
    """Many runs for one start of the processes, as under a launcher."""

    def joined():
        results.save_figure = lambda figure, path: None
        distributed.init_process_group("gloo")
        return job()

    return call_on_devices(joined, count, 1)


def assert_same_run(out, reference):
    assert weight_gap(Path(out), Path(reference)) < 1e-9
    assert result(Path(out))["test"] == pytest.approx(result(Path(reference))["test"], rel=1e-9)
    files = [
        sorted(file.name for file in Path(folder).rglob("*") if file.is_file()) for folder in (out, reference)
    ]
    assert files[0] == files[1]


@pytest.mark.slow
def test_splits_and_shards_train_as_one_process_does(no_figures):
    accumulated = {"accumulate_grad_batches": 2}
    ways = {"mesh": SPLIT, "slabs": {"lattice_parallel": 4}, "shards": SHARDED, "both": SPLIT | SHARDED}
    with cold_workers():
        on_processes(4, lambda: [train(name, keys | accumulated) and None for name, keys in ways.items()])
    train("alone", accumulated)
    for name in ways:
        assert_same_run(name, "alone")
    assert weight_gap(train("other", accumulated, seed=1).path, Path("alone")) > 1e-3


class KilledInsideSave(lightning.Callback):
    """When the second checkpoint is written, and not yet in its place."""

    def on_save_checkpoint(self, trainer, module, checkpoint):
        if trainer.global_step == 4 and trainer.is_global_zero:
            os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [SPLIT, SHARDED, SPLIT | SHARDED], ids=["split", "sharded", "both"])
def test_a_kill_inside_a_save_loses_nothing(keys, no_figures):
    noisy = {"model": {"dropout": 0.2}} if len(keys) == 1 else {}
    often = {"checkpoint": {"every_n_steps": 2}} | noisy
    with pytest.raises(Killed):
        train("broken", keys | {"devices": 2}, callbacks={"kill": KilledInsideSave()}, **often)
    assert torch.load("broken/checkpoints/last.ckpt", weights_only=True)["global_step"] == 2
    shutil.copytree("broken", "moved")

    def both():
        train("whole", keys, **often)
        train("broken", keys, callbacks={"kill": None}, **often)

    on_processes(2, both)
    assert weight_bytes(Path("broken")) == weight_bytes(Path("whole"))
    if not noisy:
        train("moved", {"devices": 1}, callbacks={"kill": None}, **often)
        assert weight_gap(Path("moved"), Path("whole")) < 1e-9


def fitted(**options):
    task = Cumsum(shape=[5, 4], occupancy=0.7, n_val=3, n_test=3)
    module = tdtrain.LatticeModule.for_task(task, model={"name": "axial", "d_model": 8, "n_layers": 2})
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    steps = {"max_steps": 4, "val_check_interval": 2, "check_val_every_n_epoch": None}
    trainer = lightning.Trainer(accelerator="cpu", precision="64-true", **quiet | steps | options)
    trainer.fit(module, tdtrain.LatticeDataModule(task, batch_size=2))
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])


@pytest.mark.slow
def test_the_strategies_work_under_your_own_trainer():
    def job():
        kinds = tdtrain.LatticeStrategy, tdtrain.ShardedStrategy
        return [
            fitted(devices=2, strategy=kind(2, cluster_environment=TorchElasticEnvironment()))
            for kind in kinds
        ]

    for weights in on_processes(2, job):
        torch.testing.assert_close(weights, fitted(), rtol=0, atol=1e-9)


@pytest.mark.slow
def test_lightnings_own_strategies_are_passed_on(no_figures):
    ways = {
        "name": "ddp_find_unused_parameters_true",
        "target": {"_target_": "lightning.pytorch.strategies.DDPStrategy", "gradient_as_bucket_view": True},
        "object": DDPStrategy(),
    }
    on_processes(2, lambda: [train(name, {"strategy": strategy}) and None for name, strategy in ways.items()])
    train("alone", {"strategy": SingleDeviceStrategy()})
    for name in ways:
        assert_same_run(name, "alone")


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_any_precision_is_passed_on(precision, no_figures):
    half, exact = (train(name, {"precision": name}).result["test"]["mse"] for name in (precision, "32-true"))
    assert half != exact
    assert half == pytest.approx(exact, rel=0.1)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"model": {"name": "flatten"}, "mixer": "lstm"}, "all cells in one row"),
        ({"model": {"name": "flatten", "n_heads": 1}}, "n_heads"),
        ({"model": "fno"}, "fno"),
        ({"trainer": {"devices": 3}}, "multiple of 2"),
    ],
)
def test_what_cannot_be_split_is_refused_before_any_data_is_read(keys, cause):
    task = {"name": "arrays", "path": "nowhere.npz"}
    with pytest.raises(tdtrain.UsageError, match=cause) as refusal:
        tdtrain.train(task, **merge({"trainer": SPLIT | {"devices": 2}}, keys))
    assert "\n" not in str(refusal.value)
