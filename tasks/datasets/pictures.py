"""A sample's picture as numbers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..rasters import decoding, read_raster
from ..values import ValueRules, as_floats

MODES = {2: "LA", 3: "RGB", 4: "RGBA"}


def is_picture(value: Any) -> bool:
    """PIL's, or a file as Hugging Face keeps it."""
    return isinstance(value, Image.Image) or (isinstance(value, dict) and value.keys() == {"bytes", "path"})


def picture_values(
    picture: Any, rules: ValueRules, where: str, shape: Sequence[int], is_input: bool
) -> np.ndarray:
    """An input is `(height, width, channels)`: 8 bits in [0, 1], and wider values as they are.

    Grey becomes colour if `shape` asks for it. A target keeps its numbers, which are a palette's indices.
    Without `mask_and_scale`, a PIL image is left as NumPy reads it.
    """
    if not rules.mask_and_scale and isinstance(picture, Image.Image):
        return np.asarray(picture)
    with decoding(f"a picture in {where[0].lower()}{where[1:]}"):
        raster = read_raster(
            picture["bytes"] or Path(picture["path"]) if isinstance(picture, dict) else picture
        )
    if not is_input:
        values = rules.numbers(raster.values, where, raster.tags)
        return values[..., 0] if values.shape[-1] == 1 else values
    values = raster.channels("all", rules, where)[0]
    is_convertible = values.dtype == np.uint8 and not raster.band_use().extra
    if is_convertible and shape and values.shape[-1] != shape[-1] in MODES:
        image = Image.fromarray(values[..., 0] if values.shape[-1] == 1 else values)
        values = np.asarray(image.convert(MODES[shape[-1]]))
    return as_floats(values) if raster.is_wide else as_floats(values) / 255
