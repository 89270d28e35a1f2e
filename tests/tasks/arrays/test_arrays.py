import json

import numpy as np
import pytest
import torch
from commands import TINY, command, train, weight_bytes, write_fields

import tdtrain
from tdtrain.data.draws import Draw
from tdtrain.tasks import Arrays

RNG = np.random.default_rng(0)
X = RNG.normal(size=(20, 5, 6)).astype(np.float32)


def saved(tmp_path, **arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    return str(tmp_path / "data.npz")


def scored_on_itself(data):
    return f"task.path={data}", f"task.test_path={data}", "task.allow_copies=true"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "y", "understood"),
    [
        ((5, 6), (5, 6), ((5, 6), 1, 1, False)),
        ((5, 6, 1), (5, 6, 1), ((5, 6), 1, 1, False)),
        ((5, 6, 7), (5, 6), ((5, 6), 7, 1, False)),
        ((5, 6), (5, 6, 7), ((5, 6), 1, 7, False)),
        ((5, 6, 9), (5, 6, 7), ((5, 6), 9, 7, False)),
        ((5, 6, 3), (), ((5, 6), 3, 1, True)),
        ((5, 6), (2,), ((5, 6), 1, 2, True)),
        ((9,), (9,), ((9,), 1, 1, False)),
    ],
)
def test_shapes_are_understood(tmp_path, x, y, understood):
    described = Arrays(saved(tmp_path, x=RNG.normal(size=(10, *x)), y=RNG.normal(size=(10, *y)))).description
    assert (described.lattice.shape, described.d_input, described.d_output, described.pooled) == understood


def test_other_ways_to_save_give_the_same_run(tmp_path):
    train(tmp_path / "plain", "task=arrays", f"task.path={saved(tmp_path, x=X, y=-X)}")
    np.savez_compressed(tmp_path / "h[1], é.npz", X=np.asfortranarray(X), Y=(-X).astype(">f4")[..., None])
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", -X)
    for name, path in {"odd": f"'{tmp_path / 'h[1], é.npz'}'", "mapped": tmp_path}.items():
        train(tmp_path / name, "task=arrays", f"task.path={path}")
        assert weight_bytes(tmp_path / name) == weight_bytes(tmp_path / "plain")
    assert isinstance(Arrays(str(tmp_path)).pools["train"].x, np.memmap)


def test_scaling_sees_training_samples_only(tmp_path):
    x = np.arange(100.0)[:, None] ** 2 * np.ones(5)
    task = Arrays(saved(tmp_path, x=x, y=x))
    train_x, val_x, test_x = (
        task.batch(s, torch.arange(task.size(s))).x[:, 0, 0] for s in ("train", "val", "test")
    )
    assert sorted(torch.cat([train_x, val_x, test_x]).tolist()) == x[:, 0].tolist()
    assert task.description.input_scaling == (
        [pytest.approx(train_x.mean())],
        [pytest.approx(train_x.std(correction=0))],
    )


def test_nan_is_missing_and_scores_are_in_the_users_units(tmp_path):
    x, y = X.copy(), 1e9 + 1000 * X.astype(np.float64)
    x[:, 0, 0], y[:, 1] = np.nan, np.nan
    data = saved(tmp_path, x=x, y=y)
    scores = train(tmp_path, "task=arrays", *scored_on_itself(data))["test"]
    model = tdtrain.load(tmp_path)
    error = (model(torch.tensor(x).double()[..., None])[..., 0].detach().numpy() - y).reshape(20, -1)
    relative = np.sqrt(np.nansum(error**2, 1) / np.nansum(y.reshape(20, -1) ** 2, 1)).mean()
    assert scores["count"] == 20 * 24
    assert (scores["mse"], scores["rel_l2"]) == pytest.approx((np.nanmean(error**2), relative), rel=1e-2)
    as_mean = np.nan_to_num(x, nan=model.description.input_scaling.mean[0])
    assert not torch.allclose(*(model(torch.tensor(each).double()[..., None]) - 1e9 for each in (x, as_mean)))


def test_predictions_have_the_users_labels(tmp_path):
    labels = np.array([10, -3, 7, 10] * 5)
    data = saved(tmp_path, x=X + labels[:, None, None], y=labels)
    arguments = [
        *scored_on_itself(data),
        "trainer.max_steps=80",
        "trainer.val_check_interval=80",
    ]
    result = train(tmp_path / "run", "task=arrays", *arguments, "optim.lr=0.02")
    command("predict", f"run={tmp_path / 'run'}", f"input={data}", f"output={tmp_path / 'out.npz'}")
    assert (np.load(tmp_path / "out.npz")["y"] == labels).mean() == result["test"]["accuracy"] > 0.7
    assert result["baselines"]["chance"]["test"]["accuracy"] == 0.5


def test_classes_for_each_cell_and_masks(tmp_path):
    present = RNG.random(X.shape) < 0.6
    data = saved(tmp_path, x=np.where(present, X, np.inf), y=(X > 0).astype(int), present=present)
    result = train(tmp_path, "task=arrays", *scored_on_itself(data), "task.kind=classification")
    assert result["test"]["count"] == present.sum()
    fixed = Arrays(saved(tmp_path, x=X, y=X, present=present[0]))
    assert fixed.description.lattice.n_valid == present[0].sum()
    assert fixed.batch("val", torch.arange(1)).present is None


def test_a_run_scores_and_predicts_other_files(tmp_path, refused):
    data, run = write_fields(tmp_path / "data.npz", shape=(5, 6)), tmp_path / "run"
    result = train(run, "task=arrays", f"task.path={data}")
    finer, out = write_fields(tmp_path / "finer.npz", 9, (10, 12)), tmp_path / "scores.json"
    command("evaluate", f"run={run}", f"task.path={data.rename(tmp_path / 'moved.npz')}", f"output={out}")
    assert json.loads(out.read_text())["test"] == result["test"]
    command("evaluate", f"run={run}", f"task.path={finer}", f"output={out}")
    command("predict", f"run={run}", f"input={finer}", f"output={tmp_path / 'y.npy'}")
    error = np.load(tmp_path / "y.npy") - np.load(finer)["y"]
    assert json.loads(out.read_text())["test"]["mse"] == pytest.approx((error**2).mean(), rel=1e-4)
    turned = write_fields(tmp_path / "turned.npz", 2, (6, 5))
    assert "(6, 5)" in refused("predict", f"run={run}", f"input={turned}", f"output={tmp_path / 'y.npy'}")
    assert "overwrite" in refused("predict", f"run={run}", f"input={finer}", f"output={finer}")


@pytest.mark.slow
@pytest.mark.parametrize("change", ["task.seed=1", "task.shuffle=true", "task.split=[0.1,0.1,0.8]"])
def test_evaluate_never_tests_on_training_samples(tmp_path, refused, change):
    train(tmp_path / "run", "task=arrays", f"task.path={saved(tmp_path, x=X, y=-X)}")
    assert "trained on" in refused("evaluate", f"run={tmp_path / 'run'}", change)


@pytest.mark.usefixtures("no_figures")
def test_arrays_train_where_torch_defaults_to_float64(tmp_path):
    torch.set_default_dtype(torch.float64)
    try:
        task = Arrays(x=X, y=(X.sum((1, 2)) > 0), flip=True, symmetries=["flip"])
        run = tdtrain.train(task, model={"n_layers": 1}, trainer={"max_steps": 2}, out=tmp_path)
    finally:
        torch.set_default_dtype(torch.float32)
    assert run.result["steps"] == 2 and {"linear", "nearest_neighbours"} < run.result["baselines"].keys()


def test_symmetries_move_input_and_target_together(tmp_path):
    x = np.tile(np.arange(25.0).reshape(5, 5), (10, 1, 1))
    task = Arrays(saved(tmp_path, x=x, y=-x), symmetries=["flip", "transpose"], allow_copies=True)
    batch = task.train_batch(Draw(0, 0, 200))
    assert torch.equal(batch.y, -batch.x)
    assert (len(batch.x.unique(dim=0)), set(batch.x[:, 0, 0, 0].tolist())) == (8, {0, 4, 20, 24})


def test_a_reflection_does_not_invent_the_far_edge(tmp_path):
    x = np.tile(np.arange(1.0, 6), (10, 1))
    task = Arrays(saved(tmp_path, x=x, y=-x), symmetries=["reflect"], allow_copies=True)
    batch = task.train_batch(Draw(0, 0, 50))
    torch.testing.assert_close(batch.y, -batch.x, equal_nan=True)
    assert batch.x[..., 0].nan_to_num(0).unique(dim=0).tolist() == [[0, 5, 4, 3, 2], [1, 2, 3, 4, 5]]
    assert task.description.missing_inputs


@pytest.mark.parametrize(
    ("arrays", "named"),
    [
        ({"inputs": X, "y": X}, "It has: inputs, y"),
        ({"x": X, "y": X[1:]}, "differ in number"),
        ({"x": X, "y": X[:, :4, :5]}, "channels last"),
        ({"x": np.where(np.arange(20)[:, None, None] == 3, np.inf, X), "y": X}, "infinite in sample 3"),
        ({"x": X, "y": X * np.nan}, "NaN throughout"),
        ({"x": X[:2], "y": X[:2]}, "task.split"),
        ({"x": X, "y": np.array([None] * 20)}, "plain numbers"),
        ({"x": X, "y": X, "present": np.zeros((5, 6), bool)}, "empty mask"),
    ],
)
def test_bad_arrays_are_named(tmp_path, refused, arrays, named):
    assert named in refused(
        "train", *TINY, "task=arrays", f"task.path={saved(tmp_path, **arrays)}", f"out={tmp_path}"
    )
