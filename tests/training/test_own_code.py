"""`_target_` for each part, the Trainer's keys, and a whole project of the user's."""

import math
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import (
    ROOT,
    SMALL_LATTICE,
    TINY,
    TINY_KEYS,
    command,
    finish,
    result,
    rows,
    train,
    wait_for_step,
    weight_bytes,
)
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from own_parts import Pointwise, SignalAt, samples, small_task
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from warm import WarmPopen

import tdtrain
from tdtrain.cli.main import main
from tdtrain.data.draws import Draw
from tdtrain.tasks import Datasets

pytestmark = pytest.mark.usefixtures("no_figures")
OWN = [
    *("model._target_=own_parts.Pointwise", "model.d_model=5", "task._target_=own_parts.small_task"),
    *(
        "optim._target_=torch.optim.SGD",
        "optim.lr=0.1",
        "optim.momentum=0.5",
        "loss._target_=torch.nn.L1Loss",
    ),
    *("scheduler._target_=torch.optim.lr_scheduler.ExponentialLR", "scheduler.gamma=0.8"),
    *(
        "metrics.worst._target_=own_parts.largest_error",
        "+metrics.mape._target_=torchmetrics.MeanAbsolutePercentageError",
    ),
    *("callbacks.mark._target_=own_parts.Marker", "callbacks.mark.path=marks.txt"),
    *(
        "logger._target_=lightning.pytorch.loggers.CSVLogger",
        "trainer.gradient_clip_val=null",
        "trainer.precision=64-true",
    ),
]


def test_each_part_takes_a_target_and_trains_as_a_plain_loop_does(refused):
    command("train", *OWN, "trainer.max_steps=0", "out=start")
    command("train", *OWN, "trainer.max_steps=5", "out=end")
    net, task = tdtrain.load("start", trust_code=True), small_task()
    sgd = torch.optim.SGD(net.parameters(), momentum=0.5)
    for step in range(5):
        batch, sgd.param_groups[0]["lr"] = task.train_batch(Draw(0, step, 16)), 0.1 * 0.8**step
        sgd.zero_grad()
        (net(batch.x.double()) - batch.y).abs().mean().backward()
        sgd.step()
    torch.testing.assert_close(tdtrain.load("end", trust_code=True).state_dict(), net.state_dict())
    test = next(task.batches("test", 7))
    assert result(Path("end"))["test"]["worst"] == pytest.approx(
        (net(test.x.double()) - test.y).abs().max().item()
    )
    assert "mape" in result(Path("end"))["baselines"]["chance"]["test"]
    assert Path("marks.txt").read_text() == "ran\n"
    assert "test/worst" in next(Path("end").glob("lightning_logs/*/metrics.csv")).read_text()
    assert "trust_code=true" in refused("evaluate", "run=end")
    assert "trust_code=true" in refused("train", "init_from=end", "out=next")
    command("evaluate", "run=end", "trust_code=true")


def test_a_stored_target_runs_only_if_it_is_given_again_or_trusted(stop_at, refused):
    stop_at(2)
    assert (
        main(
            [
                "train",
                *TINY,
                *SMALL_LATTICE,
                "callbacks.mark._target_=own_parts.Marker",
                "callbacks.mark.path=marks",
                "out=a",
            ]
        )
        == 143
    )
    assert "own_parts.Marker" in refused("train", "out=a")
    assert Path("marks").read_text() == "ran\n"
    command("train", "out=a", "trust_code=true")
    assert Path("marks").read_text() == "ran\nran\n"
    command("evaluate", "run=a")  # which builds no callback


@pytest.mark.parametrize(
    "target", ["os.mkdir", "tdtrain.files.write_text", "tdtrain.cli.main.os.mkdir", "tdtrain.LatticeModule"]
)
def test_a_name_that_only_passes_through_tdtrain_is_not_trusted(refused, target):
    train(Path("a"), *SMALL_LATTICE, "mixer._target_=tdtrain.mixers.GRU")
    command("evaluate", "run=a")
    record = Path("a/run.json")
    record.write_text(record.read_text().replace("tdtrain.mixers.GRU", target))
    assert "trust_code=true" in refused("evaluate", "run=a")


def test_datasets_and_a_whole_model_are_named_on_the_command_line():
    Path("net.py").write_text(
        "from torch import nn\nclass Net(nn.Linear):\n"
        "    def __init__(self, d_input): super().__init__(d_input, 1)\n"
    )
    splits = [
        f"task.{split}={{_target_:own_parts.samples,n:9,seed:{i}}}"
        for i, split in enumerate(("train", "val", "test"))
    ]
    command(
        "train",
        "model=net.py:Net",
        "task=datasets",
        *splits,
        "optim.lr=0.3",
        "trainer.max_steps=120",
        "out=a",
    )
    Path("net.py").unlink()
    assert tdtrain.load("a", trust_code=True).weight.item() == pytest.approx(2, abs=0.05)
    assert tdtrain.Run("a", trust_code=True).evaluate()["test"] == result(Path("a"))["test"]


def test_tensorboard_gets_the_curves_and_the_test_scores():
    scores = train(Path("a"), *SMALL_LATTICE, "logger=tensorboard", "callbacks=[lr_monitor,model_checkpoint]")
    events = EventAccumulator("a/tensorboard").Reload()
    assert [each.value for each in events.Scalars("val/mse")] == pytest.approx(
        [float(row["val/mse"]) for row in rows(Path("a")) if row["val/mse"]]
    )
    assert events.Scalars("test/mse")[0].value == pytest.approx(scores["test"]["mse"])
    assert len(events.Scalars("train/loss")) == 12
    assert len(list(Path("a").glob("tensorboard/checkpoints/*.ckpt"))) == 3


@pytest.mark.parametrize(
    "keys",
    [
        {"trainer": {"max_epochs": 3, "accumulate_grad_batches": 2}, "batch_size": 3},
        {"trainer": {"max_epochs": 4, "limit_train_batches": 3, "check_val_every_n_epoch": 2}},
        {"trainer": {"max_steps": 12, "overfit_batches": 2}},
        {
            "scheduler": {
                "_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau",
                "patience": 1,
                "threshold": 0.5,
            }
        },
        {
            "scheduler": {"_target_": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": 0.1},
            "optim": torch.optim.RMSprop,
        },
    ],
)
@pytest.mark.slow
def test_epochs_and_own_schedulers_resume_exactly(keys):
    def run(out, *callbacks):
        usual = {
            "model": {"_target_": Pointwise, "dropout": 0.2},
            "batch_size": 6,
            "trainer": {"max_steps": 12, "val_check_interval": 2},
        }
        return tdtrain.train(
            Datasets(samples(24), samples(5, 1), samples(5, 2)), **usual | keys, callbacks=callbacks, out=out
        )

    signals = SignalAt(2, 3, 4, 6, 12)
    for _ in range(5):
        with pytest.raises(tdtrain.Interrupted):
            run("broken", signals)
    broken, whole = run("broken"), run("whole")
    assert whole.result["steps"] == 12
    assert broken.history.drop(columns="samples_per_second").equals(
        whole.history.drop(columns="samples_per_second")
    )
    assert weight_bytes(broken.path) == weight_bytes(whole.path)


def test_lightnings_early_stopping_ends_a_run_for_good():
    def run(*more):
        callbacks = [
            EarlyStopping("val/mse", min_delta=100, patience=1),
            ModelCheckpoint(save_last=True),
            *more,
        ]
        return tdtrain.train(
            small_task(),
            **TINY_KEYS | {"trainer": {"max_steps": 50, "val_check_interval": 5}},
            callbacks=callbacks,
            out="a",
        )

    with pytest.raises(tdtrain.Interrupted):
        run(SignalAt(10))
    assert run().result["steps"] == 10
    with pytest.raises(tdtrain.UsageError, match="stopped early"):
        tdtrain.train(out="a", trainer={"max_steps": 60})


def test_a_part_of_a_split_is_said_to_be_one(capsys):
    scores = train(
        Path("a"),
        *SMALL_LATTICE,
        "batch_size=2",
        "trainer.limit_val_batches=2",
        "trainer.limit_test_batches=0.5",
    )
    assert scores["partial"] == {"val": {"scored": 4, "samples": 11}, "test": {"scored": 4, "samples": 7}}
    assert scores["test"]["count"] == scores["baselines"]["chance"]["test"]["count"] == 4 * 12
    assert "Only 4 of the 7 test samples" in capsys.readouterr().out
    assert "partial" not in train(Path("b"), *SMALL_LATTICE)
    assert train(Path("c"), *SMALL_LATTICE, "trainer.fast_dev_run=true")["steps"] == 1
    unvalidated = train(Path("d"), *SMALL_LATTICE, "trainer.limit_val_batches=0")
    assert (unvalidated["best_step"], unvalidated["val"]["mse"]) == (12, None)
    assert math.isfinite(unvalidated["test"]["mse"])


@pytest.mark.slow
def test_the_example_project_is_killed_on_two_processes_and_resumes_to_the_same_bits(tmp_path):
    project = ROOT / "docs/examples/project.py"
    assert len(project.read_text().splitlines()) < 80

    def start(out):
        return WarmPopen(
            [sys.executable, project, out, "2"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    process = start("broken")
    wait_for_step(process, tmp_path / "broken", 30)
    process.kill()
    finish(process, -signal.SIGKILL)
    assert not Path("broken/result.json").exists()
    resumed, whole = (finish(start(out))[0].splitlines()[-1] for out in ("broken", "whole"))
    assert resumed == whole
    assert weight_bytes(tmp_path / "broken") == weight_bytes(tmp_path / "whole")
    run = tdtrain.Run("broken", trust_code=True)
    assert run.result["test"]["r2"] > 0.8 and run.result["test"]["worst"] > 0
    assert run.history["weight_norm"].count() == 6
    assert run.predict(torch.zeros(1, 12, 12, 1)).shape == (1, 12, 12, 1)
