"""Values drawn on the lattice. Absent cells are grey."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tdtrain.figures.style import literal, new_figure
from tdtrain.lattice.geometry import Lattice


def prediction_figure(lattice: Lattice, shown: np.ndarray, place: Sequence[int]) -> Figure:
    """`shown` has the input, target, prediction and error on the plane at `place` of the earlier axes."""
    figure = new_figure(11, 2.7)
    limits = (
        _range(shown[0]),
        _range(shown[1:3]),
        _range(shown[1:3]),
        _range(np.stack([shown[3], -shown[3]])),
    )
    titles, palettes = ("input", "target", "prediction", "error"), ("viridis",) * 3 + ("RdBu_r",)
    for axes, plane, title, limit, palette in zip(
        figure.subplots(1, 4), shown, titles, limits, palettes, strict=True
    ):
        draw_plane(axes, plane, lattice.axis_names[-2:], title, limit, palette)
    if place:
        figure.suptitle(
            literal(", ".join(f"{name}={i}" for name, i in zip(lattice.axis_names, place, strict=False)))
        )
    return figure


def draw_plane(
    axes: Axes, plane: np.ndarray, names: Sequence[str], title: str, limits: tuple[float, float], palette: str
) -> None:
    """`names` are those of the plane's axes; with one name, the plane is a single row."""
    colours = colormaps[palette].with_extremes(bad="0.8")
    image = axes.imshow(
        plane, colours, vmin=limits[0], vmax=limits[1], aspect="auto", interpolation="nearest"
    )
    axes.set(
        title=literal(title), xlabel=literal(names[-1]), ylabel=literal(names[0]) if len(names) > 1 else ""
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.figure.colorbar(image, ax=axes)


def _range(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    return (low, high) if low < high else (low - 1, high + 1)
