"""Every reader of samples behind one signature: values go in, and what a model is given comes out."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import h5py
import imagecodecs
import nibabel
import numpy as np
import tifffile
import torch
import xarray as xr

from tdtrain.tasks import Arrays, Datasets, Images, Segmentation, Trajectories

N, HEIGHT, WIDTH = 4, 12, 10
LABELS = np.arange(N) % 2
MASK = (np.indices((HEIGHT, WIDTH))[0] > 5).astype(np.uint8)
SPLITS = {"split": [2, 1, 1], "allow_copies": True}


class Reader(NamedTuple):
    task: type
    store: Callable
    """From a folder, `(N, HEIGHT, WIDTH, C)` values and their tags, to the task's keys and an input."""
    holds: set[str]
    """What the format can hold, beside plain numbers."""


class Seen(Exception):
    pass


def first_tested(task):
    """The test split's first input, `(HEIGHT, WIDTH, C)` with NaN at absent cells, and its number."""
    x = task.batch("test", torch.tensor([0])).x[0].double()
    x = (
        x.masked_fill(~task.description.lattice.mask[..., None], torch.nan)
        if isinstance(task, Trajectories)
        else x
    )
    return x.reshape(HEIGHT, WIDTH, -1).numpy(), int(task.rows["test"][0])


def predicted(task, keys, data):
    """The first input that a prediction gives the model."""
    seen = []

    def forward(x, *_):
        seen.append(x[0].double())
        raise Seen

    with suppress(Seen):
        type(task).predict_data(task.description, keys, forward, data)
    return seen[0].reshape(HEIGHT, WIDTH, -1).numpy()


def write_hdf5(path, name, values, tags, **others):
    with h5py.File(path, "w") as file:
        file.create_dataset(name, data=values).attrs.update(tags)
        file.update(others)
    return path


def arrays_in_memory(root, values, tags):
    return {"x": values, "y": LABELS, "rank": 2}, values


def arrays_in_npz(root, values, tags):
    np.savez(path := root / "a.npz", x=values, y=LABELS)
    return {"path": path, "rank": 2}, path


def arrays_in_hdf5(root, values, tags):
    path = write_hdf5(root / "a.h5", "x", values, tags, y=LABELS)
    return {"path": path, "rank": 2}, path


def with_tags(values, tags):
    return [xr.DataArray(sample, attrs=tags) if tags else sample for sample in values]


def datasets(root, values, tags):
    samples = [{"x": x, "y": y} for x, y in zip(with_tags(values, tags), LABELS, strict=True)]
    return {"train": samples, "val": samples[:2], "test": samples}, samples


def tiff(bands_first=False, **options):
    def write(path, values, tags):
        nodata = [(42113, "s", 0, str(tags["_FillValue"]), True)] if tags else []
        layout = {"planarconfig": "separate" if bands_first else "contig"} if values.shape[-1] > 1 else {}
        values = np.moveaxis(values, -1, 0) if bands_first else values
        settings = {"photometric": "minisblack"} | layout | options
        tifffile.imwrite(path.with_suffix(".tif"), values.squeeze(), extratags=nodata, **settings)

    return write


def png(path, values, tags):
    path.with_suffix(".png").write_bytes(imagecodecs.png_encode(values.squeeze().copy()))


def nifti(path, values, tags):
    image = nibabel.Nifti1Image(values[:, :, None], np.eye(4), dtype=values.dtype)
    image.header.set_slope_inter(tags.get("scale_factor"), tags.get("add_offset"))
    nibabel.save(image, path.with_suffix(".nii"))


def images(write):
    def store(root, values, tags):
        for number, image in enumerate(values):
            (folder := root / str(number // 2)).mkdir(exist_ok=True)
            write(folder / str(number), image, tags)
        return {"path": root}, root

    return store


def scans(write):
    def store(root, values, tags):
        for folder in ("images", "masks"):
            (root / folder).mkdir(exist_ok=True)
        for number, image in enumerate(values):
            write(root / "images" / str(number), image, tags)
            (nifti if write is nifti else png)(root / "masks" / str(number), MASK[..., None], {})
        return {"path": root, "window": [HEIGHT, WIDTH, 1][: 2 + (write is nifti)]}, root / "images"

    return store


def scans_in_memory(root, values, tags):
    pictures = with_tags(values, tags)
    return {"images": pictures, "masks": [MASK] * N, "window": [HEIGHT, WIDTH]}, pictures


def frames_of(values):
    """Each sample three times in a row."""
    return values[:, None][:, [0, 0, 0]]


def trajectories_in_memory(root, values, tags):
    return {"path": frames_of(values), "context": 1, "rank": 2}, frames_of(values)


def trajectories_in_npy(root, values, tags):
    np.save(path := root / "a.npy", frames_of(values))
    return {"path": path, "context": 1, "rank": 2}, path


def trajectories_in_hdf5(root, values, tags):
    with h5py.File(path := root / "a.h5", "w") as file:
        for number, frames in enumerate(frames_of(values)):
            file.create_dataset(f"{number}/data", data=frames).attrs.update(tags)
    return {"path": path, "context": 1}, path


ON_DISK = {"floats", "bands", "signs"}
IN_MEMORY = ON_DISK | {"masks", "tensors"}
READERS = {
    "arrays in memory": Reader(Arrays, arrays_in_memory, IN_MEMORY),
    "arrays in npz": Reader(Arrays, arrays_in_npz, ON_DISK),
    "arrays in HDF5": Reader(Arrays, arrays_in_hdf5, ON_DISK | {"fills", "packing"}),
    "Datasets": Reader(Datasets, datasets, IN_MEMORY | {"fills", "packing"}),
    "images in TIFF": Reader(Images, images(tiff()), ON_DISK | {"fills"}),
    "images in PNG": Reader(Images, images(png), set()),
    "scans in memory": Reader(Segmentation, scans_in_memory, IN_MEMORY | {"fills", "packing"}),
    "scans in planar TIFF": Reader(Segmentation, scans(tiff(True, compression="lzw")), ON_DISK | {"fills"}),
    "scans in PNG": Reader(Segmentation, scans(png), set()),
    "scans in NIfTI": Reader(Segmentation, scans(nifti), ON_DISK | {"packing"}),
    "trajectories in memory": Reader(Trajectories, trajectories_in_memory, IN_MEMORY),
    "trajectories in npy": Reader(Trajectories, trajectories_in_npy, ON_DISK),
    "trajectories in HDF5": Reader(Trajectories, trajectories_in_hdf5, ON_DISK | {"fills", "packing"}),
}
