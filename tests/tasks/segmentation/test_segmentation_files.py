"""Masks, channels and volumes as satellite, medical and microscopy data sets have them."""

import io
import json

import nibabel
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from scans import blobs, write_pictures, write_volumes

from tdtrain import UsageError
from tdtrain.tasks import Segmentation

IMAGES, MASKS = map(np.stack, zip(*(blobs((16, 18), seed) for seed in range(4)), strict=True))
TOP = np.indices(MASKS.shape)[1] < 2
FEW = {"split": [2, 1, 1]}


def write(root, save_mask, masks, suffix="tif"):
    for folder in ("images", "masks"):
        (root / folder).mkdir(exist_ok=True)
    for number, (image, mask) in enumerate(zip(IMAGES, masks, strict=True)):
        Image.fromarray(image).save(root / "images" / f"{number}.png")
        save_mask(root / "masks" / f"{number}.{suffix}", mask)
    return root


def tagged(code):
    return lambda file, mask: tifffile.imwrite(file, mask, extratags=[(42113, "s", 0, str(code), True)])


def scored_labels(task):
    return task.batch("test", torch.tensor([0])).y[0].numpy(), task.rows["test"][0]


def brighter(x, _):
    return torch.stack([torch.ones_like(x[..., 0]), x[..., 0]], -1)


@pytest.mark.parametrize("way", ["nnU-Net", "a tag", "NaN", "a masked array", "the key"])
def test_unlabelled_cells_are_neither_a_class_nor_scored(way, tmp_path):
    if way == "a masked array":
        keys = {"images": IMAGES, "masks": np.ma.array(MASKS + 5 * TOP, mask=TOP)}
    else:
        masks = np.where(TOP, np.nan if way == "NaN" else 2, MASKS)
        keys = {"path": write(tmp_path, tagged(2) if way == "a tag" else tifffile.imwrite, masks)}
    if way == "nnU-Net":
        (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"sky": 0, "star": 1, "ignore": 2}}))
        assert Segmentation(tmp_path, ignore=[], **FEW).classes == ["sky", "star", "ignore"]
    keys |= FEW | {"allow_copies": True} | ({"ignore": [2, 9]} if way == "the key" else {})
    task = Segmentation(**keys)
    for y, row in map(scored_labels, (task, Segmentation.for_evaluation(task.description, **keys))):
        np.testing.assert_array_equal(y, np.where(TOP, -1, MASKS.astype(int))[row])


@pytest.mark.parametrize(("save", "masks"), [(tagged(0), MASKS), (tifffile.imwrite, MASKS > 0)])
def test_the_background_stays_so_when_it_is_tagged_as_no_data_or_as_white(save, masks, tmp_path):
    y, row = scored_labels(Segmentation(write(tmp_path, save, masks), **FEW))
    np.testing.assert_array_equal(y, MASKS[row])


def compressed(mask):
    Image.fromarray(mask * 255).save(file := io.BytesIO(), "JPEG", quality=98)
    return np.asarray(Image.open(file))


def smoothed(mask):
    return np.asarray(Image.fromarray(mask[::2, ::2] * 255).resize((18, 16), Image.Resampling.BILINEAR))


@pytest.mark.parametrize(
    ("masks", "cause"),
    [
        ([*map(compressed, MASKS)], "JPEG compression"),
        ([*map(smoothed, MASKS)], "smooth resizing"),
        (np.where(TOP, 255, MASKS), r"task\.ignore=255"),
    ],
)
def test_values_that_look_like_no_class_are_refused_unless_the_user_insists(masks, cause):
    with pytest.raises(UsageError, match=cause):
        Segmentation(images=IMAGES, masks=masks, **FEW)
    assert (
        len(Segmentation(images=[*IMAGES] * 3, masks=[*masks] * 3, ignore=[], allow_copies=True).classes) > 2
    )


def test_labels_that_nifti_stores_as_multiples_of_a_step_are_whole_again(tmp_path):
    for file in (write_volumes(tmp_path) / "labelsTr").iterdir():
        volume = nibabel.load(file)
        labels = 3 * volume.get_fdata()
        labels[0] = 41
        nibabel.save(nibabel.Nifti1Image(labels, volume.affine, dtype="uint8"), file)
        assert abs(np.sort(np.unique(nibabel.load(file).get_fdata()))[1] - 3) > 0.02
    assert Segmentation(tmp_path).classes == ["0", "3", "41"]


def test_a_cifti_file_is_refused_by_name(tmp_path):
    axes = (
        nibabel.cifti2.ScalarAxis(["thickness"]),
        nibabel.cifti2.BrainModelAxis.from_mask(np.ones(9), "cortex_left"),
    )
    (write_volumes(tmp_path) / "imagesTr" / "3.nii.gz").unlink()
    nibabel.save(nibabel.Cifti2Image(np.ones((1, 9), "f4"), axes), tmp_path / "imagesTr" / "3.nii")
    with pytest.raises(UsageError, match=r"3\.nii is a CIFTI file"):
        Segmentation(tmp_path)


@pytest.mark.parametrize("lacking", [["_0001"], ["_0001", "_0002"]])
def test_a_case_that_lacks_a_channels_file_is_refused(lacking, tmp_path):
    for file in sorted((write_pictures(tmp_path) / "images").iterdir()):
        for channel in range(3):
            file.with_stem(f"{file.stem}_000{channel}").write_bytes(file.read_bytes())
        file.unlink()
    trained = Segmentation(tmp_path).description
    assert len(Segmentation.predict_data(trained, {}, brighter, tmp_path)) == 10
    for ending in lacking:
        (tmp_path / "images" / f"3{ending}.png").unlink()
    for attempt in (
        lambda: Segmentation(tmp_path),
        lambda: Segmentation.predict_data(trained, {}, brighter, tmp_path),
    ):
        with pytest.raises(UsageError, match=f"3 lacks the channel {', '.join(lacking)}"):
            attempt()


@pytest.mark.parametrize("names", [("image", "label"), ("Imgs", "Annotations")])
def test_the_two_folders_may_have_other_usual_names(names, tmp_path):
    write(tmp_path, tifffile.imwrite, MASKS)
    for old, new in zip(("images", "masks"), names, strict=True):
        (tmp_path / old).rename(tmp_path / new)
    trained = Segmentation(tmp_path, **FEW).description
    assert len(Segmentation.predict_data(trained, {}, brighter, tmp_path)) == len(IMAGES)


@pytest.mark.parametrize("shape", [(16, 18), (9, 16, 18)])
def test_a_tiffs_mask_has_its_slices_and_its_place_on_the_map(shape, tmp_path):
    place = [(33550, "d", 3, (10.0, 10.0, 0.0), True), (34737, "s", 0, "WGS 84|", True)]
    for number in range(4):
        for folder, values in zip(("images", "masks"), blobs(shape, number), strict=True):
            (tmp_path / folder).mkdir(exist_ok=True)
            tifffile.imwrite(tmp_path / folder / f"{number}.tif", values, extratags=place)
    trained = Segmentation(tmp_path, **FEW).description
    Segmentation.predict_folder(trained, {}, brighter, tmp_path / "images")["3.tif"](tmp_path / "new.tif")
    with tifffile.TiffFile(tmp_path / "new.tif") as file:
        assert (file.asarray() == blobs(shape, 3)[1]).mean() > 0.99
        assert [file.pages[0].tags.valueof(code) for code in (33550, 34737)] == [(10, 10, 0), "WGS 84|"]


def test_keys_read_a_file_as_a_viewer_shows_it(tmp_path):
    write(tmp_path, tifffile.imwrite, MASKS)
    colour = np.stack([IMAGES, IMAGES[::-1], 255 - IMAGES], -1)
    for number, values in enumerate(colour.astype(np.uint16)):
        (tmp_path / "images" / f"{number}.png").unlink()
        bands, tags = np.dstack([values * 256 + 99, values[..., 0]]), [(42113, "s", 0, "0", True)]
        tifffile.imwrite(tmp_path / "images" / f"{number}.tif", bands, extrasamples=[0], extratags=tags)
    shown = Segmentation(tmp_path, bands="visible", colour_bits=8, mask_and_scale=False, **FEW)
    plain = Segmentation(images=colour, masks=MASKS, **FEW)
    assert torch.equal(*(task.batch("test", torch.tensor([0])).x for task in (shown, plain)))
