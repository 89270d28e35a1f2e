"""The arguments that a `LatticeModel` was given and cannot obey."""

import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tdtrain.compose import COMPOSITIONS, Composition, Flatten, Window
from tdtrain.compose.sweep import Sweep
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import TIME
from tdtrain.mixers import Attention
from tdtrain.models.choices import given_directions

USUAL_HEADS = 4
HARMLESS = ("mixer", "n_heads", "causal", "join_time", "chunk", "scan")
"""A loop over models gives these to all alike, and where they do nothing no result is wrong."""


class Asked(NamedTuple):
    """The arguments that a built model no longer shows."""

    mixer: Any
    order: Sequence[str] | None
    directions: str | Mapping[str, str] | None
    position_scale: float
    n_layers: int | None
    stages: Sequence[int] | None
    time_patch: int


def unmet_arguments(model: Any, asked: Asked, factories: Any) -> dict[str, str]:
    """The reason for each. An argument that is left at its default asks for nothing."""
    stack, mixer, directions = model.stack, asked.mixer, asked.directions
    unmet = dict(_against_the_arrangement(model, asked))
    if asked.order is not None and not stack.follows_plan:
        unmet["order"] = f"{type(stack).__name__} does not take the axes in turn. Use the axial composition"
    if directions is not None and (reason := next(_against_directions(model, directions), None)):
        unmet["directions"] = reason
    if isinstance(mixer, Mapping):
        used = ["attention", Attention, *(mixer.get(axis) for axis in stack.mixed_axes)]
        if idle := [axis for axis, choice in mixer.items() if choice not in used]:
            unmet["mixers"] = f"no layer runs a mixer along {' or '.join(idle)}"
    elif not stack.mixed_axes and mixer not in ("attention", Attention):
        key = "mixers" if isinstance(factories, list) else "mixer"
        unmet[key] = f"{type(stack).__name__} runs no mixer on {model.lattice}. The kernel's is for time"
    elif isinstance(factories, list) and len(factories) > len(stack.plan):
        unmet["mixers"] = f"there are {len(factories)} of them for {len(stack.plan)} layers"
    if stack.mlp != "gelu" and not stack.mlp_ratio:
        unmet["mlp"] = "mlp_ratio=0 leaves the MLP out"
    if stack.n_heads != USUAL_HEADS and not _has_heads(stack, factories):
        unmet["n_heads"] = "no part of this model takes its number of heads from it"
    if asked.position_scale != 1 and model.positions is None:
        unmet["position_scale"] = "only factorized, full and sincos positions have a size"
    if stack.chunk and not any(isinstance(part, Sweep) for part in stack.modules()):
        unmet["chunk"] = "no mixer is called"
    for key in ("causal", "join_time"):
        if not (getattr(stack, key, True) or model.lattice.time):
            unmet[key] = "the lattice has no time"
    return unmet


def refuse_options_of_others(composition: str, options: Iterable[str]) -> None:
    for key in options:
        owners = [
            name
            for name, kind in COMPOSITIONS.items()
            if any(key in inspect.signature(base).parameters for base in kind.mro()[:-2])
        ]
        if owners and composition not in owners:
            raise UsageError(
                f"{key} is for the composition {' or '.join(owners)}, and not for {composition}."
            )


def refuse_unmet(unmet: Mapping[str, str]) -> None:
    for key, reason in unmet.items():
        if key not in HARMLESS:
            raise UsageError(f"{key} cannot be obeyed: {reason}.")
        warnings.warn(f"{key} has no effect: {reason}.", stacklevel=3)


def _against_the_arrangement(model: Any, asked: Asked) -> Iterator[tuple[str, str]]:
    """Of cells in tokens, windows, scans and stages."""
    stack = model.stack
    if asked.time_patch > 1 and not model.lattice.time:
        yield "time_patch", "the lattice has no time"
    if asked.stages is not None and asked.n_layers not in (None, sum(asked.stages)):
        yield "n_layers", f"stages={list(asked.stages)} has {sum(asked.stages)} layers. Leave it out"
    if stack.coarser and not model.lattice.rank:
        yield "stages", "they merge cells in space, and the lattice has only time"
    if model.pool == "cls" and stack.coarser:
        yield "pool", "stages would merge the class token with its neighbours. Pool by the mean"
    if model.pool == "cls" and isinstance(stack, Window) and not stack.covers_lattice:
        yield "pool", "the class token would see only the window that it lies in. Pool by the mean"
    if isinstance(stack, Flatten) and stack.scan != "raster":
        if not stack.n_scans:
            yield "scan", "attention is blind to the order of the cells"
        elif stack.lattice.rank < 2 and stack.scan != "cyclic":
            yield "scan", f"on one axis, {stack.scan} is the raster"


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
        if way in ("forward", "backward") and not model.pool and stack.coarser:
            yield f"a coarse cell holds cells on both sides along {axis}. Leave out stages"
    if asked.get(TIME) in ("forward", "backward") and not model.pool and model.tubelets is not None:
        yield "a token reads steps on both sides. Set time_patch=1"


def _reads_neighbours(model: Any, axis: int) -> bool:
    return model.stem is not None or (model.patches is not None and model.patches.windows[axis] > 1)


def _has_heads(stack: Composition, factories: Any) -> bool:
    by_layer = factories if isinstance(factories, list) else [factories]
    makers = [maker for own in by_layer for maker in (own.values() if isinstance(own, Mapping) else [own])]
    given = [getattr(maker, "keywords", {}).get("n_heads") for maker in makers] if stack.mixed_axes else []
    held = [getattr(part, "n_heads", None) for part in stack.branches.modules()]
    return stack.n_heads in (*given, *held) or type(stack) not in COMPOSITIONS.values()
