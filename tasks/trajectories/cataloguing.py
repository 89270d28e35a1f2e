"""What splitting needs to know of whole trajectories."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..samples.catalog import LONGEST_PROFILE, Catalog, profile
from .reading import Trajectory

MOST_READ = 2**27  # values, to see whether trajectories are overlapping stretches of one
LEAST_REPEATS = 5  # trajectories for each setting of the parameters, for those settings to be classes


def catalog_of(trajectories: Sequence[Trajectory], groups: Any) -> Catalog:
    """By their last frames, since trajectories with different parameters often share their first."""
    settings = [
        [float(values[number]) for values in source.parameters.values()] for source, number in trajectories
    ]
    catalog = Catalog.of(
        (source.read(number, source.length - 1, source.length).frames for source, number in trajectories),
        targets=[np.array(settings)] if len({*map(len, settings)}) == 1 else [],
        names=[source.path or "" for source, _ in trajectories],
        profiles=_along_time(trajectories),
    )
    labels = [str(setting) for setting in settings]
    catalog = catalog.labelled(labels if LEAST_REPEATS * len(set(labels)) <= len(labels) else None)
    return catalog.grouped(_column(trajectories, groups) if isinstance(groups, str) else None)


def _column(trajectories: Sequence[Trajectory], name: str) -> list[Any] | None:
    """A parameter, or an array with a value for each trajectory."""
    values = []
    for source, number in trajectories:
        if np.shape(column := {**(source.arrays or {}), **source.parameters}.get(name, ())) != (
            source.count,
        ):
            return None
        values.append(np.asarray(column)[number])
    return values


def _along_time(trajectories: Sequence[Trajectory]) -> list[np.ndarray]:
    length = min(LONGEST_PROFILE, *(source.length for source, _ in trajectories))
    first, number = trajectories[0]
    if len(trajectories) * length * first.read(number, 0, 1).frames.size > MOST_READ:
        return []
    frames = (np.nan_to_num(source.read(number, 0, length).frames[None]) for source, number in trajectories)
    return [np.concatenate([profile(own, axis=1) for own in frames])]
