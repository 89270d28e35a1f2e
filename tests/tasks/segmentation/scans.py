"""Small data sets in which the foreground is bright."""

import nibabel
import numpy as np
from PIL import Image


def blobs(shape, seed):
    rng = np.random.default_rng(seed)
    offsets = np.moveaxis(np.indices(shape), 0, -1) - rng.uniform(0.3, 0.7, len(shape)) * shape
    mask = (np.linalg.norm(offsets, axis=-1) < 3.5).astype(np.uint8)
    return (rng.integers(0, 60, shape) + 150 * mask).astype(np.uint8), mask


def write_pictures(root, image=Image.fromarray, mask=Image.fromarray, suffix=".png", ending=""):
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    for i in range(10):
        values, labels = blobs((12 + i, 22 - i), i)
        image(values).save(root / "images" / f"{i}{suffix}")
        mask(labels).save(root / "masks" / f"{i}{ending}.png")
    return root


def write_volumes(root, turned=False):
    """`turned` stores the same volumes with other axes and intensities."""
    affine = np.array([[1, 0, 0, 5], [0, 1, 0, -7], [0, 0, 2, 1], [0, 0, 0, 1.0]])
    for i in range(10):
        values, labels = blobs((9 + i % 3, 12, 8 + i % 2), i)
        values = values * np.float32(10.0 ** (i % 5)) if turned else values
        for folder, array in {"imagesTr": values, "labelsTr": labels}.items():
            (root / folder).mkdir(parents=True, exist_ok=True)
            volume = nibabel.Nifti1Image(array, affine)
            volume = volume.as_reoriented([[2, -1], [0, 1], [1, (-1) ** i]]) if turned else volume
            nibabel.save(volume, root / folder / f"{i}.nii.gz")
    return root
