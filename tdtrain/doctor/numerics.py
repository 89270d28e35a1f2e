"""Every mixer on every device and in every precision, against float64 on the CPU."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdtrain.doctor.checkup import Finding, attempt
from tdtrain.lattice.geometry import Lattice
from tdtrain.mixers import MIXERS
from tdtrain.models.lattice_model import LatticeModel
from tdtrain.testing import check_mixer
from tdtrain.testing.report import seeded

SHAPE = (4, 3, 5, 24)  # samples, steps, and two axes: short and long rows take different paths
NUDGE = 1e-6


class Precision(NamedTuple):
    tolerance: float
    """Of the distance from float64, as a share of the norm."""
    autocast: torch.dtype | None = None
    loss_scale: float = 2.0**-14
    """As small as a loss gets, at which a recurrence that slipped into float16 loses its gradients."""


PRECISIONS = {
    "float32": Precision(1e-4),
    "tf32": Precision(1e-2),
    "bf16": Precision(5e-2, torch.bfloat16),
    "float16": Precision(2e-2, torch.float16, loss_scale=2.0**8),  # training scales its loss too
}


class Case(NamedTuple):
    model: LatticeModel
    x: Tensor
    y: Tensor
    present: Tensor

    @classmethod
    def of(cls, mixer: str) -> "Case":
        with seeded(0), torch.no_grad():
            model = LatticeModel(Lattice(SHAPE[2:], time=True), 2, 1, "axial", mixer, d_model=24, n_layers=3)
            for weight in model.parameters():  # a layer that starts at 0 would hide its faults
                weight.add_(torch.randn_like(weight), alpha=0.05)
            x, y = torch.randn(*SHAPE, 3, dtype=torch.float64).split(2, -1)
            return cls(model.double(), x, y, torch.rand(SHAPE) < 0.8)

    def run(self, device: str, dtype: torch.dtype, precision: Precision) -> tuple[Tensor, Tensor]:
        """The output, and the gradient of its squared error by all the weights."""
        model = copy.deepcopy(self.model).to(device, dtype)
        with torch.autocast(torch.device(device).type, precision.autocast, enabled=bool(precision.autocast)):
            output = model(self.x.to(device, dtype), self.present).to(dtype)
        loss = (output - self.y.to(output)).square().mean() * precision.loss_scale
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, [*model.parameters()])])
        return output.detach().cpu().double(), gradient.cpu().double() / precision.loss_scale

    @torch.no_grad()
    def slope(self, direction: Tensor) -> Tensor:
        """Of the squared error along `direction`, by central differences."""
        model, losses = copy.deepcopy(self.model), []
        weights = [*model.parameters()]
        for step in (NUDGE, -2 * NUDGE):
            for weight, part in zip(
                weights, direction.split([weight.numel() for weight in weights]), strict=True
            ):
                weight.add_(part.view_as(weight), alpha=step)
            losses.append((model(self.x, self.present) - self.y).square().mean())
        return (losses[0] - losses[1]) / (2 * NUDGE)


def check_mixers() -> Iterator[Finding]:
    settings = [("cpu", "float32"), ("cpu", "bf16")]
    for index in range(torch.cuda.device_count()):
        has_bf16 = torch.cuda.get_device_capability(index) >= (8, 0)
        names = PRECISIONS if has_bf16 else ("float32", "float16")
        settings += [(f"cuda:{index}", name) for name in names]
    for mixer in MIXERS:
        yield attempt(f"{mixer}, cpu, float64", partial(_check_reference, mixer))
        for device, name in settings:
            yield attempt(f"{mixer}, {device}, {name}", partial(_compare, mixer, device, name))


def _check_reference(mixer: str) -> Finding:
    """The reference is the same code, so a fault that all precisions share has to be found another way."""
    check_mixer(MIXERS[mixer])
    case = Case.of(mixer)
    _, gradient = case.run("cpu", torch.float64, PRECISIONS["float32"])
    with seeded(1):
        direction = torch.randn_like(gradient)
    error = float((case.slope(direction) - gradient @ direction).abs() / gradient.norm())
    detail = f"masks and causality hold; gradient {error:.0e} from finite differences"
    return Finding(f"{mixer}, cpu, float64", "ok" if error < 1e-5 else "FAILED", detail)


def _compare(mixer: str, device: str, name: str) -> Finding:
    case, precision = Case.of(mixer), PRECISIONS[name]
    products = "tf32" if name == "tf32" else "ieee"
    backends: Any = torch.backends
    with ExitStack() as restoring:
        for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            restoring.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = products
        exact = case.run("cpu", torch.float64, PRECISIONS["float32"])
        found = case.run(device, torch.float32, precision)
    errors = [float((own - true).norm() / true.norm()) for own, true in zip(found, exact, strict=True)]
    passes = all(error < precision.tolerance for error in errors)
    detail = f"output {errors[0]:.0e}, gradient {errors[1]:.0e} from float64; limit {precision.tolerance:.0e}"
    return Finding(f"{mixer}, {device}, {name}", "ok" if passes else "FAILED", detail)
