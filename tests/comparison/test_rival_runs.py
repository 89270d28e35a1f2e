"""The rivals in train, compare and cost."""

import json

import pytest
import torch
from commands import command, config_of, weight_bytes

import tdtrain
from tdtrain.comparison.planning import USUAL
from tdtrain.config.candidates import line_up
from tdtrain.tasks import Cumsum, Segmentation

pytestmark = pytest.mark.usefixtures("no_figures")
SHORT = {"name": "cpu", "max_steps": 3}


@pytest.mark.parametrize("name", ["fno", "unet"])
def test_a_rival_trains_alike_from_python_and_the_command_line_and_opens_without_trust(name, tmp_path):
    task, model = Cumsum(n_val=4, n_test=4), {"name": name, "d_model": 4}
    run = tdtrain.train(task, model=model, trainer=SHORT, out=tmp_path / "a")
    keys = ["task.n_val=4", "task.n_test=4", "model.d_model=4", "trainer=cpu", "trainer.max_steps=3"]
    command("train", f"model={name}", *keys, f"out={tmp_path / 'b'}")
    assert weight_bytes(tmp_path / "a") == weight_bytes(tmp_path / "b")
    assert tdtrain.Run(tmp_path / "b").evaluate()["test"] == run.result["test"]
    again = tdtrain.train(init_from=run.path, optim={"lr": 0}, trainer=SHORT, out=tmp_path / "c")
    x = torch.randn(2, 8, 8, 1)
    assert torch.equal(again.model(x), run.model(x))


@pytest.mark.parametrize(("key", "cause"), [("mixer=lstm", "no mixer"), ("model.patch=2", "model.patch")])
def test_a_rival_refuses_the_keys_of_a_composition(key, cause, refused, tmp_path):
    assert cause in refused("train", "model=fno", key, f"out={tmp_path}")


@pytest.mark.slow
def test_rivals_are_matched_in_size_and_costed(tmp_path):
    task, names = Segmentation(window=[16, 16], split=[4, 2, 2]), ["unet", "fno"]
    comparison = tdtrain.compare(task, names, seeds=1, lrs=0.01, jobs=1, trainer=SHORT, out=tmp_path)
    trained = [json.loads(file.read_text())["parameters"] for file in tmp_path.glob("runs/*/*/result.json")]
    assert sorted(trained) == sorted(row["parameters"] for row in comparison.rows if row["name"] in names)
    assert len(trained) == 2 and max(trained) < 1.06 * min(trained)
    assert (
        "task=segmentation" in comparison.verdict["command"] and "mixer" not in comparison.verdict["command"]
    )
    costs = tdtrain.cost(task, names, batch_size=1)
    assert list(costs["name"]) == names and (costs["flops"] > 0).all()


def test_a_tasks_own_model_and_mixer_yield_to_any_that_the_user_chooses(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /mixer: attention\n"
    )
    config = config_of(f"--config-dir={tmp_path}", "task=trajectories", "experiment=mine")
    assert (config.model.spec, config.mixer.spec) == ("axial", "attention")
    assert [*line_up(None, {"task": "trajectories"}, USUAL)] == ["axial/longconv", *USUAL]
    assert [*line_up(None, {"task": "cumsum"}, USUAL)] == [*USUAL]
