"""Decoding images to one size and colour mode, one at a time."""

import io
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from .pictures import Content, Picture, opened

FULL_RANGE = (0, 65535)
LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # as Pillow turns colour to grey
WIDE_COLOUR = re.compile(r"((?:RGB[AX]?|LA);16)([BLN])")
OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class Decoder(NamedTuple):
    shape: tuple[int, ...]
    channels: int
    resample: int
    value_range: Sequence[float] | None
    """The 16-bit values that become 0 and 1. Without it, 16 bits are rounded to 8."""

    def pixels(self, pictures: list[Picture], dtype: type) -> np.ndarray:
        """`(pictures, height, width, channels)` on a scale of 0 to 255."""
        pixels: np.ndarray = np.empty((len(pictures), *self.shape, self.channels), dtype)
        for place, picture in enumerate(pictures):
            with picture.content() as content:
                pixels[place] = self._decoded(content).reshape(*self.shape, self.channels)
        return pixels

    def _decoded(self, content: Content) -> np.ndarray:
        size = self.shape[1], self.shape[0]
        if not isinstance(content, np.ndarray):
            image = opened(content)
            if not (self.value_range and is_wide(image)):
                plain = eight_bit(ImageOps.exif_transpose(image)).convert(
                    "L" if self.channels == 1 else "RGB"
                )
                return np.asarray(plain.resize(size, self.resample))
        values = wide_values(content)
        unit = (0, 1) if values.dtype.kind == "f" else FULL_RANGE
        black, white = self.value_range if self.value_range and unit is FULL_RANGE else unit
        levels = (values[..., :3].astype(np.float32) - black) * np.float32(255 / (white - black))
        if values.shape[-1] == 4:
            levels = 255 + (levels - 255) * (values[..., 3:] / np.float32(unit[1]))
        if levels.shape[-1] > self.channels:
            levels = levels @ LUMA
        planes = (Image.fromarray(plane.astype(np.float32)) for plane in np.moveaxis(levels, -1, 0))
        resized = np.stack([np.asarray(plane.resize(size, self.resample)) for plane in planes], -1)
        return np.broadcast_to(resized, (*self.shape, self.channels))


def eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit values, and shows the colour under a transparent pixel."""
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image).clip(*FULL_RANGE) / 257).round().astype(np.uint8))
    if image.mode == "F":
        raise OSError("it holds floats, which have no fixed range; use task=arrays")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def is_wide(image: Image.Image) -> bool:
    """Whether an image that is not yet loaded has more than 8 bits in a channel."""
    tiles = getattr(image, "tile", ())
    return image.mode.startswith("I") or bool(tiles and WIDE_COLOUR.search(str(tiles[0].args)))


def wide_values(content: Content) -> np.ndarray:
    """`(height, width, channels)` as stored, and upright."""
    if isinstance(content, np.ndarray):
        return content
    image = opened(content)
    if image.mode.startswith("I"):
        return np.asarray(ImageOps.exif_transpose(image))[..., None]
    high = np.asarray(ImageOps.exif_transpose(image)).astype(np.uint16) << 8
    if not isinstance(content, bytes):
        return high
    # Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it keeps the low one.
    again = Image.open(io.BytesIO(content))
    if again.tile[0].args == "LA;16B":  # grey with alpha has no other order, but its four bytes fit RGBA
        again.tile = [tile._replace(args="RGBA") for tile in again.tile]
        return np.asarray(ImageOps.exif_transpose(again)).view(">u2")[..., [0, 0, 0, 1]]
    again.tile = [tile._replace(args=_other_byte_order(tile.args)) for tile in again.tile]
    return high | np.asarray(ImageOps.exif_transpose(again))


def _other_byte_order(args: Any) -> Any:
    if not isinstance(args, str):
        return (_other_byte_order(args[0]), *args[1:])
    return WIDE_COLOUR.sub(lambda match: match[1] + OTHER_BYTE_ORDER[match[2]], args)
