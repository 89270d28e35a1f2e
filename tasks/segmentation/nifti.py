"""NIfTI volumes, turned so that their axes run to the right, the front and the top, and back."""

import gzip
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from tdtrain.errors import UsageError
from tdtrain.files import write_bytes

from ..values import needs_double, require_real

MILLIMETRES = {"meter": 1000.0, "micron": 0.001}
UPRIGHT = np.array([[0, 1], [1, 1], [2, 1]])  # as nibabel writes an orientation


class Volume(NamedTuple):
    values: np.ndarray
    spacing: tuple[float, ...]
    affine: np.ndarray | None
    step: float
    """Between the values that its stored whole numbers stand for, if it scales them. Otherwise 0."""


def read_volume(file: Path) -> Volume:
    nibabel = _nibabel(file)
    image = nibabel.load(file)
    if isinstance(image, nibabel.Cifti2Image):
        raise UsageError(
            f"{file} is a CIFTI file, whose values lie on surfaces and not on a grid. Give volumes as NIfTI."
        )
    if not 2 <= image.ndim <= 5:
        raise UsageError(f"{file} has shape {image.shape}, which is no volume.")
    stored, slope = image.get_data_dtype(), image.dataobj.slope
    is_scaled = (slope, image.dataobj.inter) != (1, 0)
    values = np.asarray(image.dataobj)
    values = structured_to_unstructured(values) if stored.names else values  # RGB
    require_real(values.dtype, file)
    orientation, shape = _orientation(image), (*image.shape, 1)[:3]
    values = nibabel.apply_orientation(values.reshape(*shape, -1), orientation)
    is_single = values.dtype.kind == "f" and not needs_double(values)
    values = values.astype(np.float32 if is_single else values.dtype.newbyteorder("="), copy=False)
    affine = image.affine @ nibabel.orientations.inv_ornt_aff(orientation, shape)
    affine[:3] *= MILLIMETRES.get(image.header.get_xyzt_units()[0], 1.0)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    if not (np.isfinite(spacing).all() and spacing.all()):
        raise UsageError(f"The header of {file} gives voxels the size {tuple(spacing.tolist())}.")
    is_placed = image.header["sform_code"] or image.header["qform_code"]
    step = abs(slope) if is_scaled and stored.kind in "iu" else 0
    return Volume(values, tuple(spacing.tolist()), affine if is_placed else None, step)


def as_stored(labels: np.ndarray, like: Path) -> np.ndarray:
    """An upright volume's labels, with the axes of its file."""
    nibabel = _nibabel(like)
    image = nibabel.load(like)
    back = nibabel.orientations.ornt_transform(UPRIGHT, _orientation(image))
    labels = nibabel.apply_orientation(labels, back)
    return labels.reshape(image.shape) if labels.size == np.prod(image.shape) else labels


def write_volume(labels: np.ndarray, like: Path, target: Path) -> None:
    image = _nibabel(like).load(like)
    mask = type(image)(labels, None, image.header, dtype=labels.dtype)  # the header has the affine
    mask.header.set_intent("label")
    mask.header["cal_min"] = mask.header["cal_max"] = 0
    data = mask.to_bytes()
    write_bytes(target, gzip.compress(data, 1, mtime=0) if target.suffix.lower() == ".gz" else data)


def _orientation(image: Any) -> np.ndarray:
    from nibabel import io_orientation

    orientation = io_orientation(image.affine)
    return UPRIGHT if np.isnan(orientation).any() else orientation


def _nibabel(file: Path) -> Any:
    try:
        import nibabel
    except ImportError:
        raise UsageError(f"Reading {file} needs nibabel: pip install 'tdtrain[nifti]'.") from None
    return nibabel
