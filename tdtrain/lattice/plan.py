"""Which axis each layer sweeps, and in which direction."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tdtrain.errors import UsageError, require_choice
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.limits import require_size

DIRECTIONS = ("both", "forward", "backward")
WAYS = (*DIRECTIONS, "alternate")


class Step(NamedTuple):
    """One layer's sweep.

    A built-in mixer lets information flow `forward`, `backward` or `both` ways. A plain module is
    given the line in order, or reversed for `backward`.
    """

    axis: str
    direction: str = "both"


class ScanPlan:
    """One step per layer: `ScanPlan(["row", ("column", "backward")])`."""

    def __init__(self, steps: Iterable[str | Sequence[str]]) -> None:
        if isinstance(steps, str):
            raise UsageError(f"A plan is a list of steps, not {steps!r}.")
        self.steps = tuple(Step(step) if isinstance(step, str) else Step(*step) for step in steps)
        if not self.steps:
            raise UsageError("A plan needs at least one step.")
        for step in self.steps:
            require_choice("direction", step.direction, DIRECTIONS)

    @classmethod
    def cyclic(
        cls, axes: Sequence[str], n_layers: int, directions: str | Mapping[str, str] = "both"
    ) -> "ScanPlan":
        """Take `axes` in turn. `directions` is for all axes, or by name.

        Beside a step's own directions there is `alternate`: forward on one visit to an axis and backward
        on the next, which makes a one-way mixer two-way.
        """
        require_size("n_layers", n_layers)
        if not axes or isinstance(axes, str):
            raise UsageError(f"A cyclic plan needs a list of axis names, not {axes!r}.")
        by_axis = dict.fromkeys(axes, directions) if isinstance(directions, str) else directions
        for axis, direction in by_axis.items():
            require_choice("axis", axis, axes)
            require_choice("direction", direction, WAYS)
        steps, visits = [], Counter[str]()
        for layer in range(n_layers):
            axis = axes[layer % len(axes)]
            direction = by_axis.get(axis, "both")
            steps.append(
                (axis, ("forward", "backward")[visits[axis] % 2] if direction == "alternate" else direction)
            )
            visits[axis] += 1
        return cls(steps)

    def resolve(self, lattice: Lattice, *, warn: bool = True) -> tuple[Step, ...]:
        """The steps, once their names are checked. Warns of an axis along which nothing can flow."""
        for step in self.steps:
            require_choice("axis", step.axis, lattice.axis_names)
        swept = {step.axis for step in self.steps}
        missed = [axis for axis in lattice.long_axes if axis not in swept]
        if warn and missed:
            warnings.warn(
                f"Axis {', '.join(map(repr, missed))} is never swept, so no information moves along it. "
                "Add layers, or name it in the plan.",
                stacklevel=2,
            )
        return self.steps

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __repr__(self) -> str:
        return f"ScanPlan({[axis if way == 'both' else (axis, way) for axis, way in self.steps]})"
