"""A comparison's rows are what really ran, whatever is swept and whatever they are named."""

import json

import lightning
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tdtrain
from tdtrain.comparison.folder import folder_of
from tdtrain.comparison.planning import USUAL
from tdtrain.config.candidates import line_up

TASK = {"name": "cumsum", "shape": [3, 3], "n_val": 8, "n_test": 8}
SHORT = {"seeds": 1, "jobs": 1, "trainer": {"max_steps": 2}}
SMALL = {"d_model": 4, "n_heads": 2}


def runs_of(comparison, name):
    (row,) = [row for row in comparison.rows if row["name"] == name]
    return row, [tdtrain.Run(comparison.path / run["folder"]) for run in row["runs"]]


@pytest.mark.parametrize(
    ("candidates", "keys"),
    [
        ([{"n_layers": 2}], {"task": "segmentation"}),
        (["kernel", {"n_layers": 2}], {"experiment": "hippocampus"}),
        ([{"model": {"name": "flatten", "composition": "axial"}}], {}),
        (None, {"model": {"composition": "axial"}}),
        (None, {"model": {"name": "flatten", "composition": "axial"}, "mixer": "gru"}),
        (["axial", "kernel/conv"], {"mixer": "gru"}),
    ],
)
def test_a_name_that_is_made_up_says_what_runs(candidates, keys):
    for name, candidate in line_up(candidates, keys, USUAL).items():
        config = candidate.config(allow_missing=True)
        assert name == f"{config.model.composition}/{config.mixer.spec}"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"candidates": ["axial/lstm"], "sweep": {"mixer": ["gru", "conv"]}}, "mixer=gru applies to none"),
        (
            {"candidates": ["axial", "kernel"], "model": {"composition": "flatten"}},
            "composition applies to none",
        ),
        ({"lrs": 0.1, "sweep": {"optim.lr": [0.1, 0.2]}}, "optim.lr cannot be swept, since lrs"),
        ({"budget": {"parameters": 999}, "sweep": {"model": [{"d_model": 8}]}}, "since budget.parameters"),
        (
            {"candidates": {"deep": {"n_layers": 8}}, "sweep": {"model.n_layers": [1, 2]}},
            "the candidate deep",
        ),
    ],
)
def test_a_key_that_the_runs_would_not_obey_is_refused(keys, message):
    with pytest.raises(tdtrain.UsageError, match=message):
        tdtrain.compare(TASK, **SHORT, **keys)


def test_a_shared_key_goes_to_the_candidates_that_can_obey_it():
    keys = {"model": {"n_heads": 2}, "optim": {"state_space_lr": 0.5}}
    candidates = line_up(["flatten", "axial/s4d"], keys, USUAL).values()
    assert [
        ("n_heads" in one.given["model"], "state_space_lr" in one.given["optim"]) for one in candidates
    ] == [(True, False), (False, True)]


def test_names_do_not_share_a_folder():
    names = ["a/b", "a_b", "a b", "A/b", "a/b/", "é", "è", "", *(f"{first}{'a' * 70}/b" for first in "xy")]
    assert len({str(folder_of(name)).lower() for name in names}) == len(names)


@pytest.mark.slow
def test_a_candidate_may_have_any_name_and_keeps_its_keys_when_the_comparison_goes_on():
    candidates = {"chance": {"model": "axial", "model.n_layers": 3}, "kernel/lstm": "flatten"}
    first = tdtrain.compare(TASK, candidates, model=SMALL, lrs=0.01, match="none", out="out", **SHORT)
    row, (run,) = runs_of(first, "chance")
    assert row["test"]["mean"] == pytest.approx(run.result["test"]["mse"])
    baseline = next(row for row in first.rows if row["name"] == "chance (baseline)")
    assert baseline["test"]["mean"] == pytest.approx(run.result["baselines"]["chance"]["test"]["mse"])
    assert runs_of(first, "kernel/lstm")[1][0].config["model"]["composition"] == "flatten"
    assert tdtrain.compare(out="out").rows == first.rows
    added = runs_of(tdtrain.compare(candidates=["kernel"], out="out", jobs=1), "kernel/attention")[1][0]
    assert (added.config["model"]["d_model"], added.config["model"]["n_layers"] != 3) == (4, True)


@pytest.mark.slow
def test_a_swept_rate_is_the_rate_and_swept_candidates_are_the_candidates():
    sweep = [
        {"optim.lr": 0.02, "candidates": {"a": "axial"}},
        {"optim.lr": 0.05, "candidates": {"b": "kernel"}},
    ]
    table = tdtrain.compare(TASK, {"c": "flatten"}, sweep=sweep, model=SMALL, **SHORT).table
    assert table[table.kind == "candidate"][["candidate", "lr"]].values.tolist() == [["a", 0.02], ["b", 0.05]]


class Line(lightning.LightningModule):
    def __init__(self, lr=0.3):
        super().__init__()
        self.lr, self.net = lr, nn.Linear(2, 1)

    def training_step(self, batch, index):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val/loss", self.training_step(batch, index))

    def test_step(self, batch, index):
        self.log("test/loss", self.training_step(batch, index))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Untested(Line):
    def test_step(self, batch, index):
        self.log("test/other", 1.0)


class Planes(lightning.LightningDataModule):
    def __init__(self, slope=2.0):
        super().__init__()
        self.slope = slope

    def loader(self, seed):
        x = torch.randn(16, 2, generator=torch.Generator().manual_seed(seed))
        return DataLoader(TensorDataset(x, self.slope * x.sum(1, keepdim=True)), 8)

    def train_dataloader(self):
        return self.loader(0)

    def val_dataloader(self):
        return self.loader(1)

    def test_dataloader(self):
        return self.loader(2)


OWN = {"jobs": 1, "trainer": {"max_steps": 20}}


@pytest.mark.slow
def test_modules_of_your_own_are_compared_on_a_datamodule():
    candidates = {"fast": {"module": Line}, "still": {"module": Line, "module.lr": 1e-6}}
    comparison = tdtrain.compare(candidates=candidates, datamodule=Planes(), out="out", **OWN)
    assert (comparison.verdict["best"], comparison.verdict["behind"]) == ("fast", ["still"])
    for name in candidates:
        row, runs = runs_of(comparison, name)
        assert (len(runs), row["parameters"], row["lr"]) == (3, 3, None)
        assert row["test"]["mean"] == pytest.approx(np.mean([run.result["test"]["loss"] for run in runs]))
    assert "not the draw of the test samples" in (comparison.path / "report.html").read_text()
    assert tdtrain.compare(candidates=candidates, datamodule=Planes(), out="out").rows == comparison.rows
    with pytest.raises(tdtrain.UsageError, match="datamodule: the contents"):
        tdtrain.compare(candidates=candidates, datamodule=Planes(3.0), out="out")


@pytest.mark.slow
def test_a_datamodules_key_is_swept_and_a_module_may_lack_a_test_score():
    sweep = {"datamodule.slope": [5.0]}
    study = tdtrain.compare(candidates=[Line, Untested], datamodule=Planes, sweep=sweep, seeds=1, **OWN)
    (comparison,) = study.comparisons
    assert "validation alone" in comparison.verdict["sentence"] and study.table["score"].isna().all()
    assert runs_of(comparison, "test_true_rows.Line")[1][0].config["datamodule"]["slope"] == 5
    assert "datamodule.slope=5" in comparison.verdict["command"]
    assert json.loads((comparison.path / "comparison.json").read_text())["match"] == "none"


class Doubled(tdtrain.LatticeModule):
    def training_step(self, batch, index):
        return 2 * super().training_step(batch, index)


class SelfScoring(Line):
    def __init__(self, model):
        super().__init__()
        self.net = model

    def training_step(self, batch, index):
        return nn.functional.mse_loss(self.net(batch.x), batch.y)

    def validation_step(self, batch, index):
        self.log("val/mse", self.training_step(batch, index))

    def test_step(self, batch, index):
        self.log("test/mse", self.training_step(batch, index))


@pytest.mark.slow
def test_modules_meet_built_in_models_on_a_task():
    keys = SHORT | {"model": SMALL, "optim": {"lr": 0.01}, "lrs": 0.01, "monitor": "val/mse", "out": "out"}
    candidates = {"plain": "axial", "doubled": Doubled, "own": SelfScoring}
    comparison = tdtrain.compare(TASK, candidates, **keys)
    assert {row["name"]: row["lr"] for row in comparison.rows} == {
        "plain": 0.01,
        "doubled": 0.01,
        "own": None,
        "chance": None,
    }
    for name in candidates:
        row, (run,) = runs_of(comparison, name)
        assert (row["test"]["mean"], row["parameters"]) == (
            run.result["test"]["mse"],
            run.result["parameters"],
        )
    assert tdtrain.compare(out="out", trust_code=True).rows == comparison.rows


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"datamodule": Planes, "lrs": 0.1}, "lrs has no effect"),
        ({"datamodule": Planes, "match": "flops"}, "match has no effect"),
        ({"datamodule": Planes, "optim": "adamw"}, "optim has no effect"),
        ({"task": TASK, "candidates": [Line, "axial"]}, "judged differently"),
    ],
)
def test_what_a_module_of_your_own_has_no_use_for_is_refused(keys, message):
    with pytest.raises(tdtrain.UsageError, match=message):
        tdtrain.compare(**{"candidates": [Line]} | keys)


def test_cost_says_what_it_needs():
    with pytest.raises(tdtrain.UsageError, match="cost needs a task"):
        tdtrain.cost(candidates=[Line], datamodule=Planes)
