"""Dealing the slices of one axis to processes, so that each gets as many present cells as the others."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tdtrain.lattice.slab import even_edges

NEARLY_AS_GOOD = 1.03  # neighbouring slices stay together unless that costs more than this in balance


class Cut(NamedTuple):
    """`owners[i]` is the process that holds slice i along `dim` of `(B, [T,] *shape)`."""

    dim: int
    owners: tuple[int, ...]

    def keeps_together(self, bundles: np.ndarray) -> bool:
        """Whether all the slices with one number in `bundles` are on one process."""
        return len({*zip(bundles.tolist(), self.owners, strict=True)}) == len(np.unique(bundles))


def even_cut(dim: int, length: int, count: int) -> Cut:
    """Equal numbers of slices, as the data comes."""
    return Cut(dim, tuple(np.repeat(range(count), np.diff(even_edges(length, count))).tolist()))


def balanced_cut(dim: int, cells: np.ndarray, bundles: np.ndarray, count: int) -> Cut:
    """`cells` counts the present ones in each slice. Slices with one number in `bundles` stay together."""
    bundles = np.unique(bundles, return_inverse=True)[1]
    loads = np.bincount(bundles, cells)
    ways = [np.array(even_cut(dim, len(loads), count).owners), _in_order(loads, count), _dealt(loads, count)]
    fullest = [np.bincount(owners, loads).max() for owners in ways]
    best = next(way for way, most in zip(ways, fullest, strict=True) if most <= min(fullest) * NEARLY_AS_GOOD)
    return Cut(dim, tuple(best[bundles].tolist()))


def imbalance(owners: Sequence[int], cells: np.ndarray, count: int) -> float:
    """The fullest process's cells over the mean."""
    return np.bincount(owners, cells).max() * count / max(cells.sum(), 1)


def _in_order(loads: np.ndarray, count: int) -> np.ndarray:
    middles = loads.cumsum() - loads / 2
    return np.minimum(middles * count // max(loads.sum(), 1), count - 1).astype(int)


def _dealt(loads: np.ndarray, count: int) -> np.ndarray:
    """The heaviest first, each to the process that has least."""
    owners, held = np.zeros(len(loads), int), [(0.0, rank) for rank in range(count)]
    for index in np.argsort(-loads, kind="stable"):
        load, owners[index] = held[0]
        heapq.heapreplace(held, (load + loads[index], owners[index]))
    return owners
