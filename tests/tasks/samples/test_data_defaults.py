"""Defaults, baselines and advice that follow the data."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import tdtrain
from tdtrain.config.architecture import Architecture
from tdtrain.config.build import with_task_defaults
from tdtrain.config.request import Request
from tdtrain.data import Draw
from tdtrain.runs.scores import doubts
from tdtrain.tasks import Arrays, Cumsum, Datasets, Images
from tdtrain.tasks.samples import simple_models
from tdtrain.tasks.samples.augmentation import stretched
from tdtrain.training.advice import trend


def blobs(centres, n=240, width=4.0):
    """Noisy grey pictures of 28², whose class is where a blob lies."""
    random, y = np.random.default_rng(0), np.arange(n) % len(centres)
    rows, columns = np.array(centres)[y].T[..., None, None]
    grid = np.arange(28)
    x = np.exp(-((grid[:, None] - rows) ** 2 + (grid - columns) ** 2) / (2 * width**2))
    return (200 * x + 50 * random.random(x.shape)).astype(np.uint8), y


def settled(task, **keys):
    return with_task_defaults(Request({"task": task, "model": "vit"} | keys).config(), task).plain()


def test_the_same_pictures_get_the_same_defaults_as_arrays_as_images_and_as_a_dataset(tmp_path):
    x, y = blobs([(7, 13.5), (20, 13.5)])
    for i, (pixels, label) in enumerate(zip(x, y, strict=True)):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / str(label) / f"{i}.png")
    parts = [
        TensorDataset(*(torch.from_numpy(each[rows]) for each in (x[..., None], y)))
        for rows in np.split(np.arange(240), [192, 216])
    ]
    arrays, images, dataset = map(settled, (Arrays(x=x, y=y), Images(tmp_path), Datasets(*parts)))
    assert arrays["model"]["patch"] == 7
    for key in ("model", "optim", "scheduler", "batch_size"):
        assert arrays[key] == images[key] == dataset[key]
    assert arrays["trainer"] == images["trainer"] == dataset["trainer"]
    assert [(each["task"]["flip"], each["task"]["crop"]) for each in (arrays, images)] == [(True, 1)] * 2


@pytest.mark.parametrize(
    ("centres", "width", "flip", "crop"),
    [
        ([(13.5, 7), (13.5, 20), (5, 13.5), (22, 13.5)], 4, False, 1),  # a mirror swaps two of the classes
        ([(13, 13.5), (14, 13.5)], 1, True, 0),  # a shift makes one the other
    ],
)
def test_a_move_that_changes_a_class_is_not_used(centres, width, flip, crop):
    x, y = blobs(centres, width=width)
    task = Arrays(x=x, y=y)
    keys = settled(task)["task"]
    assert (keys["flip"], keys["crop"]) == (task.flip, task.crop) == (flip, crop)
    assert settled(Arrays(x=x, y=y, flip=not flip))["task"]["flip"] != flip


def test_cells_are_embedded_with_their_neighbours_only_in_a_smooth_field():
    noise = np.random.default_rng(0).normal(size=(40, 12, 12, 1))
    field, holes = noise.cumsum(1).cumsum(2), noise[..., 0] < 1

    def overlap(y, present=None, **model):
        task = Arrays(x=noise, y=y, present=present)
        return settled(task, model={"name": "axial"} | model)["model"]["overlap"]

    assert overlap(field) == overlap(np.where(holes[..., None], field, 1e6), holes) == 1
    assert overlap(noise) == overlap(noise.cumsum(1)) == 0
    assert overlap(field, directions="forward") == 0


@pytest.mark.parametrize(
    ("shape", "model", "expected"),
    [
        ((28, 28, 1), {}, (16, 0, 2)),
        ((32, 32, 3), {"n_layers": 5}, (16, 0, 5)),
        ((28, 28, 1), {"directions": "forward"}, (0, 0, 2)),
        ((48, 48, 1), {}, (0, 2, "auto")),
        ((28, 28, 9), {}, (0, 2, "auto")),
    ],
)
def test_only_small_pictures_get_a_convolution_before_their_patches(shape, model, expected):
    task = Arrays(x=np.random.default_rng(0).random((40, *shape)), y=np.arange(40) % 2, rank=2)
    chosen = settled(task, model={"name": "axial"} | model)["model"]
    assert (chosen["d_cell"], chosen["overlap"], chosen["n_layers"]) == expected


def test_a_large_lattice_gets_a_small_batch_and_recomputes_its_activations():
    def choices(side):
        task = Cumsum(shape=[side] * 3, n_val=1, n_test=1)
        keys = {"task": task, "model": {"d_model": 64}, "trainer": "cpu"}
        config = with_task_defaults(Request(keys).config(), task)
        return config.batch_size, Architecture.choose(config, task.description).options["checkpoint"]

    assert (choices(8), choices(64)) == ((16, None), (1, True))


def test_a_large_lattice_is_scored_on_fewer_samples_unless_each_has_one_target():
    class Total(Cumsum):
        def generate(self, present, rng):
            batch = super().generate(present, rng)
            return batch._replace(y=batch.x.sum((1, 2)))

    def sizes(task):
        return task.size("val"), task.size("test")

    assert sizes(Cumsum(shape=[128, 128])) == sizes(Total(shape=[256, 256])) == (512, 512)
    assert sizes(Cumsum(shape=[64, 64, 64], n_test=100)) == (32, 100)
    assert sizes(Cumsum(shape=[64, 64, 64], occupancy=0.25)) == (128, 128)


def test_the_baselines_equal_their_definitions():
    random = np.random.default_rng(0)
    x = random.normal(size=(100, 3, 4, 1))
    y = x.cumsum(2) + 0.3 * random.normal(size=x.shape)
    task = Arrays(x=x, y=y)
    train, test = (task.batch(split, torch.arange(task.size(split))) for split in ("train", "test"))
    inputs, targets, queries = (each.flatten(1).double().numpy() for each in (train.x, train.y, test.x))
    centred, n = inputs - inputs.mean(0), len(inputs)

    def ridge(penalty):
        solver = np.linalg.solve(
            centred.T @ centred + penalty * (centred**2).sum() / 12 * np.eye(12), centred.T
        )
        hat = centred @ solver + 1 / n
        error = ((targets - hat @ targets) ** 2).sum() / (n - hat.trace()) ** 2
        return error, (queries - inputs.mean(0)) @ solver @ targets + targets.mean(0)

    _, expected = min(map(ridge, simple_models.PENALTIES.tolist()), key=lambda each: each[0])
    baselines = task.baselines()
    np.testing.assert_allclose(baselines["linear"](test).flatten(1), expected, atol=1e-4)
    order = ((queries[:, None] - inputs) ** 2).sum(-1).argsort(1)
    means = [targets[order[:, :k]].mean(1) for k in simple_models.NEIGHBOURS]
    found = baselines["nearest_neighbours"](test).flatten(1).numpy()
    assert sum(np.allclose(found, each, atol=0.02) for each in means) == 1


def test_the_baselines_are_capped_and_never_see_a_later_step(monkeypatch):
    x, y = blobs([(7, 7), (20, 20)])
    monkeypatch.setattr(simple_models, "MAX_SAMPLES", 50)
    monkeypatch.setattr(simple_models, "MAX_FEATURES", 100)
    task = Arrays(x=x, y=y)
    assert simple_models.Examples.of(task).x.shape == (50, 98)
    batch = task.batch("test", torch.arange(24))
    for name in ("linear", "nearest_neighbours"):
        assert task.baselines()[name](batch).argmax(-1).equal(batch.y)
    assert Arrays(x=x / 255, y=x / 255, time=True).baselines().keys() == {"chance", "mean_field"}


@pytest.mark.parametrize(
    ("errors", "losses", "expected"),
    [
        ([1, 0.5, 0.4, 0.3, 0.2], [1, 0.5, 0.4, 0.3, 0.2], "improving"),
        ([1, 0.5, 0.21, 0.205, 0.2], [1, 0.5, 0.4, 0.3, 0.2], None),
        ([1, 0.1, 0.01, 0.003, 0.001], [1, 0.5, 0.4, 0.3, 0.2], None),  # as good as solved
        ([1, 0.3, 0.35, 0.4, 0.45], [1, 0.5, 0.4, 0.3, 0.2], "overfitted"),
        ([1, 0.3, 0.35, 0.4, 0.45], [1, 0.5, 0.6, 0.7, 0.8], None),  # training itself got worse
    ],
)
def test_the_end_of_a_curve_is_read(errors, losses, expected):
    rows = [
        {"step": 10 * i, "val/e": e, "val/a": 1 - e, "train/loss": loss}
        for i, (e, loss) in enumerate(zip(errors, losses, strict=True))
    ]
    assert trend(rows, "e", False) == trend(rows, "a", True) == expected


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_a_run_that_memorises_noise_says_so(tmp_path):
    x, noise = np.random.default_rng(0).normal(size=(2, 60, 2, 2))
    trainer = {"max_steps": 150, "val_check_interval": 10}
    task = Arrays(x=x, y=x + noise, split=(12, 40, 8))
    run = tdtrain.train(task, model={"n_layers": 1}, trainer=trainer, out=tmp_path)
    assert any("overfitted" in each and "optim.weight_decay" in each for each in doubts(run.result))


def bumps(centres, width, n=120):
    """Noisy series of 100 steps, whose class is where a bump lies."""
    y = np.arange(n) % len(centres)
    x = np.exp(-((np.arange(100) - np.array(centres)[y, None]) ** 2) / (2 * width**2))
    return (x + 0.1 * np.random.default_rng(0).random(x.shape))[..., None], y


@pytest.mark.parametrize(("centres", "width", "stretch"), [((25, 75), 8, 0.04), ((49, 51), 2, 0)])
def test_a_series_is_stretched_unless_that_changes_its_class(centres, width, stretch):
    x, y = bumps(centres, width)
    task, still = Arrays(x=x, y=y), Arrays(x=x, y=y, stretch=0)
    assert settled(task)["task"]["stretch"] == stretch
    assert settled(still)["task"]["stretch"] == settled(Arrays(x=x, y=y / 2))["task"]["stretch"] == 0
    assert task.train_batch(Draw(0, 0, 8)).x.equal(still.train_batch(Draw(0, 0, 8)).x) == (not stretch)


def test_a_stretch_equals_numpys_interpolation():
    rng = torch.Generator().manual_seed(0)
    x, luck = 1e9 + torch.randn(5, 30, 2, generator=rng, dtype=torch.float64), torch.rand(5, 2, generator=rng)
    moves = 29 * 0.2 * (2 * luck.double().numpy() - 1)
    for series, found, (start, end) in zip(x, stretched(x, 0.2, luck), moves, strict=True):
        expected = [np.interp(np.linspace(start, 29 + end, 30), np.arange(30), own) for own in series.T]
        np.testing.assert_allclose(found.T, expected, rtol=0, atol=1e-5)
    with pytest.raises(tdtrain.UsageError, match="whole 1-D samples with one target"):
        Arrays(x=x, y=x, rank=1, stretch=0.1, split=(3, 1, 1))


def test_a_few_labels_do_not_pick_the_weights_unless_a_key_asks_for_that():
    def kept(n_val, quantity=False, **keys):
        x, y = bumps((25, 75), 8, 300)
        task = Arrays(x=x, y=y / 2 if quantity else y, split=(90, n_val, 10), shuffle=True)
        return settled(task, **keys)["keep_weights"]

    assert kept(20) == "last"
    assert kept(200) == kept(20, True) == kept(20, monitor="val/loss") == "best"


@pytest.mark.usefixtures("no_figures")
def test_the_last_weights_are_kept_on_request_though_earlier_ones_were_better(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(2, 60, 2, 2))
    keys = {"task": Arrays(x=x, y=y, split=(12, 40, 8)), "model": {"n_layers": 1}}

    def trained(name, keep, **trainer):
        trainer = {"max_steps": 40, "val_check_interval": 10} | trainer
        return tdtrain.train(**keys, keep_weights=keep, trainer=trainer, out=tmp_path / name)

    best, last, blind = trained("a", "best"), trained("b", "last"), trained("c", "best", limit_val_batches=0)
    assert best.result["best_step"] < last.result["best_step"] == 40
    assert best.result["val"]["mse"] < last.result["val"]["mse"]
    np.testing.assert_array_equal(last.predict(x), blind.predict(x))


def test_a_short_series_gets_the_defaults_of_a_long_one():
    x, y = bumps((5, 15), 3)
    short, long = (settled(Arrays(x=own, y=y)) for own in (x[:, :24], x))
    assert (short["model"], short["optim"]) == (long["model"], long["optim"])
