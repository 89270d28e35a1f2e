"""The kinds of values that users bring, and what each becomes. Every reader of samples goes through here.

| Kind | Becomes |
|---|---|
| a tensor, sparse or on any device; an xarray; either byte order | an array |
| bfloat16 and narrower floats | float32 |
| whole numbers of any width | floats that hold them exactly |
| float64 | float32, unless that would blur it, as it does a large offset |
| values packed by `scale_factor` and `add_offset` | unpacked |
| masked cells; a tagged code, such as `_FillValue`; a code in `task.missing` | NaN |
| a code that nothing names | refused, with the key that names it |
| complex numbers, text, dates, objects | refused |

`rasters` does the same for what only image files have: bands, pages, alpha and palettes.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import FiniteFloat
from torch import Tensor

from tdtrain.errors import UsageError

from .missing_codes import CodeSearch, is_code, unnamed_codes

Missing = Sequence[FiniteFloat] | None
NotMissing = Sequence[FiniteFloat | Literal["spikes"]]

CODE_TAGS, SCALE_TAGS = ("_FillValue", "missing_value", "nodata"), ("scale_factor", "add_offset")
MOST_CHANNELS = 256  # more are searched for codes as one
BLURRED = 100  # of a spread that is this many times smaller than the values, float32 keeps five digits
HINTS = {
    "c": "Give the real and imaginary parts as channels, as np.stack([z.real, z.imag], -1) does.",
    "V": "NumPy saves bfloat16 and records in that way. Convert it to float32 first.",
}


class ValueRules(NamedTuple):
    """A task's keys that say which values are missing."""

    missing: Sequence[float | str] | None = None
    """The codes that the user names. An empty list says that there are none, and None does not say."""
    not_missing: Sequence[float | str] = ()
    mask_and_scale: bool = True
    """Whether to obey an array's own mask and a file's own tags."""

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> "ValueRules":
        return cls(**{key: options[key] for key in cls._fields if key in options})

    @property
    def searches(self) -> bool:
        """Whether codes that nothing names are looked for."""
        return self.missing is None or len(self.missing) > 0

    def numbers(self, values: Any, what: object, tags: Mapping[str, Any] | None = None) -> np.ndarray:
        """Real numbers. They keep their type, and are not copied, unless some are missing or packed."""
        tags = getattr(values, "attrs", {}) if tags is None else tags
        array = as_array(values)
        require_real(array.dtype, what)
        if not (self.missing or tags or np.ma.isMaskedArray(array)):
            return array
        stored, tags = np.ma.getdata(array), tags if self.mask_and_scale else {}
        tagged = [code for tag in CODE_TAGS for code in _numbers_in(tags.get(tag, ()))]
        codes = [*(self.missing or ()), *(code for code in tagged if code not in self.not_missing)]
        missing = is_code(stored, codes) if codes else np.False_
        if self.mask_and_scale:
            missing = missing | np.ma.getmask(array)
        scale, offset = np.ravel(tags.get("scale_factor", 1)), np.ravel(tags.get("add_offset", 0))
        if (scale != 1).any() or offset.any():
            stored = stored.astype(np.float64) * scale + offset
            missing = missing | is_code(stored, self.missing or ())
        return np.where(missing, np.nan, as_floats(stored)) if missing.any() else stored

    def refuse_codes(
        self, chunks: Iterable[np.ndarray], stored: np.dtype, what: object, *, is_image: bool = False
    ) -> None:
        """Refuse a number that lies in its channel as a code does. Channels are last, and named codes NaN."""
        if not self.searches or stored in (np.uint8, bool):  # every value of a byte is in use
            return
        searches: dict[int, CodeSearch] = {}
        for chunk in chunks:
            channels = np.moveaxis(chunk, -1, 0) if chunk.shape[-1] <= MOST_CHANNELS else [chunk]
            for channel, values in enumerate(channels):
                search = searches.setdefault(channel, CodeSearch(self.not_missing, is_image=is_image))
                search.add(values.astype(stored) if stored == np.float16 else values)
        if suspects := sorted({code for search in searches.values() for code in search.suspects()}):
            raise unnamed_codes(str(what), suspects, self.missing)


def as_array(values: Any) -> np.ndarray:
    """Without a copy, where NumPy has the type. Masks are kept, even those of a list's members."""
    if isinstance(values, Tensor):
        values = values.detach().to_dense()
        if values.is_floating_point() and values.dtype not in (torch.float16, torch.float32, torch.float64):
            values = values.float()
        return (values.to(torch.complex128) if values.is_complex() else values).numpy(force=True)
    if isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values)):
        return np.ma.stack(values)
    array = values if isinstance(values, np.ndarray) else np.asarray(values)
    return array.astype(np.float32) if array.dtype.name.startswith(("bfloat", "float8_")) else array


def require_real(dtype: np.dtype, what: object) -> None:
    if dtype.kind not in "biuf":
        raise UsageError(
            f"{what} holds {dtype}, and must hold real numbers. {HINTS.get(dtype.kind, '')}".strip()
        )


def as_floats(values: np.ndarray) -> np.ndarray:
    """A copy in float32, unless the type needs more."""
    is_wide = np.result_type(values.dtype, np.float32).itemsize > 4
    return values.astype(np.float64 if is_wide else np.float32, order="C")


def needs_double(values: np.ndarray, detail: np.ndarray | None = None) -> bool:
    """Whether float32 would lose a channel's `detail`, which by default is its spread. Channels are last."""
    if values.itemsize <= 2 or not values.size:
        return False
    cells = tuple(range(values.ndim - 1))
    size = np.fmax.reduce(np.abs(values), cells, float, where=np.isfinite(values), initial=0)
    if ((size > 1e18) | ((size > 0) & (size < 1e-18))).any():  # float32 must hold their squares too
        return True
    detail = values if detail is None or not detail.size else detail
    spread = np.fmax.reduce(detail, cells, dtype=float) - np.fmin.reduce(detail, cells, dtype=float)
    is_blurred = ((size > BLURRED * spread) & (spread > 0)).any()
    return bool(is_blurred) and not np.array_equal(values, values.astype(np.float32), equal_nan=True)


def _numbers_in(tag: Any) -> list[float]:
    """A tag may be text, and text such as "none" marks no number."""
    try:
        return np.ravel(tag).astype(float).tolist()
    except ValueError:
        return []
