"""Reading an image or a volume with its mask, and writing a mask the way that its image lies."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tdtrain.errors import UsageError
from tdtrain.files import replacing

from ..rasters import Bands, Raster, choose_bands, decoding, read_raster
from ..rasters.tiff import write_tiff
from ..values import ValueRules, as_array
from .files import Case, is_nifti, suffix_of
from .labels import whole_labels
from .nifti import read_volume, write_volume

LOSSY = (".jpg", ".jpeg")
MISALIGNED = 0.5  # voxels, between a corner of an image and the same corner of its mask
SURVEYED = 32  # training images that show how the bands are meant


class InMemory(NamedTuple):
    name: str
    image: Any
    mask: Any


Item = Case | InMemory


class Scan(NamedTuple):
    values: np.ndarray
    """`(*shape, channels)`. A NIfTI volume's axes run to the right, the front and the top."""
    spacing: tuple[float, ...]
    """In millimetres. It is 1 where a file gives none."""
    affine: np.ndarray | None = None
    """From an index of `values` to a place in the scanner, if the file gives one."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[:-1]


class ScanReader(NamedTuple):
    """The keys that say how images and masks are read."""

    rules: ValueRules
    bands: Bands = "all"
    colour_bits: int = 16
    ignore: Sequence[int] = ()

    def labelled(self, item: Item) -> tuple[Scan, np.ndarray]:
        """An image, and its mask's whole numbers. The mask says whether pages are bands or slices."""
        if isinstance(item, InMemory):
            return self._in_memory(item)
        assert item.mask
        mask = self._mask(item.mask)
        image = self.image(item, len(mask.shape))
        _require_same_grid(image, mask, item.images[0], item.mask)
        return image, mask.values[..., 0]

    def image(self, case: Case, rank: int) -> Scan:
        first, *others = (self._file(file, rank) for file in case.images)
        for file, other in zip(case.images[1:], others, strict=True):
            _require_same_grid(first, other, case.images[0], file)
        if others:
            return first._replace(values=np.concatenate([scan.values for scan in (first, *others)], -1))
        return first

    def array(self, image: Any, rank: int, what: object) -> np.ndarray:
        """`(*shape, channels)`, with NaN where it is missing."""
        values = self.rules.numbers(image, what)
        values = values.reshape(*values.shape[:rank], -1)
        self.rules.refuse_codes([values], values.dtype, what, is_image=True)
        return values

    def _in_memory(self, item: InMemory) -> tuple[Scan, np.ndarray]:
        shape, mask_shape = tuple(np.shape(item.image)), tuple(np.shape(item.mask))
        if shape[: (rank := len(mask_shape))] != mask_shape or rank not in (2, 3):
            raise UsageError(
                f"{item.name} has an image of {shape} and a mask of {mask_shape}. "
                "A mask has 2 or 3 axes, and its image the same, with any channels last."
            )
        image = Scan(self.array(item.image, rank, f"The image of {item.name}"), (1.0,) * rank)
        return image, self._labels(item.mask, f"The mask of {item.name}")

    def _file(self, file: Path, rank: int) -> Scan:
        if is_nifti(file):
            with decoding(file):
                values, spacing, affine, _ = read_volume(file)
            return Scan(self.array(values, 3, file), spacing, affine)
        raster = _raster(file, rank, first_page=self.bands == "visible")
        if self.colour_bits == 8 and raster.n_bands > 1:
            raster = raster.in_8_bits()
        values, opacity = raster.channels(self.bands, self.rules, file)
        self.rules.refuse_codes([values], raster.values.dtype, file, is_image=True)
        if opacity is not None:
            values = values * opacity + np.nanmax(values) * (1 - opacity)
        return Scan(values, (1.0,) * (values.ndim - 1))

    def _mask(self, file: Path) -> Scan:
        what = f"The mask {file}"
        if is_nifti(file):
            with decoding(file):
                values, spacing, affine, step = read_volume(file)
            if values.shape[-1] > 1:
                raise UsageError(f"{what} has {values.shape[-1]} channels. It needs one, of labels.")
            return Scan(self._labels(values, what, step=step), spacing, affine)
        if suffix_of(file).lower() in LOSSY:
            raise UsageError(f"{what} is a JPEG, whose compression changes labels. Save masks as PNG.")
        raster = _raster(file, None, first_page=self.bands == "visible")
        values = raster.labels(what, as_shown=self.bands == "visible")
        return Scan(self._labels(values, what, raster.tags), (1.0,) * (values.ndim - 1))

    def _labels(self, mask: Any, what: str, tags: Any = None, step: float = 0) -> np.ndarray:
        # `task.missing` is for images. And programs tag 0 as no data where it is the background.
        values = ValueRules(None, [0], self.rules.mask_and_scale).numbers(mask, what, tags)
        return whole_labels(values, self.ignore, step, what)


def suitable_bands(items: Sequence[Item]) -> Bands:
    """Volumes and files of one channel each are never pictures."""
    uses = []
    for item in items[:: len(items) // SURVEYED + 1]:
        if isinstance(item, InMemory):
            image = as_array(item.image)
            if np.ndim(item.mask) != 2 or image.shape[2:] not in ((), (1,), (3,)):
                return "all"
            uses.append(Raster.of(np.atleast_3d(image)).band_use())
        elif len(item.images) > 1 or is_nifti(item.images[0]):
            return "all"
        else:
            uses.append(_raster(item.images[0], 2).band_use())
    return choose_bands(uses)


def mask_name(case: Case) -> str:
    """The input's name, but as a PNG where its own format would change the labels."""
    suffix = suffix_of(case.images[0])
    return case.name + (".png" if suffix.lower() in (*LOSSY, ".pbm") else suffix)


def write_mask(labels: np.ndarray, like: Path, target: Path, palette: list[int] | None) -> None:
    if is_nifti(like):
        return write_volume(labels, like, target)
    kind = Image.registered_extensions()[target.suffix.lower()]
    if labels.dtype != np.uint8 and kind not in ("PNG", "TIFF"):
        raise UsageError(f"{target} cannot hold labels outside 0 to 255. Give the images as PNG or TIFF.")
    with replacing(target) as partial:
        if kind == "TIFF":
            return write_tiff(partial, labels, palette, like)
        image = Image.fromarray(labels)
        if palette and labels.dtype == np.uint8 and kind in ("PNG", "BMP", "GIF"):
            image.putpalette(palette)
        return image.save(partial, kind, lossless=True, optimize=False)


def palette_of(item: Item) -> list[int] | None:
    """Its mask's, as Pillow lists one."""
    if isinstance(item, InMemory) or not item.mask or is_nifti(item.mask):
        return None
    raster = _raster(item.mask, None)
    return None if raster.palette is None or raster.is_grey else raster.palette[:256, :3].ravel().tolist()


def _raster(file: Path, rank: int | None, first_page: bool = False) -> Raster:
    with decoding(file):
        raster = read_raster(file, rank, first_page=first_page)
    if raster.is_animated:
        raise UsageError(f"{file} is an animation. Save a volume as TIFF or NIfTI, or each frame alone.")
    return raster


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
