"""`make gpu-check`."""

import os
import shlex
import subprocess
import sys
import time
from importlib import import_module

import pytest
import torch
from commands import ROOT

WITHOUT_WANDB_AND_DATASETS = "import sys\nsys.modules.update(wandb=None, datasets=None)\n"


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return import_module("gpu_check")


def results(report):
    rows = [line.split("|")[1:3] for line in report.read_text().splitlines() if line.startswith("|")]
    return {check.strip(): result.strip() for check, result in rows[2:]}


def test_it_goes_on_after_a_failure_and_writes_as_it_goes(gpu_check, tmp_path, monkeypatch):
    report = tmp_path / "report.md"
    monkeypatch.setattr(gpu_check, "NEEDED", ("pytest", "no-such-package"))
    show_report = shlex.join(["-c", f"print(open({str(report)!r}).read())"])
    planned = [gpu_check.Check("fails", 1, "-c 1/0"), gpu_check.Check("reads", 1, show_report)]
    assert not gpu_check.run_all(planned, "title", report, time.monotonic() + 600)
    assert results(report) == {
        "packages": "FAILED: python -m pip install no-such-package",
        "fails": "FAILED with status 1",
        "reads": "ok",
    }
    assert "ZeroDivisionError" in report.read_text()
    assert "    | reads | running |" in report.read_text()


def test_a_check_that_hangs_is_ended_with_its_children(gpu_check, tmp_path):
    """Reading the pipe ends only when the child, which holds it open, is gone."""
    os.mkfifo(pipe := tmp_path / "pipe")
    hang = f"import subprocess; subprocess.run(['sleep', '600'], stdout=open({str(pipe)!r}, 'w'))"
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        outcome = gpu_check.run(gpu_check.Check("hangs", 1, shlex.join(["-c", hang])), time.monotonic() + 1)
        os.set_blocking(reader.fileno(), True)
        assert (outcome.result, reader.read()) == ("FAILED: out of time", b"")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, run `make gpu-check` itself")
def test_on_a_cpu_every_row_passes_without_wandb_and_datasets(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_WANDB_AND_DATASETS)
    report = tmp_path / "report.md"
    command = [sys.executable, ROOT / "scripts/gpu_check.py", "--report", report, "--seconds", "3000"]
    finished = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert finished.returncode == 0, report.read_text()
    assert list(results(report).values()) == ["ok"] * 9
    assert "torch finds no GPU" in report.read_text()
    assert "wandb is not installed" in report.read_text()
