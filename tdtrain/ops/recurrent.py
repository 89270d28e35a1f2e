"""An LSTM or a GRU over rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from tdtrain.ops.affine import MOST_WEIGHTS
from tdtrain.ops.gate import has_hooks, is_exporting, is_recorded
from tdtrain.ops.kernel import Gradients, Kernel
from tdtrain.ops.library import addresses, call
from tdtrain.ops.routes import Operation
from tdtrain.ops.trial import Sample, leaf, sample

PARAMETERS = ("weight_ih_l0", "bias_ih_l0", "weight_hh_l0", "bias_hh_l0")
LSTM_GATES = 4
KEPT = 5  # values for each output, as in recurrence.cpp
MOST_STEPS = 65_535  # that cuDNN takes


@Operation
def recurrence(x: Tensor, cell: nn.LSTM | nn.GRU) -> Tensor:
    """The output of a batch-first `cell` at each step of the rows `(M, L, D)`."""
    return cell(x)[0]


@recurrence.checked_on
def _samples(dtype: torch.dtype, width: int) -> Iterator[Sample]:
    for kind in (nn.LSTM, nn.GRU):
        yield sample(leaf(3, 5, width, dtype=dtype), kind(width, 6, batch_first=True).to(dtype))


@recurrence.route("cpu", torch.float32, name="c++")
def _kernel(x: Tensor, cell: nn.LSTM | nn.GRU) -> Tensor | None:
    if is_recorded() or type(cell) not in (nn.LSTM, nn.GRU) or has_hooks(cell):
        return None
    if cell.num_layers > 1 or cell.bidirectional or cell.proj_size or not (cell.bias and cell.batch_first):
        return None
    return _Steps(cell).attempt(x, *(getattr(cell, name) for name in PARAMETERS))


@recurrence.route("gpu", name="cudnn")
def _cudnn(x: Tensor, cell: nn.LSTM | nn.GRU) -> Tensor:
    # cuDNN keeps nothing for a backward pass in eval mode. With no dropout, that is the only difference.
    was_training, cell.training = cell.training, cell.training or torch.is_grad_enabled()
    try:
        if is_exporting() or x.shape[1] <= MOST_STEPS:
            return cell(x)[0]
        outputs, state = [], None
        for piece in x.split(MOST_STEPS, 1):
            output, state = cell(piece, state)
            outputs.append(output)
        return torch.cat(outputs, 1)
    finally:
        cell.training = was_training


@dataclass
class _Steps(Kernel):
    """Of `x` and the cell's `PARAMETERS`."""

    cell: nn.Module

    def fits(self, *tensors: Any) -> bool:
        x, (wide, hidden) = tensors[0], tensors[3].shape
        expected = [(wide, *x.shape[2:]), (wide,), (wide, hidden), (wide,)]
        return (
            x.ndim == 3
            and wide in (3 * hidden, LSTM_GATES * hidden)
            and [tensor.shape for tensor in tensors[1:]] == expected
            and LSTM_GATES * hidden * max(hidden, x.shape[2]) <= MOST_WEIGHTS
        )

    def twin(self, *tensors: Any) -> Tensor:
        return functional_call(self.cell, dict(zip(PARAMETERS, tensors[1:], strict=True)), tensors[0])[0]

    def forward(self, x: Tensor, *parameters: Any) -> Sequence[Tensor]:
        hidden = parameters[2].shape[1]
        y, kept = (x.new_empty((*x.shape[:2], parts * hidden)) for parts in (1, KEPT))
        call("recurrence", *self._arguments(x, parameters), kept, y)
        return y, kept, y

    def backward(self, grad: Tensor, wanted: Sequence[bool], *saved: Any) -> Gradients:
        x, *parameters, kept, y = saved
        of_x, *others = (torch.empty_like(tensor) for tensor in (x, *parameters))
        call("recurrence_backward", *self._arguments(x, parameters), kept, y, grad, of_x, addresses(others))
        return of_x, *others

    def _arguments(self, x: Tensor, parameters: Sequence[Tensor]) -> tuple[Any, ...]:
        wide, hidden = parameters[2].shape
        return wide // hidden, *x.shape, hidden, addresses(parameters), x
