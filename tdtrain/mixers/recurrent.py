"""LSTM and GRU, through PyTorch's fused recurrences."""

import torch
from torch import Tensor, nn

from tdtrain.mixers.base import TwoScans, check_expand


class _Recurrence(nn.Module):
    def __init__(self, cell: nn.LSTM | nn.GRU) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: Tensor, spacing: float) -> Tensor:
        if x.device.type == "cpu" and torch.is_autocast_enabled(
            "cpu"
        ):  # many CPUs have no half-precision LSTM
            with torch.autocast("cpu", enabled=False):
                return self.cell(x.to(next(self.cell.parameters()).dtype))[0]
        return self.cell(x)[0]


class _Recurrent(TwoScans):
    """`expand` is the two scans' joint hidden width, over `d_model`."""

    cell: type[nn.LSTM | nn.GRU]

    def __init__(self, d_model: int, expand: float = 1.0) -> None:
        check_expand(expand)
        hidden = max(round(expand * d_model / 2), 1)
        super().__init__(lambda: _Recurrence(self.cell(d_model, hidden, batch_first=True)), hidden, d_model)


class LSTM(_Recurrent):
    cell = nn.LSTM


class GRU(_Recurrent):
    cell = nn.GRU
