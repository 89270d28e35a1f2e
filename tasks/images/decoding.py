"""Decoding images to one size and one set of channels, one at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from tdtrain.errors import UsageError

from ..rasters import Bands, Raster, decoding
from ..rasters.raster import LUMA
from ..values import ValueRules
from .pictures import Picture

FULL_RANGE = (0, 65535)


class Decoder(NamedTuple):
    shape: tuple[int, ...]
    channels: int
    resample: int
    bands: Bands
    rules: ValueRules
    value_range: Sequence[Any] | None
    """The wide values that become 0 and 1, for all channels or each. Without it, files are read in 8 bits."""
    floats_in_range: bool
    """Whether floats have the units of `value_range`. Otherwise they run from 0 to 1."""

    @property
    def _size(self) -> tuple[int, int]:
        return self.shape[1], self.shape[0]

    def pixels(self, pictures: list[Picture], dtype: type) -> np.ndarray:
        """`(pictures, height, width, channels)` on a scale of 0 to 255."""
        pixels: np.ndarray = np.empty((len(pictures), *self.shape, self.channels), dtype)
        for place, picture in enumerate(pictures):
            levels = self._decoded(picture.loaded())
            is_rounded = dtype == np.uint8 != levels.dtype
            pixels[place] = levels.round().clip(0, 255) if is_rounded else levels
        return pixels

    def _decoded(self, picture: Picture) -> np.ndarray:
        with decoding(picture.where):
            if self.bands != "all" and not self.rules.missing and (jpeg := picture.jpeg()):
                return self._resized_colour(ImageOps.exif_transpose(jpeg))  # with no copy at full size
        return self._resized(self._levels(picture))

    def _levels(self, picture: Picture) -> np.ndarray:
        """Bytes, or float32 on their scale."""
        raster, where = picture.raster(self.bands), picture.where
        if not self.value_range and not isinstance(picture.stored, Raster):
            raster = _in_8_bits(raster)
        values, opacity = raster.channels(self.bands, self.rules, where)
        if self.bands == "all" and values.shape[-1] != self.channels:
            raise UsageError(
                f"{where} has {values.shape[-1]} band(s), and the run has {self.channels} channel(s). Every "
                "image needs the same bands. To take only grey or colour, train with task.bands=visible."
            )
        if values.dtype == np.uint8:
            return values
        values = _gaps_filled(values)
        if raster.is_wide:
            black, white = np.array(self._range_for(raster, values, where), np.float64)
            values = (values - black) * (255 / (white - black))
        return np.nan_to_num(values if opacity is None else 255 + (values - 255) * opacity).astype(np.float32)

    def _range_for(self, raster: Raster, values: np.ndarray, where: str) -> Sequence[Any]:
        if raster.values.dtype.kind != "f" or self.floats_in_range:
            return self.value_range or FULL_RANGE
        if values.min() < -0.01 or values.max() > 1.01:
            raise UsageError(
                f"The run was trained on whole numbers, so floats must lie in [0, 1]. Those of {where} span "
                f"{values.min():g} to {values.max():g}. Rescale them."
            )
        return 0, 1

    def _resized(self, levels: np.ndarray) -> np.ndarray:
        """Colour becomes grey here. Grey becomes colour by broadcasting."""
        if levels.dtype == np.uint8 and levels.shape[-1] == 3:
            return self._resized_colour(Image.fromarray(levels))
        planes = np.moveaxis(levels @ LUMA if levels.shape[-1] > self.channels else levels, -1, 0)
        return np.stack(
            [np.asarray(Image.fromarray(plane).resize(self._size, self.resample)) for plane in planes], -1
        )

    def _resized_colour(self, image: Image.Image) -> np.ndarray:
        mode = "L" if self.channels == 1 else "RGB"
        image = image if image.mode == mode else image.convert(mode)
        return np.atleast_3d(np.asarray(image.resize(self._size, self.resample)))


def _in_8_bits(raster: Raster) -> Raster:
    if raster.n_bands > 1 or not raster.is_wide or raster.values.dtype.kind == "f":
        return raster.in_8_bits()
    return raster._replace(values=(raster.values.clip(*FULL_RANGE) / 257).round().astype(np.uint8))


def _gaps_filled(values: np.ndarray) -> np.ndarray:
    """A missing pixel gets the mean of its band, so that it shows nothing."""
    if (known := np.isfinite(values)).all():
        return values
    with np.errstate(invalid="ignore"):
        return np.where(known, values, values.sum((0, 1), np.float64, where=known) / known.sum((0, 1)))
