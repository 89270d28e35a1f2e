"""An image's values as they are stored, and the channels that a model gets of them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from tdtrain.errors import UsageError

from ..values import ValueRules

Bands = Literal["all", "colour", "visible"]
"""`all` makes a channel of every band and page. `colour` takes grey or RGB on white, and refuses further
bands. `visible` leaves those out."""

LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # as Pillow turns colour to grey


class BandUse(NamedTuple):
    """What one image shows of how its bands are meant."""

    extra: bool
    """It has a band that is neither colour nor alpha."""
    alpha: bool
    alpha_is_data: bool
    measured: bool
    """It has several bands of more than 8 bits, as instruments give."""


class Raster(NamedTuple):
    values: np.ndarray
    """`(*shape, bands)`, upright, and masked where the file has a mask."""
    colours: int = 1
    """So many of the first bands are grey or RGB."""
    alpha: Literal["straight", "premultiplied"] | None = None
    """What the band after those is tagged as."""
    palette: np.ndarray | None = None
    """The 8-bit grey, RGB or RGBA for which each value of the first band stands."""
    tags: Mapping[str, Any] = {}
    """As `ValueRules.numbers` takes them."""
    is_animated: bool = False

    @classmethod
    def of(cls, values: np.ndarray, tags: Mapping[str, Any] | None = None) -> "Raster":
        """An array has no tags for its bands, so three are RGB, and four RGBA."""
        bands = values.shape[-1]
        return cls(values, 3 if bands in (3, 4) else 1, "straight" if bands == 4 else None, tags=tags or {})

    @property
    def n_bands(self) -> int:
        """With a palette looked up."""
        return self.values.shape[-1] + (0 if self.palette is None else self.palette.shape[-1] - 1)

    @property
    def is_wide(self) -> bool:
        """Whether it has more than 8 bits."""
        return self.palette is None and self.values.dtype != np.uint8

    @property
    def is_grey(self) -> bool:
        return self.colours == 1 and (self.palette is None or self.palette.shape[-1] == 1)

    def band_use(self) -> BandUse:
        """Transparency leaves most of what shows opaque. An alpha band that does not is a measurement."""
        bands, is_data = self.values.shape[-1], False
        if self.alpha:
            opacity = self._opacity()
            is_data = bool((opacity == 1).sum() <= (opacity != 0).sum() / 2)
        extra = bands > self.colours + bool(self.alpha)
        return BandUse(extra, bool(self.alpha), is_data, self.is_wide and bands > 1)

    def channels(self, bands: Bands, rules: ValueRules, what: object) -> tuple[np.ndarray, np.ndarray | None]:
        """With NaN where missing. Wide values have no fixed white, so their opacity comes beside them."""
        count = self.values.shape[-1]
        if bands == "colour" and count > self.colours + bool(self.alpha):
            raise UsageError(
                f"{what} has {count} bands or pages, and the other images are grey or RGB. Give all the same "
                "bands, or set task.bands=visible to leave the further ones out."
            )
        numbers = rules.numbers(self.values, what, self.tags)[..., : None if bands == "all" else self.colours]
        if self.is_wide:
            return numbers, self._opacity() if self.alpha and bands != "all" else None
        shown = self._looked_up() if bands == "all" else self._on_white()
        if numbers.dtype.kind != "f":
            return shown, None
        missing = np.isnan(numbers if self.palette is None else numbers[..., :1])
        return np.where(missing, np.float32("nan"), shown), None

    def labels(self, what: str, as_shown: bool) -> np.ndarray:
        """`(*shape, 1)`: a mask's grey values or palette indices. Inverted grey is turned only `as_shown`."""
        colour = self.values[..., : -1 if self.alpha else None]
        if (colour[..., 1:] != colour[..., :1]).any():
            cause = "is in colour" if self.colours == 3 else f"has {colour.shape[-1]} bands"
            raise UsageError(f"{what} {cause}. Save it as one band of labels, or with a palette.")
        if self.alpha and self.palette is None and self._opacity().min() < 1:
            raise UsageError(f"{what} is partly transparent. Save it as grey labels, or with a palette.")
        return (self._looked_up().astype(colour.dtype) if as_shown and self.is_grey else colour)[..., :1]

    def in_8_bits(self) -> "Raster":
        """The high bytes of 16-bit values."""
        is_16_bit = self.values.dtype.kind == "u" and self.values.itemsize == 2 and self.palette is None
        return self._replace(values=(self.values >> 8).astype(np.uint8)) if is_16_bit else self

    def _opacity(self) -> np.ndarray:
        alpha = np.ma.getdata(self.values)[..., self.colours, None]
        return alpha / np.float32(1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max)

    def _looked_up(self) -> np.ndarray:
        values = np.ma.getdata(self.values)
        if self.palette is None:
            return values
        colours = self.palette.take(values[..., 0], 0, mode="clip")
        return np.concatenate([colours, values[..., 1:]], -1) if values.shape[-1] > 1 else colours

    def _on_white(self) -> np.ndarray:
        colours, values = 1 if self.is_grey else 3, self._looked_up()
        if not self.alpha and (self.palette is None or self.palette.shape[-1] < 4):
            return values[..., :colours]
        rgba = np.ascontiguousarray(values[..., [0, 0, 0, 1] if colours == 1 else [0, 1, 2, 3]])
        size = rgba.shape[-2], rgba[..., 0, 0].size
        image = Image.frombytes("RGBa" if self.alpha == "premultiplied" else "RGBA", size, rgba)
        shown = Image.alpha_composite(Image.new("RGBA", size, "white"), image.convert("RGBA"))
        return np.asarray(shown).reshape(rgba.shape)[..., :colours]


def choose_bands(uses: Sequence[BandUse] | np.ndarray) -> Bands:
    """`all` unless the training images are pictures, in which only grey or colour matters."""
    extra, alpha, alpha_is_data, measured = np.reshape(uses, (-1, 4)).sum(0) / max(len(uses), 1)
    return "all" if extra or measured > 0.5 or (alpha_is_data and alpha > 0.5) else "colour"


def later_bands(trained: Bands, given: Bands | None) -> Bands:
    """For a finished run. One on grey or colour may be told to leave out further bands."""
    if given not in (None, trained) and "all" in (given, trained):
        raise UsageError(f"task.bands={given} cannot change after training. The run has {trained}.")
    return given or trained
