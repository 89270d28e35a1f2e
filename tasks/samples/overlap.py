"""Knowing a sample again by a digest of its input, so that none is tested unawares after being trained on."""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np

from tdtrain.errors import UsageError, note

MAX_REMEMBERED = 2**20
SEEN, TESTED = "seen_digests", "test_digest"  # among a description's arrays


def digest(data: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], signed=True)


def array_digests(chunks: Iterable[np.ndarray]) -> np.ndarray:
    """One for each sample, the same in any type that holds its values."""
    digests = []
    for chunk in chunks:
        values = chunk.astype(np.float64, order="C")
        values[np.isnan(values)] = np.nan  # NaN has many bit patterns
        digests.append(np.array([digest(row.data) for row in values.reshape(len(values), -1)], np.int64))
    return np.concatenate(digests)


def remember(seen: np.ndarray, test: np.ndarray) -> dict[str, np.ndarray]:
    """What a run keeps. The smallest digests are a fair sample of all, which bounds the size."""
    return {SEEN: np.unique(seen)[:MAX_REMEMBERED], TESTED: np.array([digest(np.sort(test).data)])}


def is_own_test(kept: Mapping[str, np.ndarray], test: np.ndarray) -> bool:
    return TESTED in kept and kept[TESTED][0] == digest(np.sort(test).data)


def check_unseen(kept: Mapping[str, np.ndarray], test: np.ndarray, source: str, *, cut: bool = False) -> None:
    """Say if test samples were trained on. If `cut` anew from shuffled data, nobody chose them: refuse."""
    seen = kept.get(SEEN, ())  # an older run has none
    if not (count := int(np.isin(test, seen).sum())):
        return
    at_least = "At least " if len(seen) == MAX_REMEMBERED else ""
    fact = (
        f"{at_least}{count:,} of the {len(test):,} test samples from {source} were trained on or validated on"
    )
    if cut and not is_own_test(kept, test):
        raise UsageError(
            f"{fact}: the data or its split has changed since training. "
            "Restore it, or give unseen data as task.test_path."
        )
    note(f"{fact}: their inputs are the same. The test scores may be too good.")
