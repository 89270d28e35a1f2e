"""A model together with its task's scaling."""

import torch
from torch import Tensor, nn

from tdtrain.data.description import Description, Scaling
from tdtrain.lattice.packing import check_input
from tdtrain.models.lattice_model import LatticeModel


class Predictor(nn.Module):
    """Takes and returns the task's own units. `model` is the network between the two scalings."""

    input_scaling: Tensor | None
    output_scaling: Tensor | None
    valid: Tensor | None

    def __init__(self, model: LatticeModel, description: Description) -> None:
        super().__init__()
        self.model, self.description, self.lattice = model, description, description.lattice
        self.register_buffer("input_scaling", _table(description.input_scaling), persistent=False)
        self.register_buffer("output_scaling", _table(description.output_scaling), persistent=False)
        self.register_buffer("valid", None if self.lattice.is_dense else self.lattice.mask, persistent=False)

    def forward(self, x: Tensor, present: Tensor | None = None) -> Tensor:
        check_input(self.lattice, x, present, self.description.d_input)
        dtype = self.model.head.weight.dtype
        # Scaling is done at the data's precision, which a large mean needs.
        x = x.to(torch.promote_types(x.dtype, torch.promote_types(dtype, torch.float32)))
        outer = x.dtype
        if self.input_scaling is not None:
            mean, std = self.input_scaling.to(outer)
            x = (x - mean) / std
        if self.description.missing_inputs:
            missing = x.isnan()
            x = torch.cat([torch.where(missing, 0, x), missing.to(outer)], -1)
        y = self.model(x.to(dtype), present).to(outer)
        if self.output_scaling is None:
            return y
        mean, std = self.output_scaling.to(outer)
        y = torch.addcmul(mean, y, std)
        for mask in (self.valid, present):
            if mask is not None and not self.description.pooled:
                y = torch.where(mask.unsqueeze(-1), y, 0)
        return y

    def weights(self) -> dict[str, Tensor]:
        """A copy on the CPU, as `model.safetensors` holds them."""
        state = self.model.state_dict()
        return {name: value.to("cpu", copy=True).contiguous() for name, value in state.items()}

    @torch.no_grad()
    def infer(self, x: Tensor, present: Tensor | None = None) -> Tensor:
        """From the CPU to the CPU, without dropout, gradients or half precision."""
        device, was_training = self.model.head.weight.device, self.training
        if was_training:
            self.eval()
        output = self(x.to(device), None if present is None else present.to(device))
        if was_training:
            self.train()
        return output.cpu()


def _table(scaling: Scaling | None) -> Tensor | None:
    return None if scaling is None else torch.tensor(scaling, dtype=torch.float64)
