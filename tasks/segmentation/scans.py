"""Reading an image or a volume the right way up, and writing a mask the way that its file lies."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from tdtrain.errors import UsageError
from tdtrain.files import replacing, write_bytes

from ..images.decoding import eight_bit
from .files import Case, is_nifti, suffix_of

MILLIMETRES = {"meter": 1000.0, "micron": 0.001}
LOSSY = (".jpg", ".jpeg")
MISALIGNED = 0.5  # voxels, between a corner of an image and the same corner of its mask
UPRIGHT = np.array([[0, 1], [1, 1], [2, 1]])  # as nibabel writes an orientation


class Scan(NamedTuple):
    values: np.ndarray
    """`(*shape, channels)`. A volume's axes run to the right, the front and the top."""
    spacing: tuple[float, ...]
    """In millimetres. An image's is 1."""
    affine: np.ndarray | None = None
    """From an index of `values` to a place in the scanner, if the file gives one."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[:-1]


def read_image(case: Case) -> Scan:
    first, *others = (_read_volume(file) if is_nifti(file) else _read_picture(file) for file in case.images)
    for file, other in zip(case.images[1:], others, strict=True):
        _require_same_grid(first, other, case.images[0], file)
    return (
        first._replace(values=np.concatenate([each.values for each in (first, *others)], -1))
        if others
        else first
    )


def read_mask(case: Case, image: Scan) -> np.ndarray:
    """Its whole numbers, of the image's shape."""
    assert case.mask
    mask = _read_volume(case.mask) if is_nifti(case.mask) else _read_labels(case.mask)
    _require_same_grid(image, mask, case.images[0], case.mask)
    if mask.values.shape[-1] > 1:
        raise UsageError(
            f"The mask {case.mask} has {mask.values.shape[-1]} channels. It needs one, of labels."
        )
    return whole_numbers(mask.values[..., 0], str(case.mask))


def whole_numbers(values: np.ndarray, source: str) -> np.ndarray:
    if values.dtype.kind != "f":
        return values
    if not (np.abs(values - (rounded := values.round())) < 0.01).all():
        raise UsageError(f"The mask {source} holds fractions or NaN. Labels must be whole numbers.")
    return rounded.astype(np.int32)


def mask_name(case: Case) -> str:
    """The input's name, but as a PNG where its own format would change the labels."""
    suffix = suffix_of(case.images[0])
    return case.name + (".png" if suffix.lower() in (*LOSSY, ".pbm") else suffix)


def as_stored(labels: np.ndarray, like: Path) -> np.ndarray:
    """An upright volume's labels, with the axes of its file."""
    if not is_nifti(like):
        return labels
    nibabel = _nibabel(like)
    image = nibabel.load(like)
    back = nibabel.orientations.ornt_transform(UPRIGHT, _orientation(image))
    labels = nibabel.apply_orientation(labels, back)
    return labels.reshape(image.shape) if labels.size == np.prod(image.shape) else labels


def write_mask(labels: np.ndarray, like: Path, target: Path, palette: list[int] | None) -> None:
    if is_nifti(like):
        return _write_volume(labels, like, target)
    image, kind = Image.fromarray(labels), Image.registered_extensions()[target.suffix.lower()]
    if palette and labels.dtype == np.uint8 and kind in ("PNG", "TIFF", "BMP", "GIF"):
        image.putpalette(palette)
    if labels.dtype != np.uint8 and kind not in ("PNG", "TIFF"):
        raise UsageError(f"{target} cannot hold labels outside 0 to 255. Give the images as PNG or TIFF.")
    with replacing(target) as partial:
        return image.save(partial, kind, lossless=True, optimize=False)


def palette_of(mask: Path) -> list[int] | None:
    if is_nifti(mask):
        return None
    with _reading(mask), Image.open(mask) as image:
        return image.getpalette() if image.mode == "P" else None


def _read_picture(file: Path) -> Scan:
    image = _upright(file)
    if not image.mode.startswith(("I", "F")):  # those keep their full depth
        image = eight_bit(image).convert("L" if image.mode in ("1", "L", "LA") else "RGB")
    return Scan(np.atleast_3d(np.asarray(image)), (1.0, 1.0))


def _read_labels(file: Path) -> Scan:
    image = _upright(file)
    if suffix_of(file).lower() in LOSSY:
        raise UsageError(f"The mask {file} is a JPEG, whose compression changes labels. Save masks as PNG.")
    values = np.atleast_3d(np.asarray(image) != 0 if image.mode == "1" else np.asarray(image))
    colour, alpha = (values[..., :-1], values[..., -1:]) if image.mode.endswith("A") else (values, None)
    if (colour != colour[..., :1]).any():
        raise UsageError(f"The mask {file} is in colour. Save it as grey labels, or with a palette.")
    if alpha is not None and alpha.min() < 255 and image.mode != "PA":
        raise UsageError(f"The mask {file} is partly transparent. Save it as grey labels, or with a palette.")
    return Scan(colour[..., :1], (1.0, 1.0))


def _upright(file: Path) -> Image.Image:
    with _reading(file), Image.open(file) as image:
        if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:  # a camera's MPO adds a preview
            raise UsageError(f"{file} holds several pages. Save a volume as NIfTI, or each page alone.")
        return ImageOps.exif_transpose(image)


def _read_volume(file: Path) -> Scan:
    nibabel = _nibabel(file)
    with _reading(file, nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError):
        image = nibabel.load(file)
        if not 2 <= image.ndim <= 5 or image.get_data_dtype().kind not in "biuf":
            raise UsageError(
                f"{file} holds {image.get_data_dtype()} of shape {image.shape}, not a volume of numbers."
            )
        is_scaled = (image.dataobj.slope, image.dataobj.inter) != (1, 0) or image.get_data_dtype().kind == "f"
        values = np.asarray(
            image.dataobj, np.float32 if is_scaled else image.get_data_dtype().newbyteorder("=")
        )
    orientation, shape = _orientation(image), (*image.shape, 1)[:3]
    affine = image.affine @ nibabel.orientations.inv_ornt_aff(orientation, shape)
    affine[:3] *= MILLIMETRES.get(image.header.get_xyzt_units()[0], 1.0)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    if not (np.isfinite(spacing).all() and spacing.all()):
        raise UsageError(f"The header of {file} gives voxels the size {tuple(spacing.tolist())}.")
    values = nibabel.apply_orientation(values.reshape(*shape, -1), orientation)
    is_placed = image.header["sform_code"] or image.header["qform_code"]
    return Scan(values, tuple(spacing.tolist()), affine if is_placed else None)


def _write_volume(labels: np.ndarray, like: Path, target: Path) -> None:
    nibabel = _nibabel(like)
    image = nibabel.load(like)
    mask = type(image)(labels, None, image.header, dtype=labels.dtype)  # the header has the affine
    mask.header.set_intent("label")
    mask.header["cal_min"] = mask.header["cal_max"] = 0
    data = mask.to_bytes()
    write_bytes(target, gzip.compress(data, 1, mtime=0) if target.suffix.lower() == ".gz" else data)


def _orientation(image: Any) -> np.ndarray:
    from nibabel import io_orientation

    orientation = io_orientation(image.affine)
    return UPRIGHT if np.isnan(orientation).any() else orientation


def _require_same_grid(first: Scan, second: Scan, first_file: Path, second_file: Path) -> None:
    if first.shape != second.shape:
        raise UsageError(f"{second_file} has shape {second.shape}, and {first_file} has {first.shape}.")
    if (first.affine is None) != (second.affine is None):
        raise UsageError(
            f"Only one of {second_file} and {first_file} has an orientation. Give both the same affine."
        )
    if first.affine is not None and second.affine is not None:
        corners = np.array([[0, 0, 0, 1], *(np.c_[np.diag(first.shape), np.ones(3)])])
        apart = np.linalg.norm(corners @ (first.affine - second.affine).T, axis=1).max()
        if apart > MISALIGNED * min(first.spacing):
            raise UsageError(
                f"{second_file} does not lie on {first_file}: their affines put a corner {apart:.3g} mm "
                "apart. Give the mask the image's affine, or resample it."
            )


def _nibabel(file: Path) -> Any:
    try:
        import nibabel
    except ImportError:
        raise UsageError(f"Reading {file} needs nibabel: pip install 'tdtrain[nifti]'.") from None
    return nibabel


@contextmanager
def _reading(file: Path, *others: type[Exception]) -> Iterator[None]:
    damaged: tuple[type[Exception], ...]
    damaged = (OSError, EOFError, ValueError, SyntaxError, zlib.error, Image.DecompressionBombError, *others)
    try:
        yield
    except UsageError:
        raise
    except damaged as error:
        raise UsageError(f"Cannot read {file}: {str(error).partition(chr(10))[0]}") from None
