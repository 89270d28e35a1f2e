"""A model as plain data, which is how a run folder stores it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from tdtrain.compose import COMPOSITIONS, Composition
from tdtrain.data.description import Description
from tdtrain.errors import UsageError, require_choice, suggestion
from tdtrain.mixers import MIXERS
from tdtrain.models.lattice_model import LatticeModel
from tdtrain.training.parts import UserPart
from tdtrain.training.predictor import Predictor

NOT_OPTIONS = {"self", "lattice", "plan", "mixer", "d_input", "d_output"}


@dataclass(frozen=True)
class Architecture:
    """Names are built-ins' or `file.py:Class`."""

    composition: str
    mixer: str
    mixer_options: dict[str, Any]
    mixers: dict[str, str]
    """The axes that have another mixer than `mixer`."""
    options: dict[str, Any]
    """The other arguments of `LatticeModel`."""

    @property
    def user_parts(self) -> list[UserPart]:
        names = (self.composition, self.mixer, *self.mixers.values())
        return [part for name in names if (part := UserPart.parse(name))]

    def relocated(self, move: Callable[[UserPart], UserPart]) -> "Architecture":
        def moved(name: str) -> str:
            return str(move(part)) if (part := UserPart.parse(name)) else name

        mixers = {axis: moved(name) for axis, name in self.mixers.items()}
        return replace(self, composition=moved(self.composition), mixer=moved(self.mixer), mixers=mixers)

    def build(self, description: Description) -> Predictor:
        """With fresh weights, from torch's global generator."""
        composition: Any = _find("composition", self.composition, COMPOSITIONS, Composition)
        _check_options("model", self.options, LatticeModel, *composition.mro()[:-2])
        mixer: Any = self._mixer(self.mixer)
        if self.mixers:
            by_axis = {axis: self._mixer(name) for axis, name in self.mixers.items()}
            mixer = dict.fromkeys(description.lattice.axis_names, mixer) | by_axis
        d_input = description.d_input * (1 + description.missing_inputs)
        model = LatticeModel(
            description.lattice, d_input, description.d_output, composition, mixer, **self.options
        )
        if description.zero_head:
            nn.init.zeros_(model.head.weight)
            nn.init.zeros_(model.head.bias)
        return Predictor(model, description)

    def _mixer(self, name: str) -> Callable[..., nn.Module]:
        mixer = _find("mixer", name, MIXERS, nn.Module)
        if name != self.mixer or not self.mixer_options:
            return mixer
        _check_options("mixer", self.mixer_options, mixer)
        return partial(mixer, **self.mixer_options)


def _find(what: str, name: str, built_in: dict[str, Any], base: type) -> Callable[..., Any]:
    if part := UserPart.parse(name):
        return part.load(base)
    require_choice(what, name, built_in)
    return built_in[name]


def _check_options(section: str, options: dict[str, Any], *takers: Callable[..., Any]) -> None:
    known = {name for taker in takers for name in inspect.signature(taker).parameters} - NOT_OPTIONS
    for key in options.keys() - known:
        raise UsageError(f"This {section} has no option {section}.{key}.{suggestion(key, known)}")
