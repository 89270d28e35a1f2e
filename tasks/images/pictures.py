"""A set of labelled images, wherever they are kept, and opening one of them."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from tdtrain.errors import UsageError

from ..rasters import Bands, Raster, decoding, read_raster
from ..values import as_array, require_real

if TYPE_CHECKING:
    from datasets import Dataset

IN_MEMORY = "the given images"
JPEG_START = b"\xff\xd8\xff"
Content = bytes | Image.Image | Raster
"""An image file's bytes, an opened image, or an array's values."""


class Picture(NamedTuple):
    name: str
    where: str
    stored: Content | Path | None

    def loaded(self) -> "Picture":
        """With its file's bytes in place of its path."""
        with decoding(self.where):
            if self.stored is None:
                raise OSError("it is empty")
            return self._replace(stored=self.stored.read_bytes()) if isinstance(self.stored, Path) else self

    def jpeg(self) -> Image.Image | None:
        """Not yet decoded, if it is one. It has no tags, bands or bits that Pillow would lose."""
        if not isinstance(self.stored, bytes) or not self.stored.startswith(JPEG_START):
            return None
        return Image.open(io.BytesIO(self.stored), formats=["JPEG"])

    def raster(self, bands: Bands) -> Raster:
        content: Any = self.loaded().stored
        with decoding(self.where):
            return (
                content
                if isinstance(content, Raster)
                else read_raster(content, first_page=bands == "visible")
            )


@dataclass(frozen=True)
class Pictures:
    source: str
    images: "list[Content | Path] | Dataset"
    """A Dataset has one column, `image`, not yet decoded."""
    labels: list[Any]
    """As the user wrote them; None for an image that has none."""
    rows: Sequence[int] | None = None
    """Those of `images` that `labels` are for, if not all."""

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, places: Sequence[int]) -> "Pictures":
        rows = places if self.rows is None else [self.rows[place] for place in places]
        return Pictures(self.source, self.images, [self.labels[place] for place in places], rows)

    def at(self, places: Sequence[int]) -> list[Picture]:
        rows = list(places) if self.rows is None else [self.rows[place] for place in places]
        if isinstance(self.images, list):
            return [self._listed(row, self.images[row]) for row in rows]
        return [self._tabled(row, cell) for row, cell in zip(rows, self.images[rows]["image"], strict=True)]

    def _listed(self, row: int, stored: Content | Path) -> Picture:
        file = str(stored if isinstance(stored, Path) else getattr(stored, "filename", ""))
        return Picture(file or str(row), file or f"image {row} of {self.source}", stored)

    def _tabled(self, row: int, cell: dict[str, Any] | None) -> Picture:
        file, data = (cell["path"], cell["bytes"]) if cell else (None, None)
        where = f"row {row} of {self.source}" + (f" ({file})" if file else "")
        return Picture(file or str(row), where, data or (Path(file) if file else None))


def pictures_in_memory(data: Any, width: int, channels: int, wide: bool) -> Pictures:
    """From PIL images, paths, or arrays, for a run of this `width`, which may be on `wide` values."""
    if isinstance(data, np.ndarray | Tensor):
        one_colour_image = data.ndim == 3 and width != data.shape[-1] in (1, 3, 4, channels)
        if data.ndim < 3 or one_colour_image:
            raise UsageError(f"Images are (N, height, width[, channels]), not {tuple(data.shape)}.")
    elif isinstance(data, Image.Image):
        data = [data]
    elif not isinstance(data, list | tuple):
        raise UsageError(f"Images predicts from a path, a list or an array, not a {type(data).__name__}.")
    if not len(data):
        raise UsageError("There are no images to predict from.")
    return Pictures(IN_MEMORY, [_stored(image, wide) for image in data], [None] * len(data))


def _stored(image: Any, wide: bool) -> Content | Path:
    if isinstance(image, str | Path):
        return Path(image).expanduser()
    if isinstance(image, Image.Image):
        return image
    values = as_array(image)
    require_real(values.dtype, "An image")
    values = values[..., None] if values.ndim == 2 else values
    if values.ndim != 3 or not values.size:
        raise UsageError(f"An image is (height, width[, channels]), not {values.shape}.")
    if values.dtype == bool:
        values = values * np.uint8(255)
    elif (
        not wide
        and values.dtype.kind != "f"
        and values.dtype != np.uint16
        and 0 <= values.min() <= values.max() <= 255
    ):
        values = values.astype(np.uint8)
    return Raster.of(values, getattr(image, "attrs", None))
