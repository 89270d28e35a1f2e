"""Cutting samples into splits: in stored order and within each class, or after a shuffle."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field

from tdtrain.data import Split
from tdtrain.data.draws import generator
from tdtrain.errors import UsageError

from .catalog import Catalog
from .copies import members_of
from .groups import find_groups
from .independence import WAY_OUT
from .sorting import sorted_ranges

Shares = Annotated[Sequence[Annotated[float, Field(ge=0)]], Field(min_length=3, max_length=3)]
"""Train, validation and test: fractions that add up to 1, or numbers of samples."""
Rows = dict[Split, np.ndarray]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
GOLDEN_RATIO = 0.618034  # its multiples spread evenly round a circle


class Cut(NamedTuple):
    rows: Rows
    method: str
    """In words, for the run's summary."""


def split_sizes(shares: Shares, n: int, given: dict[Split, int]) -> dict[Split, int]:
    """Of the splits that are cut from `n` samples, and of those that have samples of their own."""
    wanted = dict(zip(SPLITS, shares, strict=True))
    counted = all(share == int(share) for share in shares) and sum(shares) > 1
    if not counted and abs(sum(shares) - 1) > 1e-6:
        raise UsageError(f"task.split={list(shares)} must add up to 1, or be three numbers of samples.")
    held_out = [split for split in SPLITS[1:] if split not in given]
    sizes = {split: int(wanted[split]) if counted else max(round(wanted[split] * n), 1) for split in held_out}
    sizes["train"] = int(wanted["train"]) if counted else n - sum(sizes.values())
    if n and (min(sizes.values()) < 1 or sum(sizes.values()) > n or not all(map(wanted.get, sizes))):
        raise UsageError(
            f"task.split={list(shares)} cannot be cut from {n:,} samples: each split needs at least one."
        )
    return sizes | {split: (counted and int(wanted[split])) or size for split, size in given.items()}


def some_of(n: int, size: int, split: Split, seed: int) -> np.ndarray:
    """The rows of a split that has `n` samples of its own."""
    return torch.randperm(n, generator=generator("split", split, seed))[:size].sort().values.numpy()


def cut_shuffled(catalog: Catalog, sizes: dict[Split, int], rng: torch.Generator) -> Cut:
    """Only `task.groups` keeps samples together."""
    groups = find_groups(catalog, catalog.classes, with_copies=False)
    order = torch.randperm(int(groups.max()) + 1, generator=rng).numpy()
    return Cut(_deal(groups, order, sizes), f"shuffled{_kept_whole(groups)}")


def cut_in_order(catalog: Catalog, sizes: dict[Split, int], seed: int, *, with_copies: bool) -> Cut:
    """The last samples of each class are held out. A `seed` other than 0 takes another stretch for last."""
    stored = catalog.stored_order()
    catalog = catalog.take(stored)
    ranges, within = sorted_ranges(catalog), ", within each class" if catalog.classes.any() else ""
    classes = ranges if ranges.any() else catalog.classes
    within = ", within each range of the sorted targets" if ranges.any() else within
    groups = find_groups(catalog, classes, with_copies=with_copies)
    counts, first = np.bincount(groups), np.unique(groups, return_index=True)[1]
    lateness = np.empty(len(counts))
    for members in members_of(classes[first]):
        members = np.roll(members, round(seed * GOLDEN_RATIO % 1 * len(members)))
        lateness[members] = (counts[members].cumsum() - counts[members] / 2) / counts[members].sum()
    from_last = {split: sizes[split] for split in reversed(SPLITS) if split in sizes}
    rows = _deal(groups, lateness.argsort(kind="stable")[::-1], from_last)
    method = f"in stored order{within}{_kept_whole(groups)}"
    return Cut({split: np.sort(stored[own]) for split, own in rows.items()}, method)


def traded(rows: Rows, is_fair: np.ndarray) -> Rows:
    """Test samples that are not fair change places with the last fair ones of the other splits in `rows`."""
    others = np.concatenate([own for split, own in rows.items() if split != "test"])
    spare, unfair = np.sort(others[is_fair[others]])[::-1], rows["test"][~is_fair[rows["test"]]]
    count, moved = min(len(spare), len(unfair)), np.arange(len(is_fair))
    moved[spare[:count]], moved[unfair[:count]] = unfair[:count], spare[:count]
    return {split: np.sort(moved[own]) for split, own in rows.items()}


def _deal(groups: np.ndarray, order: np.ndarray, sizes: dict[Split, int]) -> Rows:
    """Whole groups, in that `order`, to one split after another. Each comes as near to its size as it can."""
    if len(order) < len(sizes):
        raise UsageError(
            f"The {len(groups):,} samples are copies, overlapping windows or task.groups of only "
            f"{len(order)} thing(s), too few for {len(sizes)} independent splits. Add data or give a test "
            f"set. {WAY_OUT}"
        )
    ends, rows, start = np.bincount(groups)[order].cumsum(), Rows(), 0
    spare = len(groups) - sum(sizes.values())
    for later, (split, size) in zip(reversed(range(len(sizes))), sizes.items(), strict=True):
        dealt = ends[start : len(order) - later] - (ends[start - 1] if start else 0)
        stop = start + 1 + int(np.abs(dealt - size).argmin()) if later or spare else len(order)
        rows[split], start = np.flatnonzero(np.isin(groups, order[start:stop])), stop
    return rows


def _kept_whole(groups: np.ndarray) -> str:
    return f"; {groups.max() + 1:,} groups are kept whole" if groups.max() + 1 < len(groups) else ""
