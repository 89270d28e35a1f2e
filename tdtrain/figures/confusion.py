"""Which classes are taken for which."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from tdtrain.figures.style import literal, new_figure


def confusion_figure(counts: np.ndarray, classes: Sequence[object]) -> Figure:
    """A row of `counts` is a true class. Its colours are shares of that class."""
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    side = 3 + 0.3 * len(classes)
    figure = new_figure(side + 1, side)
    plot, names = figure.subplots(), [literal(str(name)[:24]) for name in classes]
    figure.colorbar(plot.imshow(shares, "Blues", vmin=0, vmax=1), label="share of the true class", shrink=0.7)
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.5 else "black"
        plot.text(
            column, row, f"{counts[row, column]}", ha="center", va="center", color=colour, size="x-small"
        )
    plot.set_xticks(range(len(names)), names, rotation=90)
    plot.set_yticks(range(len(names)), names)
    plot.set(xlabel="predicted class", ylabel="true class")
    return figure
