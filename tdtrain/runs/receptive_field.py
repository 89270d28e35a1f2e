"""Which input cells a model reads for one output."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from tdtrain.errors import UsageError
from tdtrain.figures.fields import draw_plane
from tdtrain.figures.style import literal, new_figure
from tdtrain.lattice.geometry import Lattice

MAX_PLANES = 6


def receptive_field(model: nn.Module, x: Tensor, present: Tensor | None, cell: Sequence[int]) -> Tensor:
    """The root mean square gradient of `cell`'s outputs by each input cell, `([T,] *shape)`.

    `cell` is empty for a model with one output per sample.
    """
    x = x.detach().requires_grad_()
    outputs = model(x, present)[(slice(None), *cell)]
    # Random signs, so that the outputs' gradients do not cancel.
    signs = torch.randint(2, outputs.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    (gradient,) = torch.autograd.grad((outputs * signs).sum(), x)
    return gradient.square().sum(-1).mean(0).sqrt()


def receptive_field_figure(lattice: Lattice, field: Tensor, cell: Sequence[int]) -> Figure:
    """The planes through `cell` along pairs of axes. White is exactly no influence, and grey is absent."""
    names = lattice.axis_names
    values = torch.where(lattice.mask, field, torch.nan).numpy()
    through = tuple(cell) or tuple(size // 2 for size in values.shape)
    pairs = list(combinations(range(len(names)), min(len(names), 2)))[-MAX_PLANES:]
    figure = new_figure(4.2 * len(pairs), 3.6)
    for axes, pair in zip(figure.subplots(1, len(pairs), squeeze=False)[0], pairs, strict=True):
        plane = np.atleast_2d(
            values[tuple(slice(None) if axis in pair else at for axis, at in enumerate(through))]
        )
        limits = (1e-38, max(float(np.nanmax(values)), 1e-30))
        draw_plane(axes, plane, [names[axis] for axis in pair], "", limits, "YlOrRd")
        axes.images[0].set_cmap(axes.images[0].get_cmap().with_extremes(under="white"))
        if cell:
            axes.plot(cell[pair[-1]], cell[pair[0]] if len(pair) > 1 else 0, "k+", markersize=12)
    place = ", ".join(f"{name}={at}" for name, at in zip(names, cell, strict=False)) or "the output"
    figure.suptitle(literal(f"Influence on {place}"))
    return figure


def chosen_cell(cell: Any, exists: Tensor, names: Sequence[str]) -> list[int]:
    """By default, the present cell nearest to the middle."""
    if cell is None:
        cells = exists.nonzero()
        return cells[(cells - torch.tensor(exists.shape) // 2).abs().sum(1).argmin()].tolist()
    cell, sizes = list(cell) if isinstance(cell, list | tuple) else [cell], exists.shape
    if len(cell) != len(sizes) or not all(
        isinstance(at, int) and -n <= at < n for at, n in zip(cell, sizes, strict=True)
    ):
        axes = ", ".join(f"{name} below {size}" for name, size in zip(names, sizes, strict=True))
        raise UsageError(f"cell={cell} needs one index for each axis: {axes}.")
    if not exists[tuple(cell)]:
        raise UsageError(f"cell={cell} is absent from the test samples, so it has no output. Choose another.")
    return [at % size for at, size in zip(cell, sizes, strict=True)]
