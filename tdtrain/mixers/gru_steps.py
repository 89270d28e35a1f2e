"""Several GRUs stepped together, with their gradients written out.

On a CPU, PyTorch has no fused GRU: it records a graph of every step. Here a step is one product for all
scans, and whatever does not depend on the previous step is done once, outside the loop.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

_through_sigmoid, _through_tanh = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward


def run_grus(cells: Sequence[nn.RNNBase], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """What each single-layer, batch-first `nn.GRU` gives for its input `(M, L, D)`."""
    weights = [torch.stack(kind) for kind in zip(*(cell.all_weights[0] for cell in cells), strict=True)]
    x = torch.stack([each.transpose(0, 1) for each in inputs])
    return _Steps.apply(x, *weights).permute(1, 2, 0, 3).unbind()


class _Steps(torch.autograd.Function):
    """`(scans, L, M, D)` to `(L, scans, M, hidden)`. Gates are in PyTorch's order: reset, update, new."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, from_input: Tensor, from_state: Tensor, *biases: Tensor) -> Tensor:
        (scans, length, rows, _), hidden = x.shape, from_state.shape[2]
        inputs = torch.baddbmm(biases[0].unsqueeze(1), x.flatten(1, 2), from_input.mT)
        inputs = inputs.view(scans, length, rows, -1).transpose(0, 1)
        gates, new, recalled = (x.new_empty(length, scans, rows, n * hidden) for n in (2, 1, 1))
        states, recurrent = x.new_zeros(length + 1, scans, rows, hidden), from_state.mT.contiguous()
        hs, bias, step = states.unbind(), biases[1].unsqueeze(1), x.new_empty(inputs.shape[1:])
        h_gates, h_new = step.split(2 * hidden, -1)
        steps = zip(gates, *gates.chunk(2, -1), new, recalled, *inputs.split(2 * hidden, -1), strict=True)
        for t, (both, r, z, n, kept, x_gates, x_new) in enumerate(steps):
            torch.baddbmm(bias, hs[t], recurrent, out=step)
            torch.add(x_gates, h_gates, out=both).sigmoid_()
            torch.lerp(torch.addcmul(x_new, r, kept.copy_(h_new), out=n).tanh_(), hs[t], z, out=hs[t + 1])
        ctx.save_for_backward(x, from_input, from_state, gates, new, recalled, states)
        return states[1:]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, from_input, from_state, gates, new, recalled, states = ctx.saved_tensors
        r, z = gates.chunk(2, -1)
        to_new = _through_tanh(1 - z, new)
        slopes = x.new_empty(*x.shape[:3], 3, new.shape[-1]).transpose(0, 1)  # so `_by_scan` is a view
        of_r, of_z, of_new = slopes.unbind(-2)
        _through_sigmoid.grad_input(to_new * recalled, r, grad_input=of_r)
        _through_sigmoid.grad_input(states[:-1] - new, z, grad_input=of_z)
        torch.mul(to_new, r, out=of_new)
        totals = grad.clone(memory_format=torch.contiguous_format)
        grad_h = totals.unbind()
        steps = zip(slopes, slopes.flatten(-2), totals.unsqueeze(-2), z, strict=True)
        for t, (thirds, step, widened, kept) in reversed(list(enumerate(steps))):
            thirds.mul_(widened)
            if t:
                grad_h[t - 1].addcmul_(grad_h[t], kept).baddbmm_(step, from_state)
        grad_gates = _by_scan(slopes.flatten(-2))
        of_state, of_state_bias = grad_gates.mT @ _by_scan(states[:-1]), grad_gates.sum(1)
        torch.mul(to_new, totals, out=of_new)  # the input's share is not reset
        grad_x = (grad_gates @ from_input).view_as(x)
        return grad_x, grad_gates.mT @ x.flatten(1, 2), of_state, grad_gates.sum(1), of_state_bias


def _by_scan(by_step: Tensor) -> Tensor:
    """`(L, scans, M, F)` to `(scans, L·M, F)`."""
    return by_step.transpose(0, 1).flatten(1, 2)
