"""A network together with its task's scaling and masks."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from tdtrain.data.calling import Caller, evaluating, output_and_loss, weight_of, zero_where_absent
from tdtrain.data.description import Description, Scaling
from tdtrain.data.upsampling import Stencil
from tdtrain.lattice import MaskIndex
from tdtrain.lattice.packing import check_input
from tdtrain.models.lattice_model import LatticeModel
from tdtrain.parallel import Slab, group_of


class ScaledModel(nn.Module):
    """`model(x, present=None)` in the task's own units. Its `model` is the network between the two scalings.

    Without `standardize`, the network itself takes and returns those units, and missing inputs reach it as
    NaN unless it takes `flags` for them.
    """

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
        self.caller = Caller(model)
        self.input_scaling, self.output_scaling = (
            ScalingTable(scaling) if standardize and scaling else None
            for scaling in (description.input_scaling, description.output_scaling)
        )
        self.stencil = Stencil(description) if description.upsampling and self.output_scaling else None
        self.register_buffer("valid", None if self.lattice.is_dense else self.lattice.mask, persistent=False)

    def forward(self, x: Tensor, present: Any = None, **inputs: Tensor) -> Any:
        """`present` may stay on the CPU, and may be a `MaskIndex` that a loader has built.

        If the network has a loss of its own, the result is the pair of the output and that loss.
        """
        if inputs:
            dtype = weight_of(self.model).dtype
            inputs = {
                name: value.to(dtype) if value.is_floating_point() else value
                for name, value in inputs.items()
            }
        if not self.packs:
            return self._forward_plain(x, present, inputs)
        given, x = x, self.description.on_lattice(x)
        if (slab := self._slab_of(x)) is None:  # a split model checks its own
            check_input(self.lattice, x, present, self.description.d_input)
        present = present.to(x.device) if isinstance(present, MaskIndex) else present
        y = self.caller(self.model, self._scaled_input(x), present, **inputs).to(self._outer_dtype(x))
        if self.output_scaling is None:
            return y
        return self._scaled_output(y, self._exists(x, getattr(present, "mask", present), slab), given)

    def _slab_of(self, x: Tensor) -> Slab | None:
        """None if `x` is to be whole."""
        if x.shape[1 + self.lattice.time : -1] == self.lattice.shape or not (group := group_of(self.model)):
            return None
        return Slab(self.lattice.shape, group.rank(), group.size())

    def features(self, x: Tensor, present: Tensor | None = None, **inputs: Tensor) -> Tensor:
        """`LatticeModel.features`, from the task's units, and from the CPU to the CPU."""
        assert isinstance(self.model, LatticeModel)
        weight, condition = (
            weight_of(self.model),
            inputs.get("condition") if self.model.stack.d_condition else None,
        )
        x = self._scaled_input(self.description.on_lattice(x).to(weight.device))
        with torch.no_grad(), evaluating(self):
            return self.model.features(x, present, None if condition is None else condition.to(weight)).cpu()

    def _forward_plain(self, x: Tensor, present: Tensor | None, inputs: dict[str, Tensor]) -> Any:
        """A user's network gets a copy, with 0 at absent cells. Token ids stay whole numbers."""
        given, x = x, self.description.on_lattice(x) if self.description.upsampling else x
        exists, outer = self._exists(x, present), self._outer_dtype(x)
        if x.is_floating_point() or self.input_scaling is not None:
            x = self._scaled_input(x)
        x = x.clone() if exists is None else zero_where_absent(x, exists)  # it may write into its input
        y, own_loss = output_and_loss(self.caller(self.model, x, exists, **inputs))
        if self.description.d_output == 1 and y.shape == (
            x.shape[:1] if self.description.pooled else x.shape[:-1]
        ):
            y = y.unsqueeze(-1)  # a model of one output may leave out its channel
        y = self._scaled_output(y.to(outer), exists, given)
        return y if own_loss is None else (y, own_loss)

    def _outer_dtype(self, x: Tensor) -> torch.dtype:
        """Scaling is done at the data's precision, which a large mean needs."""
        return torch.promote_types(x.dtype, torch.promote_types(weight_of(self.model).dtype, torch.float32))

    def _scaled_input(self, x: Tensor) -> Tensor:
        x = x.to(self._outer_dtype(x))
        if self.input_scaling is not None:
            mean, std = self.input_scaling(x.dtype)
            x = (x - mean) / std
        if self.flags_missing:
            missing = x.isnan()
            x = torch.cat([torch.where(missing, 0, x), missing.to(x.dtype)], -1)
        return x.to(weight_of(self.model).dtype)

    def _scaled_output(self, y: Tensor, exists: Tensor | None, x: Tensor) -> Tensor:
        if self.stencil is not None and self.input_scaling is not None:
            mean, std = self.input_scaling(y.dtype)
            y = self.stencil((x.reshape(x.shape[0], -1, len(mean)) - mean) / std) + self.stencil.error * y
        if self.output_scaling is not None:
            mean, std = self.output_scaling(y.dtype)
            y = torch.addcmul(mean, y, std)
        if exists is None or self.description.pooled or y.shape[:-1] != exists.shape:
            return y
        return torch.where(exists.unsqueeze(-1), y, 0)

    @property
    def is_transparent(self) -> bool:
        """Whether the network alone maps the task's inputs to its outputs."""
        masks = self.valid is not None or self.description.occupancy < 1
        return not (self.standardize or masks or self.flags_missing or self.description.upsampling)

    def weights(self) -> dict[str, Tensor]:
        return weights_of(self.model)

    def load_weights(self, weights: dict[str, Tensor], strict: bool = True) -> None:
        load_weights(self.model, weights, strict)

    def infer(self, x: Tensor, present: Tensor | None = None, **inputs: Tensor) -> Tensor:
        """The output alone, from the CPU to the CPU, without dropout, gradients or half precision."""
        device = weight_of(self.model).device
        with torch.no_grad(), evaluating(self):
            moved = {name: value.to(device) for name, value in inputs.items()}
            return output_and_loss(self(x.to(device), present, **moved))[0].cpu()

    def _exists(self, x: Tensor, present: Tensor | None, slab: Slab | None = None) -> Tensor | None:
        valid = slab.cut(self.valid, 0) if slab and self.valid is not None else self.valid
        if present is None:
            return None if valid is None else valid.expand(x.shape[:-1])
        present = slab.cut(present, 1 + self.lattice.time) if slab else present
        present = present.to(x.device, non_blocking=x.device.type != "cpu")
        return present if valid is None else present & valid


class ScalingTable(nn.Module):
    """Each channel's mean and standard deviation. It holds no float64 tensor, which MPS would refuse."""

    single: Tensor
    double_bits: Tensor

    def __init__(self, scaling: Scaling) -> None:
        super().__init__()
        exact = torch.tensor(scaling, dtype=torch.float64)
        self.register_buffer("single", exact.float(), persistent=False)
        self.register_buffer("double_bits", exact.view(torch.int64), persistent=False)

    def forward(self, dtype: torch.dtype) -> Tensor:
        return self.double_bits.view(dtype) if dtype == torch.float64 else self.single.to(dtype)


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


def weights_of(network: nn.Module) -> dict[str, Tensor]:
    """A copy on the CPU, as `model.safetensors` holds them."""
    return {name: value.to("cpu", copy=True).contiguous() for name, value in network.state_dict().items()}


def load_weights(network: nn.Module, weights: dict[str, Tensor], strict: bool = True) -> None:
    """In the precision that they were saved in."""
    if {value.dtype for value in weights.values() if value.is_floating_point()} == {torch.float64}:
        network.double()
    network.load_state_dict(weights, strict)
