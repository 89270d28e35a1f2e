"""Under `--cfg job` each value is `auto` or the one in `config.yaml`, and the run says each choice."""

import inspect
import itertools
import re
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import yaml
from commands import ROOT, command, write_fields
from PIL import Image

import tdtrain.training.fit
from tdtrain import tasks
from tdtrain.config import presets
from tdtrain.config.architecture import RIVALS
from tdtrain.config.keys import flatten
from tdtrain.mixers import MIXERS


class Begun(Exception):
    """The folder has its config.yaml, and training would start."""


@pytest.fixture(autouse=True)
def no_training(monkeypatch):
    def fit(*arguments, **options):
        raise Begun

    monkeypatch.setattr("lightning.Trainer.fit", fit)


def pictures():
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (40, 12, 12), "uint8")):
        Path(f"pictures/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"pictures/{index % 2}/{index}.png")
    return ["task.path=pictures"]


def table_for(keys):
    """Noise, in the columns that an experiment names."""
    rng, time = np.random.default_rng(0), keys["time"]
    is_monthly = "month" in str(time).lower() and not isinstance(time, list)
    stamps = pd.date_range(
        "1900",
        periods=700 if is_monthly else 15_000 if "split" in keys else 2000,
        freq="MS" if is_monthly else "h",
    )
    table = pd.DataFrame(
        {part: getattr(stamps, part) for part in time} if isinstance(time, list) else {time: stamps}
    )
    for axis in keys.get("axes") or ():
        table = table.merge(pd.DataFrame({axis: ["a", "b"]}), how="cross")
    for role in ("target", "covariates", "future_covariates"):
        for name in np.atleast_1d(keys.get(role) or (["p", "q"] if role == "target" else [])):
            table[name] = rng.normal(50, 5, len(table))
    table.to_csv("table.csv", index=False)
    return ["task.path=table.csv"]


def data_for(choice):
    group, name = choice.split("=")
    task = presets.defaults({group: name})["task"]
    if task["name"] == "arrays":
        return [f"task.path={write_fields(Path('fields.npz'), shape=(8, 8))}"]
    if task["name"] == "datasets":
        return [
            f"task.{split}={{_target_:own_parts.samples,n:20,seed:{seed}}}"
            for seed, split in enumerate(("train", "val"))
        ]
    if task["name"] == "images":
        return pictures()
    if name == "hippocampus":
        for part, index in itertools.product(("images", "masks"), range(10)):
            Path("volumes", part).mkdir(parents=True, exist_ok=True)
            values = np.random.default_rng(index).integers(0, 2, (8, 8, 8), "int16")
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), f"volumes/{part}/case{index}.nii")
        return ["task.path=volumes"]
    return table_for(presets.preset(group, name)["task"]) if task.get("path") == "???" else []


def untruths(arguments, capsys):
    """The keys whose value under --cfg is not the run's, and the automatic ones that the run does not say."""
    command("train", "--cfg", "job", *arguments)
    shown = flatten(yaml.safe_load(capsys.readouterr().out))
    with pytest.raises(Begun):
        command("train", *arguments)
    printed = capsys.readouterr().out
    ran = flatten(yaml.safe_load(Path(re.search("Writing to (.*)", printed)[1], "config.yaml").read_text()))
    automatic = {key for key, value in shown.items() if value == "auto"}
    assert shown["out"] in ("auto", ran["out"])
    unsaid = {key for key in automatic - {"out"} if ran[key] != "auto" and f" {key}=" not in printed}
    return {key for key in shown.keys() - automatic if shown[key] != ran[key]} | unsaid


QUICK = (
    "task=cumsum",
    "task=arrays",
    "task=images",
    "task=table",
    "model=vit",
    "model=unet",
    "experiment=darcy",
)
CHOICES = [f"{group}={name}" for group in ("task", "model", "experiment") for name in presets.choices(group)]


@pytest.mark.parametrize(
    "choice", [pytest.param(each, marks=[pytest.mark.slow] * (each not in QUICK)) for each in CHOICES]
)
def test_each_value_shown_is_auto_or_the_one_that_runs(choice, capsys):
    assert untruths([choice, *data_for(choice)], capsys) == set()


@pytest.mark.parametrize(
    "keys",
    [
        "trainer.max_epochs=2 trainer.precision=64 out=a/b/",
        "task=occupancy optim=adamw model.n_layers=auto batch_size=auto",
        "optim._target_=torch.optim.SGD model=own_parts.Pointwise trainer=cpu",
        "module=own_modules.TwoPlayers datamodule=own_modules.Sums",
    ],
)
def test_so_it_is_with_keys_that_imply_others(keys, capsys):
    assert untruths(keys.split(), capsys) == set()


def test_a_default_that_is_changed_in_silence_would_be_found(monkeypatch, capsys):
    settle = tdtrain.training.build.with_task_defaults
    monkeypatch.setattr(
        "tdtrain.training.build.with_task_defaults", lambda *given: settle(*given).changed(optim={"lr": 9.0})
    )
    assert untruths([], capsys) == {"optim.lr"}


def test_cfg_shows_a_stored_runs_own_settings(capsys):
    command("train", "--cfg", "job", f"out={ROOT / 'tests/fixtures/run_format1'}")
    assert yaml.safe_load(capsys.readouterr().out)["trainer"]["max_steps"] == 6


@pytest.mark.parametrize(
    ("group", "name", "kind"),
    [
        *(("task", name, getattr(tasks, name.capitalize())) for name in presets.choices("task")),
        *(("mixer", name, kind) for name, kind in MIXERS.items()),
        *(("model", name, kind) for name, kind in RIVALS.items()),
    ],
)
def test_a_constructor_has_its_presets_defaults(group, name, kind):
    """So an object from Python is the part that the command line builds."""
    defaults = {}
    for base in reversed(kind.mro()[:-1]):
        parameters = inspect.signature(vars(base).get("__init__", lambda: 0)).parameters
        defaults |= {key: each.default for key, each in parameters.items() if each.default is not each.empty}
    for key, value in presets.preset(group, name)[group].items():
        if key in defaults and value != "???" and key != "other_shape":  # only a task can decide that one
            own = list(defaults[key]) if isinstance(defaults[key], tuple) else defaults[key]
            assert own == value or (own, value) == (None, "auto"), key


def test_the_product_uses_no_mocks():
    sources = [file for folder in ("tdtrain", "tasks", "conf") for file in (ROOT / folder).rglob("*.py")]
    assert len(sources) > 100 and not [file for file in sources if "unittest" in file.read_text()]
