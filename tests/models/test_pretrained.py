"""Pretrained ViTs against transformers, which writes the checkpoints and gives the reference outputs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants, try_to_load_from_cache
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from tdtrain import Lattice, ViT
from tdtrain.errors import UsageError
from tdtrain.models.pretrained import Pretrained

BASE = "google/vit-base-patch16-224"
PHOTOGRAPHS = Path(__file__).parents[3] / "shared" / "data" / "images"
TINY = {
    "hidden_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "intermediate_size": 20,
    "image_size": 12,
    "patch_size": 4,
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def save(transformers, tmp_path):
    def save(kind="ViTForImageClassification", shard="1GB", **config):
        torch.manual_seed(0)
        model = getattr(transformers, kind)(transformers.ViTConfig(**TINY | config)).eval()
        for parameter in model.parameters():  # biases start at 0 and norms at 1, which would hide a mix-up
            parameter.data.add_(0.2 * torch.randn_like(parameter))
        model.save_pretrained(tmp_path, max_shard_size=shard)
        return model

    return save


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"qkv_bias": False},
        {"num_channels": 1, "num_labels": 11},
        {"layer_norm_eps": 0.1},
        {"shard": "2KB"},
    ],
    ids=str,
)
def test_logits_match_transformers(save, tmp_path, config):
    reference = save(**config)
    x = torch.randn(2, 12, 12, reference.config.num_channels)
    assert_close(ViT.from_pretrained(tmp_path)(x), reference(x.movedim(-1, 1)).logits)


def test_oblong_images_and_patches(save, tmp_path):
    reference = save(image_size=[8, 12], patch_size=[2, 4])
    x = torch.randn(2, 8, 12, 3)
    assert_close(ViT.from_pretrained(str(tmp_path))(x), reference(x.movedim(-1, 1)).logits)


@pytest.mark.parametrize("size", [(20, 20), (8, 8), (8, 24)])
def test_another_image_size_matches_interpolated_positions(save, tmp_path, size):
    reference = save()
    x = torch.randn(2, *size, 3)
    expected = reference(x.movedim(-1, 1), interpolate_pos_encoding=True).logits
    assert_close(ViT.from_pretrained(tmp_path, image_size=size)(x), expected)


def test_a_backbone_gives_features_or_takes_a_new_head(save, tmp_path):
    reference = save("ViTModel")
    x = torch.randn(2, 12, 12, 3)
    features = reference(x.movedim(-1, 1)).last_hidden_state[:, 0]
    assert (Pretrained(tmp_path).n_classes, Pretrained(tmp_path).labels) == (0, [])
    assert_close(ViT.from_pretrained(tmp_path)(x), features)
    model = ViT.from_pretrained(tmp_path, n_classes=5)
    assert_close(model(x), model.head(features))
    with pytest.raises(UsageError, match="no classifier"):
        Pretrained(tmp_path).load_into(model, with_head=True)


def test_freezing_leaves_only_the_head_to_train(save, tmp_path):
    save()
    model = ViT.from_pretrained(tmp_path, n_classes=7, freeze=True)
    assert [tuple(p.shape) for p in model.parameters() if p.requires_grad] == [(7, 12), (7,)]
    assert not model.training


def test_settings_need_no_weights_and_are_plain_json(save, tmp_path):
    save(id2label={i: f"class {i}" for i in range(12)})
    (tmp_path / "model.safetensors").unlink()
    checkpoint = Pretrained(tmp_path)
    assert checkpoint.labels == [f"class {i}" for i in range(12)]
    assert (checkpoint.image_size, checkpoint.channels, checkpoint.n_classes) == ((12, 12), 3, 12)
    assert (checkpoint.mean, checkpoint.std, checkpoint.resample) == ([0.5] * 3, [0.5] * 3, 2)
    assert json.loads(json.dumps(checkpoint.architecture)) == checkpoint.architecture


def preprocess(image, checkpoint):
    pixels = np.asarray(image.resize(checkpoint.image_size[::-1], checkpoint.resample)) / 255
    return torch.tensor((pixels - checkpoint.mean) / checkpoint.std, dtype=torch.float32)


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 16},
        {"size": {"height": 8, "width": 16}, "resample": 3},
        {"size": 12, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.1, 0.2, 0.3]},
        {"size": 12, "do_normalize": False},
        {"size": 12, "do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 40]},
    ],
    ids=str,
)
def test_preprocessing_is_the_checkpoints_own(transformers, save, tmp_path, settings):
    save()
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 20, 3), dtype=np.uint8))
    expected = transformers.ViTImageProcessorPil(**settings)(image, return_tensors="pt").pixel_values
    assert_close(preprocess(image, Pretrained(tmp_path)), expected[0].movedim(0, -1))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: edit_config(folder, model_type="resnet"), "not a ViT.*resnet"),
        (lambda folder: edit_config(folder, hidden_act="relu"), "activation 'relu'"),
        (lambda folder: edit_config(folder, num_hidden_layers=3), "lack encoder.layer.2"),
        (lambda folder: edit_config(folder, image_size=16), "positions"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "model.safetensors").write_text("cut short"), "damaged"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "Pickled"),
    ],
)
def test_a_bad_checkpoint_is_refused(save, tmp_path, spoil, message):
    save()
    spoil(tmp_path)
    with pytest.raises(UsageError, match=message):
        ViT.from_pretrained(tmp_path)


@pytest.mark.parametrize("source", ["./no-such-folder", "a/b/c", "nobody/no-such-model", Path("missing")])
def test_a_missing_source_is_refused(source):
    with pytest.raises(UsageError, match="folder"):
        Pretrained(source)


@pytest.mark.parametrize(
    "change", [{"d_model": 24}, {"n_layers": 3}, {"n_heads": 2}, {"positions": "sincos"}]
)
def test_a_model_of_another_architecture_is_refused(save, tmp_path, change):
    save()
    checkpoint = Pretrained(tmp_path)
    with pytest.raises(UsageError, match=str(tmp_path)):
        checkpoint.load_into(
            ViT(Lattice((12, 12)), 3, 2, **checkpoint.architecture | change), with_head=False
        )


def test_half_precision_weights_load_as_float32(save, tmp_path):
    reference, path = save(), tmp_path / "model.safetensors"
    save_file({name: value.half() for name, value in load_file(path).items()}, path)
    x = torch.randn(2, 12, 12, 3)
    assert_close(ViT.from_pretrained(tmp_path)(x), reference.half().float()(x.movedim(-1, 1)).logits)


@pytest.mark.skipif(not PHOTOGRAPHS.is_dir(), reason="needs the photographs")
@pytest.mark.skipif(
    not isinstance(try_to_load_from_cache(BASE, "model.safetensors"), str), reason=f"{BASE} is not cached"
)
@torch.no_grad()
def test_vit_base_gives_the_logits_of_transformers(transformers):
    images = [Image.open(PHOTOGRAPHS / name).convert("RGB") for name in ("chelsea.png", "rocket.jpg")]
    checkpoint = Pretrained(BASE)
    logits = ViT.from_pretrained(BASE)(torch.stack([preprocess(image, checkpoint) for image in images]))
    processor = transformers.ViTImageProcessorPil.from_pretrained(BASE, local_files_only=True)
    reference = transformers.ViTForImageClassification.from_pretrained(
        BASE, local_files_only=True, use_kernels=False
    )
    expected = reference(**processor(images, return_tensors="pt")).logits
    print(f"largest logit difference: {(logits - expected).abs().max():.1e}")
    assert_close(logits, expected, atol=1e-4, rtol=0)
    assert "cat" in checkpoint.labels[logits[0].argmax()]
