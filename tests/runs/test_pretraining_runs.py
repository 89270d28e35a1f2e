"""Runs of `pretrain=masked`, and what is done with them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import tdtrain
from tdtrain import UsageError
from tdtrain.cli.main import main
from tdtrain.runs.folder import RunFolder
from tdtrain.tasks import Arrays, Datasets, Images

pytestmark = pytest.mark.usefixtures("no_figures")
MODEL = {"d_model": 8, "n_layers": 1, "n_heads": 2, "patch": 2}
QUICK = {"trainer": {"max_steps": 2, "val_check_interval": 2}, "batch_size": 4, "check_memory": False}
X = np.random.default_rng(0).normal(size=(40, 6, 6, 1)).astype(np.float32)
Y = np.arange(40) % 2


def pretrain(task, **keys):
    return tdtrain.train(task, **{"pretrain": "masked", "model": MODEL, "out": "pre"} | QUICK | keys)


def weights(run):
    return RunFolder(run.path).read_weights()


def first_values(task, split):
    return set(task.batch(split, torch.arange(task.size(split))).x.flatten(1)[:, 0].tolist())


def test_fine_tuning_takes_the_encoder_and_tests_nothing_that_it_has_seen():
    np.save("x.npy", X)
    source = pretrain({"name": "arrays", "path": "x.npy", "seed": 1})
    assert source.evaluate()["test"] == pytest.approx(source.result["test"])
    labelled = Arrays(x=X, y=Y)
    tuned = tdtrain.train(labelled, init_from="pre", model={"freeze": True}, out="tuned", **QUICK)
    before, after = weights(source), weights(tuned)
    encoder = {name for name in before if not name.startswith(("head.", "decoder."))}
    assert after.keys() == encoder | {"head.weight", "head.bias"}
    assert all(torch.equal(before[name], after[name]) for name in encoder)
    unlabelled = Arrays(x=X, seed=1)
    seen = first_values(unlabelled, "train") | first_values(unlabelled, "val")
    assert seen & first_values(labelled, "test")
    assert not seen & first_values(tuned._task.to_evaluate({}), "test")

    features = tuned.embed(X[:5])
    assert features.shape == (5, 8)
    logits = tuned.model.model.head(torch.from_numpy(features))
    torch.testing.assert_close(logits, tuned.model(torch.from_numpy(X[:5])))
    np.testing.assert_allclose(source.embed("x.npy")[2:3], source.embed(X[2:3]), atol=1e-5)
    assert source.embed().shape == (4, 8)
    with pytest.raises(UsageError, match="only pretrained"):
        source.predict(X)


@pytest.mark.slow
def test_it_learns_to_restore_what_the_visible_cells_determine():
    levels = np.random.default_rng(0).normal(size=(60, 1, 1, 1))
    task = Arrays(x=levels * np.tile([[[1], [-1]]], (6, 3, 1)), allow_copies=True)
    run = pretrain(task, trainer={"max_steps": 120}, model=MODEL | {"d_model": 16}, optim={"lr": 0.01})
    assert run.result["test"]["mse"] < 0.3 * min(
        own["test"]["mse"] for own in run.result["baselines"].values()
    )


def test_a_stopped_run_resumes_exactly(stop_at):
    line = ["train", "task=cumsum", "task.n_val=4", "task.n_test=4", "pretrain=masked", "pretrain.ratio=0.5"]
    line += ["model.d_model=8", "model.n_layers=1", "trainer.max_steps=4", "check_memory=false"]
    assert main([*line, "out=whole"]) == 0
    assert tdtrain.Run("whole").result["test"]["count"] == 4 * 32
    assert tdtrain.Run("whole").embed(torch.randn(3, 8, 8, 1)).shape == (3, 8)
    stop_at(2)
    assert main([*line, "out=stopped"]) != 0
    resumed = tdtrain.train(out="stopped")
    torch.testing.assert_close(weights(resumed), weights(tdtrain.Run("whole")), rtol=0, atol=0)
    with pytest.raises(UsageError, match=r"pretrain\.ratio was 0\.5"):
        tdtrain.train(out="stopped", pretrain={"ratio": 0.6})


def save_pictures(folder, pixels):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for index, own in enumerate(pixels):
        Image.fromarray((128 + 30 * own[..., 0]).astype(np.uint8)).save(f"{folder}/{index}.png")


@pytest.mark.parametrize("kind", ["arrays", "datasets", "images"])
def test_data_without_targets_is_for_pretraining_only(kind):
    save_pictures("flat", X)
    task, new = {
        "arrays": lambda: (Arrays(x=X), X[:3]),
        "datasets": lambda: (Datasets([*X[:30]], [*X[30:]]), [*X[:3]]),
        "images": lambda: (Images("flat"), [f"flat/{index}.png" for index in range(3)]),
    }[kind]()
    with pytest.raises(UsageError, match="add pretrain=masked"):
        tdtrain.train(task, **QUICK)
    with pytest.raises(UsageError, match="add pretrain=masked"):
        tdtrain.LatticeDataModule(task)
    run = pretrain(task)
    assert run.embed(new).shape == (3, 8)
    opened = tdtrain.Run(run.path) if kind == "images" else run
    assert opened.evaluate()["test"] == pytest.approx(run.result["test"])


def test_images_without_a_class_are_pretrained_on_beside_those_with_one():
    for folder, part in (("mixed/a", X[:10]), ("mixed/b", X[10:20]), ("mixed", X[20:])):
        save_pictures(folder, part)
    task = Images("mixed")
    assert (task.size("train"), task.for_pretraining().size("train")) == (16, 32)
    run = pretrain(task)
    assert tdtrain.Run("pre").evaluate()["test"] == pytest.approx(run.result["test"])
    assert tdtrain.train(init_from="pre", **QUICK).result["test"]["count"] == 2


def test_near_copies_of_unlabelled_samples_are_not_tested():
    source = Arrays(x=X[:30]).description
    noisy = np.concatenate([X[30:], X[:20] + 1e-4])
    assert Arrays(x=noisy, y=Y[:30]).batch("test", torch.arange(1)).x[0, 0, 0, 0] in noisy[10:, 0, 0, 0]
    tested = first_values(Arrays(x=noisy, y=Y[:30]).starting_from(source), "test")
    assert tested <= set(X[30:, 0, 0, 0].tolist())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["pretrain.ratio=1"], "pretrain.ratio=1"),
        (["pretrain.block=[2]"], "one length for each axis"),
        (["model=unet"], "Use a composition"),
        (["model.patch=8"], "two or more tokens"),
        (["trainer.devices=2", "trainer.lattice_parallel=2"], "cannot split pretrain"),
    ],
)
def test_refusals(refused, keys, message):
    assert message in refused("train", "task=cumsum", "pretrain=masked", *keys)


def test_cost_counts_what_the_encoder_is_given():
    keys = {"task": {"name": "cumsum", "shape": [6, 6]}, "candidates": ["flatten"], "model": {"d_model": 64}}
    full, most, few = (
        tdtrain.cost(**keys, pretrain=ratio and {"ratio": ratio, "d_decoder": 8}).flops[0]
        for ratio in (None, 0.25, 0.75)
    )
    assert few < 0.35 * full < most < full


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [{"name": "window", "stages": [1, 1], "d_model": 8}, MODEL | {"d_cell": 4}, MODEL | {"name": "vit"}],
)
def test_an_encoder_goes_to_tasks_of_either_kind_and_back(model):
    source = weights(pretrain(Arrays(x=X), model=model))
    for name, y, own in (("pooled", Y, {"pool": "mean" if "stages" in model else "cls"}), ("dense", X, {})):
        tuned = tdtrain.train(
            Arrays(x=X, y=y), init_from="pre", model=own | {"freeze": True}, out=name, **QUICK
        )
        shared = [key for key in weights(tuned) if key.startswith(("stack.", "embed.", "positions."))]
        assert all(torch.equal(weights(tuned)[key], source[key]) for key in shared)
    again = tdtrain.train(Arrays(x=X), init_from="dense", pretrain="masked", **QUICK)
    assert weights(again).keys() == source.keys()
