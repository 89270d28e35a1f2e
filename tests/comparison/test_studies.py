"""Studies, budgets, named candidates and the recommendation."""

import itertools
import json
import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from commands import command
from warm import WarmPopen

import tdtrain
from tdtrain.comparison import tables
from tdtrain.comparison.recommendation import recommend
from tdtrain.comparison.statistics import Scores, for_all_pairs, to_separate
from tdtrain.comparison.verdict import CandidateScores, Ranking
from tdtrain.tasks import Cumsum
from tdtrain.terminal import duration

KEYS = [
    "model.d_model=8",
    "model.n_layers=2",
    "model.n_heads=2",
    "trainer.max_steps=6",
    "seeds=2",
    "lrs=0.01",
]
KEYS += ["task.shape=[3,3]", "task.n_val=16", "task.n_test=16", "jobs=1"]
ODD = "<b>$x$ & 5%_|"
STUDY = ["compare", "-m", "task.occupancy=1,0.5", "candidates=[flatten,axial]", *KEYS]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    command(*STUDY, f"out={(out := tmp_path_factory.mktemp('study'))}")
    return tdtrain.Study(out)


@pytest.mark.slow
def test_the_table_is_tidy_and_holds_each_comparisons_own_figures(study):
    table = pd.read_csv(study.path / "study.csv")
    assert table.groupby("task.occupancy").candidate.apply(set).to_dict() == {
        occupancy: {"flatten/attention", "axial/attention", "chance"} for occupancy in (1, 0.5)
    }
    for row in table[table.kind == "candidate"].to_dict("records"):
        comparison = json.loads((study.path / str(row["setting"]) / "comparison.json").read_text())
        own = next(each for each in comparison["rows"] if each["name"] == row["candidate"])
        runs = [tdtrain.Run(study.path / str(row["setting"]) / run["folder"]) for run in own["runs"]]
        assert {run.config["task"]["occupancy"] for run in runs} == {row["task.occupancy"]}
        assert row["score"] == pytest.approx(np.mean([run.result["test"]["mse"] for run in runs]))
        assert row["low"] <= row["score"] <= row["high"]
        assert min(row[key] for key in ("parameters", "flops", "seconds", "memory")) > 0
    assert table.groupby("setting").recommended.sum().tolist() == [1, 1]
    files = {file.relative_to(study.path).as_posix() for file in study.path.glob("[ft]*/*")}
    figures = {f"figures/{name}.{kind}" for name in ("score", "cost") for kind in ("png", "svg")}
    assert files == figures | {"tables/study.md", "tables/study.tex"}


@pytest.mark.slow
def test_a_killed_study_resumes_from_its_folder_alone_to_the_same_scores(study, tmp_path, refused):
    process = WarmPopen(
        [sys.executable, "-m", "tdtrain", *STUDY, f"out={tmp_path}"], stdout=subprocess.DEVNULL
    )
    while not any(tmp_path.rglob("result.json")):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert not (tmp_path / "study.csv").exists()
    assert "trainer.max_steps was 6" in refused("compare", "trainer.max_steps=7", f"out={tmp_path}")
    assert "a study of task.occupancy" in refused("compare", "-m", "seed=1,2", f"out={tmp_path}")
    columns = ["task.occupancy", "candidate", "score", "low", "high"]
    pd.testing.assert_frame_equal(tdtrain.compare(out=tmp_path, jobs=1).table[columns], study.table[columns])


@pytest.mark.slow
def test_a_stored_study_cannot_name_code_to_run(study, tmp_path, refused):
    stored = json.loads((study.path / "study.json").read_text())
    for keys in (
        {"candidates": ["axial/evil.Mixer"]},
        {"loss": "evil.Loss"},
        {"task": {"path": {"_target_": "evil.f"}}},
    ):
        (tmp_path / "study.json").write_text(json.dumps(stored | {"shared": keys | {"trust_code": True}}))
        assert "trust_code" in refused("compare", f"out={tmp_path}")


@pytest.mark.slow
def test_a_change_of_lead_is_placed_and_labels_stay_text(study, tmp_path):
    out = shutil.copytree(study.path, tmp_path / "copy")
    for index, (best, other) in enumerate([(ODD, "axial/attention"), ("axial/attention", ODD)]):
        file = out / str(index) / "comparison.json"
        result = json.loads(file.read_text().replace("flatten/attention", ODD))
        result["verdict"] |= {"best": best, "behind": [other]}
        file.write_text(json.dumps(result))
    changed = tdtrain.Study(out)
    assert changed.lead_changes == [
        f"The lead passes from axial/attention to {ODD} between task.occupancy=0.5 and 1."
    ]
    assert "<b>" not in changed._repr_html_() and "&lt;b&gt;$x$" in changed._repr_html_()
    assert r"\<b\>\$x\$ & 5%\_\|" in changed.to_markdown()
    assert r"{\textless{}b\textgreater{}\$x\$ \& 5\%\_\textbar{}}" in changed.to_latex()
    assert tables.latex(["a"], [["\\input{x}"]]).splitlines()[4] == r"{\textbackslash{}input\{x\}} \\"


@pytest.mark.slow
def test_named_candidates_meet_under_an_absolute_budget(tmp_path):
    candidates = {
        "deep": {"model": "axial", "model.n_layers": 4},
        "blind": {"model": {"name": "flatten", "n_layers": 1, "positions": "none"}},
        "narrow": {"model": {"name": "axial", "d_model": 8}},
    }
    task, sweep = Cumsum(shape=[3, 3], n_val=8, n_test=8), {"task.axis": [0]}
    budget = {"parameters": 20_000, "seconds": 0.2}
    study = tdtrain.compare(
        task, candidates, sweep=sweep, budget=budget, seeds=1, lrs=0.01, jobs=1, out=tmp_path
    )
    rows = {row["name"]: row for row in study.comparisons[0].rows}
    assert [rows[name]["parameters"] for name in ("deep", "blind")] == pytest.approx([20_000] * 2, rel=0.05)
    assert rows["narrow"]["d_model"] == 8 and "not matched" in rows["narrow"]["notes"][0]
    config = tdtrain.Run(tmp_path / "0" / rows["deep"]["runs"][0]["folder"]).config
    assert (config["model"]["n_layers"], config["task"]["axis"], config["task"]["shape"]) == (4, 0, [3, 3])
    assert (config["trainer"]["max_time"], config["trainer"]["max_steps"]) == (0.2, -1)
    with pytest.raises(tdtrain.UsageError, match=r"budget\.parameters was 20000"):
        tdtrain.compare(budget={"parameters": 9000}, out=tmp_path)


def scores(mean, seeds=4, samples=200, seed=0, luck=0.02):
    random = np.random.default_rng(seed)
    totals = mean + luck * random.normal(size=(seeds, 1)) + 0.1 * random.normal(size=samples)
    return CandidateScores(*[Scores(totals, np.ones(samples))] * 2)


@pytest.mark.parametrize(
    ("means", "baseline", "expected", "reason"),
    [
        ({"dear": 1.0, "cheap": 1.01, "cheapest": 2.0}, 3.0, "cheap", "cheapest of the 2 leaders"),
        ({"dear": 1.0, "cheap": 2.0}, 3.0, "dear", "clearly the best"),
        ({"dear": 1.0, "cheap": 1.03}, 1.0, "chance", "needs no training"),
    ],
)
def test_the_cheapest_of_the_leaders_is_recommended(means, baseline, expected, reason):
    candidates = {name: scores(mean, seed=i) for i, (name, mean) in enumerate(means.items())}
    ranking = Ranking(candidates, {"chance": scores(baseline, seeds=1, seed=9, luck=0)})
    name, sentence = recommend(ranking, ranking.verdict(), {"dear": 9.0, "cheap": 2.0, "cheapest": 1.0})
    assert name == expected and reason in sentence


def test_ties_of_every_width_get_advice():
    sentences = []
    for seed, luck in itertools.product(range(30), (0.001, 0.02)):
        pair = {"dear": scores(1, seed=seed, luck=luck), "cheap": scores(1.01, seed=99 - seed, luck=luck)}
        ranking = Ranking(pair, {})
        sentences.append(recommend(ranking, ranking.verdict(), {"dear": 9.0, "cheap": 2.0})[1])
    for advice in (
        r"about \d+ seeds to",
        r"about \d+ times the test data",
        r"seeds and \d+ times",
        "too small",
    ):
        assert any(re.search(advice, sentence) for sentence in sentences), advice


@pytest.mark.parametrize(("timed", "unit"), [(False, "run"), (True, "step")])
@pytest.mark.slow
def test_the_recommendation_quotes_times_that_were_measured(timed, unit, monkeypatch, tmp_path):
    monkeypatch.setattr(Ranking, "beats_baselines", lambda *_: True)
    length = {"budget": {"seconds": 0.3}} if timed else {"trainer": {"max_steps": 3}}
    task = Cumsum(shape=[3, 3], n_val=8, n_test=8)
    result = tdtrain.compare(task, ["flatten", "axial"], seeds=1, lrs=0.01, jobs=1, out=tmp_path, **length)
    run = tdtrain.Run(tmp_path / result.verdict["recommended_run"]).result
    seconds = run["seconds"] / (run["steps"] if timed else 1)
    assert f"at {duration(seconds)} a {unit} against" in result.verdict["recommendation"]


def test_the_advised_seeds_and_data_separate_a_real_gap_about_half_of_the_time():
    def exactly(mean, seed):
        own = scores(0, seeds=8, seed=seed).test
        return own._replace(totals=own.totals - own.mean + mean)

    seeds, factor = to_separate(exactly(1.015, 0), exactly(1, 1), 1, for_all_pairs(2), 50)
    assert seeds > 8 and factor > 1
    found = [
        Ranking(
            {
                name: scores(mean, seeds, round(200 * factor), 2 * i + (mean > 1))
                for name, mean in {"a": 1, "b": 1.015}.items()
            },
            {},
        ).verdict()["behind"]
        for i in range(100)
    ]
    assert 25 < found.count(["b"]) < 75
