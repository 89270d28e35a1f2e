"""Decoding an image with the library that keeps all of it: tifffile, imagecodecs or Pillow."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

import numpy as np
from PIL import ExifTags, Image

from tdtrain.errors import UsageError

from .raster import Raster
from .tiff import TIFF_STARTS, read_tiff, upright

BLACK_AND_WHITE = np.array([[0], [255]], np.uint8)
REREADING = Lock()  # several threads may be given the same image
JPEG_2000_SIZES = b"\xff\x4f\xff\x51"  # the bits of the first band, less 1, stand 42 bytes on


def read_raster(
    source: Path | bytes | Image.Image, rank: int | None = 2, *, first_page: bool = False
) -> Raster:
    """A TIFF's pages are bands at `rank` 2 and slices at 3. Without a rank, only samples are bands."""
    if isinstance(source, Image.Image):
        file = getattr(source, "fp", None)
        if not (file and getattr(source, "tile", None)) or source.tell() or source.format == "JPEG":
            return _from_pillow(source)
        with REREADING:  # Pillow has not decoded it yet, so nothing is lost
            file.seek(0)
            data = file.read()
    else:
        data = source.read_bytes() if isinstance(source, Path) else source
    if data.startswith(TIFF_STARTS) and (raster := read_tiff(data, rank, first_page)):
        return raster
    image = Image.open(io.BytesIO(data))
    if (values := _wide_colour(image, data)) is None:
        return _from_pillow(image)
    values, bands = upright(values, image.getexif().get(ExifTags.Base.Orientation)), values.shape[-1]
    return Raster(values, 3 if bands > 2 else 1, "straight" if bands in (2, 4) else None)


@contextmanager
def decoding(what: object) -> Iterator[None]:
    """Whatever goes wrong inside is put down to this image."""
    try:
        yield
    except (MemoryError, UsageError):
        raise
    except Exception as error:  # the decoders raise dozens of kinds
        reason = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else str(error)
        raise UsageError(
            f"Cannot read {what}: {reason.partition(chr(10))[0].rstrip('.')}. Mend or remove it."
        ) from None


def _wide_colour(image: Image.Image, data: bytes) -> np.ndarray | None:
    """Several bands of more than 8 bits, of which Pillow would keep 8. They are scaled to 16."""
    if len(image.getbands()) == 1:
        return None
    if image.format == "PNG" and data[24] == 16:
        from imagecodecs import png_decode

        return png_decode(data)
    if image.format == "JPEG2000" and 8 < (bits := data[data.index(JPEG_2000_SIZES) + 42] + 1) <= 16:
        from imagecodecs import jpeg2k_decode

        return jpeg2k_decode(data) << (16 - bits)
    if image.format == "PPM" and (tile := image.tile[0]).codec_name == "ppm" and tile.args[-1] > 255:  # type: ignore[attr-defined]
        values = np.frombuffer(data, ">u2", 3 * image.width * image.height, tile.offset)
        return (values * (65535 / tile.args[-1])).round().astype(np.uint16).reshape(image.height, -1, 3)
    return None


def _from_pillow(image: Image.Image) -> Raster:
    # A camera's JPEG may carry a preview as a second frame.
    is_animated = image.format != "MPO" and getattr(image, "is_animated", False)
    image.load()
    orientation, palette = image.getexif().get(ExifTags.Base.Orientation), None
    if image.mode in ("P", "PA"):
        palette = _palette(image)
    elif image.mode == "1":
        palette = BLACK_AND_WHITE
    elif image.mode in ("L", "RGB") and image.has_transparency_data:  # one colour is transparent
        image = image.convert(image.mode + "A")
    elif image.mode not in ("L", "LA", "RGB", "RGBA") and not image.mode.startswith(("I", "F")):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    values = np.atleast_3d(np.asarray(image) != 0 if image.mode == "1" else np.asarray(image))
    colours, alpha = 3 if image.mode.startswith("RGB") else 1, image.mode.endswith("A")
    return Raster(
        upright(values, orientation), colours, "straight" if alpha else None, palette, {}, is_animated
    )


def _palette(image: Image.Image) -> np.ndarray:
    """Pillow keeps an index's transparency in several ways, so it is asked to convert every index."""
    indices = Image.frombytes("P", (256, 1), bytes(range(256)))
    indices.putpalette(image.getpalette("RGBA") or [], "RGBA")
    indices.info = image.info
    is_transparent = image.mode == "P" and image.has_transparency_data
    return np.asarray(indices.convert("RGBA"))[0, :, : 4 if is_transparent else 3]
