import subprocess
import sys
import zipfile

import pytest
from commands import ROOT, SMALL_LATTICE, TINY, command, config_of, finish, start, train
from hypothesis import given, settings
from hypothesis import strategies as st

from tdtrain.cli.main import main
from tdtrain.cli.overrides import parse
from tdtrain.config import presets
from tdtrain.config.build import task_class, task_options
from tdtrain.config.presets import GROUPS, choices
from tdtrain.mixers import MIXERS


@pytest.mark.parametrize("task", ["table", "arrays", "cumsum"])
def test_help_with_a_task_lists_its_keys(task, capsys):
    assert main(["train", f"task={task}", "--help"]) == 0
    shown = capsys.readouterr().out
    assert all(f"task.{key}=" in shown for key in presets.preset("task", task)["task"] if key != "name")
    assert ("task.horizon=1\n      the steps that it forecasts" in shown) == (task == "table")


def test_help_for_predict_explains_its_own_keys(capsys):
    assert main(["predict", "--help"]) == 0
    shown = capsys.readouterr().out
    assert all(
        f"\n  {key}=" in shown for key in ("run", "input", "output", "device", "overwrite", "trust_code")
    )


def test_help_lists_everything_without_the_slow_imports():
    script = "import sys; from tdtrain.cli.main import main; main(['--help']); print(sorted(sys.modules))"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    for name in (*choices("task"), *MIXERS, "flatten", "axial", "kernel", "vit"):
        assert f"  {name} " in printed
    assert "'torch'" not in printed
    assert "'hydra'" not in printed


@pytest.mark.parametrize("choice", [f"{group}={name}" for group in GROUPS for name in choices(group)])
@pytest.mark.slow
def test_every_config_is_accepted(choice):
    task = config_of(choice).task
    given = {key for key, value in task.options.items() if value != "auto"}
    assert task_options(task_class(task.spec), task.options).keys() == given


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("model=flaten", "Did you mean 'flatten'"),
        ("optim.rl=1", "no key optim.rl"),
        ("modle=axial", "Did you mean 'model'"),
        ("+model.d_modle=4", "Did you mean 'd_model'"),
        ("+task.colour=1", "task.colour"),
        ("batch_size=0", "batch_size=0"),
        ("optim.lr=fast", "optim.lr=fast"),
        ("task.shape=[4,0]", "task.shape"),
        ("task.shape=4,4", "task.shape=[a,b]"),
        ("task.shape=[100000,100000]", "limit"),
        ("task.axis=colunm", "Did you mean 'column'"),
        ("task.occupancy=0.001", "empty mask"),
        ("model.n_heads=3", "n_heads=3"),
        ("model.positions=rotery", "Did you mean 'rotary'"),
        ("trainer.max_epochs=-3", "max_epochs"),
        ("trainer.max_step=3", "Did you mean 'max_steps'"),
        ("trainer.precision=12-true", "trainer.precision"),
        ("task=arrays", "task.path"),
        ("task=arrays task.path=nowhere.npz", "nowhere.npz"),
        ("mixer=nowhere.py:Mixer", "nowhere.py"),
        ("optim.lr", "key=value"),
    ],
)
def test_a_mistake_is_named(tmp_path, refused, mistake, named):
    assert named in refused("train", *TINY, *mistake.split(), f"out={tmp_path}")
    assert not (tmp_path / "result.json").exists()


def test_divergence_has_a_status_of_its_own(tmp_path, refused):
    assert "Lower optim.lr" in refused(
        "train", *TINY, "optim.lr=1e30", "task.n_val=2", f"out={tmp_path}", status=3
    )


def test_a_normal_run_is_quiet_and_makes_its_own_folder(tmp_path):
    printed, errors = finish(start("null", *SMALL_LATTICE, cwd=tmp_path))
    assert errors == ""
    assert "chance" in printed
    assert len(list(tmp_path.glob("outputs/*/result.json"))) == 1


def test_no_positions_gets_a_notice(tmp_path, capsys):
    train(tmp_path, *SMALL_LATTICE, "model.positions=none")
    assert "blind to order" in capsys.readouterr().out


def test_a_hybrid_is_set_from_the_command_line(tmp_path):
    import tdtrain

    hybrid = [
        "model=axial",
        "model.mixers.row=mamba",
        "model.order=[column,row]",
        "model.directions.row=backward",
    ]
    train(tmp_path, *SMALL_LATTICE, *hybrid)
    stack = tdtrain.load(tmp_path).model.stack
    assert list(stack.plan) == [("column", "both"), ("row", "backward")]
    assert [type(m) for m in stack.modules() if type(m) in MIXERS.values()] == [
        MIXERS["attention"],
        MIXERS["mamba"],
    ]


def test_a_config_folder_of_ones_own(tmp_path, capsys):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\nbatch_size: 77\n")
    command("train", "--config-dir", tmp_path, "experiment=mine", "--cfg")
    assert "batch_size: 77" in capsys.readouterr().out


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.text("ab ,1é[](){}'\"\\=:#/.-", min_size=1))
def test_a_path_is_taken_as_typed(name):
    assert parse([f"task.path=data/{name}"])[0].value() == f"data/{name}"


@pytest.mark.slow
def test_a_wheel_runs_outside_the_checkout_and_installs_one_package(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"tdtrain"}
        wheel.extractall(tmp_path)
    script = (
        "import sys, tdtrain.tasks; from tdtrain.cli.main import run;"
        f"assert tdtrain.tasks.__file__.startswith({str(tmp_path)!r}); run('train')"
    )
    subprocess.run([sys.executable, "-c", script, *TINY, *SMALL_LATTICE, "out=run"], cwd=tmp_path, check=True)
    assert (tmp_path / "run/result.json").exists()
