"""Nothing is stale or shared, and torch's losses and metrics mean what they do elsewhere."""

import json
import os
import random
import threading
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from commands import TINY_KEYS, weight_bytes, weight_gap
from own_parts import Pointwise, SignalAt, samples, small_task
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC
from torchmetrics.functional.classification import binary_auroc

import tdtrain
from tdtrain.tasks import Arrays

pytestmark = [pytest.mark.usefixtures("no_figures"), pytest.mark.filterwarnings("ignore::UserWarning")]
X = torch.randn(80, 3, 4, 1, generator=torch.Generator().manual_seed(0))
CLASSES = (X.mean((1, 2, 3)) > 0.1).long()
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def train(task, steps=3, trainer=None, **keys):
    return tdtrain.train(task, trainer={"max_steps": steps} | (trainer or {}), **{"model": Pointwise} | keys)


def chance(run):
    return run.result["baselines"]["chance"]["test"]["mse"]


def test_a_task_reads_a_file_again_that_has_changed():
    np.savez("data.npz", x=X, y=2 * X)
    task = Arrays("data.npz")
    before = chance(train(task))
    np.savez("data.npz", x=X, y=20 * X)
    assert chance(train(task)) == pytest.approx(100 * before, rel=1e-4)


def test_a_task_sees_an_array_that_was_changed_in_place():
    y = X.numpy() + 0
    task = Arrays(x=X, y=y)
    before = chance(train(task))
    y += 1000
    assert chance(train(task)) == pytest.approx(before, rel=1e-3)  # the mean is fitted anew


@pytest.mark.parametrize("can_be_pickled", [True, False])
def test_a_run_is_its_folder_whatever_becomes_of_the_model_or_the_working_folder(can_be_pickled, monkeypatch):
    net = Pointwise()
    if not can_be_pickled:
        monkeypatch.setattr("cloudpickle.dumps", lambda value: threading.Lock().__reduce__())
    run, expected = train(Arrays(x=X, y=2 * X), model=net, out="run"), net(X).detach()
    train(Arrays(x=X, y=-X), model=net, out="other")
    net.layers[1] = nn.ReLU()
    nn.init.zeros_(run.model.layers[0].weight)
    os.chdir("other")
    torch.testing.assert_close(run.predict(X), expected)
    assert run.evaluate()["test"] == pytest.approx(run.result["test"]) and (run.path / "result.json").exists()


def test_a_model_that_writes_into_its_input_spoils_no_baseline():
    class Wipes(Pointwise):
        def forward(self, x):
            return super().forward(x.mul_(0))

    task = Arrays(x=X.clone(), y=2 * X)
    assert train(task, model=Wipes).result["baselines"] == train(task).result["baselines"]


def test_a_loss_to_a_baseline_is_a_warning_in_a_script(caplog):
    train(Arrays(x=X, y=2 * X), steps=1)
    assert "loses to a baseline" in caplog.text


def test_noise_from_numpy_and_python_resumes_exactly_and_the_callers_is_left_alone():
    class Noisy(Pointwise):
        def forward(self, x):
            return super().forward(x + self.training * (np.random.randn() + random.random()))

    np.random.seed(3)
    train(small_task(), 8, model=Noisy, out="whole")
    assert np.random.rand() == np.random.RandomState(3).rand()
    with pytest.raises(tdtrain.Interrupted):
        train(small_task(), 8, model=Noisy, out="cut", callbacks=[SignalAt(4)])
    assert weight_bytes(train(small_task(), 8, model=Noisy, out="cut").path) == weight_bytes(Path("whole"))


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(torch.tensor([0.01, 0.2]).double()),
        nn.CrossEntropyLoss(ignore_index=0),
        nn.BCEWithLogitsLoss(),
    ],
    ids=["weights", "ignored class", "binary"],
)
def test_a_loss_of_classes_gives_the_step_of_one_large_batch(loss):
    def trained(batch_size):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
        trainer = {
            "accumulate_grad_batches": 12 // batch_size,
            "precision": "64-true",
            "limit_val_batches": 0,
        }
        return train(Arrays(x=X, y=CLASSES), 5, trainer, model=net, loss=loss, batch_size=batch_size).path

    assert weight_gap(trained(12), trained(3)) < 1e-9


def test_binary_metrics_get_the_second_classs_probability():
    task = Arrays(x=X, y=CLASSES, split=[0.5, 0.1, 0.4])
    net = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
    run = train(task, 10, model=net, metrics={"auc": BinaryAUROC(), "hits": BinaryAccuracy()})
    (test,) = task.batches("test", 99)
    assert run.result["test"]["auc"] == pytest.approx(
        binary_auroc(net(test.x).softmax(-1)[:, 1], test.y).item()
    )
    assert run.result["test"]["hits"] == pytest.approx(run.result["test"]["accuracy"])


def test_under_your_own_trainer_absent_cells_are_not_read():
    net, present = (
        nn.Sequential(nn.Flatten(), nn.Linear(12, 12), nn.Unflatten(1, (3, 4, 1))),
        X[..., 0] > -0.5,
    )

    def loss(filling):
        loader = DataLoader(TensorDataset(X.where(present[..., None], filling), X, present), 8)
        return lightning.Trainer(**QUIET).validate(tdtrain.LatticeModule(net), loader, verbose=False)[0]

    assert loss(0.0) == loss(torch.nan) == loss(1e6)


def test_each_of_several_loaders_has_scores_of_its_own():
    net, sets = Pointwise(), [samples(8, seed) for seed in (0, 1)]
    trainer = lightning.Trainer(**QUIET)
    trainer.validate(tdtrain.LatticeModule(net), [DataLoader(pairs, 3) for pairs in sets], verbose=False)
    for index, (x, y) in enumerate(pairs.tensors for pairs in sets):
        logged = trainer.callback_metrics[f"val/mse/dataloader_idx_{index}"]
        assert logged == pytest.approx((net(x) - y).square().mean().item())


def test_the_profiler_writes_its_report():
    run = train(small_task(), trainer={"profiler": "simple"})
    assert "training_step" in (run.path / "fit-profile.txt").read_text()


def test_a_resume_with_other_kernels_says_so(monkeypatch, caplog):
    monkeypatch.setattr("tdtrain.training.attempt.kernels_in_use", lambda: "AVX2")
    with pytest.raises(tdtrain.Interrupted):
        tdtrain.train(small_task(), **TINY_KEYS, out="run", callbacks=[SignalAt(4)])
    monkeypatch.setattr("tdtrain.training.attempt.kernels_in_use", lambda: None)
    tdtrain.train(out="run")
    record = json.loads(Path("run/run.json").read_text())
    assert (record["earlier_cpu_kernels"], record["cpu_kernels"]) == (
        "AVX2",
        None,
    ) and "kernels" in caplog.text


def test_a_frozen_model_trains_what_starts_anew_also_after_a_resume():
    source = tdtrain.train(Arrays(x=X, y=X), **TINY_KEYS)
    wider = Arrays(x=torch.cat([X, X.square()], -1), y=X)
    keys = {"init_from": source.path, "model": {"freeze": True}, "optim": {"ema": 0.0}}
    start, whole = (
        tdtrain.train(wider, **keys, trainer={"max_steps": n, "limit_val_batches": 0}) for n in (0, 6)
    )
    before, after = (run.model.model.state_dict() for run in (start, whole))
    assert {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])} == {
        "embed",
        "head",
    }
    keys |= {"trainer": {"max_steps": 6, "limit_val_batches": 0}, "out": "cut"}
    with pytest.raises(tdtrain.Interrupted):
        tdtrain.train(wider, **keys, callbacks=[SignalAt(3)])
    assert weight_bytes(tdtrain.train(wider, **keys).path) == weight_bytes(whole.path)


@pytest.mark.parametrize(("accelerator", "is_synchronised"), [("cpu", False), ("cuda", True)])
def test_batchnorm_is_synchronised_where_it_can_be(accelerator, is_synchronised, monkeypatch, caplog):
    from tdtrain.config.request import Request
    from tdtrain.training.trainer import _syncs_batchnorm

    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    keys = Request({"trainer": {"accelerator": accelerator}}).config().trainer
    assert not _syncs_batchnorm(keys, tdtrain.LatticeModule(Pointwise()))
    assert _syncs_batchnorm(keys, tdtrain.LatticeModule(nn.BatchNorm1d(2))) == is_synchronised
    assert ("BatchNorm" in caplog.text) != is_synchronised
