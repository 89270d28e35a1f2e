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
        hidden = from_state.shape[2]
        inputs = torch.baddbmm(biases[0].unsqueeze(1), x.flatten(1, 2), from_input.mT)
        inputs = inputs.unflatten(1, x.shape[1:3]).transpose(0, 1)
        recalled = biases[1].unsqueeze(1).expand(inputs.shape).clone(memory_format=torch.contiguous_format)
        gates, new = (part.contiguous() for part in inputs.split(2 * hidden, -1))
        states, recurrent = x.new_zeros(len(new) + 1, *new.shape[1:]), from_state.mT.contiguous()
        hs = states.unbind()
        steps = zip(recalled, *recalled.split(2 * hidden, -1), gates, *gates.chunk(2, -1), new, strict=True)
        for t, (step, for_gates, for_new, both, r, z, n) in enumerate(steps):
            step.baddbmm_(hs[t], recurrent)
            both.add_(for_gates).sigmoid_()
            torch.lerp(n.addcmul_(r, for_new).tanh_(), hs[t], z, out=hs[t + 1])
        ctx.save_for_backward(x, from_input, from_state, gates, new, recalled[..., 2 * hidden :], states)
        return states[1:]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, from_input, from_state, gates, new, recalled, states = ctx.saved_tensors
        r, z = gates.chunk(2, -1)
        to_new = _through_tanh(1 - z, new)
        by_gate = [_through_sigmoid(to_new * recalled, r), _through_sigmoid(states[:-1] - new, z), to_new * r]
        slopes, totals = torch.stack(by_gate, -2), grad.clone(memory_format=torch.contiguous_format)
        grad_h = totals.unbind()
        steps = zip(slopes, slopes.flatten(-2), totals.unsqueeze(-2), z, strict=True)
        for t, (thirds, step, widened, kept) in reversed(list(enumerate(steps))):
            thirds.mul_(widened)
            if t:
                grad_h[t - 1].addcmul_(grad_h[t], kept).baddbmm_(step, from_state)
        grad_gates = _by_scan(slopes.flatten(-2))
        of_state, of_state_bias = grad_gates.mT @ _by_scan(states[:-1]), grad_gates.sum(1)
        grad_gates[..., -new.shape[-1] :] = _by_scan(to_new * totals)  # the input's share is not reset
        grad_x = (grad_gates @ from_input).view_as(x)
        return grad_x, grad_gates.mT @ x.flatten(1, 2), of_state, grad_gates.sum(1), of_state_bias


def _by_scan(by_step: Tensor) -> Tensor:
    """`(L, scans, M, F)` to `(scans, L·M, F)`."""
    return by_step.transpose(0, 1).flatten(1, 2)
