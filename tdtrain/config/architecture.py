"""A model as data, which is how a run folder and a checkpoint store it."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from tdtrain.compose import COMPOSITIONS, Composition
from tdtrain.compose.stack import is_worth_recomputing
from tdtrain.config.devices import world_size
from tdtrain.config.keys import TARGET, plain
from tdtrain.config.schema import Config, ModelConfig
from tdtrain.config.targets import (
    bound,
    instantiate,
    is_target,
    locate,
    parameters_of,
    require_keys,
    targets_in,
)
from tdtrain.data.description import Description
from tdtrain.data.pretraining import Masking, RestoringModel, restoring
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.errors import UsageError, note, require_choice
from tdtrain.lattice.geometry import TIME
from tdtrain.mixers import MIXERS
from tdtrain.models.autoencoder import MaskedAutoencoder
from tdtrain.models.choices import MixerFactory
from tdtrain.models.fno import FNO
from tdtrain.models.lattice_model import LatticeModel
from tdtrain.models.rival import Rival
from tdtrain.models.unet import UNet

NOT_OPTIONS = {
    "self",
    "lattice",
    "plan",
    "mixer",
    "d_input",
    "d_output",
    "encoding",
    "comes_back",
    "strict",
    "trained_shape",
}
NOT_RIVAL_OPTIONS = NOT_OPTIONS | {"pool", "mask_channel"}
RIVALS: dict[str, Callable[..., Rival]] = {"fno": FNO, "unet": UNet}
VIT_TOKENS = 256  # the most that `patch=auto` leaves a ViT


@dataclass(frozen=True)
class Architecture:
    """Each part is a built-in's name, a target, or an object from Python."""

    composition: Any = None
    mixer: Any = None
    mixer_options: dict[str, Any] = field(default_factory=dict)
    mixers: dict[str, Any] | list[Any] = field(default_factory=dict)
    """The axes that have another mixer than `mixer`, or a list by layer in its place."""
    options: dict[str, Any] = field(default_factory=dict)
    """The other arguments of the model."""
    model: Any = None
    """A rival's name or a user's whole model, in place of a composition. The user's may take `mixer`."""
    standardize: bool = True
    pretrain: dict[str, Any] | None = None
    """The `pretrain` keys, for a model that restores hidden inputs."""

    @classmethod
    def choose(cls, config: Config, description: Description) -> Self:
        """Every automatic choice is made here, so that a stored run does not depend on later defaults."""
        model, lattice = config.model, description.lattice
        if config.pretrain and not isinstance(model, ModelConfig):
            raise UsageError(
                f"pretrain gives the encoder only the visible tokens, which model={plain(model.spec)} cannot "
                "take. Use a composition, such as model=vit or model=axial."
            )
        description = restoring(description) if config.pretrain else description
        if not isinstance(model, ModelConfig) and not is_target(model.spec):
            require_keys("model", model.options, set(parameters_of(RIVALS[model.spec])) - NOT_RIVAL_OPTIONS)
            options = model.options | {"pool": description.pooled, "trained_shape": list(lattice.shape)}
            options["mask_channel"] = description.occupancy < 1 or not lattice.is_dense
            options["other_shape"] = _other_shape(options, description)
            return cls(options=options, model=model.spec, standardize=config.standardize is not False)
        if not isinstance(model, ModelConfig):
            return cls.of_own_model(config, standardize=config.standardize is True)
        if isinstance(model.mixers, dict) and TIME in model.mixers and not lattice.time:
            raise UsageError(
                f"model.mixers.time has no time axis to mix: the task gives the model {lattice}."
            )
        require_keys("model", model.options.keys() & NOT_OPTIONS, ())
        left_out = ("name", "composition", "mixers", "pretrained", "freeze")
        options = {key: value for key, value in model.values().items() if key not in left_out}
        options["pool"] = model.pool if description.pooled else None
        if model.stages and (model.n_layers == "auto" or "model.n_layers" not in config._given):
            options["n_layers"] = sum(model.stages)
        elif model.n_layers == "auto":
            options["n_layers"] = max(4, 2 * len(model.order or lattice.long_axes))
        options |= {"trained_shape": list(lattice.shape), "other_shape": _other_shape(options, description)}
        if model.patch == "auto":
            patch = description.patch
            while model.name == "vit" and math.prod(-(-size // patch) for size in lattice.shape) > VIT_TOKENS:
                patch *= 2
            options["patch"] = patch
        if model.checkpoint == "auto":  # decided here if the device is known, so that `cost` knows
            is_known = config.trainer.accelerator != "auto"
            options["checkpoint"] = (is_known and _recomputes(config, description, options)) or None
        mixer, scaled = config.mixer, config.standardize is not False
        chosen = cls(model.composition, mixer.spec, mixer.options, model.mixers or {}, options, None, scaled)
        return replace(chosen, pretrain=config.pretrain.values() if config.pretrain else None)

    def masking(self, description: Description) -> Masking | None:
        """What pretraining hides: whole tokens, so that the encoder does not pay for them."""
        if not self.pretrain:
            return None
        token = self.options.get("time_patch", 1), self.options["patch"]
        return Masking.of_tokens(self.pretrain["ratio"], self.pretrain["block"], description.lattice, *token)

    @classmethod
    def of_own_model(cls, config: Config, standardize: bool) -> Self:
        own = cls(options=config.model.options, model=config.model.spec, standardize=standardize)
        mixer = config.mixer
        return replace(own, mixer=mixer.spec, mixer_options=mixer.options) if config.uses("mixer") else own

    def own_arguments(self) -> dict[str, Any]:
        """What a user's whole model is built with, but for the data's sizes."""
        if self.mixer is None:
            return self.options
        return self.options | {"mixer": MixerFactory(self._mixer(self.mixer), self.options.get("d_model"))}

    def recorded_in(self, config: Config) -> Config:
        """With the choices in place of `auto`. Whether to recompute stays open, as it follows the device."""
        chosen = {"patch", "n_layers", "other_shape"} & self.options.keys() if self.is_built_in else ()
        keys = {key: self.options[key] for key in chosen}
        return config.changed(model=keys, standardize=self.standardize)

    def require_obeyed(self, config: Config, scaled: ScaledModel) -> None:
        """For a new run. A stored one is built as it was, and a preset's key may be for another model."""
        if not isinstance(config.model, ModelConfig) or not isinstance(scaled.model, LatticeModel):
            return
        unmet = {key if key == "mixer" else f"model.{key}": why for key, why in scaled.model.unmet.items()}
        if config.model.pool != "mean" and not scaled.description.pooled:
            unmet["model.pool"] = "the task has a target for each cell"
        is_usual = self.mixer == "attention" and not self.mixer_options
        if isinstance(self.mixers, list) and self.mixer not in self.mixers and not is_usual:
            unmet["mixer"] = "model.mixers gives every layer another one"
        given = {".".join(key.split(".")[:depth]) for key in config._given for depth in (1, 2)}
        for key, reason in unmet.items():
            if key in given and key in ("model.n_heads", "model.scan"):  # they may serve a sweep over mixers
                note(f"{key} has no effect: {reason}.")
            elif key in given or key == "model.directions":  # ignoring that one may leak the target
                raise UsageError(f"{key} cannot be obeyed: {reason}.")

    @property
    def is_built_in(self) -> bool:
        """Whether it can be built for any lattice, which a user's whole model may not allow."""
        return self.model is None or not is_target(self.model)

    @property
    def all_mixers(self) -> list[Any]:
        return [self.mixer, *(self.mixers.values() if isinstance(self.mixers, dict) else self.mixers)]

    @property
    def targets(self) -> list[Any]:
        """All the code that building it would run."""
        parts = (self.model, self.composition, *self.all_mixers)
        nested = targets_in([self.options, self.mixer_options])
        return [part for part in parts if part is not None and is_target(part)] + nested

    def reading_other_shapes_as(self, other_shape: str) -> Self:
        if not self.is_built_in:
            raise UsageError(
                "model.other_shape is for built-in models. Yours is given each lattice as it is."
            )
        unused = {"regrid": None} if other_shape == "larger" and self.model is None else {}
        return replace(self, options=self.options | unused | {"other_shape": other_shape})

    def with_parts(self, change: Callable[[Any], Any]) -> Self:
        mixers = self._each_of_mixers(change)
        parts = {key: change(getattr(self, key)) for key in ("model", "composition", "mixer")}
        return replace(self, mixers=mixers, **parts)

    def build(self, description: Description) -> ScaledModel:
        """With fresh weights, from torch's global generator. A model that is an object keeps its own."""
        description = restoring(description) if self.pretrain else description
        flags = description.missing_inputs and (self.standardize or self.is_built_in)
        d_input = description.d_input * (1 + flags)
        if not self.is_built_in:
            return ScaledModel(self._own_model(description, d_input), description, self.standardize, flags)
        model: LatticeModel | Rival
        if self.model is None:
            model = self._lattice_model(description, d_input)
        else:
            require_choice("model", self.model, RIVALS)
            model = RIVALS[self.model](description.lattice, d_input, description.d_output, **self.options)
        if description.zero_head:
            nn.init.zeros_(model.head.weight)
            nn.init.zeros_(model.head.bias)
        return (RestoringModel if self.pretrain else ScaledModel)(model, description, self.standardize, flags)

    def _each_of_mixers(self, change: Callable[[Any], Any]) -> Any:
        if isinstance(self.mixers, dict):
            return {axis: change(name) for axis, name in self.mixers.items()}
        return [change(name) for name in self.mixers]

    def _own_model(self, description: Description, d_input: int) -> nn.Module:
        found = locate(self.model, nn.Module)
        if isinstance(found, nn.Module):
            require_keys("model", self.options, ())
            return found
        sizes = {"lattice": description.lattice, "d_input": d_input, "d_output": description.d_output}
        model = instantiate({TARGET: found} | self.own_arguments(), "model", **sizes)
        if not isinstance(model, nn.Module):
            raise UsageError(f"model must be a torch.nn.Module, not {model!r}.")
        return model

    def _lattice_model(self, description: Description, d_input: int) -> LatticeModel:
        composition = _find("composition", self.composition, COMPOSITIONS, Composition)
        if not (inspect.isclass(composition) and issubclass(composition, Composition)):
            raise UsageError(f"model.composition must be a subclass of Composition, not {composition!r}.")
        known = {name for kind in (LatticeModel, *composition.mro()[:-2]) for name in parameters_of(kind)}
        require_keys("model", self.options.keys() - {"trained_shape"}, known - NOT_OPTIONS)
        mixer: Any = self._mixer(self.mixer)
        if isinstance(self.mixers, list):
            mixer = self._each_of_mixers(self._mixer)
        elif by_axis := self._each_of_mixers(self._mixer):
            mixer = dict.fromkeys(description.lattice.axis_names, mixer) | by_axis
        kind: Callable[..., LatticeModel] = LatticeModel
        if self.pretrain:
            decoder = {key: self.pretrain[key] for key in ("d_decoder", "decoder_layers")}
            kind = partial(MaskedAutoencoder, **decoder, steps=description.steps)
        return kind(
            description.lattice,
            d_input,
            description.d_output,
            composition,
            mixer,
            strict=False,
            **self.options,
        )

    def _mixer(self, spec: Any) -> Any:
        mixer = _find("mixer", spec, MIXERS, nn.Module)
        options = self.mixer_options if spec is self.mixer or spec == self.mixer else {}
        options = {key: value for key, value in instantiate(options, "mixer").items() if key != "_partial_"}
        if isinstance(mixer, nn.Module):
            require_keys("mixer", options, ())
        if not options:
            return mixer
        require_keys("mixer", options.keys() & {"d_model"}, ())
        return bound(mixer, options, "mixer")


def _other_shape(options: dict[str, Any], description: Description) -> str:
    if options["other_shape"] != "auto":
        return options["other_shape"]
    return "finer" if options.get("regrid") else description.other_shape


def _recomputes(config: Config, description: Description, options: dict[str, Any]) -> bool:
    lattice, patch = description.lattice, options["patch"]
    cells = config.batch_size * description.steps * description.occupancy * lattice.n_valid
    cells /= world_size(config.trainer) * options["time_patch"]
    tokens = cells / (patch**lattice.rank if isinstance(patch, int) else math.prod(patch))
    blocks = options["n_layers"] * (1 + bool(options["mlp_ratio"]))
    return is_worth_recomputing(
        tokens * options["d_model"] * blocks, torch.device(config.trainer.accelerator)
    )


def _find(what: str, spec: Any, built_in: dict[str, Any], base: type) -> Any:
    if is_target(spec):
        return locate(spec, base)
    require_choice(what, spec, built_in)
    return built_in[spec]
