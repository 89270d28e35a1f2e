"""Residual blocks of an MLP or of attention. A narrow one is a single kernel, and keeps little in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tdtrain.ops.affine import Affine
from tdtrain.ops.attention import Lines, attend_along
from tdtrain.ops.kernel import Gradients, Kernel
from tdtrain.ops.library import addresses, call

NARROW = 64  # in a wider block, working out the first map again costs more than keeping its output
SHORT = 256  # a thread takes whole lines, so longer ones are better shared out by head


def residual_block(
    x: Tensor,
    norm: nn.LayerNorm,
    first: nn.Linear,
    last: nn.Linear,
    adds: bool,
    lines: Lines | None = None,
    n_heads: int = 1,
) -> Tensor:
    """`last(f(first(norm(x))))`, plus `x` if it `adds`. f attends along `lines`, or else is a GELU."""
    settings = float(norm.eps), bool(adds)
    block = _MLPBlock(*settings) if lines is None else _AttentionBlock(*settings, lines, n_heads)
    return block(x, first.weight, first.bias, norm.weight, norm.bias, last.weight, last.bias)


@dataclass
class _Block(Kernel):
    eps: float
    adds: bool

    def fits(self, *tensors: Any) -> bool:
        shapes = [None if each is None else each.shape for each in tensors[1:]]
        width, hidden = tensors[0].shape[-1], len(tensors[1])
        inner = self.inner_width(width, hidden)
        expected = [(hidden, width), (hidden,), (width,), (width,), (width, inner), (width,)]
        return width <= NARROW and hidden <= 8 * NARROW and shapes == expected

    def inner_width(self, width: int, hidden: int) -> int:
        """What `last` must take."""
        return hidden

    def ends(self, tensors: Sequence[Any], middle: Any = None) -> Tensor:
        """The block as two fused linear maps, with `middle` or else a GELU between them."""
        x, *first, weight, bias = tensors
        hidden = Affine(self.eps, False)(x, *first, None)
        inner = hidden if middle is None else middle(hidden)
        return Affine(0.0, middle is None)(inner, weight, bias, None, None, x if self.adds else None)


class _MLPBlock(_Block):
    def twin(self, *tensors: Any) -> Tensor:
        return self.ends(tensors)

    def forward(self, x: Tensor, *parameters: Any) -> Sequence[Tensor]:
        y = torch.empty_like(x)
        call("mlp_block", *self._arguments(x, parameters), y)
        return (y,)

    def backward(self, grad: Tensor, wanted: Sequence[bool], *inputs: Any) -> Gradients:
        grads = [torch.empty_like(each) for each in inputs]
        arguments = self._arguments(inputs[0], inputs[1:])
        call("mlp_block_backward", *arguments, grad, grads[0], addresses(grads[1:]))
        return grads

    def _arguments(self, x: Tensor, parameters: Sequence[Tensor]) -> tuple[Any, ...]:
        hidden, width = parameters[0].shape
        return x.numel() // width, width, hidden, self.eps, self.adds, addresses(parameters), x


@dataclass
class _AttentionBlock(_Block):
    lines: Lines
    n_heads: int

    def fits(self, *tensors: Any) -> bool:
        x, lines = tensors[0], self.lines
        width = x.shape[-1]
        fills_lines = x.numel() == lines.n * width and lines.length <= SHORT
        return fills_lines and width % self.n_heads == 0 and super().fits(*tensors)

    def inner_width(self, width: int, hidden: int) -> int:
        return width if hidden == 3 * width else 0

    def twin(self, *tensors: Any) -> Tensor:
        return self.ends(tensors, lambda qkv: attend_along(self.lines, self.n_heads, qkv))

    def forward(self, x: Tensor, *parameters: Any) -> Sequence[Tensor]:
        y, mixed, peaks = (
            torch.empty_like(x),
            torch.empty_like(x),
            x.new_empty((2, self.n_heads, self.lines.n)),
        )
        call("attention_block", *self._arguments(x, parameters), peaks, mixed, y)
        return y, peaks, mixed

    def backward(self, grad: Tensor, wanted: Sequence[bool], *saved: Any) -> Gradients:
        *inputs, peaks, mixed = saved
        grads = [torch.empty_like(each) for each in inputs]
        arguments = *self._arguments(inputs[0], inputs[1:]), peaks, mixed
        call("attention_block_backward", *arguments, grad, grads[0], addresses(grads[1:]))
        return grads

    def _arguments(self, x: Tensor, parameters: Sequence[Tensor]) -> tuple[Any, ...]:
        sizes = self.lines.n, x.shape[-1], self.n_heads
        return self.lines.table, *sizes, self.eps, self.adds, addresses(parameters), x
