"""Pretrained against scratch."""

import numpy as np
import pytest

import tdtrain
from tdtrain import UsageError
from tdtrain.runs.folder import RunFolder

pytestmark = pytest.mark.slow
QUICK = {"trainer": {"max_steps": 2, "val_check_interval": 2}, "batch_size": 4}
MODEL = {"d_model": 8, "n_layers": 1, "n_heads": 2, "patch": 2}
ONCE = {"seeds": 1, "lrs": 0.01, "jobs": 1} | QUICK


def test_all_candidates_share_a_test_split_that_no_start_has_seen():
    x = np.random.default_rng(0).normal(size=(60, 4, 4)).astype(np.float32)
    np.savez("data.npz", x=x, y=np.arange(60) % 2)
    task = {"name": "arrays", "path": "data.npz"}
    for name, seed in (("a", 1), ("b", 2), ("c", 3)):
        keys = {"split": [15, 3, 3], "seed": seed, "shuffle": True}
        tdtrain.train(task | keys, pretrain="masked", model=MODEL, out=name, **QUICK)
    seen = {name: set(RunFolder(name).description().arrays["seen_digests"]) for name in "abc"}
    usual = set(tdtrain.tasks.Arrays("data.npz").description.arrays["test_digests"])
    assert usual & seen["a"] and usual & seen["b"]

    candidates = {"scratch": {}, "a": {"init_from": "a"}, "b": {"init_from": "b", "model.freeze": True}}
    found = tdtrain.compare(task, candidates, model={"dropout": 0.1}, out="compared", **ONCE)
    runs = {
        row["name"]: RunFolder(found.path / row["runs"][0]["folder"]) for row in found.rows if "runs" in row
    }
    tested = [set(run.description().arrays["test_digests"]) for run in runs.values()]
    assert tested[0] == tested[1] == tested[2] and len(tested[0]) == len(usual)
    assert not tested[0] & (seen["a"] | seen["b"])
    assert [runs[name].config()["model"]["d_model"] for name in candidates] == [32, 8, 8]
    assert {run.config()["model"]["dropout"] for run in runs.values()} == {0.1}
    assert "unseen_by" in found.verdict["command"]

    assert tdtrain.compare(out="compared").rows == found.rows
    more = candidates | {"a frozen": {"init_from": "a", "model.freeze": True}}
    assert len(tdtrain.compare(candidates=more, out="compared", jobs=1).rows) == len(found.rows) + 1
    assert tested[0] & seen["c"]
    with pytest.raises(UsageError, match="tested on other data"):
        tdtrain.compare(candidates=more | {"c": {"init_from": "c"}}, out="compared")
    with pytest.raises(UsageError, match="Name the task"):
        tdtrain.compare(candidates=candidates)


def test_architectures_are_compared_at_pretraining():
    task = {"name": "cumsum", "shape": [4, 4], "n_val": 4, "n_test": 4}
    found = tdtrain.compare(task, ["flatten", "axial"], pretrain="masked", out="compared", **ONCE)
    assert {row["name"] for row in found.rows if row["kind"] == "baseline"} == {"chance", "visible_mean"}
    assert "pretrain=masked" in found.verdict["command"]
    with pytest.raises(UsageError, match="other cells hidden"):
        tdtrain.compare(task, {"fine": {"patch": 1}, "coarse": {"patch": 2}}, pretrain="masked")
