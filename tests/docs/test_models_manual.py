import re
from pathlib import Path

import pytest
import torch
from commands import SMALL_LATTICE, command
from scenes import WIDTH, assert_exact, scene

from tdtrain import Lattice, LatticeModel, ScanPlan, load

MANUAL = Path(__file__).parents[2] / "docs" / "models.md"


def test_the_manuals_examples_run():
    offline = MANUAL.read_text(encoding="utf-8").split("## Pretrained weights")[0]
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", offline, re.DOTALL)), names)
    assert (names["y"].shape, names["logits"].shape) == ((2, 12, 6, 8, 1), (2, 10))


def test_the_example_for_gpus_runs():
    names = {}
    text = MANUAL.with_name("gpus.md").read_text(encoding="utf-8")
    exec(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[0], names)
    assert (names["y"].cpu()[..., 0] != 0).equal(names["present"])


def example(name):
    text = MANUAL.with_name("extending.md").read_text(encoding="utf-8")
    (source,) = re.findall(rf'```python\n("""{name}""".*?)```', text, re.DOTALL)
    return source


def layouts():
    names = {}
    exec(example("layouts.py"), names)
    return names["ShiftedWindows"], names["DiagonalScan"]


def test_shifted_windows_and_a_scan_take_under_20_lines_of_public_names():
    assert len(example("layouts.py").splitlines()) < 20
    assert re.findall(r"^from .*|\b_[a-z]\w*", example("layouts.py"), re.MULTILINE) == [
        "from tdtrain.compose import Composition"
    ]


@pytest.mark.parametrize(("time", "mask"), [(False, "dense"), (True, "fixed"), (True, "per_step")])
def test_the_manuals_windows_are_the_built_in_ones(time, mask):
    given = scene((7, 9), time, mask, steps=2)
    options = {"d_model": 8, "n_heads": 1, "n_layers": 2, "positions": "relative"}
    own = LatticeModel(given.lattice, WIDTH, 1, layouts()[0], **options).double()
    built_in = LatticeModel(given.lattice, WIDTH, 1, "window", window=[4, 4], **options).double()
    built_in.load_state_dict(own.state_dict())
    assert_exact(own(given.x, given.present), built_in(given.x, given.present))


def test_the_manuals_scan_runs_along_the_diagonals_and_back():
    seen = []

    class Spy(torch.nn.Module):
        def forward(self, x):
            seen.append(x.flatten().tolist())
            return torch.zeros_like(x)

    stack = layouts()[1](Spy, ScanPlan(["axis0"] * 2), Lattice((2, 3)), 1, norm=False)
    stack(torch.arange(6.0).view(1, 2, 3, 1))
    assert seen == [[0, 1, 3, 2, 4, 5], [5, 2, 4, 1, 3, 0]]


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("file", ["layouts.py", "net.py"])
def test_the_manuals_own_models_train_and_reload(file):
    Path(file).write_text(example(file))
    text = MANUAL.with_name("extending.md").read_text(encoding="utf-8")
    (line,) = re.findall(rf"^tdtrain (train model={file}.*)", text, re.MULTILINE)
    command(*line.split(), *SMALL_LATTICE, "trainer.max_steps=2", "out=run")
    Path(file).unlink()
    assert load("run", trust_code=True)(torch.ones(1, 3, 4, 1)).isfinite().all()
