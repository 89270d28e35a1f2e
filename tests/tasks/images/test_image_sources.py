"""Which images are found, in which split and class."""

import itertools
import logging
import os
import pickle
import re
import shutil
from types import SimpleNamespace
from unittest.mock import create_autospec

import datasets
import numpy as np
import pytest
import torch
import yaml
from commands import command, train
from huggingface_hub import HfApi
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tdtrain.errors import UsageError
from tdtrain.tasks import Images

SPLITS = ("train", "val", "test")
SERIAL = itertools.count()


def new_image():
    return Image.fromarray(np.random.default_rng(next(SERIAL)).integers(0, 256, (4, 4), np.uint8))


def write(root, tops, inner=("",), n=3):
    for top, folder, index in itertools.product(tops, inner, range(n)):
        (root / top / folder).mkdir(parents=True, exist_ok=True)
        new_image().save(root / top / folder / f"{index}.png")
    return root


def table(labels):
    features = datasets.Features({"image": datasets.Image(), "label": datasets.Value("int64")})
    return datasets.Dataset.from_dict({"image": [new_image() for _ in labels], "label": labels}, features)


def sizes(task):
    return [task.size(split) for split in SPLITS]


def advised(message):
    return yaml.safe_load(re.search("split_names=({.*?})", message)[1].replace(":", ": "))


def first_class(x, _):
    return torch.tensor([1.0, 0]).expand(len(x), 2)


def test_a_split_of_another_name_is_counted_and_the_advice_uses_it(tmp_path, caplog):
    write(tmp_path, ["train", "holdout"], "ab", n=5)
    assert sum(sizes(Images(tmp_path))) == 10
    assert "10 images" in caplog.text
    task = Images(tmp_path, split_names=advised(caplog.text))
    assert (task.classes, sizes(task)) == (["a", "b"], [9, 1, 10])
    assert len(Images.predict_data(task.description, {}, first_class, tmp_path)) == 20
    with pytest.raises(UsageError, match="has holdot"):
        Images(tmp_path, split_names={"holdot": "test"})


@pytest.mark.parametrize("tops", [("seg_train", "seg_test"), ("TrainSet", "TestSet"), ("learn", "eval")])
def test_split_folders_are_never_classes(tmp_path, tops):
    write(tmp_path, tops, "ab")
    with pytest.raises(UsageError, match="classes or splits") as refusal:
        Images(tmp_path)
    task = Images(tmp_path, split_names=advised(str(refusal.value)))
    assert (task.classes, sizes(task)) == (["a", "b"], [5, 1, 6])


@pytest.mark.parametrize(("tops", "inner"), [(["car", "ship", "train"], "ab"), (["test", "train"], [""])])
def test_classes_are_never_splits(tmp_path, tops, inner):
    write(tmp_path / "data", tops, inner)
    with pytest.raises(UsageError, match=r"task\.split_names=none"):
        Images(tmp_path / "data")
    task = Images(tmp_path / "data", split_names="none")
    assert task.classes == tops
    only_trains = write(tmp_path / "more", ["train"], inner)
    tested = Images.for_evaluation(task.description, test_path=only_trains)
    assert tested.labels["test"].tolist() == [len(tops) - 1] * 3 * len(inner)


def test_folders_that_may_be_splits_of_any_name_are_noted(tmp_path, caplog):
    assert Images(write(tmp_path, ["north", "south"], "ab")).classes == ["north", "south"]
    assert "task.split_names" in caplog.text
    assert Images(tmp_path, split_names={"north": "train", "south": "val"}).classes == ["a", "b"]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    tops=st.sets(st.sampled_from(["train", "Val", "test", "eval", "bus", "test_tube", "x"]), min_size=1),
    inner=st.sets(st.sampled_from(["", "a", "b", "train"]), min_size=1),
    others=st.sets(st.sampled_from(["photo.HEIC", "notes", "loose.png"])),
)
def test_every_file_is_used_or_counted(tmp_path_factory, tops, inner, others):
    root = write(tmp_path_factory.mktemp("tree"), sorted(tops), sorted(inner), n=2)
    for name in others:
        new_image().save(root / name, "png")
    notes, logger = logging.Handler(), logging.getLogger("tdtrain")
    counts = []
    notes.emit = lambda record: counts.extend(re.findall(r"^Note: (\d+) .* left out", record.getMessage()))
    logger.addHandler(notes)
    try:
        used = sum(sizes(Images(root)))
    except UsageError:
        return
    finally:
        logger.removeHandler(notes)
    assert used + sum(map(int, counts)) == 2 * len(tops) * len(inner) + len(others)


def test_parquet_files_of_another_split_do_not_join_training(tmp_path, caplog):
    table([0, 1] * 5 + [-1]).to_parquet(tmp_path / "train-00000-of-00001.parquet")
    table([0, 1] * 2).to_parquet(tmp_path / "holdout-00000-of-00001.parquet")
    task = Images(tmp_path)
    assert (task.classes, sum(sizes(task))) == ([0, 1], 10)
    assert "holdout (4)" in caplog.text and "1 image(s) have no class" in caplog.text
    task = Images(tmp_path, split_names=advised(caplog.text))
    assert sizes(pickle.loads(pickle.dumps(task))) == [9, 1, 4]
    assert len(Images.predict_data(task.description, {}, first_class, tmp_path)) == 15
    assert sum(sizes(Images(tmp_path, split_names={"*": "train"}))) == 14


def test_reading_parquet_counts_no_download_and_changes_no_setting(tmp_path, monkeypatch):
    table([0, 1] * 3).to_parquet(tmp_path / "data.parquet")
    monkeypatch.delattr(datasets.load, "increase_load_count")

    def state():
        return dict(os.environ), datasets.are_progress_bars_disabled(), datasets.logging.get_verbosity()

    datasets.enable_progress_bars()
    before = state()
    assert sum(sizes(Images(tmp_path))) == 6
    assert state() == before


def test_a_hub_data_set_is_read_by_config_and_revision(tmp_path, monkeypatch, caplog):
    commit, parts = "c0ffee12" * 5, {}
    for name, n in {"fit": 5, "probe": 2, "spare": 1}.items():  # cached as the hub's client does
        table([0, 1] * n).save_to_disk(tmp_path / name / commit)
        parts[name] = datasets.load_from_disk(tmp_path / name / commit)
    load = create_autospec(datasets.load_dataset, return_value=datasets.DatasetDict(parts))
    monkeypatch.setattr(datasets, "load_dataset", load)
    info = create_autospec(HfApi.dataset_info, return_value=SimpleNamespace(sha=commit))
    monkeypatch.setattr(HfApi, "dataset_info", info)
    keys = {"path": "owner/pets", "config": "small", "split_names": {"fit": "train", "probe": "test"}}
    task = Images(**keys, revision="v2")
    load.assert_called_once_with("owner/pets", "small", revision=commit)
    assert (sizes(task), task.description.facts["revision"]) == ([9, 1, 4], commit)
    assert "spare (2)" in caplog.text and advised(caplog.text).items() >= keys["split_names"].items()
    Images.for_evaluation(task.description, **keys, revision="v2")
    assert [call.kwargs["revision"] for call in info.call_args_list] == ["v2", commit]
    info.side_effect = ConnectionError
    with pytest.raises(UsageError, match=f"is of {commit}"):
        Images(**keys, revision="abcdef0")
    with pytest.raises(UsageError, match=r"task\.revision is only for hub"):
        Images(write(tmp_path / "local", "ab"), revision="v2")


@pytest.mark.slow
@pytest.mark.parametrize("out", [".", "runs/first", "a"])
def test_a_run_among_the_images_neither_hides_them_nor_joins_them(tmp_path, out):
    root = write(tmp_path / "photos", ["a", "code"])
    np.save(root / "loose.npy", np.zeros(3))
    files = sorted(file for file in root.rglob("*") if file.is_file())
    keys = ["model=vit", "task=images", f"task.path={root}", "trainer.max_steps=1"]
    train(tmp_path / "run", *keys)
    shutil.copytree(tmp_path / "run", root / out, dirs_exist_ok=True)
    write(root / out, ["figures"])
    assert Images.data_files(root) == files
    command("evaluate", f"run={root / out}")
