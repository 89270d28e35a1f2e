import errno
import fcntl
import sys
import time

import pytest
import torch

import tdtrain
from tdtrain.cli.main import main
from tdtrain.doctor import checkup, machine, numerics, training
from tdtrain.mixers import MIXERS, Conv


@pytest.mark.slow
def test_this_machine_passes_and_is_left_as_it_was(tmp_path, capsys):
    assert main(["doctor", f"out={tmp_path / 'new' / 'runs'}", "seconds=600"]) == 0, capsys.readouterr().out
    rows = [line.split("|")[1:3] for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    passed = {check.strip() for check, result in rows if result.strip() == "ok"}
    assert {"locking", "renaming", "W&B", "kill and resume", "trainer=cpu", "trainer=ddp"} <= passed
    assert "split and sharded" in passed
    assert {f"{mixer}, cpu, {kind}" for mixer in MIXERS for kind in ("float64", "float32", "bf16")} <= passed
    assert not any(tmp_path.iterdir())


FAULTS = {
    "float32": lambda y: y * 1.01 if y.dtype == torch.float32 and not torch.is_autocast_enabled("cpu") else y,
    "bf16": lambda y: y.half().float() if torch.is_autocast_enabled("cpu") else y,  # as cuDNN's recurrences
    "float64": lambda y: 0.5 * y + 0.5 * y.detach(),  # a wrong gradient, in every precision alike
}


@pytest.mark.parametrize("precision", FAULTS)
def test_a_broken_mixer_fails(monkeypatch, precision):
    class Broken(Conv):
        def forward(self, x, rows):
            return FAULTS[precision](super().forward(x, rows))

    for name in MIXERS.keys() - {"conv"}:
        monkeypatch.delitem(MIXERS, name)
    monkeypatch.setitem(MIXERS, "conv", Broken)
    failed = [row.check for row in numerics.check_mixers() if row.result == "FAILED" and "cpu" in row.check]
    assert failed == [f"conv, cpu, {precision}"]


@pytest.mark.slow
def test_a_failure_a_crash_and_a_hang_each_give_a_row_and_a_status(monkeypatch, capsys, tmp_path):
    checks = {"raises": lambda: 1 / 0, "hangs": lambda: time.sleep(600)}
    side_by_side = checkup._side_by_side
    monkeypatch.setattr(checkup, "_side_by_side", lambda _, seconds: side_by_side(checks, seconds))
    assert main(["doctor", f"out={tmp_path}", "seconds=2"]) == 1
    assert "FAILED: raises; hangs." in capsys.readouterr().out


def test_a_filesystem_without_locks_is_a_note(monkeypatch, tmp_path):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", refuse)
    assert machine._locking(tmp_path).result == "note"
    monkeypatch.setattr(fcntl, "lockf", lambda *arguments: None)  # it claims a lock, and holds none
    assert machine._locking(tmp_path).result == "FAILED"


def test_a_machine_without_wandb_gets_a_note(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert machine._wandb(tmp_path).result == "note"


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_with_a_card_each_preset_is_trained_and_one_that_crashes_is_a_row(monkeypatch, tmp_path):
    def train(task, trainer, **keys):
        if trainer["name"] == "ddp":
            raise RuntimeError("no NCCL")
        return tdtrain.train(task, trainer=trainer, **keys)

    monkeypatch.setattr(training, "train", train)
    rows = {row.check.removeprefix("trainer="): row for row in training.check_presets(tmp_path)}
    assert [row.result for row in rows.values()] == ["ok", "ok", "ok", "FAILED"]
    assert "cuda" in rows["gpu"].detail
    assert "no NCCL" in rows["ddp"].detail


@pytest.mark.gpu
@pytest.mark.slow
def test_with_a_card_each_precision_is_compared_on_it(monkeypatch):
    for name in MIXERS.keys() - {"lstm"}:
        monkeypatch.delitem(MIXERS, name)
    rows = {row.check: row for row in numerics.check_mixers()}
    assert {"lstm, cuda:0, float32", "lstm, cuda:0, float16"} <= rows.keys()
    assert not [row.detail for row in rows.values() if row.result != "ok"]
