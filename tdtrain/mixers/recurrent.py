"""LSTM and GRU."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from tdtrain.mixers.base import TwoScans, check_expand, trained_stride
from tdtrain.ops import recurrence
from tdtrain.ops.precision import autocast_dtype, without_autocast


class _Recurrence(nn.Module):
    def __init__(self, cell: nn.LSTM | nn.GRU) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: Tensor) -> Tensor:
        return recurrence(x, self.cell)


class _Recurrent(TwoScans):
    cell: type[nn.LSTM | nn.GRU]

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
