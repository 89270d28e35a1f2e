"""The steps of an LSTM or a GRU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.native.affine import MOST_WEIGHTS, affine
from tdtrain.native.gate import is_untouched, suits_kernels
from tdtrain.native.kernel import Gradients, Kernel
from tdtrain.native.library import call

LSTM_GATES = 4


def suits_recurrence(cell: nn.RNNBase, x: Tensor) -> bool:
    return (
        suits_kernels(x)
        and is_untouched(cell, nn.LSTM, nn.GRU)
        and (cell.num_layers, cell.bias, cell.batch_first) == (1, True, True)
        and not (cell.bidirectional or cell.proj_size)
        and LSTM_GATES * cell.hidden_size**2 <= MOST_WEIGHTS
    )


def run_recurrence(cell: Any, x: Tensor) -> Tensor:
    """`cell(x)[0]`, for a cell that suits."""
    return _Steps()(affine(x, cell.weight_ih_l0, cell.bias_ih_l0), cell.weight_hh_l0, cell.bias_hh_l0)


class _Steps(Kernel):
    """Of the gates' inputs `(M, L, gates·hidden)`, and the weight and bias that act on the last output."""

    def fits(self, *tensors: Any) -> bool:
        inputs, weight, bias = tensors
        wide, hidden = weight.shape
        return inputs.shape[2:] == bias.shape == (wide,) and wide in (3 * hidden, LSTM_GATES * hidden)

    def twin(self, *tensors: Any) -> Tensor:
        inputs, weight, bias = tensors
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

    def forward(self, *tensors: Any) -> Sequence[Tensor]:
        (rows, length, wide), hidden = tensors[0].shape, tensors[1].shape[1]
        y, kept = (tensors[0].new_empty((rows, length, width)) for width in (hidden, wide + 2 * hidden))
        call("recurrence", wide // hidden, *y.shape, *tensors, kept, y)
        return y, kept, y

    def backward(self, grad: Tensor, wanted: Sequence[bool], *saved: Any) -> Gradients:
        _, weight, _, kept, y = saved
        grads = [torch.empty_like(each) for each in saved[:3]]
        call("recurrence_backward", len(weight) // y.shape[2], *y.shape, weight, kept, y, grad, *grads)
        return grads
