"""What the first release stored goes on to the end that it would have had, whatever the defaults are now."""

import json
import re
import shutil
from pathlib import Path

import pytest
from commands import ROOT, command, result, weight_gap

import tdtrain
from tdtrain.config import presets
from tdtrain.config.keys import merge
from tdtrain.runs.migrate import config as migrate

pytestmark = pytest.mark.usefixtures("no_figures")
FIXTURES = ROOT / "tests" / "fixtures"
CURVES = json.loads((FIXTURES / "loss_curves_format1.json").read_text())


@pytest.fixture(autouse=True)
def other_defaults(monkeypatch):
    changed = {
        "optim": {"lr": 0.5, "warmup": 0.5, "weight_decay": 0.3},
        "scheduler": {"name": "linear"},
        "model": {"mlp_ratio": 3},
    }
    original = presets.composed
    monkeypatch.setattr(
        presets,
        "composed",
        lambda chosen: (usual := original(chosen))._replace(values=merge(usual.values, changed)),
    )


def copied(name):
    folder = Path(shutil.copytree(FIXTURES / name, name))
    return folder, (folder / "arguments.txt").read_text().split()


@pytest.mark.parametrize("repeats_its_keys", [True, False])
@pytest.mark.parametrize("name", ["stopped_run_format1", "stopped_forecast_format1"])
@pytest.mark.slow
def test_a_stopped_run_resumes_with_its_own_settings(name, repeats_its_keys, refused):
    run, arguments = copied(name)
    assert "optim.warmup was 0.05" in refused("train", *arguments, "optim.warmup=0.5", f"out={run}")
    command("train", *arguments * repeats_its_keys, f"out={run}")
    expected = result(run / "expected")
    assert weight_gap(run, run / "expected") < 1e-9
    assert result(run)["best_step"] == expected["best_step"]
    assert {key: result(run)["test"][key] for key in expected["test"]} == pytest.approx(
        expected["test"], rel=1e-7
    )


def test_a_finished_run_is_extended():
    run, _ = copied("run_format1")
    before = result(run)
    assert tdtrain.train(out=run, trainer={"max_steps": 9}).result["steps"] == 9
    assert tdtrain.Run(run / "earlier/steps_6").evaluate()["test"] == pytest.approx(before["test"], rel=1e-4)


@pytest.mark.slow
def test_a_stopped_comparison_resumes_with_its_own_settings(refused):
    out, arguments = copied("stopped_comparison_format1")
    assert "model.mlp_ratio was 2" in refused("compare", *arguments, "model.mlp_ratio=3", f"out={out}")
    command("compare", *arguments, f"out={out}")
    found, expected = (tdtrain.Comparison(folder) for folder in (out, out / "expected"))
    assert found.verdict["sentence"] == expected.verdict["sentence"]
    assert found.result["lrs"] == expected.result["lrs"]
    assert list(found.table["test"]) == pytest.approx(list(expected.table["test"]), rel=1e-7)
    assert tdtrain.compare(out=out).rows == found.rows


@pytest.mark.parametrize("name", CURVES)
def test_a_stored_config_gives_its_loss_curve(name):
    keys = migrate.upgraded(CURVES[name]["config"], 1) | {"out": None}
    losses = tdtrain.train(**keys).history["train/loss"].dropna()
    assert list(losses) == pytest.approx(CURVES[name]["train/loss"], rel=1e-6)


def test_only_the_migration_mentions_an_old_format():
    old = re.compile(
        r"\bformat[ _]?[12]\b|first_format|\[.format.\] *(==|<|>) *\d|tdtrain 0\.[12]\b|former\.yaml|\blegacy"
        r"|\b(first|earlier|older|old|previous) (release|version|format)|\b(older|old) runs?\b",
        re.IGNORECASE,
    )
    files = [file for top in ("tdtrain", "tasks", "conf") for file in (ROOT / top).rglob("*.*")]
    files = [file for file in files if file.suffix in (".py", ".yaml", ".html")]
    mentions = {file for file in files if old.search(file.read_text(encoding="utf-8"))}
    assert {file.parent.name for file in mentions} == {"migrate"}, mentions
