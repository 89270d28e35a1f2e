"""Reading, cropping and scoring images and volumes."""

from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image
from scans import blobs, write_pictures, write_volumes
from scipy import ndimage
from torch.nn import functional as F
from torchmetrics.functional import f1_score, jaccard_index

from tdtrain import UsageError
from tdtrain.data import Batch
from tdtrain.data.draws import Draw
from tdtrain.tasks import Segmentation
from tdtrain.tasks.segmentation import crops, distortion, samples, windows
from tdtrain.tasks.segmentation.objective import Overlap
from tdtrain.tasks.segmentation.windows import SlidingWindows
from tdtrain.testing import check_task

DRAW = Draw(0, 0, 8)


def assert_same_data(first, second, tolerance=1e-4):
    pairs = [[task.train_batch(DRAW), task.batch("test", torch.tensor([0]))] for task in (first, second)]
    for a, b in zip(*pairs, strict=True):
        torch.testing.assert_close(a.x, b.x, atol=tolerance, rtol=0)
        assert torch.equal(a.y, b.y)


def with_palette(mask):
    image = Image.fromarray(mask)
    image.putpalette([0, 0, 0, 200, 0, 0])
    return image


@pytest.mark.parametrize(
    "forms",
    [
        {"mask": lambda mask: Image.fromarray(mask * 255)},
        {"mask": lambda mask: Image.fromarray(mask > 0)},
        {"mask": lambda mask: Image.fromarray(mask > 0 if len(mask) % 2 else mask * 255)},
        {"mask": with_palette},
        {"mask": lambda mask: Image.fromarray(mask).convert("RGBA")},
        {"image": lambda image: Image.fromarray(image.astype(np.uint16) * 200 + 7), "suffix": ".TIF"},
        {"ending": "_mask"},
    ],
)
def test_pictures_as_users_save_them_give_the_same_samples(forms, tmp_path):
    clean, other = write_pictures(tmp_path / "clean"), write_pictures(tmp_path / "other", **forms)
    (other / "images" / "Thumbs.db").write_text("")
    (other / "masks" / "._0.png").write_text("")
    assert_same_data(Segmentation(clean), Segmentation(other))


def test_volumes_are_the_same_in_any_orientation_and_scale_and_when_kept_on_disk(tmp_path, monkeypatch):
    upright = Segmentation(write_volumes(tmp_path / "a"))
    monkeypatch.setattr(samples, "IN_MEMORY", 9000)
    turned = Segmentation(write_volumes(tmp_path / "b", turned=True))
    assert isinstance(turned.samples["train"][-1].x.base, np.memmap)
    assert_same_data(upright, turned)
    assert check_task(turned) is None


def test_a_volume_is_resampled_to_the_common_spacing_and_scored_on_its_own_grid(tmp_path):
    task = Segmentation(write_volumes(tmp_path), spacing=[0.5, 1, 4])
    batch, plain = (each.batch("test", torch.tensor([0])) for each in (task, Segmentation(tmp_path)))
    shape = (2 * plain.y.shape[1], plain.y.shape[2], round(plain.y.shape[3] / 2))
    torch.testing.assert_close(
        batch.x[..., 0], F.interpolate(plain.x.movedim(-1, 1), shape, mode="trilinear")[:, 0]
    )
    assert torch.equal(batch.y, plain.y)


def test_crops_favour_the_foreground_and_keep_their_masks_aligned():
    masks = np.zeros((10, 90, 70), np.uint8)
    masks[:, 60:70, 8:20], masks[:, :2] = 7, 255
    images = (masks == 7) + np.random.default_rng(0).normal(0, 0.01, masks.shape)
    hits = []
    for share in (0, 1):
        keys = {"window": [16, 16], "foreground": share, "augment": 1, "flip": ["width"], "ignore": 255}
        x, y, *_ = Segmentation(images=images, masks=masks, **keys).train_batch(Draw(0, 0, 64))
        hits.append((y == 1).flatten(1).any(1).float().mean())
        assert set(y.unique().tolist()) <= {-1, 0, 1} and x[y == 1].min() > 2.5 and x[y == 0].max() < 4.8
    assert hits[0] < 0.3 and hits[1] > 0.95


def test_without_augmentation_a_crop_is_a_plain_part_of_its_sample():
    image, mask = blobs((12, 13), 0)
    task = Segmentation(images=[image] * 10, masks=[mask] * 10, window=[4, 5], augment=0, allow_copies=True)
    parts = torch.tensor(task.samples["train"][0].x[..., 0]).unfold(0, 4, 1).unfold(1, 5, 1)
    for crop in task.train_batch(DRAW).x[..., 0]:
        assert (parts - crop).abs().amax((2, 3)).min() < 1e-4


@pytest.mark.parametrize("window", [(9, 14), (8, 12, 10), (8, 1, 10)])
def test_a_warped_crop_reads_image_and_mask_where_scipy_does(window):
    rng, rank = np.random.default_rng(0), len(window)
    image = ndimage.gaussian_filter(rng.normal(size=[30] * rank), 2).astype(np.float32)
    sample = SimpleNamespace(x=image[..., None], y=(image > 0).astype(np.int8))
    moves, centre = distortion.warp(window, 4, rng), np.full(rank, 14.2)
    x, y = crops._resampled(sample, centre + distortion.knot_offsets(window) + moves, window)
    moves = distortion.smooth(window, moves)
    offsets = np.moveaxis(np.indices(window), 0, -1) - (np.array(window) - 1) / 2
    places = np.moveaxis(centre + offsets + moves.numpy(), -1, 0)
    np.testing.assert_allclose(x[..., 0], ndimage.map_coordinates(image, places, order=1), atol=1e-5)
    assert np.array_equal(y, ndimage.map_coordinates(sample.y.astype(float), places, order=1) > 0.5)
    assert [bool(each.abs().max() > 1) for each in moves.unbind(-1)] == [length > 1 for length in window]


def test_distorted_crops_do_not_depend_on_how_a_batch_is_shared_out():
    image, mask = blobs((24, 26), 0)
    plain, task = (
        Segmentation(images=[image] * 10, masks=[mask] * 10, distort=each, allow_copies=True)
        for each in (0, 1)
    )
    whole, half = task.train_batch(DRAW), task.train_batch(DRAW._replace(share=slice(1, None, 2)))
    assert torch.equal(whole.x[1::2], half.x) and torch.equal(whole.y[1::2], half.y)
    assert 0.8 < (whole.y == plain.train_batch(DRAW).y).float().mean() < 1


@pytest.mark.parametrize("axis", range(3))
def test_each_slice_of_a_crop_comes_from_one_slice_of_its_sample(axis):
    numbered = np.indices((14, 15, 16))[axis]
    keys = {"images": [numbered.astype(float)] * 10, "masks": [numbered] * 10, "window": [8, 8, 8]}
    keys |= {"augment": 3, "distort": 2, "flip": ["x", "y", "z"], "allow_copies": True}

    def steps_between_slices(slice_axis):
        y = Segmentation(**keys, slice_axis=slice_axis).train_batch(Draw(0, 0, 16)).y
        steps = torch.where(y < 0, torch.nan, y.double()).movedim(1 + axis, 1)
        return [set(steps.diff(dim=dim).abs().nan_to_num(dim == 1).unique().tolist()) for dim in (1, 2, 3)]

    assert steps_between_slices("xyz"[axis]) == [{1}, {0}, {0}]
    assert all(len(steps) > 1 for steps in steps_between_slices(None))
    with pytest.raises(UsageError, match=r"task\.slice_axis.*x, y"):
        Segmentation(**keys, slice_axis="depth")


@pytest.mark.parametrize("seed", range(6))
def test_sliding_windows_of_a_pointwise_model_give_its_output_on_the_whole_sample(seed, monkeypatch):
    monkeypatch.setattr(windows, "SLAB_VALUES", 200)
    torch.manual_seed(seed)
    shape, window, own = (torch.randint(1, top, (2 + seed % 2,)).tolist() for top in (20, 9, 25))
    x, model = torch.randn(*shape, 2), torch.nn.Linear(2, 3).requires_grad_(False)
    sliding = SlidingWindows(window, 3, 0.1 * seed, [0] * (seed > 3))
    logits = torch.cat([*sliding.logits(lambda crops, _: model(crops), x, own)])
    expected = F.interpolate(model(x).movedim(-1, 0)[None], own, mode=("bilinear", "trilinear")[seed % 2])
    torch.testing.assert_close(logits, expected[0].movedim(0, -1), atol=1e-4, rtol=0)


def test_scores_and_loss_against_references():
    torch.manual_seed(0)
    logits, y = torch.randn(2, 6, 7, 4), torch.randint(-1, 3, (2, 6, 7))
    logits[..., 3] = -30  # a class that is neither there nor predicted does not count
    objective, batch = Overlap(SlidingWindows((6, 7), 4, 0), [0, 1, 5, 9]), Batch(logits, y)
    tallies, loss = objective.tally(logits, batch), objective.loss(logits, batch)
    for i in range(2):
        for name, reference in {"dice": f1_score, "iou": jaccard_index}.items():
            expected = reference(
                logits[i].argmax(-1), y[i], "multiclass", num_classes=4, average="none", ignore_index=-1
            )
            assert tallies[name].total[i] == pytest.approx(expected[1:3].mean())
            assert (
                tallies[f"{name}_5"].total[i] == pytest.approx(expected[2]) and not tallies[f"{name}_9"].n[i]
            )
        kept, true = logits[i][y[i] >= 0], y[i][y[i] >= 0]
        shares, hot = kept.softmax(1), F.one_hot(true, 4)
        dice = (2 * (shares * hot).sum(0) + 1) / (shares.sum(0) + hot.sum(0) + 1)
        torch.testing.assert_close(loss.total[i], F.cross_entropy(kept, true) + 1 - dice[1:].mean())


def test_folders_may_give_the_splits_and_files_the_channels(tmp_path):
    for split in ("train", "test"):
        write_pictures(tmp_path / "pictures" / split)
    task = Segmentation(tmp_path / "pictures", allow_copies=True)
    assert [task.size(split) for split in ("train", "val", "test")] == [9, 1, 10]
    root = write_volumes(tmp_path / "volumes")
    for file in sorted((root / "imagesTr").iterdir()):
        for channel in range(2):
            file.with_name(file.name.replace(".nii", f"_000{channel}.nii")).write_bytes(file.read_bytes())
        file.unlink()
    (root / "dataset.json").write_text('{"labels": {"background": 0, "liver": 1}}', encoding="utf-8-sig")
    described = Segmentation(root).description
    assert (described.d_input, described.classes) == (2, ["background", "liver"])


def saving(values):
    return lambda file: Image.fromarray(values(np.asarray(Image.open(file)))).save(file)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: file.unlink(), r"no mask for 3\.png"),
        (lambda file: file.with_name("lone.png").write_bytes(file.read_bytes()), r"no image for lone\.png"),
        (lambda file: file.write_bytes(file.read_bytes()[:50]), r"Cannot read .*3\.png"),
        (lambda file: file.rename(file.with_suffix(".jpg")), r"3\.jpg is a JPEG"),
        (saving(lambda mask: mask[1:]), r"3\.png has shape"),
        (saving(lambda mask: np.stack([mask, 0 * mask, mask], -1)), r"3\.png is in colour"),
        (saving(lambda mask: np.arange(mask.size, dtype=np.uint8).reshape(mask.shape)), r"3\.png"),
    ],
)
def test_an_unpaired_or_mismatched_file_is_refused_by_name(spoil, cause, tmp_path):
    spoil(write_pictures(tmp_path) / "masks" / "3.png")
    with pytest.raises(UsageError, match=cause):
        Segmentation(tmp_path)


@pytest.mark.parametrize("cause", ["does not lie on", "holds fractions"])
def test_a_mask_that_was_moved_or_blurred_is_refused(cause, tmp_path):
    file = write_volumes(tmp_path) / "labelsTr" / "3.nii.gz"
    values, affine = nibabel.load(file).get_fdata(), nibabel.load(file).affine
    moved = values, affine + 3 * np.eye(4, k=3)
    nibabel.save(
        nibabel.Nifti1Image(*moved if "lie" in cause else (ndimage.gaussian_filter(values, 1), affine)), file
    )
    with pytest.raises(UsageError, match=rf"3\.nii\.gz {cause}"):
        Segmentation(tmp_path)
