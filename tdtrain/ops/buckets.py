"""Sorting lines of uneven length into a few buckets, each padded to its longest."""

from itertools import accumulate, pairwise

MOST_SLOTS = 1.3  # for each cell

Histogram = list[tuple[int, int]]
"""Each length with its number of lines, longest first."""


def buckets_of(histogram: Histogram) -> list[Histogram]:
    """The histogram in parts. It is cut where that saves the most padding, until little enough is left."""
    before = [0, *accumulate(lines for _, lines in histogram)]
    cells = sum(length * lines for length, lines in histogram)
    cuts, slots = [0, len(histogram)], histogram[0][0] * before[-1]
    while slots > MOST_SLOTS * cells:
        saving, cut = max(
            ((histogram[start][0] - histogram[cut][0]) * (before[stop] - before[cut]), cut)
            for start, stop in pairwise(cuts)
            for cut in range(start + 1, stop)
        )
        cuts, slots = sorted([*cuts, cut]), slots - saving
    return [histogram[start:stop] for start, stop in pairwise(cuts)]
