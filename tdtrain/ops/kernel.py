"""What joins a kernel to autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tdtrain.ops.gate import suits_kernels

Gradients = Sequence[Tensor | None]


class Kernel:
    """A function of tensors, in C++ and in PyTorch. The C++ is given contiguous float32 tensors, or None."""

    def __call__(self, *tensors: Any) -> Tensor:
        if not (suits_kernels(*tensors) and self.fits(*tensors)):
            return self.twin(*tensors)
        return _Function.apply(self, *[None if each is None else each.contiguous() for each in tensors])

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
        wanted = ctx.needs_input_grad[1:]
        if torch.is_grad_enabled() or not suits_kernels(grad):  # a second derivative, or a batch of gradients
            return None, *_through_twin(ctx.kernel, grad, wanted, ctx.saved_tensors[: len(wanted)])
        return None, *ctx.kernel.backward(grad.contiguous(), wanted, *ctx.saved_tensors)


def _through_twin(kernel: Kernel, grad: Tensor, wanted: Sequence[bool], inputs: Sequence[Any]) -> Gradients:
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views, so that an input that was computed from another does not count twice.
        inputs = [
            each.view_as(each) if is_wanted else each for each, is_wanted in zip(inputs, wanted, strict=True)
        ]
        leaves = [each for each, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
        grads = iter(torch.autograd.grad(kernel.twin(*inputs), leaves, grad, create_graph=again))
    return [next(grads) if is_wanted else None for is_wanted in wanted]
