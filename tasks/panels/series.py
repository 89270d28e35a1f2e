"""Which series a panel has, what is known of them, and where each lies on the lattice."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from tdtrain.data.description import Description
from tdtrain.lattice.geometry import TIME, Lattice

TARGET_AXIS = "target"
OPTIONAL_FACTS = ("future", "static", "categories", "nested")


@dataclass(frozen=True)
class SeriesIndex:
    """A key is a combination of labels that has data. A series is a key and a target.

    Arrays list them key by key, in the row-major order of the labels.
    """

    axes: dict[str, list[Any]]
    targets: list[str]
    covariates: list[str]
    keys: np.ndarray
    """Each key's place among all combinations of labels, ascending."""
    exists: np.ndarray
    """Boolean `(keys, targets)`."""
    units: dict[str, str] = field(default_factory=dict)
    future: list[str] = field(default_factory=list)
    static: list[str] = field(default_factory=list)
    categories: dict[str, list[str]] = field(default_factory=dict)
    """The texts of each covariate that is text. Its values are places in that list."""
    nested: list[str] = field(default_factory=list)
    """Axes that another one implies, as a region implies its state. The lattice does without them."""

    @classmethod
    def restore(cls, description: Description) -> Self:
        facts, arrays = description.facts, description.arrays
        keys, exists = arrays["keys"], arrays["exists"]
        added = {name: facts[name] for name in OPTIONAL_FACTS if name in facts}
        return cls(
            dict(facts["axes"]), facts["targets"], facts["covariates"], keys, exists, facts["units"], **added
        )

    def facts(self) -> dict[str, Any]:
        axes = [[name, labels] for name, labels in self.axes.items()]  # a list: their order matters
        facts = {"axes": axes, "targets": self.targets, "covariates": self.covariates, "units": self.units}
        return facts | {name: getattr(self, name) for name in OPTIONAL_FACTS if getattr(self, name)}

    def arrays(self) -> dict[str, np.ndarray]:
        return {"keys": self.keys, "exists": self.exists}

    @property
    def channels(self) -> list[str]:
        """The names of a panel's values."""
        return [*self.targets, *self.covariates, *self.future]

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(labels) for name, labels in self.axes.items()}

    @property
    def labels(self) -> dict[str, list[Any]]:
        """Every axis. Several targets are one more; so is a lone series."""
        if len(self.targets) == 1 and self.axes:
            return self.axes
        return self.axes | {unused_name(TARGET_AXIS, self.axes): self.targets}

    @property
    def lattice_sizes(self) -> dict[str, int]:
        return {name: len(labels) for name, labels in self.labels.items() if name not in self.nested}

    @property
    def cells(self) -> np.ndarray:
        """Each series' place in the flattened lattice."""
        if not self.nested:
            return self._flat
        places, sizes = self.places(), self.lattice_sizes
        return np.ravel_multi_index([places[axis] for axis in sizes], list(sizes.values()))

    def lattice(self, time: bool) -> Lattice:
        sizes = self.lattice_sizes
        valid = np.zeros(math.prod(sizes.values()), bool)
        valid[self.cells] = self.exists.ravel()
        names, shape = (
            [unused_name(name, sizes) if name == TIME else name for name in sizes],
            [*sizes.values()],
        )
        return Lattice(shape, names, None if valid.all() else valid.reshape(shape), time)

    def labels_on(self, lattice: Lattice) -> dict[str, list[Any]]:
        """For a `Description`: the labels of each axis that lies whole on `lattice`, as a tile's may not."""
        labels = [self.labels[axis] for axis in self.lattice_sizes]
        axes = zip(lattice.names, lattice.shape, labels, strict=False)  # an axis of leads may follow
        return {name: own for name, size, own in axes if len(own) == size}

    def places(self) -> dict[str, np.ndarray]:
        """For each axis, each series' place along it."""
        shape = [len(labels) for labels in self.labels.values()]
        return dict(zip(self.labels, np.unravel_index(self._flat, shape), strict=True))

    def names(self, series: np.ndarray, most: int = 5) -> str:
        places = self.places()
        shown = [
            " / ".join(str(self.labels[axis][places[axis][i]]) for axis in places) for i in series[:most]
        ]
        return "; ".join(shown) + (f" and {len(series) - most:,} more" if len(series) > most else "")

    def with_labels(self, axes: dict[str, list[Any]]) -> Self:
        """The same series, on axes that have more labels at their ends."""
        if not axes:
            return self
        places = np.unravel_index(self.keys, list(self.sizes.values()))
        return replace(self, axes=axes, keys=np.ravel_multi_index(places, [*map(len, axes.values())]))

    def keys_in(self, wider: "SeriesIndex") -> np.ndarray:
        """Each key's place in an index that was made by adding to this one."""
        return np.searchsorted(wider.keys, self.with_labels(wider.axes).keys)

    @property
    def _flat(self) -> np.ndarray:
        return (self.keys[:, None] * len(self.targets) + np.arange(len(self.targets))).ravel()


def unused_name(name: str, taken: Any) -> str:
    return unused_name(f"{name}_", taken) if name in taken else name
