"""A user's LightningModule, as a run uses it for predictions and builds it again."""

import inspect
from typing import Any

from torch import nn

from tdtrain.config.own_module import OwnModule
from tdtrain.data.description import Description
from tdtrain.data.scaled_model import ScaledModel, load_weights
from tdtrain.errors import UsageError
from tdtrain.runs.folder import RunFolder


def has_own_forward(module: Any) -> bool:
    return not type(module).forward.__module__.startswith(
        ("tdtrain.training.", "lightning.", "torch.nn.modules.module")
    )


def predictor_of(module: Any, model: nn.Module | None, description: Description) -> ScaledModel | None:
    """What maps a task's `x` to its `y`, if anything: the module's own `forward`, or else its model."""
    if has_own_forward(module):
        further = list(inspect.signature(module.forward).parameters.values())[1:]
        required = {
            name.name
            for name in further
            if name.default is name.empty and name.kind is name.POSITIONAL_OR_KEYWORD
        }
        if required - {"present"} and not hasattr(module, "evaluated"):
            return None
        return ScaledModel(module, description, standardize=False)
    network = getattr(module, "evaluated", model)
    if network is None or isinstance(network, ScaledModel):
        return network
    return ScaledModel(network, description, standardize=False)


def load_module(folder: RunFolder, section: dict[str, Any], model: nn.Module | None) -> Any:
    """With its tested weights, in eval mode."""
    module = OwnModule(section).build(model)
    if hasattr(module, "adopt_average"):
        module.adopt_average()
    weights = folder.read_weights(folder.weights if model is None else folder.module_weights)
    try:  # the run may have added a loss, whose weights predictions do without
        load_weights(module, {name: weights[name] for name in module.state_dict() if name in weights})
    except RuntimeError as error:
        raise UsageError(f"The weights of {folder.path} do not fit the module: {error}") from None
    return module.eval()
