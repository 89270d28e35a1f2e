"""The middle of the `Conv` mixer: its stack of dilated convolutions, and its gate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tdtrain.ops.kernel import Gradients, Kernel
from tdtrain.ops.library import call


@dataclass
class GatedConv(Kernel):
    """Of the values and gates side by side, `(M, L, 2·D)`, and the taps, `(levels, D, kernel_size)`."""

    in_pytorch: Callable[[Tensor, Tensor], Tensor]
    mask: Tensor | None
    stride: int
    causal: bool

    def fits(self, *tensors: Any) -> bool:
        (both, taps), mask = tensors, self.mask
        mask_fits = mask is None or (
            mask.is_cpu and mask.dtype == torch.bool and mask.shape == both.shape[:2]
        )
        reach = self.stride * taps.shape[2] << len(taps)
        return mask_fits and both.shape[2:] == (2 * taps.shape[1],) and reach < 2**62

    def twin(self, *tensors: Any) -> Tensor:
        return self.in_pytorch(*tensors)

    def forward(self, *tensors: Any) -> Sequence[Tensor]:
        both, taps = tensors
        y = both.new_empty((*both.shape[:2], taps.shape[1]))
        call("gated_conv", *self._arguments(both, taps), y)
        return (y,)

    def backward(self, grad: Tensor, wanted: Sequence[bool], *inputs: Any) -> Gradients:
        both, taps = inputs
        of_both, of_taps = torch.empty_like(both), taps.new_empty(taps.mT.shape)
        call("gated_conv_backward", *self._arguments(both, taps), grad, of_both, of_taps)
        return of_both, of_taps.mT

    def _arguments(self, both: Tensor, taps: Tensor) -> tuple[Any, ...]:
        (levels, width, n_taps), mask = taps.shape, None if self.mask is None else self.mask.contiguous()
        sizes = *both.shape[:2], width, levels, n_taps
        return *sizes, self.stride, bool(self.causal), both, taps.mT.contiguous(), mask
