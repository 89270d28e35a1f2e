"""`LatticeModule`, `LatticeDataModule` and the guarantees' callbacks, under a stock Trainer."""

import signal
from pathlib import Path

import lightning
import pytest
import torch
from commands import TINY_KEYS
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from own_parts import Pointwise, SignalAt, samples, small_task
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError

import tdtrain
from tdtrain import (
    AtomicCheckpointIO,
    ExactResume,
    GlobalLossCount,
    LatticeDataModule,
    LatticeModule,
    StopOnSignal,
)
from tdtrain.tasks import Arrays, Table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = TINY_KEYS["model"]


def trainer_of(**options):
    quiet = {
        "accelerator": "cpu",
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "logger": False,
    }
    return lightning.Trainer(**quiet | options)


def same_weights(first, second, **tolerance):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.allclose(a, b, **{"rtol": 0, "atol": 0} | tolerance) for a, b in pairs)


def fields(n=40):
    x = torch.randn(n, 3, 4, 1, generator=torch.Generator().manual_seed(0))
    return Arrays(x=x, y=x.cumsum(2))


@pytest.mark.parametrize("kind", ["generated", "arrays", "table"])
def test_fit_validate_test_predict_and_load(kind, frame):
    makers = {"generated": lambda: small_task(occupancy=0.6), "arrays": fields}
    task = makers.get(
        kind, lambda: Table(frame, time="month", axes=["store"], target="units", quantiles=[0.1, 0.9])
    )()
    module, data = (
        LatticeModule.for_task(task, model=SMALL, optim={"lr": 0.01, "ema": 0.5}),
        LatticeDataModule(task, batch_size=16),
    )
    trainer = trainer_of(max_steps=20, val_check_interval=10, callbacks=[EarlyStopping("val/mse")])
    before = trainer.validate(module, datamodule=data, verbose=False)[0]
    trainer.fit(module, datamodule=data)
    assert trainer.global_step == 20
    assert {"train/loss", "val/loss", "val/mse", "val/mae"} <= trainer.callback_metrics.keys()
    assert trainer.validate(module, datamodule=data, verbose=False)[0]["val/loss"] != before["val/loss"]
    tested = trainer.test(module, datamodule=data, verbose=False)[0]
    y, predicted = (
        torch.cat([b.y for b in task.batches("test", 99)]),
        torch.cat(trainer.predict(module, datamodule=data)),
    )
    assert tested["test/mse"] == pytest.approx((predicted[..., :1] - y).square().nanmean().item(), rel=1e-5)
    loaded = LatticeModule.load_from_checkpoint(
        trainer.checkpoint_callback.best_model_path, weights_only=True
    )
    assert trainer_of().test(loaded, datamodule=data, verbose=False)[0] == tested


def test_epochs_pass_over_the_data_with_the_usual_callbacks():
    task, saver = fields(), ModelCheckpoint("saved", monitor="val/loss", save_top_k=-1)
    trainer = trainer_of(
        max_epochs=3, callbacks=[saver, LearningRateMonitor()], logger=CSVLogger("logs"), log_every_n_steps=1
    )
    module = LatticeModule.for_task(task, model=SMALL)
    trainer.fit(module, datamodule=LatticeDataModule(task, batch_size=8))
    assert (trainer.global_step, len(list(Path("saved").iterdir()))) == (12, 3)
    assert "lr-Muon" in Path("logs/lightning_logs/version_0/metrics.csv").read_text()
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0)


def test_no_task_equals_a_plain_loop_and_loads_with_its_model():
    torch.manual_seed(0)
    net, twin, loader = Pointwise(), Pointwise(), DataLoader(samples(24), batch_size=8)
    twin.load_state_dict(net.state_dict())
    optim = {"_target_": torch.optim.SGD, "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
    scheduler = {
        "_target_": "torch.optim.lr_scheduler.StepLR",
        "step_size": 1,
        "gamma": 0.5,
        "interval": "epoch",
    }
    module = LatticeModule(
        net, loss=nn.HuberLoss(delta=0.3), optim=optim, scheduler=scheduler, metrics=[MeanAbsoluteError()]
    )
    trainer = trainer_of(max_epochs=3)
    trainer.fit(module, loader, DataLoader(samples(10, 1), batch_size=4))
    sgd = torch.optim.SGD(twin.parameters(), 0.1, 0.9, weight_decay=0.01)
    for epoch in range(3):
        sgd.param_groups[0]["lr"] = 0.1 * 0.5**epoch
        for x, y in loader:
            sgd.zero_grad()
            nn.functional.huber_loss(twin(x), y, delta=0.3).backward()
            sgd.step()
    assert same_weights(net, twin, atol=1e-6)
    x, y = samples(10, 1).tensors
    assert trainer.callback_metrics["val/mean_absolute_error"] == pytest.approx(
        (net(x) - y).abs().mean().item()
    )
    path = trainer.checkpoint_callback.best_model_path
    with pytest.raises(tdtrain.UsageError, match="model=MyNet"):
        LatticeModule.load_from_checkpoint(path)
    loaded = LatticeModule.load_from_checkpoint(path, model=Pointwise())
    scores = trainer_of().validate(loaded, DataLoader(samples(10, 1), batch_size=4), verbose=False)[0]
    assert scores["val/loss"] == pytest.approx(nn.functional.huber_loss(net(x), y, delta=0.3).item())
    torch.testing.assert_close(torch.cat(trainer_of().predict(loaded, DataLoader(x, batch_size=4))), net(x))


def test_classes_get_cross_entropy_and_accuracy():
    x = torch.randn(64, 2, generator=torch.Generator().manual_seed(0))
    loader, trainer = (
        DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), batch_size=16),
        trainer_of(max_epochs=10),
    )
    trainer.fit(LatticeModule(nn.Linear(2, 2), optim={"lr": 0.2}), loader, loader)
    assert trainer.callback_metrics["val/accuracy"] > 0.9


def test_the_learning_rate_finder_sets_the_rate():
    task, trainer = small_task(), trainer_of(max_steps=4, log_every_n_steps=1)
    module, data = LatticeModule.for_task(task, model=SMALL, scheduler="constant"), LatticeDataModule(task)
    found = Tuner(trainer).lr_find(
        module, datamodule=data, min_lr=1e-4, num_training=25, early_stop_threshold=None
    )
    assert found.results["lr"][-1] > 1000 * found.results["lr"][0]
    trainer.fit(module, datamodule=data)
    assert trainer.optimizers[0].param_groups[module.main_group]["lr"] == found.suggestion() != 0.01


@pytest.mark.parametrize("length", [{"max_steps": 12, "val_check_interval": 4}, {"max_epochs": 3}])
def test_the_guarantees_make_a_stock_trainer_resume_exactly(length):
    def fit(*callbacks, resume=None):
        task = fields()
        module = LatticeModule.for_task(task, model=SMALL | {"dropout": 0.2})
        trainer = trainer_of(
            **length, callbacks=list(callbacks), plugins=[AtomicCheckpointIO()], enable_checkpointing=False
        )
        trainer.fit(module, datamodule=LatticeDataModule(task, batch_size=8), ckpt_path=resume)
        return module

    handler, signals = signal.getsignal(signal.SIGTERM), SignalAt(3, 4, 5, 8)
    for resume in (None, *["last.ckpt"] * 3):
        with pytest.raises(tdtrain.Interrupted):
            fit(StopOnSignal(), ExactResume("last.ckpt"), signals, resume=resume)
    assert signal.getsignal(signal.SIGTERM) is handler
    whole = fit(ExactResume("whole.ckpt"))
    assert not same_weights(fit(resume="last.ckpt"), whole)
    assert same_weights(fit(ExactResume("last.ckpt"), resume="last.ckpt"), whole)


def test_only_the_global_count_makes_accumulated_batches_one_large_batch():
    def fit(batch_size, *callbacks):
        task = small_task(occupancy=0.4)
        module = LatticeModule.for_task(task, model=SMALL, optim=torch.optim.SGD)
        options = {"accumulate_grad_batches": 6 // batch_size, "precision": "64-true", "limit_val_batches": 0}
        trainer_of(max_steps=3, callbacks=list(callbacks), **options).fit(
            module, datamodule=LatticeDataModule(task, batch_size)
        )
        return module

    assert same_weights(fit(2, GlobalLossCount()), fit(6), atol=1e-12)
    assert not same_weights(fit(2), fit(6), atol=1e-6)


def test_ddp_is_told_to_leave_index_tables_alone():
    module = LatticeModule.for_task(small_task(occupancy=0.5, mask="fixed"), model="axial")
    assert (
        {name for name, _ in module.named_buffers()} == set(module._ddp_params_and_buffers_to_ignore) != set()
    )
    assert LatticeModule(nn.BatchNorm1d(2))._ddp_params_and_buffers_to_ignore == []
