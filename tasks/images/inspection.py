"""Reading every image once before it is needed, and what that shows."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from tdtrain.errors import UsageError, note

from ..samples.catalog import digest
from .decoding import FULL_RANGE, eight_bit, is_wide, wide_values
from .pictures import Content, Pictures, opened

GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B")
FACTS = np.dtype([("digest", "i8"), ("shape", "i4", 2), ("grey", "?"), ("wide", "?"), ("frames", "?")])
AT_ONCE = 32
MAX_THREADS = 8
NAMED = 3
SURVEYED = 1000  # training images that settle the size, the colour mode and the scaling
ENOUGH_LEVELS = 32
COMPARED_VALUES = 2**16


def inspect_all(pictures: Pictures) -> np.ndarray:
    """`FACTS` of each image. A broken one is refused now, and not after the training."""
    parts = [range(start, min(start + AT_ONCE, len(pictures))) for start in range(0, len(pictures), AT_ONCE)]
    with ThreadPoolExecutor(min(torch.get_num_threads(), MAX_THREADS)) as pool:
        found = list(pool.map(partial(_inspect_part, pictures), parts))
    if problems := [problem for _, each in found for problem in each]:
        more = [f"{len(problems) - NAMED:,} more images cannot be read."] * (len(problems) > NAMED)
        raise UsageError("\n".join(problems[:NAMED] + more))
    facts = np.concatenate([each for each, _ in found])
    if several := int(facts["frames"].sum()):
        note(f"{several:,} image(s) of {pictures.source} have several frames. Only the first is used.")
    return facts


def surveyed(places: np.ndarray) -> np.ndarray:
    return places[:: max(math.ceil(len(places) / SURVEYED), 1)]


def range_to_keep(pictures: Pictures, facts: np.ndarray) -> list[int] | None:
    """The range that the 16-bit images use, if rounding 0 to 65,535 to 8 bits would blur it."""
    low, high, blurred, levels = math.inf, -math.inf, False, np.zeros(0)
    for place in surveyed(np.flatnonzero(facts["wide"])).tolist():
        with pictures.at([place])[0].content() as content:
            values = wide_values(content)[..., :3]
        low, high = min(low, int(values.min())), max(high, int(values.max()))
        own = np.unique(values.flat[:: math.ceil(values.size / COMPARED_VALUES)])
        blurred = blurred or _blurred(own)
        levels = levels if blurred else np.union1d(levels, own)
    if low < high and (blurred or _blurred(levels) or low < FULL_RANGE[0] or high > FULL_RANGE[1]):
        return [int(low), int(high)]
    return None


def _blurred(levels: np.ndarray) -> bool:
    return len(np.unique((levels / 257).round())) < min(len(levels), ENOUGH_LEVELS)


def _inspect_part(pictures: Pictures, places: range) -> tuple[np.ndarray, list[str]]:
    facts, problems = np.zeros(len(places), FACTS), []
    for place, picture in enumerate(pictures.at(places)):
        try:
            with picture.content() as content:
                facts[place] = _facts(content)
        except UsageError as error:
            problems.append(str(error))
    return facts, problems


def _facts(content: Content) -> tuple[object, ...]:
    if isinstance(content, np.ndarray):
        return 0, content.shape[:2], content.shape[-1] == 1, content.dtype.kind != "f", False
    image = opened(content)
    shape, grey, wide = image.size[::-1], image.mode in GREY_MODES, is_wide(image)
    # A camera's JPEG may carry a preview as a second frame.
    frames = image.format != "MPO" and getattr(image, "is_animated", False)
    if isinstance(content, bytes):
        image.draft(None, (1, 1))  # a JPEG is read to its end, at a fraction of the cost
    eight_bit(image).convert("RGB")
    image.getexif()
    return digest(content) if isinstance(content, bytes) else 0, shape, grey, wide, frames
