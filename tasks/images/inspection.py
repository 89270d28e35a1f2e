"""Reading every image once before it is needed, and what that shows."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch

from tdtrain.errors import UsageError, note

from ..rasters import Bands, BandUse, decoding
from ..samples.catalog import digest
from ..values import BLURRED, ValueRules, needs_double
from .decoding import FULL_RANGE
from .pictures import Picture, Pictures

FACTS = np.dtype(
    [
        *(("digest", "i8"), ("shape", "i4", 2), ("bands", "i4"), ("use", "?", len(BandUse._fields))),
        *(("grey", "?"), ("wide", "?"), ("floats", "?"), ("frames", "?")),
        ("thumbnail", "f4", (8, 8, 3)),
    ]
)
AT_ONCE = 32
MAX_THREADS = 8
NAMED = 3
SURVEYED = 1000  # training images that settle the size, the colour mode and the scaling
ENOUGH_LEVELS = 32
COMPARED_VALUES = 2**16


def inspect_all(pictures: Pictures, bands: Bands | None, rules: ValueRules) -> np.ndarray:
    """`FACTS` of each image. A broken one is refused now, and not after the training."""
    parts = [range(start, min(start + AT_ONCE, len(pictures))) for start in range(0, len(pictures), AT_ONCE)]
    with ThreadPoolExecutor(min(torch.get_num_threads(), MAX_THREADS)) as pool:
        found = list(pool.map(partial(_inspect_part, pictures, bands or "all", rules), parts))
    if problems := [problem for _, part in found for problem in part]:
        more = [f"{len(problems) - NAMED:,} more images cannot be read."] if len(problems) > NAMED else []
        raise UsageError("\n".join(problems[:NAMED] + more))
    facts = np.concatenate([part for part, _ in found])
    if several := int(facts["frames"].sum()):
        note(f"{several:,} image(s) of {pictures.source} are animations. Their first frames are used.")
    return facts


def surveyed(places: np.ndarray) -> np.ndarray:
    return places[:: max(math.ceil(len(places) / SURVEYED), 1)]


def range_to_keep(pictures: Pictures, facts: np.ndarray, bands: Bands, rules: ValueRules) -> list[Any] | None:
    """Black and white of the wide images: their type's, unless they use little of that range, or pass it.

    Bands in very different units each get their own.
    """
    if not facts["wide"].any():
        return None
    black, white = (0, 1) if facts["floats"].any() else FULL_RANGE
    ends, blurred, levels = [], False, np.zeros(0)
    for place in surveyed(np.flatnonzero(facts["wide"])).tolist():
        (picture,) = pictures.at([place])
        values = picture.raster(bands).channels(bands, rules, picture.where)[0]
        values = np.where(np.isfinite(values), values, np.nan).reshape(-1, values.shape[-1])
        ends.append(np.stack([np.fmin.reduce(values), np.fmax.reduce(values)]).astype(np.float64))
        own = np.unique(values.flat[:: math.ceil(values.size / COMPARED_VALUES)]) / white
        blurred = blurred or _blurred(own)
        levels = levels if blurred else np.union1d(levels, own)[:: 1 + len(levels) // COMPARED_VALUES]
    low, high = (float(end.reduce(np.hstack(ends), None)) for end in (np.fmin, np.fmax))
    if bands == "all" and len({pair.shape for pair in ends}) == 1:
        lows, highs = np.nan_to_num([np.fmin.reduce(ends)[0], np.fmax.reduce(ends)[1]])
        if ((lows < highs) & (BLURRED * (highs - lows) < high - low)).any():
            return [lows.tolist(), np.where(lows < highs, highs, lows + np.abs(lows) + 1).tolist()]
    is_narrow_or_beyond = blurred or _blurred(levels) or low < black or high > white
    return [low, high] if low < high and is_narrow_or_beyond else [black, white]


def _blurred(levels: np.ndarray) -> bool:
    """Whether 8 bits would leave few of these shares of white apart."""
    return len(np.unique((levels * 255).round())) < min(len(levels), ENOUGH_LEVELS)


def _inspect_part(
    pictures: Pictures, bands: Bands, rules: ValueRules, places: range
) -> tuple[np.ndarray, list[str]]:
    facts, problems = np.zeros(len(places), FACTS), []
    for place, picture in enumerate(pictures.at(places)):
        try:
            facts[place] = _facts(picture, bands, rules)
        except UsageError as error:
            problems.append(str(error))
    return facts, problems


def _facts(picture: Picture, bands: Bands, rules: ValueRules) -> tuple[object, ...]:
    shape, picture = None, picture.loaded()
    known_by = digest(picture.stored) if isinstance(picture.stored, bytes) else 0
    with decoding(picture.where):
        if jpeg := picture.jpeg():
            shape, picture = jpeg.size[::-1], picture._replace(stored=jpeg)
            jpeg.draft(None, (8, 8))  # it is read to its end, at a fraction of the cost
    raster = picture.raster(bands)
    values, stored = raster.channels(bands, rules, picture.where)[0], raster.values.dtype
    if raster.is_wide:
        rules.refuse_codes([values], stored, picture.where, is_image=True)
    return (
        *(known_by, shape or raster.values.shape[:2], raster.n_bands, raster.band_use()),
        *(raster.is_grey, raster.is_wide, stored.kind == "f", raster.is_animated),
        _thumbnail(values) / (255 if not raster.is_wide else 1 if stored.kind == "f" else FULL_RANGE[1]),
    )


def _thumbnail(values: np.ndarray) -> np.ndarray:
    """For finding near copies. Any number of bands is folded into three."""
    values = values[:: max(len(values) // 64, 1), :: max(values.shape[1] // 64, 1)]
    if needs_double(values):
        values = (values - np.nanmean(values, (0, 1))) / (np.nanstd(values) or 1)
    bands = torch.from_numpy(np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)).movedim(-1, 0)
    return torch.nn.functional.adaptive_avg_pool3d(bands[None], (3, 8, 8))[0].movedim(0, -1).numpy()
