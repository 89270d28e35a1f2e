"""Cutting samples into splits: in stored order and within each class, or after a shuffle."""

import re
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field

from tdtrain.data import Split
from tdtrain.data.draws import generator
from tdtrain.errors import UsageError

from .catalog import Catalog
from .copies import members_of, standardised
from .groups import find_groups
from .independence import WAY_OUT

Shares = Annotated[Sequence[Annotated[float, Field(ge=0)]], Field(min_length=3, max_length=3)]
"""Train, validation and test: fractions that add up to 1, or numbers of samples."""
Rows = dict[Split, np.ndarray]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
RANGES = 10  # of a sorted target, each of which is split as a class is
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
    stored = _natural_order(catalog.names)
    catalog = catalog.take(stored)
    classes, within = catalog.classes, ", within each class"
    if (classes == classes[0]).all():
        classes = _sorted_ranges(catalog)
        within = ", within each range of the sorted targets" if classes.any() else ""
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


def _natural_order(names: np.ndarray) -> np.ndarray:
    """frame9 comes before frame10."""
    if not names[0]:
        return np.arange(len(names))
    return np.argsort(
        [re.sub(r"\d+", lambda number: number[0].zfill(20), name) for name in names], kind="stable"
    )


def _sorted_ranges(catalog: Catalog) -> np.ndarray:
    """The range that each target lies in, if the samples are sorted by it. Otherwise 0 for all."""
    for target in catalog.targets.T if len(catalog) >= RANGES else ():
        steps, (values, ranks) = np.diff(target), np.unique(target, return_inverse=True)
        is_sorted = len(values) > 1 and ((steps >= 0).all() or (steps <= 0).all())
        if is_sorted and (len(values) <= RANGES or not _wanders(catalog.sketches, np.abs(steps))):
            return ranks * min(RANGES, len(catalog) // 5) // len(values)
    return np.zeros(len(catalog), int)


def _wanders(sketches: np.ndarray, steps: np.ndarray) -> bool:
    """Whether the inputs drift, in steps unrelated to the target's. Then both only follow the time."""
    points = standardised(sketches)
    near, far = (np.linalg.norm(points[lag:] - points[:-lag], axis=1) for lag in (1, 4))
    in_step = near.std() > 0 and steps.std() > 0 and np.corrcoef(near, steps)[0, 1] > 0.5
    return bool(np.median(far) > 1.5 * np.median(near) and not in_step)
