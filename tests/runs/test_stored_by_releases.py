"""What each release stored opens, predicts and scores as it did, resumes, extends and starts other runs."""

import dataclasses
import itertools
import json
import shutil
import tarfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import lightning
import numpy as np
import pytest
import released
import torch
import yaml
from commands import ROOT

import tdtrain
from tdtrain.config.keys import flatten
from tdtrain.config.schema import Config
from tdtrain.runs.folder import RunFolder
from tdtrain.tasks import migrate

pytestmark = [
    pytest.mark.usefixtures("no_figures"),
    pytest.mark.filterwarnings("ignore:Axis .* is never swept"),
]


def cases(*quick):
    """Every case, as `VERSION/NAME`. All but the `quick` ones are slow."""
    names = (f"{version}/{name}" for version, known in released.CASES.items() for name in known)
    marked = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
    return pytest.mark.parametrize("stored", marked, indirect=True)


@pytest.fixture(scope="session")
def archives(tmp_path_factory):
    root = tmp_path_factory.mktemp("releases")
    for version in released.CASES:
        with tarfile.open(ROOT / "tests" / "fixtures" / f"{version}.tar.xz") as archive:
            archive.extractall(root / version, filter="data")
        for file in (root / version).rglob("*"):
            if file.suffix in (".yaml", ".json"):
                file.write_text(file.read_text().replace(released.HERE, str(root / version)))
    return root


class Stored:
    """One case. Its runs are only read; `copy` gives one to train in."""

    def __init__(self, version, name, scratch):
        self.case, self.scratch = released.CASES[version].get(name), scratch
        self.finished, self.stopped, self.expected = (
            Path(part, name) for part in ("finished", "stopped", "expected")
        )

    def copy(self, folder):
        return Path(shutil.copytree(folder, self.scratch / "run"))

    def result(self):
        return json.loads((self.finished / "result.json").read_text())

    def evaluate(self, folder):
        return tdtrain.Run(folder, trust_code=True).evaluate(self.case.objects().get("task"))

    def predict(self, folder):
        run, case = tdtrain.Run(folder, trust_code=True), self.case
        if case.data:
            return released.columns_of(run.predict(case.data()))
        return released.columns_of(run.predict(case.input, self.scratch / f"predicted{case.output}"))

    def train(self, **keys):
        if self.stopped.name == "own_lattice_model" and "bias" not in torch.nn.LayerNorm(1).extra_repr():
            pytest.skip("0.2 knew a model object by what its layers print, which differs in this torch")
        return tdtrain.train(**self.case.objects() | keys, trust_code=True)


@pytest.fixture
def stored(request, archives, tmp_path):
    version, name = request.param.split("/")
    with chdir(archives / version):
        yield Stored(version, name, tmp_path)


def assert_same_columns(found, file, tolerance=1e-4):
    for name, expected in np.load(file).items():
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(found[name], expected, tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], expected, err_msg=name)


def main_score(result, like):
    return result["test"][like["metric"]]


@cases("0.1.0/arrays", "0.1.0/grid", "0.2.0/table_per_series", "0.2.0/images", "0.2.0/own_lattice_model")
def test_a_finished_run_predicts_as_it_did(stored):
    assert tdtrain.Run(stored.finished).result["test"] == stored.result()["test"]
    if stored.case.input or stored.case.data:
        assert_same_columns(stored.predict(stored.finished), stored.expected / "predicted.npz")
    if (file := stored.expected / "forward.npz").exists():
        *inputs, expected = map(torch.from_numpy, np.load(file).values())
        with torch.no_grad():
            output = tdtrain.load(stored.finished, trust_code=True)(*inputs)
        torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-4)


@cases("0.2.0/arrays")
def test_a_finished_run_scores_as_it_did(stored):
    before, found = stored.result(), stored.evaluate(stored.finished)
    assert main_score(found, before) == pytest.approx(main_score(before, before), rel=1e-4)
    assert found["test"].get("count") == before["test"].get("count")


@cases("0.2.0/arrays_in_memory", "0.1.0/images")
def test_a_stopped_run_resumes_with_its_own_settings_and_split(stored):
    out, unbroken = stored.copy(stored.stopped), stored.result()
    with released.watching_fit() as tasks:
        run = stored.train(out=out)
    for split, expected in json.loads((stored.expected / "splits.json").read_text()).items():
        assert released.split_of(tasks[0], split) == pytest.approx(expected, rel=1e-5, abs=1e-5), split
    before, after = flatten(yaml.safe_load((stored.stopped / "config.yaml").read_text())), flatten(run.config)
    kept = [key for key in before if key.startswith(("optim.", "scheduler.", "batch_size", "model.d_model"))]
    assert {key: after[key] for key in kept} == {key: before[key] for key in kept}
    assert run.result["steps"] == released.STEPS
    assert main_score(run.result, unbroken) == pytest.approx(main_score(unbroken, unbroken), rel=0.01)
    # Its folder has been rewritten, and must read the same.
    assert main_score(stored.evaluate(out), unbroken) == pytest.approx(
        main_score(run.result, unbroken), rel=1e-4
    )
    assert stored.train(out=out).result == run.result


@cases()
def test_a_finished_run_is_extended(stored):
    out = stored.copy(stored.finished)
    assert (
        stored.train(out=out, trainer={"max_steps": released.STEPS + 2}).result["steps"] == released.STEPS + 2
    )
    earlier = out / "earlier" / f"steps_{released.STEPS}"
    assert tdtrain.Run(earlier).result["test"] == stored.result()["test"]
    if stored.case.input or stored.case.data:
        assert_same_columns(stored.predict(earlier), stored.expected / "predicted.npz")


@cases()
def test_a_finished_run_starts_another(stored):
    still = {"lr": 0.0} | (
        {"state_space_lr": 0.0} if stored.case.keys.get("mixer") in ("mamba", "s4d") else {}
    )
    run = stored.train(
        init_from=stored.finished, optim=still, trainer={"max_steps": 1}, out=stored.scratch / "next"
    )
    source = tdtrain.load(stored.finished, trust_code=True)
    torch.testing.assert_close(dict(run.model.named_parameters()), dict(source.named_parameters()))


@pytest.mark.parametrize("stored", ["0.2.0/arrays_in_memory"], indirect=True)
def test_a_stored_run_refuses_other_objects(stored):
    out, other = stored.copy(stored.stopped), released.fields()
    other["y"][7] += 1
    for name, keys in {
        "loss": {"loss": torch.nn.HuberLoss(delta=2.0)},
        "task.y": {"task": released.built_in("Arrays", **other)},
    }.items():
        with pytest.raises(tdtrain.UsageError, match=f"{name}: the contents"):
            stored.train(out=out, **keys)


@pytest.mark.parametrize("stored", ["0.2.0/for_task", "0.2.0/own_model"], indirect=True)
def test_a_checkpoint_from_a_users_own_trainer_loads_and_goes_on(stored):
    file = Path("checkpoints", f"{stored.finished.name}.ckpt")
    model = {"model": released.Net()} if file.stem == "own_model" else {}
    module = tdtrain.LatticeModule.load_from_checkpoint(file, **model).eval()
    x, expected = map(torch.from_numpy, np.load(file.with_suffix(".npz")).values())
    with torch.no_grad():
        torch.testing.assert_close(module(x), expected, atol=1e-4, rtol=1e-4)
    trainer = lightning.Trainer(
        **released.TRAINER | {"max_steps": 8}, logger=False, enable_checkpointing=False
    )
    data = tdtrain.LatticeDataModule(released.built_in("Arrays", path="data/fields.npz"), batch_size=4)
    trainer.fit(module.train(), datamodule=data, ckpt_path=file)
    assert trainer.global_step == 8


def scores_in(report):
    comparisons = getattr(report, "comparisons", [report])
    return [
        {row["name"]: row["test"] for _, row in each.table.reset_index().iterrows()} for each in comparisons
    ]


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["0.2.0/comparison", "0.2.0/study"], indirect=True)
def test_a_stopped_comparison_or_study_ends_as_it_would_have(stored):
    finished = (tdtrain.Study if stored.finished.name == "study" else tdtrain.Comparison)(stored.finished)
    resumed = tdtrain.compare(out=stored.copy(stored.stopped), jobs=1)
    for found, expected in zip(scores_in(resumed), scores_in(finished), strict=True):
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("stored", ["0.1.0/grid", "0.2.0/table_per_series"], indirect=True)
def test_a_kill_at_any_write_of_the_rewrite_leaves_the_same_run(stored, monkeypatch):
    def contents(folder):
        parts = [folder, folder.refit_folder] if folder.refit.exists() else [folder]
        return (
            folder.config(),
            folder.record()["architecture"],
            [part.description().stored()[0] for part in parts],
        )

    def mark(name, format, options, description):  # an upgrade that shows if it is made twice
        options, description = upgrade(name, format, options, description)
        facts = description.facts | {"upgrades": description.facts.get("upgrades", 0) + 1}
        return options | {"seed": options["seed"] + 1}, dataclasses.replace(description, facts=facts)

    upgrade = migrate.upgrade
    monkeypatch.setattr(migrate, "upgrade", mark)
    folder = RunFolder(stored.copy(stored.finished))
    before = json.dumps(contents(folder), sort_keys=True)
    for allowed in itertools.count():
        replace, outcomes = Path.replace, iter([None] * allowed)

        def killed(source, target, replace=replace, outcomes=outcomes):
            if next(outcomes, KeyboardInterrupt):
                raise KeyboardInterrupt
            return replace(source, target)

        with patch.object(Path, "replace", killed), suppress(KeyboardInterrupt):
            folder.write_config(Config.check(folder.config()))
            break
        assert json.dumps(contents(folder), sort_keys=True) == before
    assert allowed > 1 and json.loads(folder.record_file.read_text())["format"] == 3
    assert json.dumps(contents(folder), sort_keys=True) == before
