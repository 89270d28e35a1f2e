"""Pairs of samples that are nearly one: noisy copies, overlapping windows, and frames or slices in a row."""

from collections.abc import Iterator

import numpy as np

from .catalog import multipliers

Pairs = np.ndarray
"""`(2, pairs)` indices of samples."""

NO_PAIRS = np.empty((2, 0), np.int32)
# Distances are squared.
GAP = 25  # copies are this many times closer to each other than to any other sample
FAR = 1 / 20  # of the usual distance. Where other samples are nearer than this, a gap may be chance
MOST_COPIES = 1 / 10  # of a class. A larger cluster is one of the ways that the class looks
IN_A_ROW = 1 / 3  # of the usual distance, for a sample to continue the one before it
BLOCK, SEARCHES = 1024, 2  # samples that are all compared with each other, and ways of dividing them so
FEWEST = 8  # samples, to tell what is usual
LONGEST_STRETCH = 32
SIEVE_BITS = 20  # of a hash, which are looked up before it is searched for
CHANCE = 1 / 10  # the share of the overlaps that may be coincidence


def near_copies(sketches: np.ndarray, classes: np.ndarray) -> Pairs:
    """Within each class, since a copy with another label cannot flatter."""
    points, found, rng = standardised(sketches), [NO_PAIRS], np.random.RandomState(0)
    for members in members_of(classes):
        for _ in range(SEARCHES if len(members) > BLOCK else 1):
            found += [block[_clustered(points[block])] for block in _blocks(points, members, rng)]
    return np.concatenate(found, 1)


def in_a_row(sketches: np.ndarray, classes: np.ndarray) -> Pairs:
    """Neighbours in stored order that look alike, in a class where most do."""
    points, found = standardised(sketches), [NO_PAIRS]
    for members in members_of(classes):
        steps, reach = _steps(points[members])
        found.append(np.stack([members[:-1], members[1:]])[:, steps < reach])
    return np.concatenate(found, 1)


def from_the_row(sketches: np.ndarray, classes: np.ndarray, count: int) -> Pairs:
    """Where the first `count` samples lie in a row: the others that are as close to one as its neighbours."""
    points, found, rng = standardised(sketches), [NO_PAIRS], np.random.RandomState(0)
    for members in members_of(classes):
        steps, reach = _steps(row := points[members[members < count]])
        for block in _blocks(points, members, rng) if reach and not is_sweep(row) else ():
            is_near = _distances(points[block]) < min(2 * np.median(steps), reach)
            found.append(block[np.stack(np.nonzero(is_near & (block[:, None] < count) & (block >= count)))])
    return np.concatenate(found, 1)


def overlapping_windows(profiles: list[np.ndarray]) -> Pairs:
    """Samples that hold the start of another, further along some axis."""
    return np.concatenate([NO_PAIRS, *map(_overlaps, profiles)], 1)


def is_sweep(points: np.ndarray) -> bool:
    """Whether they follow one parameter smoothly, so that twice as far in order is twice as far apart."""
    lag = max(len(points) // 16, 1)
    near, far = (np.median(distances_at(points, steps)) for steps in (lag, 2 * lag))
    return bool(1.7 * near < far < 2.3 * near)


def distances_at(points: np.ndarray, lag: int) -> np.ndarray:
    """Not squared."""
    return np.linalg.norm(points[lag:] - points[:-lag], axis=1)


def standardised(sketches: np.ndarray) -> np.ndarray:
    centred = sketches - sketches.mean(0)
    spread = centred.std(0)
    return (centred / np.where(spread > 0, spread, 1)).astype(np.float32)


def members_of(classes: np.ndarray) -> list[np.ndarray]:
    """The indices of each class, in order."""
    order = classes.argsort(kind="stable").astype(np.int32)
    return np.split(order, np.flatnonzero(classes[order][1:] != classes[order][:-1]) + 1)


def _steps(points: np.ndarray) -> tuple[np.ndarray, float]:
    """The distance from each point to the next, and the longest that continues a row: 0 if most do not."""
    steps = np.square(np.diff(points, axis=0)).sum(1)
    if len(points) < FEWEST:
        return steps, 0
    reach = IN_A_ROW * float(np.median(np.square(points - np.roll(points, len(points) // 2, 0)).sum(1)))
    return steps, reach if np.median(steps) < reach else 0


def _distances(points: np.ndarray) -> np.ndarray:
    centred = points - points.mean(0)
    squares = np.square(centred).sum(1)
    return squares[:, None] + squares - 2 * centred @ centred.T


def _blocks(points: np.ndarray, members: np.ndarray, rng: np.random.RandomState) -> Iterator[np.ndarray]:
    """Halved along random directions, which seldom parts close points, and keeps the cost near linear."""
    if len(members) <= BLOCK:
        yield members
        return
    along = points[members] @ rng.standard_normal(points.shape[1])
    for half in np.array_split(members[along.argsort(kind="stable")], 2):
        yield from _blocks(points, half, rng)


def _clustered(points: np.ndarray) -> Pairs:
    """Each point with those that lie before a wide gap in its distances."""
    if len(points) < FEWEST:
        return NO_PAIRS
    distances = _distances(points)
    usual = distances.mean(1)
    np.fill_diagonal(distances, np.inf)
    suspects = np.flatnonzero(GAP * distances.min(1) < usual)
    ranked, most = np.sort(distances[suspects]), max(int(MOST_COPIES * len(points)), 3)
    inner, outer = ranked[:, : most - 1], ranked[:, 1:most]
    is_gap = (outer > GAP * inner) & (outer > FAR * ranked[:, [len(points) // 2]])
    reach = np.where(is_gap, inner, -np.inf).max(1, keepdims=True)
    own, other = np.nonzero(distances[suspects] <= reach)
    return np.stack([suspects[own], other])


def _overlaps(profiles: np.ndarray) -> Pairs:
    """By the shortest stretch that seldom recurs by chance, as the same stretch reversed shows."""
    for quarters in (1, 2, 3):
        starts = profiles[:, : min(max(quarters * profiles.shape[1] // 4, 2), LONGEST_STRETCH)]
        pairs = _holding(profiles, starts)
        if not pairs.size or _holding(profiles, starts[:, ::-1]).size <= CHANCE * pairs.size:
            return pairs
    return NO_PAIRS


def _holding(profiles: np.ndarray, stretches: np.ndarray) -> Pairs:
    """Which profiles hold which stretches after their first place. A flat stretch says nothing."""
    length = stretches.shape[1]
    varied = np.flatnonzero(2 * np.count_nonzero(np.diff(stretches), axis=1) >= length)
    hashes, first = np.unique(stretches[varied] @ multipliers(length), return_index=True)
    found, may_be_known = [NO_PAIRS], np.zeros(2**SIEVE_BITS, bool)
    may_be_known[hashes >> 64 - SIEVE_BITS] = True
    for start in range(1, profiles.shape[1] - length + 1):
        held = profiles[:, start : start + length] @ multipliers(length)
        holders = np.flatnonzero(may_be_known[held >> 64 - SIEVE_BITS])
        nearest = hashes.searchsorted(held[holders]).clip(max=len(hashes) - 1)
        pairs = np.stack([holders, varied[first[nearest]]], dtype=np.int32)
        found.append(pairs[:, hashes[nearest] == held[holders]])
    return np.concatenate(found, 1)
