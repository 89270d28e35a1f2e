"""What a run, or a run before it, has trained on is never scored."""

import numpy as np
import pytest
import torch
from commands import train

import tdtrain
from tdtrain.errors import UsageError
from tdtrain.tasks import Arrays, Datasets

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(2, 60, 5, 6)).astype(np.float32)
NEARLY = X + 0.02 * RNG.normal(size=X.shape).astype(np.float32)


def saved(path, x):
    np.savez(path, x=x, y=-x)
    return path


def inputs(task, *splits):
    """Each sample is known by its first value."""
    return {
        value
        for split in splits
        for batch in task.batches(split, 99)
        for value in batch.x[:, 0, 0, 0].tolist()
    }


def test_a_given_test_set_loses_its_copies_and_training_its_near_copies(tmp_path, caplog):
    task = Arrays(
        x=X, y=-X, test_path=saved(tmp_path / "test.npz", np.concatenate([X[:5], NEARLY[5:12], NEW[:9]]))
    )
    assert task.rows["test"].tolist() == [*range(5, 21)] and task.rows["train"].tolist() == [
        *range(5),
        *range(12, 54),
    ]
    assert "5 of the 21 test samples" in caplog.text and "7 of the 54 training samples" in caplog.text


@pytest.mark.parametrize(("test", "cause"), [(X, "All 60 test samples"), (NEARLY, "nearly copy")])
def test_a_test_set_that_repeats_training_is_refused_unless_that_is_allowed(test, cause, tmp_path):
    keys = {"x": X, "y": -X, "test_path": saved(tmp_path / "test.npz", test)}
    with pytest.raises(UsageError, match=cause):
        Arrays(**keys)
    assert Arrays(**keys, allow_copies=True).size("test") == 60


@pytest.mark.parametrize("kind", ["frames", "slices"])
def test_a_users_random_split_of_one_row_is_refused_and_a_cut_through_it_is_mended(kind):
    x = X.cumsum(0) if kind == "frames" else np.repeat(X[:4], 15, 0) + 0.3 * NEW
    samples = list(zip(x[..., None], NEW, strict=True))
    with pytest.raises(UsageError, match="nearly copy"):
        Datasets(samples[::2], samples[1::6], samples[3::6] + samples[5::6])
    kept = Datasets(samples[:50], samples[50:55], samples[55:]).rows["train"].tolist()
    assert kept == [*range(45 if kind == "slices" else len(kept))] and 43 < len(kept) < 50


def test_a_test_set_that_is_the_validation_set_is_halved():
    train, val = (list(zip(x[..., None], x, strict=True)) for x in (X, NEW))
    task = Datasets(train, val, val)
    assert len(inputs(task, "val", "test")) == 60 == task.size("val") + task.size("test")


@pytest.mark.parametrize("seen", [X[:40].astype(">f8"), NEARLY[:40]])
def test_evaluation_leaves_out_copies_and_near_copies(seen):
    trained, x = Arrays(x=X, y=-X).description, np.concatenate([seen, NEW[:7]])
    assert inputs(Arrays.for_evaluation(trained, x=x, y=x), "test") == set(NEW[:7, 0, 0].tolist())


@pytest.mark.parametrize("rows", [np.arange(61), np.arange(60)[::-1], np.arange(1, 60)])
def test_changed_data_is_never_cut_into_a_test_split_that_was_seen(rows, tmp_path):
    task = Arrays(saved(tmp_path / "data.npz", X))
    again = Arrays.for_evaluation(
        task.description, path=saved(tmp_path / "data.npz", np.concatenate([X, NEW])[rows])
    )
    assert inputs(again, "test") and not inputs(again, "test") & inputs(task, "train", "val")


@pytest.mark.parametrize("keys", [{"shuffle": True}, {"seed": 2}, {"split": (0.4, 0.2, 0.4)}])
def test_a_run_on_the_same_data_cut_otherwise_tests_what_neither_has_seen(keys, tmp_path):
    first, cut = Arrays(x=X, y=-X), Arrays(path := saved(tmp_path / "data.npz", X), **keys)
    before = inputs(cut, "test")
    second = cut.starting_from(first.description)
    assert inputs(second, "test") == inputs(first, "test") and inputs(cut, "test") == before
    assert not inputs(second, "test") & inputs(second, "train", "val")
    resumed = cut.resuming(second.description)
    assert all(np.array_equal(resumed.rows[split], second.rows[split]) for split in second.rows)
    assert inputs(Arrays.for_evaluation(second.description, path=path, **keys), "test") == inputs(
        second, "test"
    )


@pytest.mark.usefixtures("no_figures")
def test_a_chain_of_runs_remembers_all_that_it_has_seen(tmp_path):
    old, new = saved(tmp_path / "old.npz", X), saved(tmp_path / "new.npz", NEW)
    train(tmp_path / "first", "task=arrays", f"task.path={old}", "trainer.max_steps=1")
    second = tdtrain.train(
        Arrays(new), init_from=tmp_path / "first", trainer={"max_steps": 1}, out=tmp_path / "second"
    )
    run = tdtrain.Run(second.path)
    assert run.evaluate(old)["test"]["count"] == 6 * 30 and run.evaluate()["test"] == second.result["test"]
    assert run.evaluate(old, allow_copies=True)["test"]["count"] == 60 * 30
    with pytest.raises(UsageError, match="is the data that the run was trained on"):
        run.evaluate(test_path=new)
    with pytest.raises(UsageError, match="All 9 test samples"):
        tdtrain.train(
            Arrays(new, saved(tmp_path / "seen.npz", X[:9])), init_from=second.path, out=tmp_path / "third"
        )


@pytest.mark.parametrize("kind", [Arrays, Datasets])
def test_a_model_that_writes_into_its_batch_changes_no_data(kind):
    x = torch.tensor(X[..., None])
    parts = (list(zip(part, -part, strict=True)) for part in x.split(20))
    task = Arrays(x=x, y=-x) if kind is Arrays else Datasets(*parts)
    baselines, first = task.baselines(), torch.arange(3)

    def scored():
        batch = task.batch("test", first)
        return [
            *batch[:2],
            *task.batch("train", first)[:2],
            *(predict(batch) for predict in baselines.values()),
        ]

    before = [values.clone() for values in scored()]
    for values in scored()[:4]:
        values.zero_()
    torch.testing.assert_close(scored(), before)
    assert torch.equal(x[..., 0], torch.tensor(X))


@pytest.mark.usefixtures("no_figures")
def test_a_shuffle_is_inherited_only_for_the_same_data(tmp_path):
    old, new = saved(tmp_path / "old.npz", X[:40]), saved(tmp_path / "new.npz", X[40:80])
    short = {"trainer": {"max_steps": 0}}
    first = tdtrain.train(Arrays(old, shuffle=True, allow_copies=True), **short)
    for path, inherits in ((old, True), (new, False)):
        keys = tdtrain.train({"path": path}, init_from=first.path, **short).config["task"]
        assert (keys["shuffle"], keys["allow_copies"]) == (inherits, inherits)
