"""The manual's examples run as they are printed, but for two steps. A `console` block is not run."""

import io
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from commands import ROOT
from PIL import Image

import tdtrain
from tdtrain.cli.main import main

pytestmark = [pytest.mark.usefixtures("no_figures"), pytest.mark.filterwarnings("ignore::UserWarning")]
GUIDES = [
    "tutorial",
    "forecasting",
    "filling-gaps",
    "segmentation",
    "classification",
    "simulation",
    "pretraining",
]
SHORT = ["trainer.max_steps=2", "trainer.limit_val_batches=2", "trainer.limit_test_batches=2"]
SHORTER = {"train": SHORT, "compare": [SHORT[0], "seeds=1", "lrs=0.01", "jobs=1"]}


def blocks(page):
    return re.findall(r"```(python|bash)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def run_command(words):
    if words[0] != "tdtrain":
        subprocess.run([sys.executable if words[0] == "python" else words[0], *words[1:]], check=True)
        return
    shorter = SHORTER.get(words[1], [])
    replaced = {each.partition("=")[0] for each in shorter}
    assert main([*(each for each in words[1:] if each.partition("=")[0] not in replaced), *shorter]) == 0
    for key, _, value in (each.partition("=") for each in words):
        assert key not in ("out", "output") or Path(value).exists()


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/own-module.md"])
def test_the_python_examples_learn(page):
    names = {}
    for language, text in blocks(page):
        if language == "python":
            exec(text, names)
    test = names["run"].result["test"]
    assert test["r2"] > 0.5 if "r2" in test else test["loss"] < 0.5


@pytest.mark.parametrize("guide", GUIDES)
@pytest.mark.slow
def test_a_guide_can_be_followed_in_an_empty_folder(guide, monkeypatch):
    train, names = tdtrain.train, {}
    short = {"max_steps": 2, "limit_val_batches": 2, "limit_test_batches": 2}
    monkeypatch.setattr(
        tdtrain, "train", lambda task, **keys: train(task, **keys | {"trainer": short}), False
    )
    for language, text in blocks(f"docs/{guide}.md"):
        if file := re.match(r'"""(\w+\.py)"""', text):
            Path(file[1]).write_text(text)
        elif language == "python":
            exec(text, names)
        else:
            for line in filter(None, text.replace("\\\n", "").splitlines()):
                run_command(shlex.split(line, comments=True))
    assert list(Path("outputs").glob("*/result.json"))


@pytest.mark.slow
def test_the_flow_matching_example_learns_to_draw_each_class(tmp_path):
    example = ROOT / "docs/examples/flow_matching.py"
    assert len(example.read_text().splitlines()) < 100
    shades = [number % 2 for number in range(100)]
    pictures = [Image.new("L", (28, 28), 255 * shade) for shade in shades]
    datasets.Dataset.from_dict({"image": pictures, "label": shades}).to_parquet("pictures/train.parquet")
    subprocess.run([sys.executable, example, "pictures", "flow", "60"], check=True)
    dark, light, *_ = np.hsplit(np.asarray(Image.open("flow/samples.png").convert("L")), 10)
    assert dark.mean() < 64 and light.mean() > 192


@pytest.mark.slow
def test_the_readme_shows_the_table_that_its_example_prints(capsys):
    exec(next(text for language, text in blocks("README.md") if language == "python"), {})
    shown = re.findall(r"```text\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    printed, shown = (
        pd.read_fwf(io.StringIO(text), index_col=0) for text in (capsys.readouterr().out, shown)
    )
    pd.testing.assert_frame_equal(printed, shown, atol=0.01)
    assert printed["mae"].idxmin() == "model"


def test_the_page_of_keys_is_up_to_date():
    page = runpy.run_path(str(ROOT / "scripts/key_reference.py"))["page"]()
    assert page == (ROOT / "docs/keys.md").read_text(), "Run `make docs`."


@pytest.mark.slow
def test_the_site_has_no_broken_link(tmp_path):
    pytest.importorskip("myst_parser")
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", ROOT / "docs", tmp_path]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert "LatticeModule" in (tmp_path / "searchindex.js").read_text()
