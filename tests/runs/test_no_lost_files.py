"""No command changes a file that it did not create, and an error after training costs no training."""

import errno
import fcntl
import shutil
from pathlib import Path

import numpy as np
import pytest
from commands import TINY, command, contents, result, train, weight_bytes, write_fields
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import tdtrain
from tdtrain.cli.main import main
from tdtrain.tasks import Arrays

pytestmark = pytest.mark.usefixtures("no_figures")
PARTS = [
    "task.npz",
    "scores.npz",
    "run.json",
    "config.yaml",
    "metrics.csv",
    "result.json",
    "model.safetensors",
]
PARTS += ["figures/mine.png", "tables/mine.csv", "checkpoints/last.ckpt", "code/mine.py"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A user's folder: data, a run trained on it, links to both, and files of their own."""
    home = tmp_path_factory.mktemp("home")
    train(home / "run", "task=arrays", f"task.path={write_fields(home / 'data.npz')}")
    write_fields(home / "new.npz", 5, seed=1)
    (home / "arrays").mkdir()
    for name, array in np.load(home / "new.npz").items():
        np.save(home / "arrays" / f"{name}.npy", array)
    (home / "link.npz").symlink_to("new.npz")
    (home / "hard.npz").hardlink_to(home / "data.npz")
    (home / "shortcut").symlink_to("run")
    for name in ["notes.json", "photo.png", "old.pt2", "kept.npy", "plan.json", "report.html", *PARTS]:
        for file in (home / name, home / f"has_{Path(name).stem}" / name):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("mine")
    return home


def spellings(home, name):
    return [name, f"~/{name}", f"{home}/{name}", f"arrays/../{name}"]


TARGETS = {
    "predict run=run input=~/new.npz output=": ["new.npz", "link.npz", "data.npz", "hard.npz", "kept.npy"],
    "predict run=shortcut input=arrays output=": ["arrays/x.npy", "arrays/y.npy", "run/task.npz", "a.npz"],
    "evaluate run=run output=": ["notes.json", "run/result.json", "shortcut/run.json", "data.npz", "a.json"],
    "export run=run output=": ["old.pt2", "run/model.safetensors"],
    "receptive-field run=run output=": ["photo.png", "figures/mine.png"],
    "cost task=arrays task.path=data.npz candidates=[axial] output=": ["notes.json", "data.npz"],
    "train trainer.max_steps=1 task=arrays task.path=arrays out=": [
        ".",
        "arrays",
        "run",
        "data.npz",
        "figures",
    ],
    "compare task=arrays task.path=data.npz out=": [".", "run", "has_plan", "has_report", "notes.json"],
}


@settings(max_examples=70, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from([(line, name) for line, names in TARGETS.items() for name in names]), st.integers(0, 3)
)
@pytest.mark.slow
def test_no_command_changes_a_file_that_it_did_not_create(home, monkeypatch, case, spelling):
    monkeypatch.chdir(home)
    monkeypatch.setenv("HOME", str(home))
    (*words, key), name = case[0].split(), case[1]
    before = contents(home)
    status = main([*words, key + spellings(home, name)[spelling]])
    after = contents(home)
    for file in after.keys() - before.keys():
        file.unlink()
    assert {file: after.get(file) for file in before} == before
    assert status in (0, 1, 2) and (status == 0 or not name.startswith("a."))


@pytest.mark.parametrize("name", PARTS)
def test_a_new_run_keeps_off_each_file_that_it_would_write(home, refused, name):
    folder = home / f"has_{Path(name).stem}"
    before = contents(folder)
    assert str(folder) in refused("train", *TINY, f"out={folder}")
    assert contents(folder) == before


def test_overwrite_replaces_a_users_file_but_never_an_input(home, tmp_path, refused):
    predict = ["predict", f"run={home / 'run'}", f"input={home / 'new.npz'}"]
    (tmp_path / "y.npy").write_text("mine")
    assert "overwrite=true" in refused(*predict, f"output={tmp_path / 'y.npy'}")
    command(*predict, f"output={tmp_path / 'y.npy'}", "overwrite=true")
    command(*predict, f"output={tmp_path / 'y.npy'}")  # now it is tdtrain's own
    assert np.load(tmp_path / "y.npy").shape == (5, 3, 4)
    for name in ("link.npz", "hard.npz", "run/scores.npz"):
        assert "an input or a part" in refused(*predict, f"output={home / name}", "overwrite=true")


def test_weights_survive_the_loss_of_the_result_and_the_checkpoint(home, tmp_path, refused):
    run = Path(shutil.copytree(home / "run", tmp_path / "run"))
    (run / "result.json").unlink()
    shutil.rmtree(run / "checkpoints")
    assert "model.safetensors would be lost" in refused("train", *TINY, f"out={run}")
    assert weight_bytes(run) == weight_bytes(home / "run")


def test_an_error_in_the_test_does_not_cost_the_training(home, tmp_path, monkeypatch):
    keys = ["task=arrays", f"task.path={home / 'data.npz'}"]
    with monkeypatch.context() as patches, pytest.raises(ZeroDivisionError):
        patches.setattr(Arrays, "findings", lambda *arguments: 1 / 0)
        train(tmp_path, *keys)
    monkeypatch.setattr(tdtrain.LatticeModule, "training_step", lambda *arguments: pytest.fail("it trained"))
    assert train(tmp_path, *keys)["test"] == result(home / "run")["test"]


def test_changed_data_is_not_scored_as_the_test_split(tmp_path, refused):
    data = write_fields(tmp_path / "sales, 2023 [v1].npz")
    train(tmp_path / "run", "task=arrays", f"task.path={data}")
    write_fields(data, 41)
    assert "changed" in refused("evaluate", f"run={tmp_path / 'run'}")


def test_a_loose_array_among_images_hides_no_change(tmp_path, refused, stop_at):
    for i in range(20):
        (tmp_path / "images" / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), 10 * i).save(tmp_path / "images" / "ab"[i % 2] / f"{i}.png")
    np.save(tmp_path / "images" / "labels.npy", np.arange(3))
    line = ["train", *TINY, "task=images", f"task.path={tmp_path / 'images'}", f"out={tmp_path / 'run'}"]
    stop_at(3)
    assert main(line) == 143
    Image.new("L", (4, 4), 7).save(tmp_path / "images" / "a" / "0.png")
    assert "task.path: the contents" in refused(*line)


def test_data_under_a_key_of_a_users_own_is_known_by_its_contents(tmp_path, stop_at):
    class FromFolder(Arrays):
        def __init__(self, data_dir: str):
            super().__init__(Path(data_dir, "data.npz"))

    (tmp_path / "data").mkdir()
    write_fields(tmp_path / "data" / "data.npz")
    keys = {"trainer": {"max_steps": 5}, "out": tmp_path / "run"}
    stop_at(3)
    with pytest.raises(tdtrain.Interrupted):
        tdtrain.train(FromFolder(str(tmp_path / "data")), **keys)
    write_fields(tmp_path / "data" / "data.npz", seed=1)
    with pytest.raises(tdtrain.UsageError, match=r"task\.data_dir: the contents"):
        tdtrain.train(FromFolder(str(tmp_path / "data")), **keys)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_filesystem_without_locks_holds_a_run(home, tmp_path, monkeypatch, capsys, code):
    def refuse(*arguments):
        raise OSError(code, "no locks")

    monkeypatch.setattr(fcntl, "lockf", refuse)
    train(tmp_path, "task=arrays", f"task.path={home / 'data.npz'}")
    assert "has no locks" in capsys.readouterr().err
    assert weight_bytes(tmp_path) == weight_bytes(home / "run")
