"""What joins a kernel to autograd. A second derivative, which no kernel has, goes through the twin."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tdtrain.ops.gate import is_recorded, suits_kernels

Gradients = Sequence[Tensor | None]


class Kernel:
    """A function of tensors, in C++ and in PyTorch. The C++ is given contiguous float32 tensors, or None."""

    def attempt(self, *tensors: Any) -> Tensor | None:
        """By the C++, if it can take them."""
        if not (suits_kernels(*tensors) and self.fits(*tensors)):
            return None
        return _Function.apply(self, *[None if tensor is None else tensor.contiguous() for tensor in tensors])

    def __call__(self, *tensors: Any) -> Tensor:
        output = self.attempt(*tensors)
        return self.twin(*tensors) if output is None else output

    def fits(self, *tensors: Any) -> bool:
        """The C++ trusts the shapes. Wrong ones go to the twin, and get PyTorch's own errors."""
        raise NotImplementedError

    def twin(self, *tensors: Any) -> Tensor:
        raise NotImplementedError

    def forward(self, *tensors: Any) -> Sequence[Tensor]:
        """The output, and then whatever `backward` needs besides the inputs."""
        raise NotImplementedError

    def backward(self, grad: Tensor, wanted: Sequence[bool], *inputs_and_kept: Any) -> Gradients:
        raise NotImplementedError


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, *tensors: Tensor | None) -> Tensor:
        output, *kept = kernel.forward(*tensors)
        ctx.kernel = kernel
        ctx.save_for_backward(*tensors, *kept)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted, saved = ctx.needs_input_grad[1:], ctx.saved_tensors
        if torch.is_grad_enabled() or not suits_kernels(grad):  # a second derivative, or a batch of gradients
            return None, *_through_twin(ctx.kernel.twin, grad, wanted, saved[: len(wanted)])
        return None, *ctx.kernel.backward(grad.contiguous(), wanted, *saved)


def twice_differentiable(output: Tensor, twin: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """Gives a second derivative to the `output` of a library's kernel."""
    if is_recorded() or not output.requires_grad:
        return output
    return _TwiceDifferentiable.apply(output, twin, *inputs)


class _TwiceDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, twin: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
        ctx.twin = twin
        ctx.save_for_backward(*inputs)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[2:]
        if torch.is_grad_enabled():
            return None, None, *_through_twin(ctx.twin, grad, wanted, ctx.saved_tensors)
        return grad, None, *[None] * len(wanted)


def _through_twin(
    twin: Callable[..., Tensor], grad: Tensor, wanted: Sequence[bool], inputs: Sequence[Any]
) -> Gradients:
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # Views, so that an input that was computed from another does not count twice.
        inputs = [x.view_as(x) if is_wanted else x for x, is_wanted in zip(inputs, wanted, strict=True)]
        leaves = [x for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
        grads = iter(torch.autograd.grad(twin(*inputs), leaves, grad, create_graph=again))
    return [next(grads) if is_wanted else None for is_wanted in wanted]
