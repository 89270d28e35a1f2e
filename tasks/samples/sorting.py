"""Telling samples that are sorted by their target from samples in the order of time."""

import numpy as np

from .catalog import Catalog
from .copies import distances_at, is_sweep, standardised

RANGES = 10  # of a sorted target, each of which is split as a class is


def sorted_ranges(catalog: Catalog) -> np.ndarray:
    """Each target's range, if samples with no classes are sorted by it. Otherwise 0 for all."""
    for target in catalog.targets.T if len(catalog) >= RANGES and not catalog.classes.any() else ():
        steps, (values, ranks) = np.diff(target), np.unique(target, return_inverse=True)
        is_sorted = len(values) > 1 and ((steps >= 0).all() or (steps <= 0).all())
        if is_sorted and (len(values) <= RANGES or not _wanders(catalog.sketches, np.abs(steps))):
            return ranks * min(RANGES, len(catalog) // 5) // len(values)
    return np.zeros(len(catalog), int)


def _wanders(sketches: np.ndarray, steps: np.ndarray) -> bool:
    """Whether the inputs drift, in steps unrelated to the target's. Then both only follow the time."""
    points = standardised(sketches)
    near, far = distances_at(points, 1), distances_at(points, 4)
    in_step = near.std() > 0 and steps.std() > 0 and np.corrcoef(near, steps)[0, 1] > 0.5
    return bool(np.median(far) > 1.5 * np.median(near) and not (in_step or is_sweep(points)))
