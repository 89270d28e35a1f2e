"""Hydra's own flags, folders, launchers and sweepers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from commands import ROOT, SMALL_LATTICE, TINY, TINY_KEYS, command, config_of, finish, result
from hydra import initialize_config_module
from omegaconf import OmegaConf
from own_parts import small_task
from warm import WarmPopen

import tdtrain
from tdtrain.cli.command_line import CommandLine

pytestmark = pytest.mark.usefixtures("no_figures")
QUICK = [*TINY, *SMALL_LATTICE]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def shell(*arguments, **options):
    line = [sys.executable, ROOT / "train.py", *arguments]
    return finish(WarmPopen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options))[0]


def test_python_works_inside_a_users_own_hydra_application():
    with initialize_config_module("tdtrain.conf", version_base="1.3"):
        keys = OmegaConf.create(TINY_KEYS)
        assert tdtrain.train(small_task(), **keys).result["steps"] == 12


def test_the_run_folder_is_hydras_and_out_wins():
    marker = ["callbacks.m._target_=own_parts.Marker", "callbacks.m.path=${hydra:runtime.output_dir}/mark"]
    command("train", *QUICK, *marker, "seed=3", "hydra.run.dir=runs/${model.name}_${seed}")
    assert result(Path("runs/flatten_3")) and Path("runs/flatten_3/mark").exists()
    command("train", *QUICK, *marker, "hydra.run.dir=unused", "out=used", "hydra.output_subdir=.hydra")
    assert Path("used/mark").exists() and Path("used/.hydra/overrides.yaml").exists()
    assert sorted(each.name for each in Path().iterdir()) == ["runs", "used"]


def test_a_refused_command_leaves_no_folder(refused):
    refused("train", "model.d_modle=3", "out=nothing")
    assert not list(Path().iterdir())


def test_a_users_config_files_are_obeyed():
    write(
        "conf/experiment/mine.yaml",
        "# @package _global_\nmodel: {name: axial, d_model: '${batch_size}'}\n"
        "mixer: {name: gru}\nbatch_size: 4\n",
    )
    write("conf/model/pointwise.yaml", "_target_: own_parts.Pointwise\ndropout: 0.25\n")
    write("conf/optim/sgd.yaml", "_target_: torch.optim.SGD\n_partial_: true\nlr: 0.3\n")
    short = [*SMALL_LATTICE, "trainer.max_steps=2", "--config-dir", "conf"]
    command("train", "experiment=mine", *short, "out=a")
    stack = tdtrain.load("a").model.stack
    assert (type(stack), stack.d_model) == (tdtrain.AxialScan, 4)
    assert any(isinstance(each, tdtrain.mixers.GRU) for each in stack.modules())
    command("train", "experiment=mine", "model=flatten", *short, "out=b")
    assert type(tdtrain.load("b").model.stack) is tdtrain.Flatten
    command("train", "model=pointwise", "optim=sgd", *short, "out=c")
    assert tdtrain.load("c", trust_code=True).layers[2].p == 0.25
    assert tdtrain.Run("c").config["optim"]["lr"] == 0.3


def test_a_stored_config_serves_as_an_experiment():
    command("train", *QUICK, "model=kernel", "task=occupancy", "out=a")
    stored = yaml.safe_load(Path("a/config.yaml").read_text()) | {"out": "b"}
    write("conf/experiment/again.yaml", "# @package _global_\n" + yaml.safe_dump(stored))
    command("train", "--config-dir=conf", "experiment=again")
    assert result(Path("b"))["test"] == result(Path("a"))["test"]


def test_info_cfg_and_tab_completion(capsys):
    command("train", "--info", "defaults", "model=axial")
    command("train", "--cfg", "job", "--package", "optim")
    shown = capsys.readouterr().out
    assert "model/axial" in shown and "lr: 0.01" in shown and "d_model" not in shown
    assert "@hydra.main" in (ROOT / "train.py").read_text()  # Hydra's bash script looks for it
    assert shell("-sc", "query=bash", env=os.environ | {"COMP_LINE": "python train.py model=ax"}).split() == [
        "model=axial"
    ]
    line = [sys.executable, "-m", "tdtrain", "-sc", "query=bash"]
    assert subprocess.check_output(
        line, env=os.environ | {"COMP_LINE": "tdtrain train optim.wa"}, text=True
    ).split() == ["optim.warmup="]


def test_a_sweep_checks_every_job_first_and_survives_a_failed_one(refused):
    assert "batch_size=0" in refused("train", "-m", *QUICK, "batch_size=2,0", "out=a")
    assert not Path("a").exists()
    refused(
        "train",
        "-m",
        *QUICK,
        "optim.lr=1e30,0.01",
        "hydra.sweep.dir=b",
        "hydra.sweep.subdir=lr${optim.lr}",
        status=3,
    )
    assert result(Path("b/lr0.01"))["steps"] == 12


@pytest.mark.slow
def test_joblib_runs_the_jobs_side_by_side():
    printed = shell(
        "-m", *QUICK, "seed=0,1", "out=runs/seed${seed}", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"
    )
    assert "Joblib.Parallel" in printed
    assert result(Path("runs/seed0"))["test"] != result(Path("runs/seed1"))["test"]


@pytest.mark.slow
def test_submitit_runs_the_jobs():
    shell("-m", *QUICK, "hydra/launcher=submitit_local", "hydra.sweep.dir=sweep")
    assert result(Path("sweep/0"))["steps"] == 12
    assert "scored targets" in next(Path("sweep/.submitit").glob("*/*.out")).read_text()


@pytest.mark.slow
def test_optuna_finds_the_best_validation_score():
    sweeper = [
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=2",
        "hydra.sweeper.n_jobs=1",
        "hydra.sweeper.sampler.seed=0",
    ]
    shell(
        "-m",
        *TINY,
        "task=recall",
        "task.n_val=8",
        "task.n_test=2",
        "optim.lr=interval(0.001,0.1)",
        *sweeper,
        "out=sweep",
    )
    found = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    assert found["best_value"] == -max(result(Path("sweep", job))["val"]["accuracy"] for job in "01")


def test_hydras_keys_are_obeyed_or_refused_by_compare(refused):
    assert "launcher=slurm" in refused("compare", "hydra/launcher=joblib")
    assert config_of("trainer=gpu").trainer.tf32 and not config_of().trainer.tf32


def test_a_users_file_chooses_a_preset_that_the_task_would_not(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /optim: adamw\n"
    )
    keywords = CommandLine([f"--config-dir={tmp_path}"]).keywords(["experiment=mine"])
    assert keywords == {
        "optim": {"name": "adamw"}
    }  # and not the task's scheduler, which would bind a stored run


def test_a_mistake_in_the_data_is_all_that_is_printed(refused):
    assert refused("train", "task=arrays", "task.path=nowhere.npz").startswith("Error: ")
