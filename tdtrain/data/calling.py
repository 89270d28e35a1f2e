"""Calling a network of any signature, and reading what it returns."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tdtrain.errors import UsageError
from tdtrain.models.lattice_model import LatticeModel


class Caller:
    """Gives a network `present`, and each further input, only if its `forward` takes that."""

    def __init__(self, network: nn.Module) -> None:
        parameters = inspect.signature(network.forward).parameters
        self.names = {
            name
            for name, parameter in list(parameters.items())[1:]
            if parameter.kind != parameter.VAR_KEYWORD
        }
        if type(network).forward is LatticeModel.forward and not stand_in_inputs(network, 0):
            self.names.discard("condition")  # so that data with one also serves a model without
        self.takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        mask = parameters.get("present")
        self.needs_mask = mask is not None and mask.default is mask.empty

    def __call__(self, network: nn.Module, x: Tensor, present: Any, **inputs: Any) -> Any:
        taken = {name: value for name, value in inputs.items() if self.takes_any or name in self.names}
        if present is None and self.needs_mask:
            present = x.new_ones(x.shape[:-1], dtype=torch.bool)
        if present is not None and "present" in self.names:
            taken["present"] = present
        return network(x, **taken)


def stand_in_inputs(network: nn.Module, n_samples: int) -> dict[str, Tensor]:
    """Zeros for the further inputs that a built-in model needs, where there is no data to give it."""
    if not isinstance(network, LatticeModel) or not network.stack.d_condition:
        return {}
    return {"condition": weight_of(network).new_zeros(n_samples, network.stack.d_condition)}


def output_and_loss(returned: Any) -> tuple[Tensor, Tensor | None]:
    """A network returns its output alone, or with a loss of its own, as a pair or a dict."""
    if isinstance(returned, Tensor):
        return returned, None
    parts = [returned.get("output"), returned.get("loss")] if isinstance(returned, Mapping) else returned
    match parts:
        case [Tensor() as output, None]:
            return output, None
        case [Tensor() as output, Tensor() | float() | int() as loss]:
            if torch.as_tensor(loss).numel() == 1:
                return output, torch.as_tensor(loss).reshape(())
    raise UsageError(
        f"The model returned a {type(returned).__name__} that cannot be read. Return a tensor, "
        "(output, loss) or {'output': ..., 'loss': ...}, where the loss is one number."
    )


def zero_where_absent(x: Tensor, present: Tensor) -> Tensor:
    return torch.where(present.view(*present.shape, *[1] * (x.ndim - present.ndim)), x, 0)


def weight_of(network: nn.Module) -> Tensor:
    """One that shows the network's device and precision."""
    return next((weight for weight in network.parameters() if weight.is_floating_point()), torch.empty(0))


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Eval mode. Afterwards each part has its own mode again: a user may have frozen some."""
    training = [part for part in network.modules() if part.training]
    if training:
        network.eval()
    try:
        yield
    finally:
        for part in training:
            part.training = True
