"""Running the command line from tests."""

import csv
import json
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
from safetensors.torch import load_file
from warm import WarmPopen

from tdtrain.cli.command_line import CommandLine
from tdtrain.cli.main import main
from tdtrain.config.request import Request

ROOT = Path(__file__).parent.parent
SHARED_DATA = ROOT.parent / "shared" / "data"
TINY = [
    "trainer=cpu",
    "model.d_model=8",
    "model.n_layers=2",
    "model.n_heads=2",
    "batch_size=6",
    "trainer.max_steps=12",
    "trainer.val_check_interval=5",
    "trainer.log_every_n_steps=1",
]
TINY_KEYS = {
    "model": {"d_model": 8, "n_layers": 2, "n_heads": 2},
    "batch_size": 6,
    "trainer": {"name": "cpu", "max_steps": 12, "val_check_interval": 5, "log_every_n_steps": 1},
}
SMALL_LATTICE = ["task.shape=[3,4]", "task.n_val=11", "task.n_test=7"]


def command(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def config_of(*arguments):
    line = CommandLine(arguments)
    return Request(line.keywords(line.for_hydra(line.typed))).config(allow_missing=True)


def train(out, *arguments, figures=False):
    """In this process. Returns result.json. Figures would take most of the time, so none is rendered."""
    with nullcontext() if figures else patch("tdtrain.training.results.save_figure"):
        command("train", *TINY, *arguments, f"out={out}")
    return result(out)


def start(out, *arguments, launcher=(), **options):
    line = [sys.executable, *launcher, str(ROOT / "train.py"), *TINY, *arguments, f"out={out}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return (subprocess.Popen if launcher else WarmPopen)(line, start_new_session=True, **pipes | options)


def finish(process, status=0):
    """Returns what it printed."""
    try:
        printed, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return printed, errors


def wait_for_step(process, out, step):
    while not any(row["lr"] and int(row["step"]) >= step for row in rows(out)):
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


def result(out):
    return json.loads((out / "result.json").read_text())


def rows(out):
    file = out / "metrics.csv"
    return list(csv.DictReader(file.read_text().splitlines())) if file.exists() else []


def weight_bytes(out):
    return (out / "model.safetensors").read_bytes()


def weight_gap(first, second):
    a, b = (load_file(out / "model.safetensors") for out in (first, second))
    return max((a[name] - b[name]).abs().max().item() for name in a)


def contents(folder):
    return {
        file: (file.stat().st_mtime_ns, file.read_bytes()) for file in folder.rglob("*") if file.is_file()
    }


def write_fields(path, n=40, shape=(3, 4), seed=0):
    x = np.random.default_rng(seed).normal(size=(n, *shape)).astype(np.float32)
    np.savez(path, x=x, y=x.cumsum(-1))
    return path
