"""A finished run's weights, in the network or the module that they belong to."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from tdtrain.config.architecture import Architecture
from tdtrain.config.keys import is_object
from tdtrain.config.own_module import OwnModule, bare_model
from tdtrain.config.schema import Config
from tdtrain.data.description import Description
from tdtrain.data.scaled_model import ScaledModel, load_weights, predictor_of
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice
from tdtrain.runs.folder import RunFolder


class StoredModel:
    """Each call builds anew, on the CPU and in eval mode. `given` is a network to load the weights into."""

    def __init__(self, folder: RunFolder, trust_code: bool, given: nn.Module | None = None) -> None:
        self.folder, self.record, self.trust_code, self.given = folder, folder.record(), trust_code, given
        self.trained = folder
        """Where the weights and their description are."""
        self._unpicklable: dict[str, Any] = {}

    @cached_property
    def description(self) -> Description:
        return self.trained.description()

    def for_predicting(self) -> "StoredModel":
        """With the weights that were trained on all the data, if there are such."""
        if not self.folder.refit.exists():
            return self
        refit = StoredModel(self.folder, self.trust_code, copy.deepcopy(self.given))
        refit.trained, refit._unpicklable = self.folder.refit_folder, self._unpicklable
        return refit

    def predictor(self, lattice: Lattice | None = None, other_shape: str | None = None) -> ScaledModel:
        """What maps the task's `x` to its `y`."""
        has_network = self.record["architecture"] is not None
        if self.record.get("own_forward") or not has_network:
            if predictor := predictor_of(self.module(), None, self.description):
                return predictor.eval()
            if not has_network:
                raise UsageError(f"The module of {self.folder.path} has no forward(x). Use `run.module`.")
        return self.scaled(lattice, other_shape)

    def network(self) -> nn.Module | None:
        """The model that the module was given, if any."""
        if self.record["architecture"] is None:
            return None
        if self.record["description"] is not None:
            return self.scaled()
        architecture = self._architecture()
        with torch.random.fork_rng(devices=[]):
            network = bare_model(architecture.model, architecture.own_arguments())
        return self._loaded(network, self.folder.read_weights())

    def module(self) -> Any:
        if not self.record.get("module"):
            raise UsageError(f"{self.folder.path} was given no module. Its network is `run.model`.")
        section, network = self._or_kept("module", self.folder.module), self.network()
        with torch.random.fork_rng(devices=[]):
            module = OwnModule(section).build(network)
        _drop_average(module)
        weights = self.folder.read_weights(self.folder.module_weights if network is not None else None)
        # The run may have added a loss with weights of its own, which predictions do without.
        lacking = weights.keys() - module.state_dict().keys()
        if lacking := {name for name in lacking if not name.startswith("loss.")}:
            _build_late_weights(module)
        kept = lacking | (weights.keys() & module.state_dict().keys())
        return self._loaded(module, {name: weights[name] for name in kept})

    def hand_back(self, config: Config) -> None:
        """Give the caller's objects the tested weights, and copy those that the folder could not keep."""
        module = config.module.values() if config.module else {}
        for network in (config.model.spec, config.module and config.module.spec):
            if isinstance(network, nn.Module) and self.folder.weights.exists():
                _drop_average(network)
                load_weights(network, self.folder.read_weights(), strict=False)
        parts = {"module": module, "model": self.record["architecture"] and self._as_configured(config)}
        for name, part in parts.items():
            if is_object(getattr(part, "__dict__", part)) and not (self.folder.code / f"{name}.pkl").exists():
                self._unpicklable[name] = _copied(part)

    def scaled(self, lattice: Lattice | None = None, other_shape: str | None = None) -> ScaledModel:
        weights, description, architecture = (
            self.trained.read_weights(),
            self.description,
            self._architecture(),
        )
        if other_shape is not None:
            architecture = architecture.reading_other_shapes_as(other_shape)
        if lattice is not None:
            trained = description.lattice
            if (lattice.rank, lattice.time) != (trained.rank, trained.time):
                raise UsageError(
                    f"{self.folder.path} was trained on {trained}, and cannot run on the axes of {lattice}."
                )
            description = replace(description, lattice=trained.resized(lattice.shape, lattice.valid))
        with torch.random.fork_rng(devices=[]):  # the starting weights are discarded, and cost no draws
            scaled = architecture.build(description)
        self._loaded(scaled.model, weights)
        return scaled.eval()

    def _loaded(self, network: nn.Module, weights: dict[str, torch.Tensor]) -> nn.Module:
        try:
            load_weights(network, weights)
        except RuntimeError as error:
            raise UsageError(f"The weights of {self.folder.path} do not fit the model: {error}") from None
        return network.eval()

    def _architecture(self) -> Architecture:
        if self.given is None:
            return self._or_kept("model", self.folder.architecture)
        return Architecture(
            model=self.given, standardize=Architecture(**self.record["architecture"]).standardize
        )

    def _or_kept(self, name: str, read: Callable[[bool], Any]) -> Any:
        return _copied(self._unpicklable[name]) if name in self._unpicklable else read(self.trust_code)

    def _as_configured(self, config: Config) -> Architecture:
        """The stored architecture, with the objects in place of their names."""
        stored, model = Architecture(**self.record["architecture"]), config.model.values()
        objects = {key: model[key] for key in stored.options.keys() & model.keys() if is_object(model[key])}
        stored = replace(stored, options=stored.options | objects)
        if stored.mixer is not None:
            stored = replace(stored, mixer=config.mixer.spec, mixer_options=config.mixer.options)
        if stored.model is not None:
            return replace(stored, model=config.model.spec)
        return replace(stored, composition=model["composition"], mixers=model["mixers"] or {})


def _build_late_weights(module: Any) -> None:
    """Those that it makes in Lightning's hooks. A hook may go on to ask for a Trainer, and there is none."""
    for hook in (lambda: module.setup("fit"), module.configure_model):
        with torch.random.fork_rng(devices=[]), suppress(AttributeError, RuntimeError):
            hook()


def _drop_average(module: Any) -> None:
    """The tested weights are those of a `LatticeModule` that has adopted it."""
    if hasattr(module, "adopt_average"):
        module.adopt_average()


def _copied(value: Any) -> Any:
    """What cannot be pickled may not be copied either."""
    try:
        return copy.deepcopy(value)
    except TypeError:
        return value
