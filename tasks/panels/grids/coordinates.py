"""A grid's coordinates: its times, its labels, and how they match another grid's."""

from collections.abc import Container
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError, suggestion

from ..cells import RawTable, plain_name
from ..time.formats import TimeFormat
from ..time.parsing import TimeHints, read_times
from ..time.timestamps import DAY, HOUR, MINUTE, SECOND, Timestamps

if TYPE_CHECKING:
    import xarray as xr

LONGITUDES = ("lon", "long", "longitude", "degreeseast", "degreeeast", "degreese", "degreee")


def find_name(source: str, kind: str, name: str, names: list[str], key: str) -> str:
    """The file's own spelling of a variable or dimension."""
    found = [name] if name in names else [known for known in names if plain_name(known) == plain_name(name)]
    if len(found) != 1:
        raise UsageError(
            f"{source} has no {kind} {name!r}.{suggestion(name, names)} It has {names}. Check {key}."
        )
    return found[0]


def with_indexes(part: "xr.Dataset", numbered: Container[str]) -> "xr.Dataset":
    """A dimension without a coordinate takes the only one that labels it, unless it is to stay `numbered`."""
    for dimension in part.sizes.keys() - part.coords.keys() - part.data_vars.keys():
        along = [other.variable for other in part.coords.values() if other.dims == (dimension,)]
        dates = [other for other in along if holds_dates(other.to_numpy())]
        usable = dates or [other for other in along if other.to_index().dropna().nunique() == other.size]
        if len(usable) == 1 and dimension not in numbered:
            part = part.assign_coords({dimension: usable[0]})
    return part


def time_dimension(source: str, parts: list["xr.Dataset"], given: list[str]) -> str:
    """The one given, or the only one of dates, or the one named time. A file may be a single time."""
    if len(given) > 1:
        raise UsageError(f"task.time names one dimension of a grid, not {given}.")
    dimensions = list(dict.fromkeys(str(name) for part in parts for name in part.sizes))
    dates = {
        str(name): coord.ndim
        for part in parts
        for name, coord in part.coords.items()
        if coord.ndim < 2 and holds_dates(coord.to_numpy())
    }
    dated = [name for name in dates if name in dimensions]
    if len(parts) > 1 and not dated:
        dated = [name for name, rank in dates.items() if not rank]
        dimensions += dated
    return find_name(
        source, "dimension", (given or (dated if len(dated) == 1 else ["time"]))[0], dimensions, "task.time"
    )


def grid_times(
    source: str, coordinates: list["xr.DataArray"], hints: TimeHints
) -> tuple[np.ndarray, Timestamps, TimeFormat | None]:
    """As `read_times`, for the coordinates end to end. Decoded dates need no format."""
    name, pieces = str(coordinates[0].name), [np.atleast_1d(coord.to_numpy()) for coord in coordinates]
    kinds = {
        getattr(piece[0], "calendar", "standard") if holds_dates(piece) else "none"
        for piece in pieces
        if len(piece)
    }
    if len(kinds) > 1 or len({piece.dtype.kind == "M" for piece in pieces}) > 1:
        raise UsageError(f"The files of {source} are in different calendars: {sorted(kinds)}.")
    times = np.concatenate(pieces)
    if not len(times) or pd.isna(times).any():
        raise UsageError(f"Coordinate {name!r} of {source} is empty or has a missing time.")
    if holds_dates(times):
        codes, distinct = pd.factorize(times)
        if times.dtype.kind == "M":
            dates = pd.DatetimeIndex(distinct)
            # A fraction of a day, stored as a float, decodes to just off the second.
            rounded = dates.round("s")
            distinct = rounded if rounded.is_unique else dates
        return codes, Timestamps.of(distinct).rounded(max(map(_precision, coordinates))), None
    attrs = coordinates[0].attrs
    if str(attrs.get("axis")).upper() in ("X", "Y", "Z") or plain_name(attrs.get("units")).startswith(
        "degree"
    ):
        raise UsageError(
            f"The attributes of {name!r} in {source} say that it is space, not time. Check task.time."
        )
    if times.dtype.kind == "f" and np.allclose(times, times.round(), rtol=0, atol=1e-4):
        times = times.round().astype(np.int64)
    is_year = times.dtype.kind == "f" and times.min() >= 1000 and times.max() < 3000
    if times.dtype.kind not in "iuUSO" and not is_year:
        raise UsageError(
            f"Coordinate {name!r} of {source} holds neither dates nor whole numbers. "
            "Give it CF units, such as 'days since 2000-01-01', or number the steps."
        )
    return read_times(RawTable(source, pd.DataFrame({name: times.astype(str)}), {}), [name], hints)


def coordinate_labels(source: str, coordinate: "xr.DataArray") -> list[Any]:
    values = coordinate.to_numpy()
    labels = values.tolist() if values.dtype.kind in "iuf" else [str(value) for value in values]
    if pd.isna(values).any() or len(set(labels)) < len(labels):
        raise UsageError(
            f"Coordinate {coordinate.name!r} of {source} has a missing or repeated label. Mend it."
        )
    return labels


def is_one_of(coordinate: "xr.DataArray", kinds: Container[str]) -> bool:
    """By its name, its standard name or its units."""
    names = (coordinate.name, coordinate.attrs.get("standard_name"), coordinate.attrs.get("units"))
    return any(plain_name(name) in kinds for name in names)


def label_places(source: str, coordinate: "xr.DataArray", known: list[Any]) -> np.ndarray:
    """Each label's place among `known`, or -1. Single precision, or a turn of the globe, changes nothing."""
    labels = coordinate_labels(source, coordinate)
    places = pd.Index(known).get_indexer(labels)
    if (places >= 0).all() or any(isinstance(label, str) for label in (labels[0], known[0])):
        return places
    order = np.argsort(known)
    ordered = pd.Index(np.array(known, float)[order])
    turns = (0, 360, -360) if is_one_of(coordinate, LONGITUDES) else (0,)
    tolerance = min(2e-7 * max(np.abs(ordered).max(), *turns), np.diff(ordered).min(initial=np.inf) / 4)
    for turn in turns:
        near = ordered.get_indexer(np.array(labels, float) + turn, method="nearest", tolerance=tolerance)
        places = np.where((places < 0) & (near >= 0), order[near], places)
    return places


def aligned(
    source: str, parts: dict[str, "xr.Dataset"], time: str, max_values: int
) -> dict[str, "xr.Dataset"]:
    """The files with their cells in one order. Tiles of a larger grid are joined in memory."""
    import xarray as xr

    first: dict[Any, xr.DataArray] = {}
    ordered = dict(parts)
    for name, part in parts.items():
        for axis in sorted(part.indexes.keys() - {time}, key=str):
            known = first.setdefault(axis, part[axis])
            if np.array_equal(known, part[axis]):
                continue
            places = label_places(name, part[axis], coordinate_labels(source, known))
            if np.array_equal(np.sort(places), np.arange(len(known))):
                ordered[name] = ordered[name].isel({axis: np.argsort(places)})
                continue
            problem = f"{name} has other values of {axis!r} than the files before it in {source}"
            if sum(values.size for part in parts.values() for values in part.data_vars.values()) > max_values:
                raise UsageError(
                    f"{problem}, and they are too large to join under task.max_values={max_values}."
                )
            try:
                joined = xr.combine_by_coords(
                    list(parts.values()),
                    data_vars="minimal",
                    coords="minimal",
                    compat="override",
                    join="exact",
                    combine_attrs="override",
                )
            except ValueError as error:
                raise UsageError(f"{problem}, and they are not tiles of one grid.") from error
            assert isinstance(joined, xr.Dataset)
            return {source: joined}
    return ordered


def holds_dates(values: np.ndarray) -> bool:
    return values.dtype.kind == "M" or (values.size > 0 and hasattr(values.flat[0], "calendar"))


def _precision(coordinate: "xr.DataArray") -> float:
    """In microseconds. Days since 1900 in single precision are good to five minutes."""
    import xarray as xr

    if (
        coordinate.encoding.get("dtype") != np.float32
        or not coordinate.size
        or "units" not in coordinate.encoding
    ):
        return 0
    stored = xr.coders.CFDatetimeCoder().encode(coordinate.variable.to_base_variable())
    unit = {"d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND}.get(stored.attrs["units"][0].lower(), 0)
    return float(np.spacing(np.float32(np.abs(stored.to_numpy()).max()))) * unit
