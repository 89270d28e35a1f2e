"""The example in docs/extending.md, as it is printed there."""

import re
import shutil

import pytest
import torch
from commands import ROOT, SMALL_LATTICE, TINY, command, finish, start, train, weight_gap, write_fields

import tdtrain
from tdtrain.cli.main import main

PARTS = [
    "mixer=parts.py:Smoother",
    "model=parts.py:SpaceThenTime",
    "task=parts.py:Shift",
    "task.by=2",
    "mixer.taps=3",
]
EXACT = [*PARTS, *SMALL_LATTICE, "trainer.precision=64-true"]


@pytest.fixture
def examples(tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    (tmp_path / "parts.py").write_text(blocks[0])
    monkeypatch.chdir(tmp_path)
    return blocks


def test_the_example_passes_its_checks(examples, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    names = {}
    exec(examples[1], names)
    assert {"check_mixer", "check_composition", "check_task"} <= names.keys()


@pytest.mark.slow
def test_own_parts_train_on_two_processes_resume_and_reload(examples, tmp_path, stop_at, refused):
    scores = train(tmp_path / "whole", *EXACT)
    stop_at(4)
    assert main(["train", *TINY, *EXACT, "out=broken"]) == 143
    finish(start("broken", *EXACT, "trainer.devices=2"))
    assert weight_gap(tmp_path / "broken", tmp_path / "whole") < 1e-9

    (tmp_path / "parts.py").write_text(examples[0] + "\n# edited\n")
    assert "mixer.name: the contents" in refused("train", *TINY, *EXACT, "out=broken")
    (tmp_path / "parts.py").unlink()
    moved = shutil.move(tmp_path / "whole", tmp_path / "moved")
    with pytest.raises(ValueError, match="trust_code"):
        tdtrain.load(moved)
    assert tdtrain.load(moved, trust_code=True)(torch.zeros(1, 3, 4, 1)).shape == (1, 3, 4, 1)
    command("evaluate", f"run={moved}", "trust_code=true", "output=scores.json")
    assert repr(scores["test"]["mse"]) in (tmp_path / "scores.json").read_text()


def test_a_mixer_that_sees_the_future_is_refused(examples, tmp_path, refused):
    (tmp_path / "leaky.py").write_text(
        "from torch import nn\nclass Leaky(nn.Module):\n    def forward(self, x):\n        return x.flip(1)\n"
    )
    data = write_fields(tmp_path / "data.npz", shape=(3, 5))
    arguments = ["task=arrays", f"task.path={data}", "task.time=true", "model=axial", "mixer=leaky.py"]
    assert "leaks the future" in refused("train", *TINY, *arguments, "out=run")
    assert train(tmp_path / "run", *arguments, "model.mixers.time=lstm")["steps"] == 12
