"""LSTM and GRU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.mixers.autocast import autocast_dtype, without_autocast
from tdtrain.mixers.base import (
    CUDA_GRID,
    TwoScans,
    check_expand,
    exceeds_cuda_grid,
    trained_stride,
)
from tdtrain.mixers.gru_steps import run_grus
from tdtrain.ops.gate import is_eager_cpu
from tdtrain.ops.recurrence import run_recurrence, suits_recurrence


class _Recurrence(nn.Module):
    def __init__(self, cell: nn.LSTM | nn.GRU) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: Tensor) -> Tensor:
        if suits_recurrence(self.cell, x):
            return run_recurrence(self.cell, x)
        # cuDNN keeps nothing for a backward pass in eval mode. With no dropout, that is the only difference.
        was_training = self.cell.training
        self.cell.training = was_training or torch.is_grad_enabled()
        try:
            return self._in_pieces(x) if exceeds_cuda_grid(x.shape[1]) else self.cell(x)[0]
        finally:
            self.cell.training = was_training

    def _in_pieces(self, x: Tensor) -> Tensor:
        outputs, state = [], None
        for piece in x.split(CUDA_GRID, 1):
            output, state = self.cell(piece, state)
            outputs.append(output)
        return torch.cat(outputs, 1)


class _Recurrent(TwoScans):
    cell: type[nn.LSTM | nn.GRU]
    first: Any
    second: Any

    def __init__(self, d_model: int, expand: float = 1.0) -> None:
        check_expand(expand)
        hidden = max(round(expand * d_model / 2), 1)
        super().__init__(lambda: _Recurrence(self.cell(d_model, hidden, batch_first=True)), hidden, d_model)

    def scan(self, first: Tensor, second: Tensor, spacing: float) -> Sequence[Tensor]:
        if (stride := trained_stride(spacing)) > 1:
            outputs = self.scan(_interleaved(first, stride), _interleaved(second, stride), 1.0)
            return [
                y.unflatten(0, (-1, stride)).transpose(1, 2).flatten(1, 2)[:, : first.shape[1]]
                for y in outputs
            ]
        # Under any autocast cuDNN would use float16, where gradients underflow: bf16 has no loss scaling.
        if autocast_dtype(first):
            with without_autocast(first):
                return self.scan(first.to(self.out.weight.dtype), second.to(self.out.weight.dtype), spacing)
        if self.cell is nn.GRU and is_eager_cpu(first) and not suits_recurrence(self.first.cell, first):
            return run_grus([self.first.cell, self.second.cell], [first, second])
        return self.first(first), self.second(second)


def _interleaved(x: Tensor, stride: int) -> Tensor:
    """Each row as `stride` rows, which take its tokens in turn."""
    return F.pad(x, (0, 0, 0, -x.shape[1] % stride)).unflatten(1, (-1, stride)).transpose(1, 2).flatten(0, 1)


class LSTM(_Recurrent):
    """Two LSTMs, one each way in space.

    Args:
        expand: their joint hidden width over `d_model`.
    """

    cell = nn.LSTM


class GRU(_Recurrent):
    """Two GRUs, one each way in space.

    Args:
        expand: their joint hidden width over `d_model`.
    """

    cell = nn.GRU
