"""The residual block. A narrow one of an MLP or of attention is one kernel, and keeps little in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.ops.affine import Affine, Linear
from tdtrain.ops.gate import has_hooks, suits_kernels
from tdtrain.ops.kernel import Gradients, Kernel
from tdtrain.ops.library import addresses, call
from tdtrain.ops.lines import Lines, attend_along
from tdtrain.ops.routes import Operation
from tdtrain.ops.trial import Sample, leaf, sample

NARROW = 64  # in a wider block, working out the first map again costs more than keeping its output
SHORT = 256  # a thread takes whole lines, so longer ones are better shared out by head


class LinearPair(NamedTuple):
    """Two linear maps, with attention along `lines` between them, or else a GELU."""

    first: nn.Module
    last: nn.Module
    lines: Lines | None = None
    n_heads: int = 1

    def __call__(self, x: Tensor) -> Tensor:
        if self.lines is None:
            return self.last(F.gelu(self.first(x)))
        return self.last(attend_along(self.first(x), lines=self.lines, n_heads=self.n_heads))


@Operation
def block(h: Tensor, norm: nn.Module, op: nn.Module, packing: Any, dropout: float, residual: bool) -> Tensor:
    """`h + dropout(op(norm(h), packing))`.

    The class of `op` may have a method `without_rows(packing)`, for the routes. It returns a function that
    does the same straight from the packed cells, best of all a `LinearPair`, or else None.
    """
    return _updated(h, op(norm(h), packing), dropout, residual)


class _SampleOperation(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = Linear(width, 3 * width), Linear(width, width)

    def forward(self, h: Tensor, lines: Lines | None) -> Tensor:
        return self.without_rows(lines)(h)

    def without_rows(self, lines: Lines | None) -> LinearPair:
        return LinearPair(self.first, self.last, lines, n_heads=2)


@block.checked_on
def _samples(dtype: torch.dtype, width: int) -> Iterator[Sample]:
    for size in (8, NARROW + 2):
        for lines in (None, Lines((2, 5, 2), samples=2)):
            op, norm = _SampleOperation(size), nn.LayerNorm(size, dtype=dtype)
            op.last = op.last if lines else Linear(3 * size, size)
            yield sample(leaf(2, 10, size, dtype=dtype), norm, op.to(dtype), lines, 0.0, True)


@block.route("cpu", torch.float32, name="c++")
def _kernels(h: Tensor, norm: Any, op: Any, packing: Any, dropout: float, residual: bool) -> Tensor | None:
    if "without_rows" not in type(op).__dict__ or not suits_kernels(h):  # a subclass may do something else
        return None
    function = op.without_rows(packing)
    if function is None or has_hooks(norm, op):
        return None
    if not (isinstance(function, LinearPair) and _are_stock(norm, function)):
        return _updated(h, function(norm(h)), dropout, residual)
    if residual and not dropout:
        return fused_block(h, norm, function, adds=True)
    return _updated(h, fused_block(h, norm, function, adds=False), dropout, residual)


def _updated(h: Tensor, update: Tensor, dropout: float, residual: bool) -> Tensor:
    update = F.dropout(update, dropout) if dropout else update
    return h + update if residual else update


def _are_stock(norm: nn.Module, pair: LinearPair) -> bool:
    is_layer_norm = type(norm) is nn.LayerNorm and norm.bias is not None
    return is_layer_norm and type(pair.first) is type(pair.last) is Linear


def fused_block(x: Tensor, norm: nn.LayerNorm, pair: LinearPair, adds: bool) -> Tensor:
    """`pair(norm(x))`, plus `x` if it `adds`."""
    (first, last, lines, n_heads), eps = pair, float(norm.eps)
    kernel = _MLPBlock(eps, adds) if lines is None else _AttentionBlock(eps, adds, lines, n_heads)
    return kernel(x, first.weight, first.bias, norm.weight, norm.bias, last.weight, last.bias)


@dataclass
class _Block(Kernel):
    eps: float
    adds: bool

    def fits(self, *tensors: Any) -> bool:
        shapes = [None if tensor is None else tensor.shape for tensor in tensors[1:]]
        width, hidden = tensors[0].shape[-1], tensors[1].shape[0]
        inner = self.inner_width(width, hidden)
        expected = [(hidden, width), (hidden,), (width,), (width,), (width, inner), (width,)]
        return width <= NARROW and hidden <= 8 * NARROW and shapes == expected

    def inner_width(self, width: int, hidden: int) -> int:
        """What the last map must take."""
        return hidden

    def ends(self, tensors: Sequence[Any], middle: Any = None) -> Tensor:
        """The block as two fused linear maps, with `middle` or else a GELU between them."""
        x, *first, weight, bias = tensors
        hidden = Affine(self.eps)(x, *first, None)
        inner = hidden if middle is None else middle(hidden)
        return Affine(gelu=middle is None)(inner, weight, bias, None, None, x if self.adds else None)


class _MLPBlock(_Block):
    def twin(self, *tensors: Any) -> Tensor:
        return self.ends(tensors)

    def forward(self, x: Tensor, *parameters: Any) -> Sequence[Tensor]:
        y = torch.empty_like(x)
        call("mlp_block", *self._arguments(x, parameters), y)
        return (y,)

    def backward(self, grad: Tensor, wanted: Sequence[bool], *inputs: Any) -> Gradients:
        grads = [torch.empty_like(tensor) for tensor in inputs]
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
        is_short = min(lines.grid[1], lines.n_cells) <= SHORT
        return is_short and lines.fit_table(x) and x.shape[-1] % self.n_heads == 0 and super().fits(*tensors)

    def inner_width(self, width: int, hidden: int) -> int:
        return width if hidden == 3 * width else 0

    def twin(self, *tensors: Any) -> Tensor:
        return self.ends(tensors, lambda qkv: attend_along(qkv, lines=self.lines, n_heads=self.n_heads))

    def forward(self, x: Tensor, *parameters: Any) -> Sequence[Tensor]:
        y, mixed = torch.empty_like(x), torch.empty_like(x)
        peaks = x.new_empty((2, self.n_heads, self.lines.n_cells))
        call("attention_block", *self._arguments(x, parameters), peaks, mixed, y)
        return y, peaks, mixed

    def backward(self, grad: Tensor, wanted: Sequence[bool], *saved: Any) -> Gradients:
        *inputs, peaks, mixed = saved
        grads = [torch.empty_like(tensor) for tensor in inputs]
        arguments = *self._arguments(inputs[0], inputs[1:]), peaks, mixed
        call("attention_block_backward", *arguments, grad, grads[0], addresses(grads[1:]))
        return grads

    def _arguments(self, x: Tensor, parameters: Sequence[Tensor]) -> tuple[Any, ...]:
        sizes = self.lines.n_cells, x.shape[-1], self.n_heads
        return self.lines.table, *sizes, self.eps, self.adds, addresses(parameters), x
