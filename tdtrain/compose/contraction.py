"""Sums and matrix products along each axis of a grid in turn."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def slice_sums(grid: Tensor) -> list[Tensor]:
    """For each axis of `(frames, *shape, D)`, the sum over the other axes: `(frames, A, D)`."""
    sums = []
    while grid.ndim > 3:
        sums.append(grid.flatten(2, -2).sum(2))
        grid = grid.sum(1)
    return [*sums, grid] if grid.ndim == 3 else sums


def apply_kernels(matrices: list[Tensor], values: Tensor) -> Tensor:
    """`(frames, H, cells, d)` to `(frames, H·d, cells)`, with a `(frames, H, A, A)` matrix for each axis.

    Each product contracts the leading axis and leaves it last, so the axes rotate into place: one matrix
    product per axis, with no copy of a matrix per line and no transposed copy of the values between axes.
    """
    frames, heads, _, width = values.shape
    for matrix in matrices:
        lines = values.reshape(frames * heads, matrix.shape[-1], -1)
        values = _Rotate.apply(lines, matrix.flatten(0, 1).to(lines.dtype))
    return values.reshape(frames, heads * width, -1)


def project_columns(columns: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`(frames, D, n)` to `(frames, n, D)`: the projection is one more rotation."""
    if columns.shape[2] < columns.shape[1]:  # a gradient of the weights for each frame would be the larger
        return F.linear(columns.mT, weight, bias)
    weight = weight.to(columns.dtype).expand(columns.shape[0], -1, -1)
    return _Rotate.apply(columns, weight).add_(bias.to(columns.dtype))


class _Rotate(torch.autograd.Function):
    """`(matrix @ lines).mT`, laid out in that order. Autograd's own gradient would need a transposed copy."""

    @staticmethod
    def forward(ctx: Any, lines: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(lines, matrix)
        return torch.bmm(lines.mT, matrix.mT)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        lines, matrix = (saved.to(grad.dtype) for saved in ctx.saved_tensors)
        return torch.bmm(matrix.mT, grad.mT) if ctx.needs_input_grad[0] else None, torch.bmm(lines, grad).mT
