"""Dividing time into training, validation and test."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np

from tdtrain.data.task import Split
from tdtrain.errors import UsageError

from .history import chunks
from .panel import Panel
from .windows import Framing

SPLITS: tuple[Split, ...] = ("train", "val", "test")


def split_steps(split: Sequence[float], length: int) -> dict[Split, range]:
    """From three shares that add up to 1, or three step counts."""
    sizes = [Fraction(str(size)) for size in split]  # as written: in floats, 0.7 + 0.1 is less than 0.8
    if len(sizes) == 3 and min(sizes) >= 0 and math.isclose(sum(sizes), 1, abs_tol=1e-6):
        ends = [math.floor(share * length) for share in accumulate(sizes[:2])] + [length]
    elif len(sizes) == 3 and all(size >= 0 and size.denominator == 1 for size in sizes):
        ends = [int(end) for end in accumulate(sizes)]
        if ends[-1] > length:
            raise UsageError(f"task.split asks for {ends[-1]:,} steps, but the data has {length:,}.")
    else:
        raise UsageError(
            f"task.split={list(split)} must be three shares that add up to 1, such as [0.7,0.1,0.2], "
            "or three step counts."
        )
    return {name: range(*bounds) for name, bounds in zip(SPLITS, pairwise([0, *ends]), strict=True)}


def scorable_steps(panel: Panel) -> np.ndarray:
    """For each step, whether it has an observed target whose series was observed before."""
    values, n_targets = panel.history.values, len(panel.layout.targets)
    started = np.zeros((1, values.shape[1], n_targets), bool)
    scorable = np.zeros(values.shape[0], bool)
    for steps in chunks(values, 0, values.shape[0]):
        seen = ~np.isnan(values[steps][..., :n_targets])
        started = np.logical_or.accumulate(np.concatenate([started[-1:], seen]))
        scorable[steps] = (seen & started[:-1]).any((1, 2))
    return scorable


def split_origins(
    panel: Panel, framing: Framing, split: Split, steps: range, scorable: np.ndarray
) -> np.ndarray:
    """The first target step of each window whose targets all lie in `steps`, and that has one to score."""
    origins = np.arange(max(steps.start, framing.context), steps.stop - framing.horizon + 1)
    calendar = f"{panel.source} spans {panel.calendar.length:,} steps of {panel.calendar.frequency}"
    if not len(origins):
        needed = framing.horizon + max(framing.context - steps.start, 0)
        raise UsageError(
            f"The {split} split has {len(steps):,} steps, but a window needs {needed:,} of them. {calendar}. "
            f"Lower task.context={framing.context} or task.horizon={framing.horizon}, or change task.split."
        )
    if not scorable.any():
        raise UsageError(f"No series of {panel.source} has two values. Is one of task.axes an id of rows?")
    before = np.concatenate([[0], scorable.cumsum()])
    origins = origins[before[origins + framing.horizon] > before[origins]]
    if not len(origins):
        raise UsageError(
            f"The {split} split, {panel.calendar.span(steps)}, has no value to forecast. {calendar}, with "
            f"{panel.calendar.longest_gap()[1]}. Remove any stray date, or change task.split."
        )
    return origins
