"""From a model's `mixer`, `order` and `directions` to the factories and the plan of its composition."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import nn

from tdtrain.errors import UsageError, require_choice
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.plan import WAYS, ScanPlan
from tdtrain.mixers import MIXERS, Mixer

MixerChoice = str | Callable[..., nn.Module]
"""A built-in's name, or a class or function that takes `d_model`, and `n_heads` if it has that argument."""


Mixers = MixerChoice | Mapping[str, MixerChoice] | Sequence[MixerChoice | Mapping[str, MixerChoice]]
"""One for all layers, one for each axis, or a list by layer."""


def mixer_factories(mixer: Mixers, lattice: Lattice, d_model: int, n_heads: int) -> Any:
    """What a composition takes as its `mixer`: the same, with a factory of no arguments for each choice."""
    if isinstance(mixer, Sequence) and not isinstance(mixer, str):
        return [mixer_factories(choice, lattice, d_model, n_heads) for choice in mixer]
    if isinstance(mixer, Mapping):
        for axis in mixer:
            require_choice("axis", axis, lattice.axis_names)
        return {
            axis: mixer_factories(mixer.get(axis, "attention"), lattice, d_model, n_heads)
            for axis in lattice.axis_names
        }
    return _factory(mixer, d_model, n_heads)


def _factory(mixer: MixerChoice, d_model: int, n_heads: int) -> Any:
    if isinstance(mixer, str):
        require_choice("mixer", mixer, MIXERS)
        mixer = MIXERS[mixer]
    if isinstance(mixer, nn.Module) or not callable(mixer):
        return mixer
    takes = inspect.signature(mixer).parameters
    if not takes or getattr(mixer, "__init__", None) is nn.Module.__init__:
        return mixer
    if "n_heads" in takes and "n_heads" not in getattr(mixer, "keywords", ()):
        return partial(mixer, d_model, n_heads=n_heads)
    return partial(mixer, d_model)


class MixerFactory:
    """What a user's whole model is given as `mixer`. Each call makes a new one, `(M, L, D) -> (M, L, D)`.

    `d_model` may be left out if the model has that key. `n_heads` goes to a mixer that takes it.
    """

    def __init__(self, choice: MixerChoice, d_model: int | None) -> None:
        self.choice, self.d_model = choice, d_model

    def __call__(self, d_model: int | None = None, n_heads: int = 4) -> nn.Module:
        if (width := d_model or self.d_model) is None:
            raise UsageError("The model has no d_model key, so it must give the width: mixer(64).")
        factory = _factory(self.choice, width, n_heads)
        return copy.deepcopy(factory) if isinstance(factory, nn.Module) else factory()


def alternating_plain_modules(plan: ScanPlan, factories: Any, axes: Sequence[str]) -> ScanPlan:
    """A plain module may be one-way, so it is given each of `axes` in both orders by turns."""
    plain_axes = [
        [axis for axis in axes if _makes_plain_module(own[axis] if isinstance(own, Mapping) else own)]
        for own in (factories if isinstance(factories, list) else [factories])
    ]
    turns = {axis: cycle(("forward", "backward")) for axis in axes}
    return ScanPlan(
        (step.axis, next(turns[step.axis])) if step.axis in plain else step
        for step, plain in zip(plan, cycle(plain_axes or [[]]))
    )


def given_directions(
    directions: str | Mapping[str, str] | None, lattice: Lattice, causal: bool
) -> dict[str, str]:
    """By axis. One direction for all axes leaves causal time as it is."""
    if directions is None:
        return {}
    if not isinstance(directions, Mapping):
        require_choice("direction", directions, WAYS)
        return dict.fromkeys(two_way_axes(lattice, causal), directions)
    for axis, direction in directions.items():
        require_choice("axis", axis, lattice.axis_names)
        require_choice("direction", direction, WAYS)
    return dict(directions)


def cyclic_plan(
    lattice: Lattice, n_layers: int | None, order: Sequence[str] | None, directions: Mapping[str, str]
) -> ScanPlan:
    axes = order or lattice.long_axes or lattice.axis_names
    if isinstance(axes, str) or not isinstance(axes, Sequence):
        raise UsageError(f"order is a list of axis names, not {order!r}.")
    depth = max(4, 2 * len(axes)) if n_layers is None else n_layers
    return ScanPlan.cyclic(axes, depth, {axis: way for axis, way in directions.items() if axis in axes})


def two_way_axes(lattice: Lattice, causal: bool) -> tuple[str, ...]:
    return lattice.names if causal else lattice.axis_names


def _makes_plain_module(source: Any) -> bool:
    maker = source.func if isinstance(source, partial) else source
    if isinstance(maker, type):
        return not issubclass(maker, Mixer)
    if callable(source) and not isinstance(source, nn.Module):
        with torch.random.fork_rng(devices=[]):  # only calling a function shows what it makes
            source = source()
    return not isinstance(source, Mixer)
