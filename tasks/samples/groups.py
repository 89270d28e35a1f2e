"""Which samples stay in one split: those that the user groups, and those that show themselves to be one."""

import re
from pathlib import PurePath
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tdtrain.data import Split
from tdtrain.errors import UsageError

from .catalog import Catalog
from .copies import NO_PAIRS, Pairs, in_a_row, near_copies, overlapping_windows

NUMBERED_PART = re.compile(r"(.*\d\D+)\d+\D*")  # patient03_slice12.png is a part of patient03_slice


def with_groups(catalogs: dict[Split, Catalog], groups: Any) -> dict[Split, Catalog]:
    """From `task.groups`, unless that names a column, which the catalogs then hold already."""
    if groups is None or "train" not in catalogs or catalogs["train"].groups[0]:
        return catalogs
    if not isinstance(groups, str):
        return catalogs | {"train": catalogs["train"].grouped(groups)}
    if not catalogs["train"].names[0]:
        raise UsageError(
            f"task.groups={groups} names no array or column, and the samples have no file names."
        )
    return {
        split: own.grouped(_matched(groups, own.names)) if own.names[0] else own
        for split, own in catalogs.items()
    }


def find_groups(catalog: Catalog, classes: np.ndarray, *, with_copies: bool) -> np.ndarray:
    """A number for each sample's group, counted in stored order."""
    pairs = [_sharing(catalog.groups, "")]
    if with_copies:
        guessed = [near_copies(catalog.sketches, classes), overlapping_windows(catalog.profiles)]
        if not pairs[0].size:
            guessed += [in_a_row(catalog.sketches, classes), _sharing(_named_wholes(catalog.names), "")]
        pairs += [_sharing(catalog.digests), *(_within_classes(found, classes) for found in guessed)]
    return _components(np.concatenate(pairs, 1), len(catalog))


def _matched(pattern: str, files: np.ndarray) -> np.ndarray:
    """What a regular expression, or its parentheses, match in each file's name, or else in its path."""
    try:
        search = re.compile(pattern).search
    except re.error as error:
        raise UsageError(f"task.groups={pattern} is no column, and no regular expression: {error}.") from None
    groups = []
    for file in files:
        if not (match := search(PurePath(file).name) or search(file)):
            raise UsageError(f"task.groups={pattern} is no column, and no pattern that {file} matches.")
        groups.append(" ".join(match.groups("") or [match[0]]))
    return np.array(groups)


def _sharing(values: np.ndarray, blank: Any = None) -> Pairs:
    """Each sample with the first that has its value."""
    _, first, kind_of = np.unique(values, return_index=True, return_inverse=True)
    return np.stack([np.arange(len(values)), first[kind_of]])[:, values != blank]


def _named_wholes(files: np.ndarray) -> np.ndarray:
    if len(set(files)) < len(files):  # a file of several samples is no part
        return np.full(len(files), "")
    matches = (NUMBERED_PART.fullmatch(PurePath(file).name) for file in files)
    return np.array([match[1] if match else "" for match in matches])


def _within_classes(pairs: Pairs, classes: np.ndarray) -> Pairs:
    """Without those of a group that is most of its class, since such a class could not be split."""
    if not pairs.size:
        return NO_PAIRS
    groups, class_of = _components(pairs, len(classes)), np.unique(classes, return_inverse=True)[1]
    shares = _sizes(groups * len(classes) + class_of) / _sizes(class_of)
    is_part = np.bincount(groups, shares) <= np.bincount(groups) / 2
    return pairs[:, is_part[groups[pairs[0]]]]


def _sizes(kinds: np.ndarray) -> np.ndarray:
    """For each sample, how many are of its kind."""
    _, kind_of, counts = np.unique(kinds, return_inverse=True, return_counts=True)
    return counts[kind_of]


def _components(pairs: Pairs, count: int) -> np.ndarray:
    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (count, count))
    labels = connected_components(graph, directed=False)[1]
    return np.unique(labels, return_index=True)[1].argsort().argsort()[labels]
