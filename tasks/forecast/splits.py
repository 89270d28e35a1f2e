"""Splitting time, and finding the forecasts that each split can score."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pandas as pd

from tdtrain.data.task import Split
from tdtrain.errors import UsageError

from ..panels.observations import chunks
from ..panels.panel import Panel
from ..panels.time.calendars import Calendar
from .windows import WindowSpec

SPLITS: tuple[Split, ...] = ("train", "val", "test")


def split_steps(split: Sequence[Any], length: int, horizon: int = 0) -> dict[Split, range]:
    """From three shares that add up to 1, or three step counts.

    A held-out share gets at least a `horizon`. Where that would leave training less, validation gets a third
    of what the test leaves.
    """
    is_numeric = len(split) == 3 and all(isinstance(size, int | float) and size >= 0 for size in split)
    # As written: in floats, 0.7 + 0.1 is less than 0.8.
    sizes = [Fraction(str(size)) for size in split] if is_numeric else []
    if sizes and math.isclose(sum(sizes), 1, abs_tol=1e-6):
        val, test = (math.floor(share * length) for share in accumulate(sizes[:2]))
        if all(sizes) and length > horizon:
            least = horizon if length > 3 * horizon else max((length - horizon) // 3, 1)
            shared, test = test - val, min(test, length - horizon)
            val = min(val, test - max(least, shared))
        ends = [max(val, 0), test, length]
    elif sizes and all(size.denominator == 1 for size in sizes):
        ends = [int(end) for end in accumulate(sizes)]
        if ends[-1] > length:
            raise UsageError(f"task.split asks for {ends[-1]:,} steps, but the data has {length:,}.")
    else:
        raise UsageError(
            f"task.split={list(split)} must be three shares that add up to 1, such as [0.7,0.1,0.2], "
            "three step counts, or the two dates on which validation and test start."
        )
    return {name: range(*bounds) for name, bounds in zip(SPLITS, pairwise([0, *ends]), strict=True)}


def split_at_dates(dates: Sequence[Any], calendar: Calendar, length: int) -> dict[Split, range]:
    """Each split starts at the first step that is no earlier than its date."""
    is_counted = calendar.frequency.unit == "number"

    def ordered(time: Any) -> Any:
        """As text, in which the dates of any calendar compare."""
        return float(time) if is_counted else str(time)[:19].zfill(19)

    try:
        times = [date if is_counted else pd.Timestamp(str(date).removesuffix(".0")) for date in dates]
        starts = [
            bisect_left(range(length), ordered(time), key=lambda step: ordered(calendar.time(step)))
            for time in times
        ]
    except ValueError:
        kind = "step numbers" if is_counted else "dates, such as [2023-01-01,2023-07-01]"
        raise UsageError(f"task.split={list(dates)} must be two {kind}, or three shares or counts.") from None
    if not (ordered(times[0]) < ordered(times[1]) and starts[1] < length):
        raise UsageError(
            f"task.split={list(dates)} must be the start of validation and then that of the test, within "
            f"the data's {calendar.span(range(length))}."
        )
    return {name: range(*bounds) for name, bounds in zip(SPLITS, pairwise([0, *starts, length]), strict=True)}


def observed_spans(panel: Panel, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """`(keys, targets)`: the first and last observed step before `stop`; the last is -1 if there is none."""
    values, shape = panel.values, panel.index.exists.shape
    first, last = np.full(shape, stop), np.full(shape, -1)
    for steps in chunks(values, 0, stop):
        seen = ~np.isnan(values[steps][..., : shape[1]])
        first = np.where(seen.any(0), np.minimum(first, steps.start + seen.argmax(0)), first)
        last = np.where(seen.any(0), steps.stop - 1 - seen[::-1].argmax(0), last)
    return first, last


def scorable_steps(panel: Panel) -> np.ndarray:
    """For each step, whether it has an observed target whose series was observed before."""
    values, n_targets = panel.values, len(panel.index.targets)
    started = np.zeros((1, values.shape[1], n_targets), bool)
    scorable = np.zeros(values.shape[0], bool)
    for steps in chunks(values, 0, values.shape[0]):
        seen = ~np.isnan(values[steps][..., :n_targets])
        started = np.logical_or.accumulate(np.concatenate([started[-1:], seen]))
        scorable[steps] = (seen & started[:-1]).any((1, 2))
    return scorable


def split_origins(
    panel: Panel,
    spec: WindowSpec,
    split: Split,
    steps: range,
    scorable: np.ndarray,
    given_context: int | None,
) -> np.ndarray:
    """The first target step of each window whose targets all lie in `steps`, and that has one to score.

    If training or validation is too short for any, its windows are scored as far as it goes.
    """
    first, horizon = max(steps.start, spec.context), spec.horizon
    whole_needs = horizon + (max(len(steps) // 3, 1) if split == "train" else 0)
    least = {"train": horizon / 2, "val": 1, "test": horizon}[split]
    if first + horizon > steps.stop and least <= len(steps) < whole_needs:
        horizon = 1
    origins = np.arange(first, steps.stop - horizon + 1)
    calendar = f"{panel.source} spans {panel.calendar.length:,} steps of {panel.calendar.frequency}"
    if not len(origins):
        needed = first - steps.start + spec.horizon
        keys = f"task.context={given_context} or " if given_context else ""
        raise UsageError(
            f"The {split} split has {len(steps):,} steps, but a window needs {needed:,} of them. {calendar}. "
            f"Lower {keys}task.horizon={spec.horizon}, or change task.split."
        )
    if not scorable.any():
        raise UsageError(f"No series of {panel.source} has two values. Is one of task.axes an id of rows?")
    before = np.concatenate([[0], scorable.cumsum()])
    origins = origins[before[np.minimum(origins + spec.horizon, steps.stop)] > before[origins]]
    if not len(origins):
        raise UsageError(
            f"The {split} split, {panel.calendar.span(steps)}, has no value to forecast. {calendar}, with "
            f"{panel.calendar.longest_gap()[1]}. Remove any stray date, or change task.split."
        )
    return origins
