import csv
import shutil

import numpy as np
import pytest
import torch
from commands import SHARED_DATA, TINY, command, train
from PIL import Image
from safetensors.torch import load_file

import tdtrain
from tdtrain.data.draws import Draw
from tdtrain.tasks import Images

SHADES = {"=dark": 40, "test_tube": 200}


@pytest.fixture
def folder(tmp_path):
    """Each class is one shade, saved in every way."""
    for name, shade in SHADES.items():
        (place := tmp_path / "pictures" / name).mkdir(parents=True)
        for index, mode in enumerate(["L", "RGB", "RGBA", "P", "LA"]):
            Image.new("L", (8 + index, 8), shade).convert(mode).save(place / f"{mode}.png")
        Image.fromarray(np.full((9, 9), shade * 257, np.uint16)).save(place / "deep.png")
        Image.new("L", (8, 8), shade).convert("CMYK").save(place / "print.JPG")
        (place / "._print.JPG").write_text("a resource fork")
        (place / "notes.txt").write_text("no image")
    return tmp_path / "pictures"


def test_sizes_and_modes_become_one_and_no_class_is_taken_for_a_split(folder):
    task = Images(str(folder), size=8)
    assert task.classes == list(SHADES)
    assert sum(map(task.size, ("train", "val", "test"))) == 14
    batch = task.batch("train", torch.arange(task.size("train")))
    expected = torch.tensor(list(SHADES.values()))[batch.y].view(-1, 1, 1, 1).expand(-1, 8, 8, 3) / 255
    torch.testing.assert_close(batch.x, expected, atol=1 / 255, rtol=0)


def test_split_folders_match_classes_by_name(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "set" / "Train")
    shutil.copytree(folder / "test_tube", tmp_path / "set" / "test" / "test_tube")
    task = Images(str(tmp_path / "set"), allow_copies=True)
    assert task.batch("test", torch.arange(7)).y.tolist() == [1] * 7


def test_parquet_files(folder, tmp_path):
    from datasets import ClassLabel, Dataset, Features
    from datasets import Image as ImageFeature

    images = [Image.new("L", (6, 4), index) for index in range(12)]
    features = Features({"img": ImageFeature(), "kind": ClassLabel(names=["z", "a"])})
    table = Dataset.from_dict({"img": images, "kind": [0, 1] * 6}, features)
    table.to_parquet(tmp_path / "train-00000.parquet")
    table.select([3, 4]).to_parquet(tmp_path / "test-00000.parquet")
    (tmp_path / "h[1]").mkdir()
    for file in tmp_path.glob("*.parquet"):
        file.rename(tmp_path / "h[1]" / file.name)
    task = Images(str(tmp_path / "h[1]"), allow_copies=True)
    batch = task.batch("test", torch.arange(2))
    assert [task.classes[index] for index in batch.y] == ["a", "z"]
    assert torch.equal(batch.x, torch.tensor([3, 4]).view(2, 1, 1, 1).expand(2, 4, 6, 1) / 255)


@pytest.mark.slow
def test_flips_and_crops_are_drawn_from_the_step(tmp_path):
    dot = np.zeros((7, 7), np.uint8)
    dot[3, 1] = 255
    for name in "abcd":
        (tmp_path / name).mkdir()
        Image.fromarray(dot).save(tmp_path / name / "dot.png")
    task = Images(str(tmp_path), flip=True, crop=1, allow_copies=True)
    x = task.train_batch(Draw(0, 5, 400)).x
    places = {tuple(place) for place in x[..., 0].nonzero()[:, 1:].tolist()}
    assert places == {(row, column) for row in (2, 3, 4) for column in (0, 1, 2, 4, 5, 6)}
    assert torch.equal(task.train_batch(Draw(0, 5, 400, slice(1, None, 2))).x, x[1::2])


def test_predictions_name_each_file_and_keep_labels_as_text(folder, tmp_path):
    train(
        tmp_path / "run",
        "model=vit",
        "task=images",
        f"task.path={folder}",
        "task.split=[8,5,1]",
        "optim.lr=0.02",
        figures=True,
    )
    command("predict", f"run={tmp_path / 'run'}", f"input={folder}", f"output={tmp_path / 'labels.csv'}")
    rows = list(csv.DictReader((tmp_path / "labels.csv").read_text().splitlines()))
    assert {(row["image"].split("/")[-2], row["label"]) for row in rows} == {
        ("=dark", "'=dark"),
        ("test_tube",) * 2,
    }
    assert len(rows) == 14


@pytest.mark.slow
def test_a_broken_image_and_a_missing_folder_are_named(folder, tmp_path, refused):
    (folder / "=dark" / "broken.png").write_text("not a picture")
    assert "broken.png" in refused(
        "train", *TINY, "task=images", f"task.path={folder}", f"out={tmp_path / 'run'}"
    )
    assert "no such file" in refused("train", "task=images", f"task.path={tmp_path / 'nowhere'}")


def test_a_pretrained_vit_brings_its_preprocessing_and_is_not_needed_again(folder, tmp_path):
    pytest.importorskip("transformers")
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    ViTForImageClassification(ViTConfig(image_size=12, patch_size=4, **sizes)).save_pretrained(
        tmp_path / "vit"
    )
    (tmp_path / "vit/preprocessor_config.json").write_text(
        '{"image_mean": [0.1, 0.2, 0.3], "image_std": [1, 2, 4]}'
    )
    arguments = [
        "model=vit",
        f"model.pretrained={tmp_path / 'vit'}",
        "task=images",
        f"task.path={folder}",
        "debug=fast",
    ]
    command("train", *arguments, "model.freeze=true", "task.size=8", f"out={tmp_path / 'run'}")
    theirs = load_file(tmp_path / "vit/model.safetensors")["vit.layernorm.weight"]
    shutil.rmtree(tmp_path / "vit")
    model = tdtrain.load(tmp_path / "run")
    assert model.description.input_scaling == ([0.1, 0.2, 0.3], [1, 2, 4])
    assert torch.equal(model.model.norm.weight, theirs)
    assert model(torch.rand(1, 8, 8, 3)).shape == (1, 2)
    command("train", *arguments[2:], f"init_from={tmp_path / 'run'}", f"out={tmp_path / 'again'}")
    assert tdtrain.load(tmp_path / "again").description.input_scaling == model.description.input_scaling


@pytest.mark.slow
@pytest.mark.skipif(not SHARED_DATA.exists(), reason="needs the shared data")
def test_fashion_mnist_keeps_its_own_test_split():
    task = Images(str(SHARED_DATA / "images" / "fashion_mnist"), shuffle=True)
    assert [task.size(split) for split in ("train", "val", "test")] == [
        pytest.approx(18_000, abs=20),
        2_000,
        10_000,
    ]
    assert (task.description.lattice.shape, task.description.d_input) == ((28, 28), 1)
