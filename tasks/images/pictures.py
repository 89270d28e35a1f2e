"""A set of labelled images, wherever they are kept, and opening one of them."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from tdtrain.errors import UsageError

if TYPE_CHECKING:
    from datasets import Dataset

IN_MEMORY = "the given images"
Content = bytes | Image.Image | np.ndarray
"""An image file's bytes, an opened image, or `(height, width, 1 or 3)` values of more than 8 bits."""


class Picture(NamedTuple):
    name: str
    where: str
    stored: Content | Path | None

    @contextmanager
    def content(self) -> Iterator[Content]:
        """Whatever goes wrong in decoding it is put down to this image."""
        try:
            if self.stored is None:
                raise OSError("it is empty")
            yield self.stored.read_bytes() if isinstance(self.stored, Path) else self.stored
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise a dozen kinds
            reason = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
            raise UsageError(
                f"Cannot read {self.where}: {str(reason).rstrip('.')}. Mend or remove it."
            ) from None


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
        where = f"row {row} of {self.source}" + f" ({file})" * bool(file)
        return Picture(file or str(row), where, data or (Path(file) if file else None))


def opened(content: bytes | Image.Image) -> Image.Image:
    return Image.open(io.BytesIO(content)) if isinstance(content, bytes) else content


def pictures_in_memory(data: Any, width: int, wide: bool) -> Pictures:
    """From PIL images, paths, or arrays for a run of this `width`, which may be on `wide` values."""
    if isinstance(data, np.ndarray | Tensor):
        one_colour_image = data.ndim == 3 and data.shape[-1] in (1, 3, 4) and data.shape[-1] != width
        if data.ndim < 3 or one_colour_image:
            raise UsageError(f"Images are (N, height, width[, channels]), not {tuple(data.shape)}.")
    elif isinstance(data, Image.Image):
        data = [data]
    elif not isinstance(data, list | tuple):
        raise UsageError(f"Images predicts from a path, a list or an array, not a {type(data).__name__}.")
    if not len(data):
        raise UsageError("There are no images to predict from.")
    return Pictures(IN_MEMORY, [_stored(each, wide) for each in data], [None] * len(data))


def _stored(image: Any, wide: bool) -> Content | Path:
    if isinstance(image, str | Path):
        return Path(image).expanduser()
    if isinstance(image, Image.Image):  # of 16-bit colour, only the file has all the bits
        file = getattr(image, "filename", "")
        unread = wide and file and getattr(image, "tile", None) and not image.tell()
        return Path(file) if unread else image
    values = image.numpy(force=True) if isinstance(image, Tensor) else np.asarray(image)
    values = values[..., None] if values.ndim == 2 else values
    if (
        values.ndim != 3
        or values.shape[-1] not in (1, 3, 4)
        or values.dtype.kind not in "iuf"
        or not values.size
    ):
        raise UsageError(
            f"An image is (height, width[, channels]) numbers, not {values.shape} of {values.dtype}."
        )
    low, high = values.min(), values.max()
    if values.dtype.kind == "f":
        if not -0.01 <= low <= high <= 1.01:
            raise UsageError(f"Float pixels lie in [0, 1], and these span {low:g} to {high:g}. Rescale them.")
    elif values.dtype == np.uint8 or (not wide and values.dtype != np.uint16 and 0 <= low <= high <= 255):
        return Image.fromarray((values[..., 0] if values.shape[-1] == 1 else values).astype(np.uint8))
    return values
