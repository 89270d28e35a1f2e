"""Reading a grid's variables a few steps at a time, with NaN for every way of marking a missing value."""

import copy
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError

from ...missing_codes import NINES, SPIKES, CodeSearch, is_code, unnamed_codes
from ..cells import plain_name
from ..observations import chunks
from ..time.calendars import Calendar
from .files import reopen_files

if TYPE_CHECKING:
    import xarray as xr

# What the NetCDF library stores in a masked or unwritten cell, if the variable names no _FillValue.
DEFAULT_FILL = {
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
    "int16": -32767,
    "uint16": 65535,
    "int32": -2147483647,
    "uint32": 4294967295,
}
PACKING = ("dtype", "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
MISSING_TAG = "(fill|missing|nodata)(val|value)s?|nodata"
STORAGE_TAG = f"{MISSING_TAG}|valid(range|min|max)"
# Packing spreads values over all integers, so only these can be told from data.
PACKED_CODES = np.array([-code for code in NINES if code >= 999])


class Piece(NamedTuple):
    """One file's part of a variable."""

    source: str
    array: "xr.DataArray"
    steps: np.ndarray | None
    """The step of each of its frames; None if it is the same at every step."""


class GridValues:
    """`(steps, keys, channels)` values that stay on disk. `cells` is each key's place in a frame, or -1."""

    def __init__(
        self,
        variables: list[list[Piece]],
        time: str,
        sizes: dict[str, int],
        calendar: Calendar,
        missing: Sequence[str],
    ) -> None:
        self.variables, self.time, self.sizes, self.missing = variables, time, sizes, missing
        self.codes = pd.to_numeric(list(missing), errors="coerce")
        self.length, self.cells = calendar.length, np.arange(np.prod(list(sizes.values()), dtype=int))
        self.places = [_places(pieces, time, calendar) for pieces in variables]
        self.process = os.getpid()
        self.box: dict[str, slice] = {}
        """The part of each frame that is read."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.length, len(self.cells), len(self.variables)

    def __getitem__(self, steps: slice, /) -> np.ndarray:
        return self._values(steps)

    def of_keys(self, keys: np.ndarray) -> "GridValues":
        """A copy that reads only the box round these keys' cells."""
        part, cells = copy.copy(self), self.cells[keys]
        places = np.unravel_index(np.where(cells < 0, max(cells.max(), 0), cells), [*self.sizes.values()])
        part.box = {axis: slice(at.min(), at.max() + 1) for axis, at in zip(self.sizes, places, strict=True)}
        part.sizes = {axis: int(span.stop - span.start) for axis, span in part.box.items()}
        inside = np.ravel_multi_index([at - at.min() for at in places], [*part.sizes.values()])
        part.cells = np.where(cells < 0, -1, inside)
        return part

    def survey(self, not_missing: Sequence[float | str]) -> np.ndarray:
        """Which cells of each variable ever have a value. A number that looks like a code is refused."""
        searches = [
            (CodeSearch(not_missing), CodeSearch([*not_missing, SPIKES], PACKED_CODES))
            for _ in self.variables
        ]
        exists = np.zeros(self.shape[1:], bool)
        for steps in chunks(self, 0, self.length):
            exists |= ~np.isnan(self._values(steps, searches)).all(0)
        for (first, *_), (unpacked, packed) in zip(self.variables, searches, strict=True):
            for search in (packed, unpacked):
                if suspects := search.suspects():
                    raise unnamed_codes(
                        f"Variable {first.array.name!r} of {first.source}", suspects, self.missing
                    )
        return exists

    def _values(self, steps: slice, searches: Sequence[tuple[CodeSearch, CodeSearch]] = ()) -> np.ndarray:
        if self.process != os.getpid():
            self.process = os.getpid()
            reopen_files()
        values = np.full((len(range(self.length)[steps]), *self.shape[1:]), np.nan)
        for channel, (pieces, places) in enumerate(zip(self.variables, self.places, strict=True)):
            owners, frames = places[:, steps]
            for owner in np.unique(owners[owners >= 0]):
                read = self._read(pieces[owner], frames[owners == owner])
                values[owners == owner, :, channel] = read.take(self.cells, 1)
                if searches:
                    searches[channel][0].add(read)
                    if (packing := Storage.of(pieces[owner].array)).is_packed:
                        searches[channel][1].add(packing.packed(read))
        values[:, self.cells < 0] = np.nan
        return values

    def _read(self, piece: Piece, frames: np.ndarray) -> np.ndarray:
        """`(frames, cells)`. A variable without one of the dimensions is the same all along it."""
        in_a_row = (np.diff(frames) == 1).all()
        which, name = slice(frames[0], frames[-1] + 1) if in_a_row else frames, piece.array.name
        try:
            part = piece.array.variable.isel({self.time: which} | self.box, missing_dims="ignore").compute()
        except (OSError, RuntimeError, ValueError) as error:
            raise UsageError(f"Cannot read {name!r} from {piece.source}: {error}") from error
        values = part.set_dims({self.time: len(frames)} | self.sizes).to_numpy().reshape(len(frames), -1)
        values = without_codes(values, piece.array, self.codes)
        if np.isinf(values).any():
            raise UsageError(f"Variable {name!r} of {piece.source} has infinite values. Make them NaN.")
        return values


def _places(pieces: list[Piece], time: str, calendar: Calendar) -> np.ndarray:
    """`(2, steps)`: the piece that holds each step, or -1, and the frame within it."""
    places = np.full((2, calendar.length), -1, np.int32)
    for owner, piece in enumerate(pieces):
        if piece.steps is None:
            places[:] = [[owner], [0]]
            continue
        if (repeated := pd.Index(piece.steps).duplicated() | (places[0, piece.steps] >= 0)).any():
            step = piece.steps[repeated.argmax()]
            other = pieces[places[0, step]].source if places[0, step] >= 0 else None
            where = (
                f"in {other} too"
                if other
                else f"at positions {np.flatnonzero(piece.steps == step)[:2].tolist()} of {time!r}"
            )
            raise UsageError(
                f"{piece.source} has the time {calendar.name(step)} more than once, {where}. Remove one, or "
                "set a finer task.frequency."
            )
        places[0, piece.steps], places[1, piece.steps] = owner, np.arange(len(piece.steps))
    return places


class Storage(NamedTuple):
    """How a variable's values were stored."""

    dtype: np.dtype
    scale: float
    offset: float

    @classmethod
    def of(cls, variable: "xr.DataArray") -> "Storage":
        encoding = variable.encoding
        dtype = np.dtype(encoding.get("dtype", variable.dtype))
        if dtype.kind == "i" and str(encoding.get("_Unsigned")).lower() == "true":
            dtype = np.dtype(f"u{dtype.itemsize}")
        return cls(dtype, float(encoding.get("scale_factor", 1)), float(encoding.get("add_offset", 0)))

    @property
    def is_packed(self) -> bool:
        return self.dtype.kind in "iu" and (self.scale, self.offset) != (1, 0)

    def packed(self, values: Any) -> Any:
        return np.round((values - self.offset) / self.scale)

    def unpacked(self, stored: Any) -> float:
        """An attribute of an unsigned variable has the file's signed type."""
        wraps = self.dtype.kind == "u" and np.asarray(stored).dtype.kind == "i" and stored < 0
        return (float(stored) + wraps * 256.0**self.dtype.itemsize) * self.scale + self.offset


def without_codes(values: np.ndarray, variable: "xr.DataArray", named: np.ndarray) -> np.ndarray:
    """NaN at the `named` codes, at fill values that xarray leaves, and outside the valid range."""
    encoding, packing = variable.encoding, Storage.of(variable)
    slack = abs(packing.scale) / 2 if packing.dtype.kind in "iu" else 0  # unpacking rounds
    # xarray misses a missing_value of another precision than its variable's, and knows no other tags.
    tags = [value for key, value in variable.attrs.items() if re.fullmatch(MISSING_TAG, plain_name(key))]
    stored = [code for tag in (encoding.get("missing_value", []), *tags) for code in _numbers(tag)]
    has_default = "source" in encoding or packing.dtype.kind == "f"  # in memory, 65535 is a full scale
    if has_default and encoding.get("_FillValue") is None and packing.dtype.name in DEFAULT_FILL:
        stored.append(DEFAULT_FILL[packing.dtype.name])
    if packing.is_packed:  # a code that no unpacked value could be is meant as it is stored
        limits = np.iinfo(packing.dtype)
        stored += [code for code in named if not limits.min <= packing.packed(code) <= limits.max]
    values = values.astype(np.uint8) if values.dtype.kind == "b" else values
    low, high = valid_range(variable)
    invalid = is_code(values, [*named, *map(packing.unpacked, stored)], slack)
    invalid |= (values < low - slack) | (values > high + slack)
    return np.where(invalid, np.nan, values) if invalid.any() else values


def valid_range(variable: "xr.DataArray") -> tuple[float, float]:
    """In real units."""
    attrs, packing = variable.attrs, Storage.of(variable)
    given = [_numbers(attrs.get(key, [])) for key in ("valid_min", "valid_max")]
    if len(both := _numbers(attrs.get("valid_range", []))) == 2:
        given = [both[:1], both[1:]]
    bounds = [-np.inf, np.inf]
    for side, bound in enumerate(given):
        # CF wants the range in stored units, but a float range on packed integers is in real ones.
        if len(bound) and (packing.dtype.kind == "f" or bound.dtype.kind in "iu"):
            bounds[side if packing.scale > 0 else 1 - side] = packing.unpacked(bound[0])
        elif len(bound):
            bounds[side] = float(bound[0])
    return bounds[0], bounds[1]


def unpacked(variable: "xr.DataArray", named: np.ndarray) -> "xr.Variable":
    """As plain floats. Packing would round new values, and could wrap them round."""
    values = without_codes(variable.to_numpy(), variable, named).astype(np.result_type(variable.dtype, "f4"))
    result = variable.variable.copy(data=values)
    result.encoding = {key: value for key, value in variable.encoding.items() if key not in PACKING}
    result.attrs = {
        key: value for key, value in variable.attrs.items() if not re.fullmatch(STORAGE_TAG, plain_name(key))
    }
    return result


def _numbers(attribute: Any) -> np.ndarray:
    """Some programs write an attribute's numbers as text, such as `-9999f` or `0, 100`."""
    if not isinstance(attribute, str):
        return np.ravel(pd.to_numeric(np.ravel(attribute), errors="coerce"))
    return pd.to_numeric(re.findall(r"[+-]?\d*\.?\d+(?:[eE][+-]?\d+)?", attribute))
