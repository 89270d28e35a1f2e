"""Comparing a route with its twin, forward and backward, on small inputs."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tdtrain.ops.gate import tree_leaves, tree_map, undisturbed

USUAL_WIDTH = 16
# Of the distance from the twin in float64, as a share of the norm.
TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
TF32_TOLERANCE = 1e-2  # a GPU may round float32 factors to 10 bits


class Sample(NamedTuple):
    """The arguments of one call, on the CPU. Gradients are compared for what requires one."""

    arguments: tuple[Any, ...]
    options: dict[str, Any]


Samples = Callable[[torch.dtype, int], Iterable[Sample]]
"""Of the first argument's dtype, and a width that its last axis may take."""


class Setting(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    width: int | None = None

    def __str__(self) -> str:
        return f"{self.device} in {str(self.dtype).removeprefix('torch.')}"

    @property
    def tolerance(self) -> float:
        in_tf32 = self.dtype == torch.float32 and self.device.type != "cpu"
        return TF32_TOLERANCE if in_tf32 else TOLERANCES[self.dtype]


class Disagreement(Exception):
    """A route's result is not its twin's."""


class NoSampleTaken(Exception):
    """So nothing is known of the route."""


def sample(*arguments: Any, **options: Any) -> Sample:
    return Sample(arguments, options)


def leaf(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape).to(dtype).requires_grad_()


def compare(route: Callable[..., Any], twin: Callable[..., Any], samples: Samples, setting: Setting) -> None:
    """Raises unless `route` gives what `twin` gives on the CPU in float64, on each sample that it takes."""
    is_taken = False
    with undisturbed(setting.device):
        for call in _drawn(samples, setting):
            if (found := _results(route, _copied(call, setting.device))) is None:
                continue
            with torch.device("cpu"):
                expected = _results(twin, _copied(call, torch.device("cpu"), torch.float64))
            assert expected is not None
            for name, value in expected.items():
                _require_close(name, found.get(name), value, setting.tolerance)
            is_taken = True
    if not is_taken:
        raise NoSampleTaken("it takes none of the samples that it would be checked on")


def takes_a_sample(when: Callable[..., bool], samples: Samples, setting: Setting) -> bool:
    with undisturbed(setting.device):
        calls = [_copied(call, setting.device) for call in _drawn(samples, setting)]
        return any(when(*call.arguments, **call.options) for call in calls)


def _drawn(samples: Samples, setting: Setting) -> list[Sample]:
    with torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        return list(samples(setting.dtype, setting.width or USUAL_WIDTH))


def _copied(call: Sample, device: torch.device, dtype: torch.dtype | None = None) -> Sample:
    def copied(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return copy.deepcopy(value).to(device, dtype)
        if not isinstance(value, Tensor):
            return value
        moved = value.detach().to(device, dtype if value.is_floating_point() else None, copy=True)
        return moved.requires_grad_(value.requires_grad)

    return tree_map(copied, call)


def _results(function: Callable[..., Any], call: Sample) -> dict[str, Tensor] | None:
    """The outputs, and the gradients of a fixed projection of the first."""
    if (returned := function(*call.arguments, **call.options)) is None:
        return None
    outputs, given = tree_leaves(returned), tree_leaves(call)
    weights = [weight for part in given if isinstance(part, nn.Module) for weight in part.parameters()]
    leaves = [part for part in given if isinstance(part, Tensor) and part.requires_grad] + weights
    results = {f"output {i}": output for i, output in enumerate(outputs, 1)}
    if leaves:
        seeded = torch.Generator().manual_seed(0)
        direction = torch.randn(outputs[0].shape, generator=seeded, device="cpu").bfloat16().to(outputs[0])
        gradients = torch.autograd.grad((outputs[0] * direction).sum(), leaves)
        results |= {f"gradient {i}": gradient for i, gradient in enumerate(gradients, 1)}
    return {name: value.detach().cpu().double() for name, value in results.items()}


def _require_close(name: str, found: Tensor | None, expected: Tensor, tolerance: float) -> None:
    if found is None or found.shape != expected.shape:
        raise Disagreement(f"{name} does not have the twin's shape")
    error = float((found - expected).norm() / expected.norm())
    if not error <= tolerance:  # NaN too
        raise Disagreement(f"{name} is {error:.2g} of its norm from the twin's, and may be {tolerance:g}")
