import json
import os
import shutil
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest
import torch
import yaml
from commands import ROOT, SMALL_LATTICE, TINY, command, result, train, write_fields
from safetensors.torch import load_file

import tdtrain
from tdtrain.cli.main import main
from tdtrain.ops.library import instruction_set

FORMAT_1 = ROOT / "tests" / "fixtures" / "run_format1"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    train(out, "model=axial", *SMALL_LATTICE, "task.occupancy=0.7", "task.mask=fixed", figures=True)
    return out


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "moved")


def evaluate(run, tmp_path, *arguments):
    command("evaluate", f"run={run}", f"output={tmp_path / 'scores.json'}", *arguments)
    return json.loads((tmp_path / "scores.json").read_text())["test"]


def test_the_folder_holds_what_is_promised(run):
    for name in (
        "config.yaml",
        "metrics.csv",
        "checkpoints/last.ckpt",
        "figures/curves.png",
        "figures/prediction.png",
    ):
        assert (run / name).stat().st_size
    record = json.loads((run / "run.json").read_text())
    assert (record["format"], record["packages"]["torch"]) == (3, metadata.version("torch"))
    assert record["cpu_kernels"] == instruction_set()
    assert set(record["git_commit"]) == {"tdtrain", "working_folder"}
    assert result(run)["parameters"] == sum(
        each.numel() for each in load_file(run / "model.safetensors").values()
    )
    assert result(run)["test"]["count"] == 7 * round(0.7 * 12)


def test_a_moved_folder_scores_the_same_and_other_data_does_not(run, tmp_path):
    assert evaluate(run, tmp_path) == result(run)["test"]
    assert evaluate(run, tmp_path, "task.shape=[6,8]", "task.occupancy=1")["count"] == 7 * 48


def test_a_loaded_model_gives_zero_at_absent_cells_and_draws_no_random_numbers(run):
    state = torch.get_rng_state()
    model = tdtrain.load(run)
    assert torch.equal(torch.get_rng_state(), state)
    y = model(torch.randn(2, 3, 4, 1))[..., 0]
    assert torch.equal(y != 0, model.lattice.mask.expand(2, 3, 4))


def test_a_run_of_format_1_still_loads_scores_and_resumes(tmp_path):
    run = shutil.copytree(FORMAT_1, tmp_path / "run")
    stored = result(run)
    assert evaluate(run, tmp_path) == pytest.approx(stored["test"], rel=1e-4)
    (run / "result.json").unlink()
    command("train", *(run / "arguments.txt").read_text().split(), f"out={run}")
    assert result(run)["test"] == pytest.approx(stored["test"], rel=1e-4)


def test_a_later_format_a_damaged_file_and_an_unfinished_run_are_named(run, refused):
    record = run / "run.json"
    whole = record.read_text()
    record.write_text(record.read_text().replace('"format": 3', '"format": 99'))
    assert "Upgrade" in refused("evaluate", f"run={run}")
    record.write_text("{")
    assert "run.json is damaged" in refused("evaluate", f"run={run}")
    record.write_text(whole)
    (run / "model.safetensors").unlink()
    assert "not finished" in refused("evaluate", f"run={run}")


def test_a_folder_cannot_name_code_to_run(run, tmp_path, refused):
    marker = tmp_path / "ran"
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["task"]["names"] = ["${oc.env:HOME}", "b"]
    config["model"]["_target_"] = "os.mkdir"
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    assert evaluate(run, tmp_path) == result(run)["test"]

    (run / "code").mkdir()
    (run / "code" / "part.py").write_text(f"open({str(marker)!r}, 'w')")
    record = (run / "run.json").read_text()
    for built_in in ('"mixer": "attention"', '"composition": "axial"', '"task": "cumsum"'):
        (run / "run.json").write_text(
            record.replace(built_in, built_in.split(":")[0] + ': "code/part.py:Part"')
        )
        assert "trust_code=true" in refused("evaluate", f"run={run}")
        if "task" not in built_in:
            assert "trust_code=true" in refused("train", f"init_from={run}", f"out={tmp_path / 'new'}")
    assert not marker.exists()
    refused("evaluate", f"run={run}", "trust_code=true")
    assert marker.exists()


def test_a_checkpoint_cannot_run_code(tmp_path, stop_at, refused):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    arguments = ["train", *TINY, *SMALL_LATTICE, f"out={tmp_path}"]
    stop_at(1)
    assert main(arguments) == 143
    torch.save({"state_dict": Trap()}, tmp_path / "checkpoints/last.ckpt")
    assert "more than plain data" in refused(*arguments)
    assert not (tmp_path / "ran").exists()


def test_init_from_takes_the_model_and_its_weights(run, tmp_path, refused):
    same_task = [
        *SMALL_LATTICE,
        "task.occupancy=0.7",
        "task.mask=fixed",
        f"init_from={run}",
        "trainer.max_steps=0",
    ]
    command("train", *same_task, f"out={tmp_path / 'same'}")
    assert result(tmp_path / "same")["test"] == pytest.approx(result(run)["test"])
    assert "do not fit" in refused("train", *same_task, "model.d_model=16", f"out={tmp_path / 'wide'}")


def test_init_from_makes_a_new_head_and_can_freeze_the_rest(run, tmp_path):
    x = np.random.default_rng(0).normal(size=(30, 6, 8))
    np.savez(tmp_path / "classes.npz", x=x, y=np.arange(30) % 3)
    train(
        tmp_path / "new",
        "task=arrays",
        f"task.path={tmp_path / 'classes.npz'}",
        f"init_from={run}",
        "model.freeze=true",
    )
    before = load_file(run / "model.safetensors")
    after = torch.load(tmp_path / "new/checkpoints/last.ckpt", weights_only=True)["state_dict"]
    changed = {name for name in before if not torch.equal(before[name], after[f"model.model.{name}"])}
    assert changed == {"head.weight", "head.bias"}


@pytest.mark.slow
def test_an_exported_program_runs_without_tdtrain(run, tmp_path):
    command("export", f"run={run}", f"output={tmp_path / 'model.pt2'}")
    x = torch.randn(4, 3, 4, 1)
    torch.save((x, tdtrain.load(run)(x).detach()), tmp_path / "example.pt")
    script = (
        "import sys; sys.modules['tdtrain'] = None; import torch; x, y = torch.load('example.pt');"
        "torch.testing.assert_close(torch.export.load('model.pt2').module()(x), y)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "choice", ["model=kernel mixer=lstm", "model=axial mixer=mamba", "model=flatten mixer=s4d"]
)
@pytest.mark.slow
def test_models_with_time_export(tmp_path, choice):
    data = write_fields(tmp_path / "data.npz", shape=(4, 2, 5))
    train(tmp_path, "task=arrays", f"task.path={data}", "task.time=true", "model.n_layers=3", *choice.split())
    command("export", f"run={tmp_path}", f"output={tmp_path / 'model.pt2'}")
    x = torch.randn(2, 4, 2, 5, 1)
    torch.testing.assert_close(
        torch.export.load(tmp_path / "model.pt2").module()(x), tdtrain.load(tmp_path)(x)
    )


def test_an_output_never_replaces_a_part_of_the_run(run, refused):
    assert "overwrite" in refused("evaluate", f"run={run}", f"output={run / 'result.json'}")


def test_one_axial_layer_sees_one_line(tmp_path, capsys):
    with pytest.warns(match="never swept"):
        train(tmp_path, "model=axial", *SMALL_LATTICE, "model.n_layers=1", "model.order=[column]")
        command("receptive-field", f"run={tmp_path}", "cell=[1,2]", f"output={tmp_path / 'field.png'}")
    assert "4 of 12 cells" in capsys.readouterr().out
    assert (tmp_path / "field.png").stat().st_size
