"""Which samples go to which split."""

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tdtrain.data.draws import generator
from tdtrain.errors import UsageError
from tdtrain.tasks import Arrays, Datasets, Images, Segmentation, Trajectories

SPLITS = ("train", "val", "test")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


X = noise(100, 5, 6)


def rows(task):
    return [task.rows[split].tolist() for split in SPLITS]


def assert_apart(task, groups):
    found = [set(np.asarray(groups)[own].tolist()) for own in rows(task)]
    assert all(found) and sum(map(len, found)) == len(set.union(*found))


def test_the_last_samples_are_held_out():
    assert rows(Arrays(x=X, y=-X)) == [[*range(80)], [*range(80, 90)], [*range(90, 100)]]


@settings(derandomize=True, deadline=None, max_examples=25)
@given(counts=st.lists(st.integers(1, 40), min_size=2, max_size=5), is_sorted=st.booleans())
def test_each_class_is_split_in_its_own_order(counts, is_sorted):
    y = np.repeat(np.arange(len(counts) + 1), [*counts, 20])
    y = y if is_sorted else np.random.default_rng(0).permutation(y)
    task = Arrays(x=noise(len(y), 5, 6), y=y)
    assert [task.size(split) for split in SPLITS[1:]] == [round(len(y) / 10)] * 2
    for label in set(y):
        own = [[row for row in part if y[row] == label] for part in rows(task)]
        assert own[0] and [*own[0], *own[1], *own[2]] == np.flatnonzero(y == label).tolist()
        assert abs(len(own[2]) - (y == label).sum() / 10) < 1.5


def test_a_shuffle_is_one_permutation_and_a_seed_without_it_takes_another_stretch():
    val, test, train = torch.randperm(100, generator=generator("split", 3)).split([10, 10, 80])
    assert rows(Arrays(x=X, y=-X, shuffle=True, seed=3)) == [
        sorted(part.tolist()) for part in (train, val, test)
    ]
    tested = [rows(Arrays(x=X, y=-X, seed=seed))[2] for seed in range(4)]
    assert len({*map(tuple, tested)}) == 4 and all(np.ptp(own) == 9 for own in tested)


@pytest.mark.parametrize("scatter", [0, 0.03, 0.3])
@pytest.mark.parametrize("per_cell", [False, True])
@pytest.mark.parametrize("level", [np.sort(noise(100))[::-1], np.linspace(0, 3, 100)])
def test_data_sorted_by_its_target_is_trained_and_tested_over_its_whole_range(level, scatter, per_cell):
    x = level[:, None, None] * X[0] + scatter * X
    task = Arrays(x=x, y=level[:, None, None] + 0 * X if per_cell else level)
    train, _, test = rows(task)
    assert np.ptp(train) > 90 and np.ptp(test) > 70 and "sorted" in task.summary()["split"]


def test_a_target_that_only_grows_with_time_is_not_taken_for_sorted():
    assert rows(Arrays(x=X.cumsum(0), y=np.abs(noise(100, seed=1)).cumsum()))[2] == [*range(90, 100)]


def test_masks_sorted_by_their_labels_all_reach_training():
    masks = (X > 0) * np.repeat([1, 2], [92, 8])[:, None, None]
    assert Segmentation(images=X, masks=masks).description.facts["labels"] == [0, 1, 2]


def test_neither_an_offset_nor_a_channels_unit_changes_what_is_a_copy():
    thing = np.random.default_rng(0).permutation(100) % 25
    x = np.stack([X[thing] + 0.01 * noise(100, 5, 6, seed=1), X[thing // 9]], -1)
    plain = Arrays(x=x, y=X)
    assert rows(Arrays(x=x * [1, 1e6] + [1e9, 0], y=X)) == rows(plain) != rows(Arrays(x=X, y=X))
    assert Arrays.for_evaluation(Arrays(x=X + 1e9, y=X).description, x=1e9 - X, y=X).size("test") == 100


def test_classes_that_each_have_one_look_are_no_copies():
    y = np.arange(300) % 12
    task = Arrays(x=noise(12, 5, 6)[y] + 0.01 * noise(300, 5, 6), y=y)
    assert [task.size(split) for split in SPLITS] == [240, 30, 30]
    fresh = Arrays.for_evaluation(
        task.description, x=noise(12, 5, 6)[y] + 0.01 * noise(300, 5, 6, seed=1), y=y
    )
    assert fresh.size("test") == 300


def test_a_family_with_one_parameter_has_close_samples_and_no_copies(caplog):
    x = np.sin(np.random.default_rng(0).uniform(0, 6, (400, 1)) + np.arange(20) / 3)
    task = Arrays(x=x, y=x)
    assert [task.size(split) for split in SPLITS] == [320, 40, 40] and not caplog.text


def test_points_between_those_of_a_smooth_sweep_are_no_copies():
    train, val = (
        list(zip(x[:, None], np.sin(9 * x), strict=True))
        for x in (np.linspace(0, 1, 200), np.abs(noise(99)) % 1)
    )
    assert Datasets(train, val).size("train") == 200


def test_near_copies_are_found_among_more_samples_than_are_compared_at_once():
    thing = np.random.default_rng(0).permutation(3000) % 1000
    task = Arrays(x=noise(1000, 40)[thing] + 0.02 * noise(3000, 40, seed=1), y=noise(1000)[thing])
    train, _, test = rows(task)
    assert np.isin(thing[test], thing[train]).mean() < 0.01


@pytest.mark.parametrize(("axis", "stride", "whole"), [(1, 1, False), (2, 3, False), (1, 2, True)])
def test_overlapping_windows_share_next_to_nothing_across_splits(axis, stride, whole):
    series = np.random.default_rng(0).poisson(20, (400, 1)) if whole else noise(400, 3)
    starts = stride * np.arange(100)
    x = np.moveaxis(np.stack([series[start : start + 24] for start in starts]), 1, axis)
    train, val, test = rows(Arrays(x=x, y=noise(100), rank=2))
    assert test == [*range(90, 100)] and starts[val[0]] - starts[train[-1]] > 18 and len(train) > 55
    mixed = x[np.random.default_rng(0).permutation(100)]
    if stride == 1:
        with pytest.raises(UsageError, match="overlap"):
            Arrays(x=mixed, y=noise(100), rank=2)


def test_windows_of_several_series_are_split_by_series():
    series = np.random.default_rng(0).permutation(100) % 10
    x = np.stack([noise(40, 2, seed=own)[(series[:i] == own).sum() :][:16] for i, own in enumerate(series)])
    assert_apart(Arrays(x=x, y=noise(100)), series)
    assert_apart(Trajectories(x[..., None] * np.ones(9), periodic=[], rank=2), series)


@pytest.mark.parametrize("shuffle", [False, True])
def test_groups_are_an_array_or_a_column(shuffle, tmp_path):
    groups = np.array([*"abcdefg"])[np.arange(100) % 7]
    np.savez(path := tmp_path / "a.npz", x=X, y=-X, site=groups)
    np.savez(runs := tmp_path / "b.npz", u=X, site=groups)
    pictures = [Image.fromarray((40 * x + 128).clip(0, 255).astype(np.uint8)) for x in X]
    table = datasets.Dataset.from_dict({"image": pictures, "label": [0, 1] * 50, "site": groups.tolist()})
    table.to_parquet(tmp_path / "a.parquet")
    for task in (
        Arrays(x=X, y=-X, groups=groups, shuffle=shuffle),
        Arrays(path, groups="site", shuffle=shuffle),
        Images(tmp_path / "a.parquet", groups="site", shuffle=shuffle),
        Segmentation(images=X, masks=X > 0, groups=groups.tolist(), shuffle=shuffle),
        Trajectories(runs, groups="site", shuffle=shuffle, periodic=[]),
    ):
        assert_apart(task, groups)
    samples = [{"x": x, "y": -x, "site": site} for x, site in zip(X, groups, strict=True)]
    halved = Datasets(
        [sample for sample in samples[:60] if sample["site"] < "e"],
        [s for s in samples[60:] if s["site"] > "c"],
        groups="site",
        shuffle=shuffle,
    )
    sites = [
        {sample["site"] for sample in map(halved.pools[split].dataset.__getitem__, halved.rows[split])}
        for split in SPLITS
    ]
    assert sites[0] == set("abc") and sorted([*sites[1], *sites[2]]) == [*"defg"]


@pytest.mark.parametrize(
    ("name", "groups"),
    [("{i}-{site}", "-([a-g])"), ("{i}_{site}", "[a-g](?=.png)"), ("case{number}_{i}", None)],
)
def test_groups_are_read_from_the_names_of_files(name, groups, tmp_path):
    for i, x in enumerate(X):
        stem = name.format(i=i, site="abcdefg"[i % 7], number=i % 7)
        for folder, values in {"images": (40 * x + 128).clip(0, 255), "masks": x > 0}.items():
            (tmp_path / folder).mkdir(exist_ok=True)
            Image.fromarray(values.astype(np.uint8)).save(tmp_path / folder / f"{stem}.png")
    task = Segmentation(tmp_path, groups=groups)
    assert_apart(task, [case.name[-1 if groups else 4] for case in task.pools["train"]])


def test_frames_are_in_the_order_of_their_numbers(tmp_path):
    for i, x in enumerate(X):
        (tmp_path / str(i % 2)).mkdir(exist_ok=True)
        Image.fromarray((40 * x + 128).clip(0, 255).astype(np.uint8)).save(
            tmp_path / str(i % 2) / f"f{i}.png"
        )
    tested = Images(tmp_path).pictures["test"]
    assert {picture.stored.stem for picture in tested.at(range(10))} == {f"f{i}" for i in range(90, 100)}


def test_each_setting_of_a_simulation_reaches_every_split(tmp_path):
    np.savez(tmp_path / "a.npz", u=X, viscosity=np.repeat([0.3, 0.1, 0.2, 0.4, 0.5], 20))
    assert [row // 20 for row in rows(Trajectories(tmp_path / "a.npz", periodic=[]))[2]] == sorted(
        [*range(5)] * 2
    )


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"groups": [1, 2]}, "each of 100 samples"),
        ({"groups": "site"}, "names no array"),
        ({"groups": np.arange(100) % 2}, "only 2 thing"),
        ({"x": X[[0, 1] * 50]}, "allow_copies"),
        ({"y": X > 0, "same_units": True}, "same_units"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(keys, cause):
    with pytest.raises(UsageError, match=cause):
        Arrays(**{"x": X, "y": -X} | keys)
