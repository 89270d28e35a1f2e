"""Studies over the lattice's size and the model's."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import tdtrain
from tdtrain import UsageError
from tdtrain.cli.main import main
from tdtrain.comparison.scaling import power_laws, scaling_figures
from tdtrain.comparison.study import with_preset
from tdtrain.comparison.study_plots import Series
from tdtrain.config import presets
from tdtrain.tasks import Cumsum

TASK = {"name": "cumsum", "shape": [3, 3], "n_val": 4, "n_test": 4}


def sizes_series(key, higher_is_better):
    def result(size):
        error = 2 * size**-0.5
        row = {"name": "a", "kind": "candidate", "parameters": size, "flops": size**2}
        rows = [row | {"test": {"mean": 1 - error if higher_is_better else error}}]
        return {"rows": rows, "higher_is_better": higher_is_better, "metric": "score"}

    return Series(key, "", [1, 2, 3], ["1", "2", "3"], [result(size) for size in (100, 400, 3000)])


@pytest.mark.parametrize("higher_is_better", [False, True])
def test_the_slope_of_a_power_law_is_found(higher_is_better):
    series = sizes_series("model.d_model", higher_is_better)
    slopes = {law.against: law.slope for law in power_laws(series)}
    assert slopes == pytest.approx({"parameters": -0.5, "flops": -0.25})
    left, _ = scaling_figures([series])["scaling"].axes
    assert (left.get_xscale(), left.get_yscale()) == ("log", "log")
    assert left.get_legend().get_texts()[0].get_text() == "a: slope -0.50"


@pytest.mark.slow
def test_one_trained_model_is_scored_on_several_lattices():
    line = ["compare", "-m", "task=cumsum", *(f"task.{key}={TASK[key]}" for key in ("n_val", "n_test"))]
    line += ["task.shape=[3,3]", "test.shape=[3,3],[5,6]", "model.d_model=8,16", "candidates=[axial/gru]"]
    assert main([*line, "seeds=2", "lrs=[0.01]", "trainer.max_steps=3", "jobs=1", "out=study"]) == 0
    study = tdtrain.Study("study")
    assert len([*study.path.rglob("model.safetensors")]) == 2 * 2
    for setting, comparison in zip(study.settings, study.comparisons, strict=True):
        (row,) = (row for row in comparison.rows if row["kind"] == "candidate")
        runs = [tdtrain.Run(comparison.path / run["folder"]) for run in row["runs"]]
        scores = [run.evaluate(shape=setting["test.shape"])["test"]["mse"] for run in runs]
        assert [run["test"] for run in row["runs"]] == pytest.approx(scores)
        assert row["test"]["mean"] == pytest.approx(sum(scores) / 2)
        larger = Cumsum(shape=setting["test.shape"], n_val=4).batch("val", torch.arange(4))
        errors = [F.mse_loss(run.predict(larger.x), larger.y).item() for run in runs]
        assert row["val"]["mean"] == pytest.approx(sum(errors) / 2, rel=1e-5)
    assert len(study.slopes) == 2 * 2
    assert (study.path / "figures" / "scaling.png").exists()
    assert tdtrain.compare(out="study").table.equals(study.table)


def test_a_wrong_key_of_the_test_is_refused_before_training(tmp_path):
    with pytest.raises(UsageError, match="shap"):
        tdtrain.compare(TASK, ["axial"], test={"shap": [4, 4]}, out="study")
    assert not (tmp_path / "study").exists()


def test_given_keys_override_a_shipped_study():
    sweep, keys = with_preset("generalisation", None, {"task": "recall", "seeds": 5, "candidates": ["axial"]})
    assert [*sweep] == ["test.shape"]
    assert (keys["seeds"], keys["candidates"], keys["task"]["shape"]) == (5, ["axial"], [8, 8])


@pytest.mark.slow
@pytest.mark.parametrize("name", presets.choices("study"))
def test_a_shipped_study_is_one_command(name):
    first = [
        f"{key}={values[0]}".replace(" ", "")
        for key, values in presets.preset("study", name)["sweep"].items()
    ]
    length = "budget.seconds=1" if "budget" in presets.preset("study", name) else "trainer.max_steps=1"
    short = [length, "seeds=1", "task.n_val=2", "task.n_test=2", "jobs=1"]
    assert main(["compare", f"study={name}", *first, *short, "out=study"]) == 0
    file = min(Path("study").rglob("comparison.json"))
    comparison = tdtrain.Comparison(file.parent)
    assert not comparison.result["left_out"]
    assert {row["status"] for row in comparison.rows} == {"finished"}
