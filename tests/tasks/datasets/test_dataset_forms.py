"""Dicts, Hugging Face data sets and streams."""

import itertools
import tracemalloc

import datasets
import numpy as np
import pytest
import torch
from commands import weight_bytes, weight_gap
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import tdtrain
from tdtrain.data import Draw
from tdtrain.errors import UsageError
from tdtrain.tasks import Datasets
from tdtrain.tasks.datasets import reading, streams


def scaled(n, seed):
    """The target needs the further input."""
    rng = torch.Generator().manual_seed(seed)
    pairs = [(torch.randn(4, 1, generator=rng), torch.randn((), generator=rng).item()) for _ in range(n)]
    return [
        {"x": x, "y": scale * x, "scale": scale, "name": f"s{scale}", "ragged": [0] * i}
        for i, (x, scale) in enumerate(pairs)
    ]


class Scaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x, scale):
        return self.gain * scale.view(-1, 1, 1) * x


@pytest.mark.usefixtures("no_figures")
def test_further_numeric_entries_reach_the_model_in_training_scoring_and_prediction(tmp_path):
    task, new = Datasets(scaled(9, 0), scaled(3, 1), scaled(3, 2)), scaled(5, 3)
    assert {name: value.dtype for name, value in task.train_batch(Draw(0, 0, 2)).inputs.items()} == {
        "scale": torch.float32
    }
    run = tdtrain.train(task, model=Scaler(), trainer={"max_steps": 1}, out=tmp_path)
    assert run.result["test"]["r2"] > 0.99
    expected = torch.stack([sample["y"] for sample in new])
    stacked = {
        "x": torch.stack([sample["x"] for sample in new]),
        "scale": torch.tensor([sample["scale"] for sample in new]),
    }
    torch.testing.assert_close(run.predict(stacked), expected, rtol=0.02, atol=0)
    np.testing.assert_allclose(run.predict(new), expected, rtol=0.02)


def pictures(n, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (n, 5, 6, 3), np.uint8)
    images = [Image.fromarray(own).convert("RGB" if i else "L") for i, own in enumerate(pixels)]
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=[*"abc"]),
        "note": datasets.Value("string"),
    }
    return datasets.Dataset.from_dict(
        {"image": images, "label": [0, 1] * (n // 2), "note": ["?"] * n}, datasets.Features(features)
    )


@pytest.mark.parametrize("form", [None, "torch", "numpy", "pandas", "arrow", "stream"])
def test_hugging_face_pictures_are_the_same_in_any_format(form):
    tables = [pictures(8, seed) for seed in range(3)]
    given = [table.to_iterable_dataset() if form == "stream" else table.with_format(form) for table in tables]
    task = Datasets(*given, x="image", y="label")
    batch = task.batch("test", torch.arange(8))
    expected = np.stack([row["image"].convert("RGB") for row in tables[2]]) / 255
    np.testing.assert_allclose(batch.x, expected, rtol=1e-6)
    assert (batch.y.tolist(), batch.inputs, task.description.classes) == ([0, 1] * 4, None, [*"abc"])
    labels = Datasets.predict_data(task.description, {"x": "image"}, lambda x, _: x[:, 0, 0], given[2])
    assert labels.tolist() == expected[:, 0, 0].argmax(1).tolist()


def test_columns_of_lists_keep_a_large_offset_and_a_transform_is_kept():
    values = np.random.default_rng(0).normal(size=(12, 3, 2))
    table = datasets.Dataset.from_dict({"x": values.tolist(), "y": (1e9 + values[:, 0, 0]).tolist()})
    batch = Datasets(table.select(range(8)), table.select(range(8, 12))).batch("train", torch.arange(8))
    assert batch.x.dtype == torch.float32 and batch.y.flatten().tolist() == table[:8]["y"]
    doubled = table.with_transform(lambda rows: {"x": 2 * np.array(rows["x"]), "y": rows["y"]})
    task = Datasets(doubled.select(range(8)), doubled.select(range(8, 12)))
    np.testing.assert_array_equal(task.batch("train", torch.arange(8)).x, 2 * values[:8])


class Counting(IterableDataset):
    """Numbered samples with fresh noise. In a loader's worker it gives only its shard, as torch advises."""

    def __init__(self, start, stop=None, width=1):
        self.start, self.stop, self.width = start, stop, width

    def __iter__(self):
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        for number in itertools.islice(itertools.count(), self.start + first, self.stop, step):
            x = np.array([[number, np.random.rand()]] * self.width, np.float32)
            yield x, x[:, 1:]


@pytest.fixture
def small_buffer(monkeypatch):
    monkeypatch.setattr(streams, "BUFFER_SAMPLES", 10)


def streaming(stop=None, **keys):
    return Datasets(Counting(0, stop, **keys), Counting(1000, 1004, **keys), Counting(2000, 2004, **keys))


@pytest.mark.usefixtures("small_buffer")
@pytest.mark.parametrize("stop", [None, 25, 20, 3])
def test_a_streams_batch_depends_on_the_draw_alone_and_no_sample_is_lost(stop):
    task = streaming(stop)
    x = torch.cat([task.train_batch(Draw(0, step, 12)).x for step in range(25)])
    assert sorted(x[:, 0, 0].tolist()) == sorted(number % (stop or 300) for number in range(300))
    assert len(x[:, 0, 1].unique()) == 300 and not torch.equal(task.train_batch(Draw(1, 0, 12)).x, x[:12])
    for other, step in ((task, 7), (task, 7), (task, 2), (streaming(stop), 21)):
        assert torch.equal(other.train_batch(Draw(0, step, 12, slice(1, None, 2))).x, x[12 * step :][1:12:2])


@pytest.mark.usefixtures("small_buffer")
def test_workers_read_a_stream_as_one_process_does():
    task, draws = streaming(), [Draw(0, step, 4) for step in range(7)]
    alone, shared = (
        torch.cat(
            [
                batch.x
                for batch in DataLoader(
                    draws, collate_fn=lambda one: task.train_batch(*one), num_workers=workers
                )
            ]
        )
        for workers in (0, 2)
    )
    assert torch.equal(alone, shared)


@pytest.mark.usefixtures("small_buffer")
def test_an_endless_stream_takes_no_more_memory_later():
    task = streaming(width=500)
    tracemalloc.start()
    task.train_batch(Draw(0, 40, 10))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 500 * 12 and len(task.pools["train"].cursor.held["x"]) <= 20


@pytest.mark.usefixtures("small_buffer")
@pytest.mark.parametrize(
    "wrap", [list, lambda samples: type("Stream", (), {"__iter__": lambda _: iter(samples)})()]
)
def test_a_copy_of_a_test_sample_that_comes_late_is_not_learned(wrap, monkeypatch):
    monkeypatch.setattr(reading, "COMPARED_SAMPLES", 4)
    monkeypatch.setattr(reading, "SURVEYED_SAMPLES", 2)
    samples = [(x, x) for x in torch.randn(44, 3, 1, generator=torch.Generator().manual_seed(0))]
    task = Datasets(wrap(samples[:40]), samples[40:], samples[30:40])
    batch, tested = task.train_batch(Draw(0, 0, 40)), task.batch("test", torch.arange(task.size("test"))).x
    assert torch.equal(batch.y.isnan(), torch.isin(batch.x, tested)) and len(tested) >= 8


def test_a_held_out_stream_must_end_and_an_unseeded_one_is_noted(monkeypatch, caplog):
    class Unseeded(IterableDataset):
        def __iter__(self):
            return ((x, x[:, :1]) for x in np.random.default_rng().random((9, 1, 2)))

    monkeypatch.setattr(streams, "HELD_SAMPLES", 50)
    with pytest.raises(UsageError, match=r"task\.val is a stream"):
        Datasets(Counting(0, 9), Counting(9))
    assert "each reading" not in caplog.text
    Datasets(Unseeded(), Counting(9, 19))
    assert "each reading" in caplog.text


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_a_run_on_an_endless_stream_is_the_same_when_resumed_and_on_two_processes(tmp_path, stop_at):
    def run(name, devices=1):
        trainer = {"max_steps": 12, "val_check_interval": 4, "devices": devices, "precision": "64-true"}
        keys = {"model": {"n_layers": 1}, "optim": "adamw", "batch_size": 4, "trainer": trainer}
        tdtrain.train(streaming(width=3), **keys, out=tmp_path / name)
        return weight_bytes(tmp_path / name)

    whole = run("whole")
    run("two", devices=2)
    assert weight_gap(tmp_path / "two", tmp_path / "whole") < 1e-9
    stop_at(7)
    with pytest.raises(tdtrain.Interrupted):
        run("resumed")
    assert run("resumed") == whole


@pytest.mark.usefixtures("no_figures")
def test_a_run_on_hugging_face_pictures_is_evaluated_and_used_from_its_folder(tmp_path):
    train, val, new = (pictures(8, seed) for seed in range(3))
    tdtrain.train(
        Datasets(train, val, x="image", y="label"), model="vit", trainer={"max_steps": 2}, out=tmp_path
    )
    run = tdtrain.Run(tmp_path)
    assert run.evaluate(train=train, val=val)["test"] == run.result["test"]
    scores = run.evaluate(test=datasets.concatenate_datasets([train, new]))["test"]
    assert (scores["count"], scores["accuracy"]) == (8, np.mean(run.predict(new) == new["label"][:]))
