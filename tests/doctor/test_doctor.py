import errno
import fcntl
import time

import pytest
import torch

from tdtrain.cli.main import main
from tdtrain.doctor import checkup, machine, numerics
from tdtrain.mixers import MIXERS, Conv


def test_this_machine_passes_and_is_left_as_it_was(tmp_path, capsys):
    assert main(["doctor", f"out={tmp_path / 'new' / 'runs'}", "seconds=600"]) == 0, capsys.readouterr().out
    rows = [line.split("|")[1:3] for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    passed = {check.strip() for check, result in rows if result.strip() == "ok"}
    assert {"locking", "renaming", "W&B", "kill and resume"} <= passed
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
    failed = [
        each.check for each in numerics.check_mixers() if each.result == "FAILED" and "cpu" in each.check
    ]
    assert failed == [f"conv, cpu, {precision}"]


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
