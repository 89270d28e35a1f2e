"""The arguments that a `LatticeModel` was given and cannot obey."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tdtrain.compose import COMPOSITIONS, Composition
from tdtrain.compose.sweep import Sweep
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import TIME
from tdtrain.mixers import Attention
from tdtrain.models.choices import given_directions

USUAL_HEADS = 4
HARMLESS = ("mixer", "n_heads", "causal", "join_time", "chunk")
"""A loop over models gives these to all alike, and where they do nothing no result is wrong."""


def unmet_arguments(
    model: Any,
    mixer: Any,
    factories: Any,
    order: Sequence[str] | None,
    directions: str | Mapping[str, str] | None,
    position_scale: float,
) -> dict[str, str]:
    """The reason for each. An argument that is left at its default asks for nothing."""
    stack, unmet = model.stack, {}
    if order is not None and not stack.follows_plan:
        unmet["order"] = f"{type(stack).__name__} does not take the axes in turn. Use the axial composition"
    if directions is not None and (reason := next(_against_directions(model, directions), None)):
        unmet["directions"] = reason
    if isinstance(mixer, Mapping):
        used = ["attention", Attention, *(mixer.get(axis) for axis in stack.mixed_axes)]
        if idle := [axis for axis, choice in mixer.items() if choice not in used]:
            unmet["mixers"] = f"no layer runs a mixer along {' or '.join(idle)}"
    elif not stack.mixed_axes and mixer not in ("attention", Attention):
        unmet["mixer"] = f"{type(stack).__name__} runs no mixer on {model.lattice}. The kernel's is for time"
    if stack.n_heads != USUAL_HEADS and not _has_heads(stack, factories):
        unmet["n_heads"] = "no part of this model takes its number of heads from it"
    if position_scale != 1 and model.positions is None:
        unmet["position_scale"] = "only factorized, full and sincos positions have a size"
    if stack.chunk and not any(isinstance(part, Sweep) for part in stack.modules()):
        unmet["chunk"] = "no mixer is called"
    for key in ("causal", "join_time"):
        if not (getattr(stack, key, True) or model.lattice.time):
            unmet[key] = "the lattice has no time"
    return unmet


def refuse_unmet(unmet: Mapping[str, str]) -> None:
    for key, reason in unmet.items():
        if key not in HARMLESS:
            raise UsageError(f"{key} cannot be obeyed: {reason}.")
        warnings.warn(f"{key} has no effect: {reason}.", stacklevel=3)


def _against_directions(model: Any, directions: str | Mapping[str, str]) -> Iterator[str]:
    stack = model.stack
    asked = given_directions(directions, stack.lattice, stack.causal)
    if stack.causal and stack.lattice.time and asked.pop(TIME, "forward") != "forward":
        yield "time is causal. Set causal to false"
    asked = {axis: way for axis, way in asked.items() if way != "both"}
    if asked and not stack.follows_plan:
        yield f"{type(stack).__name__} mixes both ways. Use the axial composition"
    idle = [axis for axis in asked if all(step.axis != axis for step in stack.plan)]
    if idle and (isinstance(directions, Mapping) or len(idle) == len(asked)):
        yield f"no layer sweeps {' or '.join(idle)}"
    for index, axis in enumerate(stack.lattice.names):
        way = None if axis in idle else asked.get(axis)
        if way == "forward" and model.pool == "cls":
            yield f"the class token comes first along {axis}, so it would see nothing there. Pool by the mean"
        if way in ("forward", "backward") and not model.pool and _reads_neighbours(model, index):
            yield f"a token reads cells on both sides along {axis}. Set patch=1, overlap=0 and d_cell=0"


def _reads_neighbours(model: Any, axis: int) -> bool:
    return model.stem is not None or (model.patches is not None and model.patches.windows[axis] > 1)


def _has_heads(stack: Composition, factories: Any) -> bool:
    makers = factories.values() if isinstance(factories, Mapping) else [factories]
    given = [getattr(maker, "keywords", {}).get("n_heads") for maker in makers] if stack.mixed_axes else []
    held = [getattr(part, "n_heads", None) for part in stack.branches.modules()]
    return stack.n_heads in (*given, *held) or type(stack) not in COMPOSITIONS.values()
