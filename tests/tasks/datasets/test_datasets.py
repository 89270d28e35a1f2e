import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, TensorDataset

from tdtrain.data.draws import Draw
from tdtrain.errors import UsageError
from tdtrain.tasks import Datasets
from tdtrain.testing import check_task


def pairs(x, y, n=12, seed=0, classes=None):
    rng = torch.Generator().manual_seed(seed)
    targets = torch.randint(classes, (n, *y), generator=rng) if classes else torch.randn(n, *y, generator=rng)
    return TensorDataset(torch.randn(n, *x, generator=rng), targets)


def splits(*shapes, **options):
    return [pairs(*shapes, seed=seed, **options) for seed in range(3)]


class Noisy(Dataset):
    def __init__(self, n):
        self.n, self.reads = n, 0

    def __len__(self):
        return self.n

    def __getitem__(self, index):
        self.reads += 1
        return np.array([[index, torch.rand(()), np.random.rand(), random.random()]]), index % 4


@pytest.mark.parametrize(
    ("x", "y", "classes", "understood"),
    [
        ((4, 5, 2), (4, 5, 3), None, ((4, 5), 2, 3, False)),
        ((4, 5, 2), (4, 5), None, ((4, 5), 2, 1, False)),
        ((4, 5, 2), (4, 5), 3, ((4, 5), 2, 3, False)),
        ((4, 5, 2), (1,), 3, ((4, 5), 2, 3, True)),
        ((4, 5, 2), (), None, ((4, 5), 2, 1, True)),
        ((7,), (), 3, ((1,), 7, 3, True)),
        ((7,), (2,), None, ((1,), 7, 2, True)),
        ((), (), None, ((1,), 1, 1, True)),
        ((4, 5, 2), (8, 10, 2), None, ((4, 5), 2, 160, True)),
    ],
)
def test_shapes_are_understood_and_x_is_handed_on_as_it_is(x, y, classes, understood):
    data = splits(x, y, classes=classes)
    task = Datasets(*data)
    described = task.description
    assert (described.lattice.shape, described.d_input, described.d_output, described.pooled) == understood
    assert torch.equal(task.batch("test", torch.arange(12)).x, data[2].tensors[0])
    if len(x) > 1 and len(y) <= len(x) and described.d_output < 100:
        check_task(task)


@pytest.mark.parametrize("output", [(12,), (12, 1)])
def test_a_scalar_target_is_never_broadcast(output):
    data = splits((7,), ())
    task = Datasets(*data)
    batch, y = task.batch("val", torch.arange(12)), data[1].tensors[1]
    assert task.objective.loss(y.view(output), batch).total.sum() == 0
    assert Datasets.predict_data(task.description, {}, lambda x, _: y.view(output), batch.x).equal(y)
    with pytest.raises(UsageError, match=r"\(12, 12\)"):
        task.objective.loss(torch.zeros(12, 12), batch)


def test_random_augmentation_depends_on_the_draw_alone():
    task = Datasets(Noisy(3), Noisy(4), Noisy(5))
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    x = task.train_batch(Draw(1, 7, 9)).x
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all() and before[2] == random.getstate()
    assert [len(column.unique()) for column in x[:, 0].T] == [3, 9, 9, 9]
    torch.rand(1), np.random.rand(), random.random()
    assert torch.equal(
        pickle.loads(pickle.dumps(task)).train_batch(Draw(1, 7, 9, slice(1, None, 2))).x, x[1::2]
    )
    for other in (Draw(2, 7, 9), Draw(1, 8, 9)):
        assert not torch.isin(task.train_batch(other).x[..., 1:], x).any()


def test_held_out_samples_are_fixed_and_differ_between_splits(caplog):
    task, first = Datasets(Noisy(3), Noisy(3), Noisy(3)), torch.arange(3)
    assert torch.equal(task.batch("val", first).x, task.batch("val", first.flip(0)).x.flip(0))
    assert not torch.isin(task.batch("val", first).x[..., 1:], task.batch("test", first).x).any()
    assert not caplog.text


def test_a_large_dataset_is_only_sampled():
    train = Noisy(10**9)
    described = Datasets(train, Noisy(4), Noisy(4)).description
    assert train.reads < 1100
    assert described.input_scaling.mean[0] == pytest.approx(5e8, rel=0.01)
    assert min(described.facts["class_counts"]) > 200


def test_without_a_test_set_half_of_validation_is_kept_apart(caplog):
    task = Datasets(Noisy(3), Noisy(9))
    val, test = (task.batch(split, torch.arange(task.size(split))).x[:, 0, 0] for split in ("val", "test"))
    assert sorted([*val.tolist(), *test.tolist()]) == list(range(9))
    assert "4 of the 9 validation samples" in caplog.text
    again = Datasets.for_evaluation(task.description, train="a placeholder", val=Noisy(9))
    assert torch.equal(again.batch("test", torch.arange(4)).x[:, 0, 0], test)


def test_absent_cells_and_negative_classes_are_not_scored():
    sample = (np.ones((4, 2), ">f4"), [0, -100, 2, 1], [True, True, True, False])
    task = Datasets([sample], [sample], [sample], allow_copies=True)
    batch = task.train_batch(Draw(0, 0, 1))
    assert batch.y.tolist() == [[0, -1, 2, -1]]
    y = Datasets.predict_data(task.description, {}, lambda *_: torch.eye(3)[[1] * 4][None], batch[:3:2])
    assert y.tolist() == [[1, 1, 1, -1]]


@pytest.mark.parametrize(
    ("train", "options", "named"),
    [
        (iter([(1, 2)]), {}, "read again"),
        ([], {}, "no samples"),
        ([(np.ones((3, 1)), 0), (np.ones((4, 1)), 1)], {}, "Sample 1 of task.train .* Pad"),
        ([{"x": 1, "label": 2}], {}, "has no 'y'. It has: x, label. Set task.y"),
        ([(np.ones((3, 1)), "cat")], {}, "class as its index"),
        ([(np.ones((3, 1)), 5)], {"n_classes": 3}, "task.n_classes"),
        ([(np.ones((3, 1)), 0.5)], {"kind": "classification"}, "fractions"),
    ],
)
def test_bad_datasets_are_named(train, options, named):
    with pytest.raises(UsageError, match=named):
        Datasets(train, train, train, allow_copies=True, **options)
