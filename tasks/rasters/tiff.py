"""TIFF files, through tifffile: any bands, depth, layout and compression."""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np

from .raster import Raster

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MOST_VALUES = 2**31
ORIENTATION, GDAL_NODATA = 274, 42113
GEOREFERENCE = (33550, 33922, 34264, 34735, 34736, 34737)
ALPHAS = {1: "premultiplied", 2: "straight"}


def read_tiff(data: bytes, rank: int | None, first_page: bool) -> Raster | None:
    """At full resolution. None for a colour space such as CMYK, which Pillow converts."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        images, masks = ([part for part in file.series if part.keyframe.is_mask == own] for own in (0, 1))
        if not images:
            raise ValueError("it holds no image")
        main = max(images, key=lambda part: part.keyframe.imagelength * part.keyframe.imagewidth)
        page: Any = main.keyframe
        space = page.photometric.name
        is_rgb = space == "RGB" or (space == "YCBCR" and page.compression.name == "JPEG")
        if not is_rgb and space not in ("MINISBLACK", "MINISWHITE", "PALETTE"):
            return None
        parts = [page] if first_page else [part for part in images if _same_size(part.keyframe, page)]
        if sum(math.prod(part.shape) for part in parts) > MOST_VALUES:
            raise ValueError(f"it is past the limit of {MOST_VALUES:,} values; cut it into tiles")
        if len({part.shape for part in parts}) > 1:
            raise ValueError("its pages differ in their bands")
        values, axes = parts[0].asarray(), parts[0].axes
        if len(parts) > 1:
            values, axes = np.stack([values, *(part.asarray() for part in parts[1:])]), "I" + axes
        values = _bands_last(values, axes, rank)
        if masks and masks[0].shape == values.shape[:-1]:  # as GDAL marks cells without data
            values = np.ma.array(
                values, mask=np.broadcast_to(masks[0].asarray()[..., None] == 0, values.shape)
            )
        colours = 3 if is_rgb and values.shape[-1] >= 3 else 1
        alpha: Any = (
            ALPHAS.get(page.extrasamples[0]) if page.extrasamples and values.shape[-1] > colours else None
        )
        nodata = page.tags.valueof(GDAL_NODATA)
        tags = {"nodata": nodata.replace(",", ".")} if nodata else {}
        return Raster(upright(values, page.tags.valueof(ORIENTATION)), colours, alpha, _palette(page), tags)


def write_tiff(target: Path, labels: np.ndarray, palette: list[int] | None, like: Path) -> None:
    """A mask, on the same place of the map as the image `like`."""
    import tifffile

    with tifffile.TiffFile(like) as file:
        found = (tag for tag in file.pages.first.tags if tag.code in GEOREFERENCE)
        tags = [(tag.code, tag.dtype, tag.count, tag.value, True) for tag in found]
    colours = None
    if palette and labels.dtype == np.uint8:
        colours = 257 * np.array(palette + [0] * (768 - len(palette)), np.uint16).reshape(256, 3).T
    kind = "minisblack" if colours is None else "palette"
    tifffile.imwrite(target, labels, photometric=kind, colormap=colours, extratags=tags)


def upright(values: np.ndarray, orientation: int | None) -> np.ndarray:
    """`(..., rows, columns, bands)` turned as an EXIF orientation asks."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(-3, -2)
    rows, columns = (-1 if orientation in mirrored else 1 for mirrored in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return values[..., ::rows, ::columns, :]


def _same_size(page: Any, main: Any) -> bool:
    """Smaller pages are overviews or thumbnails."""
    return (page.imagelength, page.imagewidth) == (main.imagelength, main.imagewidth)


def _bands_last(values: np.ndarray, axes: str, rank: int | None) -> np.ndarray:
    """`(*shape, bands)`. `axes` are tifffile's letters: S for samples, C for channels, Q for unknown."""
    single = tuple(dim for dim, axis in enumerate(axes) if values.shape[dim] == 1 and axis not in "YX")
    values, axes = values.squeeze(single), "".join(axis for dim, axis in enumerate(axes) if dim not in single)
    bands = [dim for dim, axis in enumerate(axes) if axis in "SC"]
    if rank is None:
        rank = min(values.ndim - len(bands), 3)
    if values.ndim <= rank:
        bands = []
    elif values.ndim == rank + 1 and not bands and axes[0] == "Q":  # an array that was written as it was
        first, second, *_, last = values.shape
        are_last = last < min(values.shape[:-1]) or (rank == 2 and first == second != last)
        bands = [rank if are_last else 0]
    else:
        others = [dim for dim in range(values.ndim) if dim not in bands]
        bands = sorted(others[: max(len(others) - rank, 0)] + bands)
    values = np.moveaxis(values, bands, range(-len(bands), 0))
    return values.reshape(*values.shape[: values.ndim - len(bands)], -1)


def _palette(page: Any) -> np.ndarray | None:
    """Grey of under 8 bits, and grey in which 0 is white, are palettes too."""
    if page.photometric.name == "PALETTE":
        return (page.colormap.T // (256 if page.colormap.max() > 255 else 1)).astype(np.uint8)
    is_inverted, bits = page.photometric.name == "MINISWHITE", page.bitspersample
    if page.samplesperpixel > 1 or page.dtype.kind not in "bu" or bits > 8 or (bits == 8 and not is_inverted):
        return None
    return np.linspace(0, 255, 2**bits).round().astype(np.uint8)[:: -1 if is_inverted else 1, None]
