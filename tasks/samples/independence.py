"""Keeping the test split apart from what a run, and the runs that it started from, have seen."""

from collections.abc import Mapping

import numpy as np

from tdtrain.data import Split
from tdtrain.errors import UsageError, note

from ..values import needs_double
from .catalog import SKETCH, Catalog
from .copies import Pairs, from_the_row, near_copies, overlapping_windows
from .sorting import sorted_ranges

Seen = Mapping[str, np.ndarray]
"""Among a description's arrays."""

DIGESTS, SKETCHES, CLASSES, OWN_TEST = "seen_digests", "seen_sketches", "seen_classes", "test_digests"
NOTHING_SEEN: Seen = {
    DIGESTS: np.empty(0, np.int64),
    SKETCHES: np.empty((0, SKETCH), np.float32),
    CLASSES: np.empty(0, np.int64),
    OWN_TEST: np.empty(0, np.int64),
}
MOST_SKETCHES = 2**14
LEAST_KEPT = 1 / 4  # of the training split
WAY_OUT = "If samples that look alike are independent, set task.allow_copies=true."


def seen_in(*catalogs: Catalog) -> Seen:
    parts = ({DIGESTS: seen.digests, SKETCHES: seen.sketches, CLASSES: seen.classes} for seen in catalogs)
    return joined(*parts)


def joined(*parts: Seen) -> Seen:
    """Every digest, and an even choice of the sketches, which bounds their size."""
    digests, sketches, classes = (
        np.concatenate([part.get(key, NOTHING_SEEN[key]) for part in parts])
        for key in (DIGESTS, SKETCHES, CLASSES)
    )
    stride = max(-(-len(sketches) // MOST_SKETCHES), 1)
    sketches = sketches[::stride].astype(
        np.float64 if len(sketches) and needs_double(sketches) else np.float32
    )
    return {DIGESTS: np.unique(digests), SKETCHES: sketches, CLASSES: classes[::stride]}


def copies_of(seen: Seen, catalog: Catalog) -> np.ndarray:
    """Which samples copy, or nearly copy, one that was `seen`. A run's own test samples were found not to."""
    seen = {**NOTHING_SEEN, **seen}
    copied, is_new = np.isin(catalog.digests, seen[DIGESTS]), ~np.isin(catalog.digests, seen[OWN_TEST])
    if not (len(seen[SKETCHES]) and is_new.any()):
        return copied
    sketches = np.concatenate([catalog.sketches, seen[SKETCHES]])
    classes = np.append(catalog.classes, seen[CLASSES])
    pairs = near_copies(sketches, classes)
    if classes.any() and not classes.all():  # a sample with no class may be a copy of any
        pairs = np.concatenate([pairs, near_copies(sketches, np.zeros_like(classes))], 1)
    return copied | (is_new & _paired_with_later(pairs, len(catalog)))


def is_own_test(seen: Seen, catalog: Catalog) -> np.ndarray:
    """Which samples a run has tested. One that does not say may have tested any."""
    return np.isin(catalog.digests, seen.get(OWN_TEST, catalog.digests))


def unseen(test: Catalog, seen: Seen) -> np.ndarray:
    """Which test samples may be scored."""
    copied = copies_of(seen, test)
    if copied.all():
        raise UsageError(
            f"All {len(test):,} test samples are copies of samples that were trained on or validated on, "
            f"so none can be scored. Give other data to test on. {WAY_OUT}"
        )
    if copied.any():
        note(
            f"{copied.sum():,} of the {len(test):,} test samples are copies of samples that were trained "
            "on or validated on, and are left out."
        )
    return ~copied


def independent(train: Catalog, held_out: Mapping[Split, Catalog]) -> np.ndarray:
    """Which training samples are kept: those that no held-out sample copies, overlaps or is grouped with."""
    order = train.stored_order()
    related = {
        split: _related(train.take(order), other)[order.argsort()] for split, other in held_out.items()
    }
    dropped = related.pop("test", np.zeros(len(train), bool))
    if dropped.mean() > 1 - LEAST_KEPT:
        raise UsageError(
            f"{dropped.sum():,} of the {len(train):,} training samples overlap a test sample, nearly copy "
            "one or share its group, so the scores would flatter. Keep windows in the order of time, and "
            f"each group in one split. {WAY_OUT}"
        )
    if (with_val := dropped | related.get("val", False)).mean() <= 1 - LEAST_KEPT:
        dropped = with_val
    else:
        note("Most training samples recur in validation, so it cannot tell overfitting. The test split can.")
    if dropped.any():
        note(
            f"{dropped.sum():,} of the {len(train):,} training samples are left out, since they overlap a "
            "held-out sample, nearly copy one or share its group."
        )
    return ~dropped


def _related(train: Catalog, other: Catalog) -> np.ndarray:
    def both(own: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        """Trajectories may be of other lengths."""
        return np.concatenate([own[:, : theirs.shape[1]], theirs[:, : own.shape[1]]])

    sketches, classes = both(train.sketches, other.sketches), np.append(train.classes, other.classes)
    pairs = [
        near_copies(sketches, classes),
        overlapping_windows([*map(both, train.profiles, other.profiles)]),
    ]
    if not sorted_ranges(train).any():
        pairs.append(from_the_row(sketches, classes, len(train)))
    return (
        _paired_with_later(np.concatenate(pairs, 1), len(train))
        | np.isin(train.digests, other.digests)
        | np.isin(train.groups, other.groups[other.groups != ""])
    )


def _paired_with_later(pairs: Pairs, count: int) -> np.ndarray:
    """Which of the first `count` samples are paired with one of the others."""
    earlier, later = pairs.min(0), pairs.max(0)
    return np.isin(np.arange(count), earlier[later >= count])
