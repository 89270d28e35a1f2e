"""What the pixels of an image become."""

import struct
import zlib
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from tdtrain.errors import UsageError
from tdtrain.tasks import Images

RNG = np.random.default_rng(0)
COPIES = {"allow_copies": True}


def save_plain(values, file):
    Image.fromarray(values).save(file)


def save_colour_png(values, file):
    """Pillow cannot write 16-bit colour."""
    height, width, channels = values.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    parts = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, 2 if channels == 3 else 4, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    chunks = (struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts)
    file.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def save_colour_tiff(values, file, deflate=False):
    height, width, _ = values.shape
    strip = (zlib.compress if deflate else bytes)(values.astype("<u2").tobytes())
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 122, 277: 3}
    tags |= {278: height, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    file.write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + strip)


def write(root, images, suffix="png", save=save_plain):
    """The same images in all three splits, the first half in one class and the rest in another."""
    for split in ("train", "val", "test"):
        for index, values in enumerate(images):
            (folder := root / split / str(2 * index // len(images))).mkdir(parents=True, exist_ok=True)
            save(values, folder / f"{index}.{suffix}")
    return root


def brightness(x, _):
    return (x.mean((1, 2, 3)) - 0.5)[:, None] * torch.tensor([-1, 1])


@pytest.mark.parametrize(
    ("low", "high", "dtype", "channels", "suffix", "save"),
    [
        (0, 100, "u2", (), "png", save_plain),
        (0, 4095, "u2", (), "tif", save_plain),
        (30_000, 30_050, ">u2", (), "tif", save_plain),
        (-1024, 3000, "i4", (), "tif", save_plain),
        (200, 900, "u2", (3,), "png", save_colour_png),
        (200, 900, "u2", (3,), "tif", save_colour_tiff),
        (200, 900, "u2", (3,), "tif", partial(save_colour_tiff, deflate=True)),
    ],
)
def test_sixteen_bits_keep_the_range_that_they_use(tmp_path, low, high, dtype, channels, suffix, save):
    images = RNG.integers(low, high, (4, 6, 5, *channels)).astype(dtype)
    task = Images(write(tmp_path, images, suffix, save), **COPIES)
    expected = (images.astype(float) - images.min()) / np.ptp(images)
    x = task.batch("test", torch.arange(4)).x
    np.testing.assert_allclose(x, expected.reshape(x.shape), atol=1e-6)
    seen = []
    for data in (tmp_path / "test", images, [Image.open(file) for file in sorted(tmp_path.glob("test/*/*"))]):
        Images.predict_data(task.description, {}, lambda x, _: seen.append(x) or brightness(x, _), data)
    assert all(torch.equal(each, x) for each in seen)


def test_sixteen_bit_grey_with_alpha_keeps_its_range(tmp_path):
    images = np.stack([RNG.integers(300, 400, (2, 6, 5)), np.full((2, 6, 5), 65535)], -1)
    images[:, 0, 0, 1] = 0
    grey = (images[..., 0] - images[..., 0].min()) / np.ptp(images[..., 0])
    x = (
        Images(write(tmp_path, images, save=save_colour_png), channels=1, **COPIES)
        .batch("test", torch.arange(2))
        .x
    )
    np.testing.assert_allclose(x[..., 0], np.where(images[..., 1], grey, 1), atol=1e-5)


def test_the_whole_sixteen_bit_range_is_read_as_eight_bits_are(tmp_path, caplog):
    images = RNG.integers(20, 200, (4, 6, 5), np.uint8)
    wide = Images(write(tmp_path / "wide", images.astype(np.uint16) * 257), **COPIES)
    assert torch.equal(wide.batch("test", torch.arange(4)).x[..., 0], torch.tensor(images) / 255)
    dim = write(tmp_path / "dim", images.astype(np.uint16) * 16)
    Images.for_evaluation(wide.description, test_path=dim, **COPIES)
    assert "task.value_range" in caplog.text
    told = Images.for_evaluation(wide.description, test_path=dim, value_range=[0, 255 * 16], **COPIES)
    torch.testing.assert_close(*(task.batch("test", torch.arange(4)).x for task in (told, wide)))


@pytest.mark.parametrize("split", ["train", "val", "test"])
@pytest.mark.parametrize(
    ("suffix", "kept"), [("png", 0.5), ("jpg", 0.9), ("tif", 0.5), ("gif", 0.5), ("png", 0)]
)
def test_a_broken_image_of_any_split_is_named_before_training(tmp_path, split, suffix, kept):
    write(tmp_path, RNG.integers(0, 256, (2, 48, 48), np.uint8), suffix)
    file = tmp_path / split / "1" / f"1.{suffix}"
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(UsageError, match=f"Cannot read .*{split}/1/1.{suffix}"):
        Images(tmp_path, size=8, channels=1, mean=[0], std=[1])


def test_images_in_memory_are_labelled_as_their_files_are(tmp_path):
    images = np.stack([np.full((6, 5, 3), shade, np.uint8) for shade in (10, 90, 160, 250)])
    trained, labels = Images(write(tmp_path, images), size=4, **COPIES).description, ["0", "0", "1", "1"]

    def predict(data):
        return Images.predict_data(trained, {}, brightness, data)

    files = sorted(tmp_path.glob("test/*/*"))
    table = predict(tmp_path / "test")
    assert table["label"].tolist() == labels and table.equals(predict(files))
    assert table[["label", "probability"]].equals(
        predict([*map(Image.fromarray, images)]).drop(columns="image")
    )
    for array in (images, images[..., 0], torch.tensor(images) / 255):
        assert predict(array).tolist() == labels
    for wrong in (images[0], images.astype(float), np.moveaxis(images, -1, 1), {}):
        with pytest.raises(UsageError):
            predict(wrong)


def test_further_frames_are_counted_and_limits_and_fixed_keys_refused(tmp_path, caplog):
    write(tmp_path, RNG.integers(0, 256, (2, 6, 5), np.uint8))
    frames = [Image.new("L", (5, 6), shade) for shade in (0, 9)]
    frames[0].save(tmp_path / "train/0/stack.gif", save_all=True, append_images=frames[1:])
    trained = Images(tmp_path, channels=1, **COPIES).description
    assert "1 image(s)" in caplog.text and "animations" in caplog.text
    for keys in ({"size": 20_000}, {"crop": 10**6}):
        with pytest.raises(UsageError, match="limit"):
            Images(tmp_path, **keys, **COPIES)
    with pytest.raises(UsageError, match=r"task\.channels=3 cannot change"):
        Images.for_evaluation(trained, path=tmp_path, channels=3)
