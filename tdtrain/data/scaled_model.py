"""A network together with its task's scaling and masks."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tdtrain.data.description import Description, Scaling
from tdtrain.lattice import MaskIndex
from tdtrain.lattice.packing import check_input
from tdtrain.models.lattice_model import LatticeModel


class ScaledModel(nn.Module):
    """`model(x, present=None)` in the task's own units. Its `model` is the network between the two scalings.

    Without `standardize`, the network itself takes and returns those units, and missing inputs reach it as
    NaN unless it takes `flags` for them.
    """

    input_scaling: Tensor | None
    output_scaling: Tensor | None
    valid: Tensor | None

    def __init__(
        self, model: nn.Module, description: Description, standardize: bool = True, flags: bool = False
    ) -> None:
        super().__init__()
        self.model, self.description, self.lattice = model, description, description.lattice
        self.standardize, self.flags_missing = (
            standardize,
            description.missing_inputs and (standardize or flags),
        )
        self.packs = isinstance(model, LatticeModel)
        """Whether the network leaves out absent cells by itself."""
        self.caller = MaskCaller(model)
        for name in ("input_scaling", "output_scaling"):
            scaling: Scaling | None = getattr(description, name) if standardize else None
            table = None if scaling is None else torch.tensor(scaling, dtype=torch.float64)
            self.register_buffer(name, table, persistent=False)
        self.register_buffer("valid", None if self.lattice.is_dense else self.lattice.mask, persistent=False)

    def forward(self, x: Tensor, present: Any = None) -> Tensor:
        """`present` may stay on the CPU, and may be a `MaskIndex` that a loader has built."""
        if not self.packs:
            return self._forward_plain(x, present)
        if "shapes" in self.description.facts:  # a Dataset's samples may lack axes of length 1
            x = x.reshape(len(x), *[-1] * self.lattice.time, *self.lattice.shape, self.description.d_input)
        check_input(self.lattice, x, present, self.description.d_input)
        present = present.to(x.device) if isinstance(present, MaskIndex) else present
        y = self.model(self._scaled_input(x), present).to(self._outer_dtype(x))
        if self.output_scaling is None:
            return y
        return self._scaled_output(y, self._exists(x, getattr(present, "mask", present)))

    def _forward_plain(self, x: Tensor, present: Tensor | None) -> Tensor:
        """A user's network finds 0 at absent cells. Whole numbers, such as token ids, stay whole."""
        exists, outer = self._exists(x, present), self._outer_dtype(x)
        if x.is_floating_point() or self.input_scaling is not None:
            x = self._scaled_input(x)
        if exists is not None:
            x = torch.where(exists.view(*exists.shape, *[1] * (x.ndim - exists.ndim)), x, 0)
        y = self.caller(self.model, x, exists).to(outer)
        if self.description.d_output == 1 and y.shape == (
            x.shape[:1] if self.description.pooled else x.shape[:-1]
        ):
            y = y.unsqueeze(-1)  # a model of one output may leave out its channel
        return self._scaled_output(y, exists)

    def _outer_dtype(self, x: Tensor) -> torch.dtype:
        """Scaling is done at the data's precision, which a large mean needs."""
        return torch.promote_types(x.dtype, torch.promote_types(weight_of(self.model).dtype, torch.float32))

    def _scaled_input(self, x: Tensor) -> Tensor:
        x = x.to(self._outer_dtype(x))
        if self.input_scaling is not None:
            mean, std = self.input_scaling.to(x.dtype)
            x = (x - mean) / std
        if self.flags_missing:
            missing = x.isnan()
            x = torch.cat([torch.where(missing, 0, x), missing.to(x.dtype)], -1)
        return x.to(weight_of(self.model).dtype)

    def _scaled_output(self, y: Tensor, exists: Tensor | None) -> Tensor:
        if self.output_scaling is not None:
            mean, std = self.output_scaling.to(y.dtype)
            y = torch.addcmul(mean, y, std)
        if exists is None or self.description.pooled or y.shape[:-1] != exists.shape:
            return y
        return torch.where(exists.unsqueeze(-1), y, 0)

    @property
    def is_transparent(self) -> bool:
        """Whether the network alone maps the task's inputs to its outputs."""
        masks = self.valid is not None or self.description.occupancy < 1
        return not (self.standardize or masks or self.flags_missing)

    def weights(self) -> dict[str, Tensor]:
        """A copy on the CPU, as `model.safetensors` holds them."""
        state = self.model.state_dict()
        return {name: value.to("cpu", copy=True).contiguous() for name, value in state.items()}

    def load_weights(self, weights: dict[str, Tensor], strict: bool = True) -> None:
        """In the precision that they were saved in."""
        if {value.dtype for value in weights.values() if value.is_floating_point()} == {torch.float64}:
            self.model.double()
        self.model.load_state_dict(weights, strict)

    def infer(self, x: Tensor, present: Tensor | None = None) -> Tensor:
        """From the CPU to the CPU, without dropout, gradients or half precision."""
        with torch.no_grad(), evaluating(self):
            return self(x.to(weight_of(self.model).device), present).cpu()

    def _exists(self, x: Tensor, present: Tensor | None) -> Tensor | None:
        if present is None:
            return None if self.valid is None else self.valid.expand(x.shape[:-1])
        present = present.to(x.device, non_blocking=x.device.type != "cpu")
        return present if self.valid is None else present & self.valid


class MaskCaller:
    """Calls a model with `present` only if its `forward` takes that."""

    def __init__(self, model: nn.Module) -> None:
        parameter = inspect.signature(model.forward).parameters.get("present")
        self.takes_mask = parameter is not None
        self.needs_mask = parameter is not None and parameter.default is parameter.empty

    def __call__(self, model: nn.Module, x: Tensor, present: Any) -> Tensor:
        if present is None and self.needs_mask:
            present = x.new_ones(x.shape[:-1], dtype=torch.bool)
        return model(x, present=present) if self.takes_mask and present is not None else model(x)


def weight_of(model: nn.Module) -> Tensor:
    """One that shows the model's device and precision."""
    return next((each for each in model.parameters() if each.is_floating_point()), torch.empty(0))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode. Afterwards each part has its own mode again: a user may have frozen some."""
    training = [part for part in model.modules() if part.training]
    if training:
        model.eval()
    try:
        yield
    finally:
        for part in training:
            part.training = True
