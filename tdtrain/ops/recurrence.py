"""An LSTM or a GRU over rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.ops.affine import MOST_WEIGHTS
from tdtrain.ops.gate import is_untouched, suits_kernels
from tdtrain.ops.kernel import Gradients, Kernel
from tdtrain.ops.library import addresses, call

LSTM_GATES = 4
KEPT = 5  # values for each output, as in recurrence.cpp


def suits_recurrence(cell: nn.RNNBase, x: Tensor) -> bool:
    return (
        suits_kernels(x)
        and is_untouched(cell, nn.LSTM, nn.GRU)
        and (cell.num_layers, cell.bias, cell.batch_first) == (1, True, True)
        and not (cell.bidirectional or cell.proj_size)
        and LSTM_GATES * cell.hidden_size * max(cell.hidden_size, cell.input_size) <= MOST_WEIGHTS
    )


def run_recurrence(cell: Any, x: Tensor) -> Tensor:
    """`cell(x)[0]`, for a cell that suits."""
    return _Steps()(x, cell.weight_ih_l0, cell.bias_ih_l0, cell.weight_hh_l0, cell.bias_hh_l0)


class _Steps(Kernel):
    """Of `x`, the weight and bias that act on it, and those that act on the last output."""

    def fits(self, *tensors: Any) -> bool:
        x, (wide, hidden) = tensors[0], tensors[3].shape
        expected = [(wide, *x.shape[2:]), (wide,), (wide, hidden), (wide,)]
        has_gates = wide in (3 * hidden, LSTM_GATES * hidden)
        return x.ndim == 3 and has_gates and [each.shape for each in tensors[1:]] == expected

    def twin(self, *tensors: Any) -> Tensor:
        inputs, (weight, bias) = F.linear(*tensors[:3]), tensors[3:]
        output = cell = inputs.new_zeros(len(inputs), weight.shape[1])
        outputs, hidden = [], weight.shape[1]
        for step in inputs.unbind(1):
            new, old = step.split(hidden, 1), F.linear(output, weight, bias).split(hidden, 1)
            first, second = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
            if len(new) == LSTM_GATES:
                cell = second * cell + first * (new[2] + old[2]).tanh()
                output = (new[3] + old[3]).sigmoid() * cell.tanh()
            else:
                output = torch.lerp((new[2] + first * old[2]).tanh(), output, second)
            outputs.append(output)
        return torch.stack(outputs, 1)

    def forward(self, x: Tensor, *parameters: Any) -> Sequence[Tensor]:
        hidden = parameters[2].shape[1]
        y, kept = (x.new_empty((*x.shape[:2], parts * hidden)) for parts in (1, KEPT))
        call("recurrence", *self._arguments(x, parameters), kept, y)
        return y, kept, y

    def backward(self, grad: Tensor, wanted: Sequence[bool], *saved: Any) -> Gradients:
        x, *parameters, kept, y = saved
        grads = [torch.empty_like(each) for each in (x, *parameters)]
        call(
            "recurrence_backward",
            *self._arguments(x, parameters),
            kept,
            y,
            grad,
            grads[0],
            addresses(grads[1:]),
        )
        return grads

    def _arguments(self, x: Tensor, parameters: Sequence[Tensor]) -> tuple[Any, ...]:
        wide, hidden = parameters[2].shape
        return wide // hidden, *x.shape, hidden, addresses(parameters), x
