"""A linear map. Its kernel can take in a layer norm or GELU before it, and a residual sum after it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.ops.kernel import Gradients, Kernel
from tdtrain.ops.library import call, instruction_set
from tdtrain.ops.precision import lowered
from tdtrain.ops.routes import Operation
from tdtrain.ops.trial import Sample, leaf, sample

MOST_WEIGHTS = 2**18  # the kernel keeps the whole matrix in the cache; a BLAS is better at larger ones
MOST_WEIGHTS_AVX2 = 2**14  # with registers of half the width, the BLAS catches up sooner


@Operation
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias)


@linear.checked_on
def _samples(dtype: torch.dtype, width: int) -> Iterator[Sample]:
    yield sample(leaf(3, 7, 19, dtype=dtype), leaf(35, 19, dtype=dtype), leaf(35, dtype=dtype))


@linear.route("cpu", torch.float32, name="c++")
def _kernel(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return Affine().attempt(x, weight, bias, None, None, None)


class Linear(nn.Linear):
    """An `nn.Linear` that takes the fastest route, and whose weights `cast_together` can cast."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, lowered(self.weight), None if self.bias is None else lowered(self.bias))


@dataclass
class Affine(Kernel):
    """Of `(x, weight, bias, gain, shift, residual)`. With a `gain`, x is normalised first."""

    eps: float = 0.0
    gelu: bool = False

    def fits(self, *tensors: Any) -> bool:
        x, weight, bias, gain, shift, residual = tensors
        return (
            weight.numel() <= (MOST_WEIGHTS if instruction_set() == "AVX512" else MOST_WEIGHTS_AVX2)
            and weight.ndim == 2
            and x.shape[-1:] == weight.shape[1:]
            and (bias is None or bias.shape == weight.shape[:1])
            and (gain is None or gain.shape == shift.shape == weight.shape[1:])
            and (residual is None or residual.shape == (*x.shape[:-1], weight.shape[0]))
        )

    def twin(self, *tensors: Any) -> Tensor:
        x, weight, bias, gain, shift, residual = tensors
        x = x if gain is None else F.layer_norm(x, gain.shape, gain, shift, self.eps)
        y = F.linear(F.gelu(x) if self.gelu else x, weight, bias)
        return y if residual is None else residual + y

    def forward(self, *tensors: Any) -> Sequence[Tensor]:
        x, (n_out, n_in) = tensors[0], tensors[1].shape
        y = x.new_empty((*x.shape[:-1], n_out))
        call("affine", x.numel() // n_in, n_in, n_out, self.eps, self.gelu, *tensors, y)
        return (y,)

    def backward(self, grad: Tensor, wanted: Sequence[bool], *inputs: Any) -> Gradients:
        x, weight, _, gain, _, residual = inputs
        n_out, n_in = weight.shape
        wanted = (wanted[0] or gain is not None, *wanted[1:5])  # the norm's gradients come with that of x
        grads = [
            torch.empty_like(given) if wants else None for given, wants in zip(inputs, wanted, strict=False)
        ]
        sizes = x.numel() // n_in, n_in, n_out
        call("affine_backward", *sizes, self.eps, self.gelu, *inputs[:5], grad, *grads)
        return *grads, None if residual is None else grad
