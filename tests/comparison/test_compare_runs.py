"""`tdtrain compare` with real training, at the smallest sizes that show each behaviour."""

import contextlib
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from warm import WarmPopen

from tdtrain.cli.main import main

FIXTURE = Path(__file__).parent.parent / "fixtures" / "comparison_format1"
SMALL = ["model.d_model=16", "model.n_layers=1", "model.n_heads=2", "batch_size=16", "trainer=cpu"]
TINY = [*SMALL, "task.shape=[3,3]", "task.n_val=16", "task.n_test=16", "trainer.max_steps=4"]
ONE_RUN = ["candidates=[axial/attention]", "seeds=1", "lrs=0.01"]
PARTS = '''
import torch
from tdtrain.data import Batch, SyntheticTask

class Noise(SyntheticTask):
    """Without figures, which take longer than the training."""
    def generate(self, present, rng):
        return Batch(*torch.randn(2, *present.shape, 1, generator=rng))
    def findings(self, predict, batch_size):
        from tdtrain.data.task import Findings
        return Findings()

class Broken(torch.nn.Linear):
    def __init__(self, d_model):
        super().__init__(d_model, d_model)
    def forward(self, x):
        raise RuntimeError("<b>$x$ broke")
'''


def compare(out, *arguments, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        assert main(["compare", *arguments, f"out={out}"]) == status
    result = Path(out, "comparison.json")
    return json.loads(result.read_text()) if result.exists() else None, shown.getvalue()


def rows(comparison):
    return {row["name"]: row for row in comparison["rows"]}


def written(folder):
    return {file: file.stat().st_mtime_ns for file in folder.glob("runs/*/*/result.json")}


@pytest.fixture(scope="module")
def transposed(tmp_path_factory):
    out = tmp_path_factory.mktemp("transposed") / "a (b)"
    keys = [*SMALL, "task=transpose", "task.shape=[5,5]", "task.n_val=32", "task.n_test=64"]
    keys += ["task.names=[it's,<b>$x$]", "model.positions=full", "trainer.max_steps=100"]
    keys += ["candidates=[kernel,flatten/attention,kernel/lstm]", "lrs=[0.02]"]
    return out, keys, *compare(out, *keys)


@pytest.mark.slow
def test_transpose_names_flatten_over_the_kernel(transposed):
    *_, comparison, shown = transposed
    verdict, flatten = comparison["verdict"], rows(comparison)["flatten/attention"]
    assert (verdict["best"], verdict["tied"], verdict["beats_baseline"]) == (flatten["name"], [], True)
    assert flatten["parameters"] == pytest.approx(
        rows(comparison)["kernel/attention"]["parameters"], rel=0.05
    )
    assert [each["name"] for each in comparison["left_out"]] == ["kernel/lstm"]
    assert all(text in shown for text in (verdict["sentence"], verdict["command"], "<b>$x$", "chance"))


@pytest.mark.slow
def test_rows_are_what_the_runs_themselves_report(transposed):
    out, _, comparison, _ = transposed
    for name in ("flatten/attention", "kernel/attention"):
        row = rows(comparison)[name]
        results = [json.loads((out / run["folder"] / "result.json").read_text()) for run in row["runs"]]
        assert [run["seed"] for run in row["runs"]] == [1, 2, 3]
        assert {result["parameters"] for result in results} == {row["parameters"]}
        assert row["test"]["mean"] == pytest.approx(np.mean([result["test"]["mse"] for result in results]))
    chance = results[0]["baselines"]["chance"]["test"]["mse"]
    assert rows(comparison)["chance"]["test"]["mean"] == pytest.approx(chance)


@pytest.mark.slow
def test_the_winners_command_reproduces_its_run(transposed, tmp_path):
    out, _, comparison, _ = transposed
    subprocess.run(
        comparison["verdict"]["command"], shell=True, cwd=tmp_path, check=True, capture_output=True
    )
    (again,) = tmp_path.glob("outputs/*/model.safetensors")
    assert again.read_bytes() == (out / comparison["verdict"]["run"] / again.name).read_bytes()


@pytest.mark.slow
def test_other_settings_are_refused_and_the_same_ones_train_nothing(transposed, capsys):
    out, keys, comparison, _ = transposed
    before = written(out)
    for change in ("model.d_model=24", "model.gate=linear", "match=flops"):
        compare(out, *keys, change, status=2)
        assert f"{change.partition('=')[0]} was" in capsys.readouterr().err
    assert compare(out, *keys)[0] == comparison
    assert written(out) == before


@pytest.mark.slow
def test_noise_beats_no_baseline_and_lost_runs_are_shown(tmp_path):
    parts = tmp_path / "<b>$x$ parts.py"
    parts.write_text(PARTS)
    broken = f"axial/{parts}:Broken"
    keys = [*TINY, f"task={parts}:Noise", "trainer.max_steps=20", "seeds=2", "lrs=[0.003,1e30]"]
    comparison, shown = compare(tmp_path / "out", *keys, f"candidates=[flatten/attention,{broken}]")
    assert comparison["verdict"]["sentence"].startswith("Nothing beats the baseline")
    assert comparison["verdict"]["beats_baseline"] is False
    assert [run["status"] for run in rows(comparison)["flatten/attention"]["search"]] == [
        "finished",
        "diverged",
    ]
    assert (rows(comparison)[broken]["status"], rows(comparison)[broken]["test"]["mean"]) == ("failed", None)
    assert "RuntimeError: <b>$x$ broke" in shown
    assert "<b>" not in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.slow
def test_a_killed_comparison_leaves_no_job_behind_and_resumes(tmp_path, capsys):
    keys = [*TINY, "candidates=[axial/attention]", "seeds=2", "lrs=0.01", "jobs=1", "trainer.max_steps=80"]
    keys += ["checkpoint.every_n_steps=10"]
    command = [sys.executable, "-m", "tdtrain", "compare", *keys, f"out={tmp_path}"]
    second = tmp_path / "runs" / "axial_attention" / "lr0.01_seed2"
    with WarmPopen(command, stdout=subprocess.DEVNULL) as first:
        while not (second / "checkpoints" / "last.ckpt").exists():
            assert first.poll() is None
            time.sleep(0.01)
        jobs = psutil.Process(first.pid).children(recursive=True)
        for process in (first, *jobs):
            process.send_signal(signal.SIGSTOP)
        try:
            compare(tmp_path, *keys, status=2)
        finally:
            first.kill()
            for job in jobs:
                job.resume()
    assert "Another live run" in capsys.readouterr().err
    before = written(tmp_path)
    comparison, _ = compare(tmp_path, *keys)
    assert "Resuming" in (second / "log.txt").read_text()  # so the orphan did not finish it
    assert len(before) == 1
    assert before.items() < written(tmp_path).items()
    assert len(rows(comparison)["axial/attention"]["runs"]) == 2


@pytest.mark.slow
def test_wandb_gets_one_group_and_a_summary_table(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    compare(tmp_path, *TINY, *ONE_RUN, "logger=wandb")
    group = f"compare-{json.loads((tmp_path / 'plan.json').read_text())['id']}"
    logs = list(tmp_path.glob("**/offline-run-*/*.wandb"))
    assert [group.encode() in log.read_bytes() for log in logs] == [True, True]
    (table,) = tmp_path.glob("wandb/offline-run-*/files/media/table/**/*.json")
    assert {row[0] for row in json.loads(table.read_text())["data"]} == {"axial/attention", "chance"}


@pytest.mark.slow
def test_slurm_jobs_go_through_sbatch(tmp_path, monkeypatch):
    """The three commands are stand-ins that run submitit's real script here and now."""
    pytest.importorskip("submitit")
    scripts = {
        "sbatch": 'cp "$1" job; (SLURM_JOB_ID=7 sh job; touch "$0.end") > /dev/null 2>&1 & echo job 7',
        "srun": 'while [ "$2" != -u ]; do shift; done; exec "$@"',
        "squeue": f"[ -e {tmp_path}/sbatch.end ] || echo 7",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    comparison, _ = compare(tmp_path / "out", *TINY, *ONE_RUN, "launcher=slurm", "slurm.partition=short")
    assert comparison["verdict"]["best"] == "axial/attention"
    assert "#SBATCH --partition=short" in (tmp_path / "out" / "slurm" / "7_submission.sh").read_text()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("candidates=[axial/lsmt]", "'lstm'"),
        ("candidates=[axial/missing.py:Mixer]", "no file missing.py"),
        ("candidates=[]", "empty name"),
        ("seeds=0", "seeds=0"),
        ("lrs=[-1]", "lrs="),
        ("match=size", "'parameters'"),
        ("canddiates=[axial]", "Did you mean 'candidates'"),
        ("model.gaet=linear", "no key model.gaet"),
        ("slurm.partition=x", "launcher=slurm"),
        ("trainer.max_epoch=2", "'max_epochs'"),
        ("trainer.devices=2", "jobs="),
        ("model.d_model=65536", "more than is free"),
    ],
)
def test_mistakes_are_named_before_anything_trains(tmp_path, capsys, argument, message):
    compare(tmp_path, *TINY, "candidates=[axial]", argument, status=2)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_a_folder_with_other_work_is_left_alone(tmp_path, capsys):
    (tmp_path / "report.html").write_text("mine")
    compare(tmp_path, *TINY, *ONE_RUN, status=2)
    assert "not a comparison folder" in capsys.readouterr().err
    assert (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.parametrize(("edit", "message"), [('"format": 99', "Upgrade"), ('"format" 1', "damaged")])
def test_an_unreadable_plan_is_refused(tmp_path, capsys, edit, message):
    plan = Path(shutil.copy(FIXTURE / "plan.json", tmp_path))
    plan.write_text(plan.read_text().replace('"format": 1', edit))
    compare(tmp_path, *TINY, *ONE_RUN, status=2)
    assert message in capsys.readouterr().err
