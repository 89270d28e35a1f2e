"""`module=` and `datamodule=`: the user's own LightningModule and DataModule, with a run's guarantees."""

import os
import signal
from pathlib import Path

import lightning
import pytest
import torch
import yaml
from commands import (
    ROOT,
    SMALL_LATTICE,
    TINY_KEYS,
    command,
    finish,
    result,
    start,
    wait_for_step,
    weight_bytes,
    weight_gap,
)
from own_modules import Mine, Points, Regressor, Sums, TwoPlayers, Wrapper
from own_parts import Pointwise, SignalAt, small_task
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import tdtrain

pytestmark = [pytest.mark.usefixtures("no_figures"), pytest.mark.filterwarnings("ignore::UserWarning")]
SMALL = TINY_KEYS["model"]


def steps(n, **more):
    return {"max_steps": n} | more


def test_a_subclass_needs_no_super_and_is_scored_by_the_task():
    run = tdtrain.train(small_task(), module=Mine, **TINY_KEYS | {"model": SMALL | {"name": "axial"}})
    assert list(run.history["train/mine"].dropna()) == pytest.approx(list(run.history["train/loss"].dropna()))
    assert run.result["val"]["mse"] < run.history["val/mse"].iloc[0] and "chance" in run.result["baselines"]
    assert tdtrain.Run(run.path).evaluate()["test"] == pytest.approx(run.result["test"])  # with no trust
    assert type(tdtrain.Run(run.path, trust_code=True).module) is Mine


def test_any_module_on_any_datamodule_gets_a_run_folder():
    module = Regressor()
    run = tdtrain.train(module=module, datamodule=Sums(), monitor="val/loss", trainer=steps(30))
    x, y = Points(16, 2)[:]
    assert run.result["test"] == {"loss": pytest.approx(F.mse_loss(module(x), y).item())}
    assert run.result["val"].keys() == {"loss", "r2"}
    assert run.result["val"]["loss"] == pytest.approx(run.history["val/loss"].min())
    assert [run.config[key] for key in ("task", "model", "optim", "batch_size")] == [None] * 4
    with pytest.raises(tdtrain.UsageError, match="trust_code"):
        tdtrain.Run(run.path).predict(x)
    torch.testing.assert_close(tdtrain.Run(run.path, trust_code=True).predict(x), module(x))


@pytest.mark.parametrize(
    ("keys", "pick"),
    [({"monitor": "val/r2"}, "idxmax"), ({"monitor": "val/r2", "monitor_mode": "min"}, "idxmin")],
)
def test_the_monitor_picks_the_best_weights(keys, pick):
    run = tdtrain.train(module=Regressor, datamodule=Sums, trainer=steps(20), **keys)
    assert run.result["best_step"] == getattr(run.history["val/r2"], pick)()
    x, y = Points(16, 1)[:]
    assert 1 - F.mse_loss(run.module(x), y).item() == pytest.approx(run.result["val"]["r2"], abs=1e-6)


def test_a_monitor_that_is_not_logged_is_named():
    with pytest.raises(tdtrain.UsageError, match="Did you mean 'val/loss'"):
        tdtrain.train(module=Regressor, datamodule=Sums, monitor="val/los", trainer=steps(5))


def test_a_module_that_takes_a_model_is_given_the_chosen_one():
    keys = {"module": Wrapper, "model": SMALL | {"name": "axial"}, "mixer": "gru", "out": "run"}
    with pytest.raises(tdtrain.Interrupted):  # its hyperparameters hold the model, and still it resumes
        tdtrain.train(small_task(), **keys, trainer=steps(8, val_check_interval=4), callbacks=[SignalAt(3)])
    run = tdtrain.train(small_task(), **keys)
    assert any(isinstance(part, tdtrain.mixers.GRU) for part in run.module.modules())
    assert list(run.history["val/mse"].dropna().index) == [0, 4, 8]
    assert run.evaluate()["test"] == pytest.approx(run.result["test"])


@pytest.mark.parametrize("module", [None, Wrapper])
def test_the_model_is_built_to_fit_a_datamodule(module):
    run = tdtrain.train(module=module, datamodule=Sums((3, 4)), model=SMALL, trainer=steps(5))
    assert tdtrain.load(run.path)(torch.zeros(7, 3, 4, 2)).shape == (7, 3, 4, 1)
    assert ("mse" in run.result["test"]) == (module is None)


def test_a_module_may_bring_its_own_loaders():
    class Whole(Regressor):
        def train_dataloader(self):
            return DataLoader(Points(16, 0), 8)

        val_dataloader = train_dataloader

    run = tdtrain.train(module=Whole, trainer=steps(4))
    assert run.config["task"] is None and run.result["test"] == {} and "loss" in run.result["val"]


def test_a_subclass_trains_and_keeps_its_own_weights_and_forward():
    class Gained(tdtrain.LatticeModule):
        def __init__(self, model, start=1.0):
            super().__init__(model, optim={"lr": 0.03, "ema": 0.5})
            self.gain = nn.Parameter(torch.tensor(start))

        def forward(self, x):
            return self.gain * super().forward(x)

    run = tdtrain.train(
        small_task(), module={"_target_": Gained, "start": 0.5}, model=SMALL, trainer=steps(8)
    )
    opened = tdtrain.Run(run.path, trust_code=True)
    assert opened.module.gain != 0.5 and run.config["optim"] is None
    assert opened.evaluate()["test"] == pytest.approx(run.result["test"])
    with pytest.raises(tdtrain.UsageError, match="own optim"):
        tdtrain.train(small_task(), module=Gained, optim={"lr": 0.1})


@pytest.mark.parametrize(
    "keys",
    [{"optim": {"lr": 0.1}}, {"model": "axial"}, {"batch_size": 4}, {"task": "cumsum"}, {"loss": "mae"}],
    ids=str,
)
def test_a_key_that_the_module_would_ignore_is_refused(keys):
    with pytest.raises(tdtrain.UsageError, match=f"{next(iter(keys))} has no effect"):
        tdtrain.train(module=Regressor, datamodule=Sums, **keys)


def test_a_lightning_module_is_no_model():
    with pytest.raises(tdtrain.UsageError, match="module="):
        tdtrain.train(small_task(), model=Regressor())


@pytest.mark.parametrize(
    ("module", "loader", "length"),
    [
        ({"_target_": Regressor, "dropout": 0.2}, "shuffled", steps(22)),
        (Regressor, "seeded", {"max_epochs": 4}),
        (Regressor, "stream", steps(22)),
        (TwoPlayers, "shuffled", steps(30)),
        pytest.param(Regressor, "workers", steps(22), marks=pytest.mark.slow),
    ],
)
def test_own_loaders_resume_to_the_same_bits(module, loader, length):
    def train(out, *callbacks):
        data = Sums(loader=loader)
        return tdtrain.train(module=module, datamodule=data, trainer=length, out=out, callbacks=[*callbacks])

    whole, signals = train("whole"), SignalAt(2, 10, 12)  # within an epoch, and between two
    for _ in range(3):
        with pytest.raises(tdtrain.Interrupted):
            train("cut", signals)
    resumed = train("cut")
    last = [torch.load(run.path / "checkpoints/last.ckpt")["state_dict"] for run in (whole, resumed)]
    torch.testing.assert_close(*last, rtol=0, atol=0)
    assert weight_bytes(resumed.path) == weight_bytes(whole.path)
    assert resumed.history["val/loss"].dropna().equals(whole.history["val/loss"].dropna())


def test_a_callbacks_test_hooks_fire_once_on_the_best_weights():
    seen = []

    class Watch(lightning.Callback):
        def on_test_batch_end(self, trainer, module, outputs, batch, index):
            seen.append((outputs, batch.y))

    run = tdtrain.train(small_task(), **TINY_KEYS, callbacks=[Watch()])
    predicted, y = map(torch.cat, zip(*seen, strict=True))
    assert F.mse_loss(predicted, y).item() == pytest.approx(run.result["test"]["mse"])


class Shifted(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.linear, self.spare, self.form = nn.Linear(1, 1), nn.Parameter(torch.ones(())), form

    def forward(self, x, shift):
        output, loss = self.linear(x) + shift, self.spare.square()
        return (output, loss) if self.form == "pair" else {"output": output, "loss": loss}


@pytest.mark.parametrize("form", ["pair", "dict"])
def test_dict_samples_give_further_inputs_and_an_output_may_carry_a_loss(form):
    x, shift = torch.randn(2, 32, 3, 1, generator=torch.Generator().manual_seed(0))
    samples = [{"x": a, "y": a + b, "shift": b, "unused": a} for a, b in zip(x, shift, strict=True)]
    net, loader = Shifted(form), DataLoader(samples, 8)
    trainer = lightning.Trainer(
        max_epochs=15, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(tdtrain.LatticeModule(net, optim={"lr": 0.2}), loader, loader)
    assert trainer.callback_metrics["val/mse"] < 0.01 and abs(net.spare) < 0.1


def test_an_own_loss_reaches_a_tasks_run():
    class Penalised(Pointwise):
        def forward(self, x):
            return super().forward(x), torch.tensor(100.0)

    run = tdtrain.train(small_task(), model=Penalised, trainer=steps(2, log_every_n_steps=1))
    assert run.history["train/loss"].min() > 100 > run.result["test"]["mse"]
    assert run.predict(torch.zeros(1, 3, 4, 1)).shape == (1, 3, 4, 1)


def test_the_command_line_takes_a_module_by_name_or_from_a_file(capsys):
    Path("mine.py").write_text((ROOT / "tests/own_modules.py").read_text())
    arguments = [
        "module=mine.py:Regressor",
        "module.lr=0.01",
        "datamodule=own_modules.Sums",
        "trainer.max_steps=5",
    ]
    command("train", "--cfg", "job", *arguments)
    shown = yaml.safe_load(capsys.readouterr().out)
    command("train", *arguments, "out=run")
    assert shown["monitor"] == tdtrain.Run("run").config["monitor"] == "val/loss"
    Path("mine.py").unlink()
    assert tdtrain.Run("run", trust_code=True).module.hparams.lr == 0.01


@pytest.mark.slow
def test_a_sweep_runs_over_a_modules_keys():
    own = ["module=own_modules.Regressor", "datamodule=own_modules.Sums", "trainer.max_steps=5"]
    command("train", "-m", *own, "module.lr=0.1,0.001", "out=sweep")
    assert result(Path("sweep/0"))["val"]["loss"] < result(Path("sweep/1"))["val"]["loss"]


@pytest.mark.slow
def test_a_subclass_is_killed_and_resumed_to_the_same_bits_on_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), os.pathsep)
    keys = [*SMALL_LATTICE, "module=own_modules.Mine", "model.dropout=0.2", "trainer.devices=2"]
    keys += ["trainer.max_steps=60", "checkpoint.every_n_steps=7"]
    finish(start(tmp_path / "whole", *keys))
    process = start(tmp_path / "cut", *keys)
    wait_for_step(process, tmp_path / "cut", 18)
    process.kill()
    finish(process, -signal.SIGKILL)
    assert not (tmp_path / "cut/result.json").exists()
    finish(start(tmp_path / "cut", *keys))
    assert weight_bytes(tmp_path / "cut") == weight_bytes(tmp_path / "whole")


@pytest.mark.slow
def test_a_subclass_takes_the_same_steps_on_uneven_shares():
    def train(devices):
        trainer = steps(6, devices=devices, precision="64-true", accelerator="cpu")
        return tdtrain.train(small_task(), module=Mine, model=SMALL, batch_size=5, trainer=trainer).path

    assert weight_gap(train(1), train(2)) < 1e-9


@pytest.mark.slow
def test_any_module_trains_on_two_processes_and_the_callers_object_gets_the_weights():
    module = TwoPlayers()
    trainer = steps(12, devices=2, accelerator="cpu", strategy="ddp_find_unused_parameters_true")
    run = tdtrain.train(module=module, datamodule=Sums(), trainer=trainer)
    x, y = Points(16, 2)[:]
    assert run.result["test"]["loss"] == pytest.approx(F.mse_loss(module.eval()(x), y).item())
