"""Forecasts and their errors, drawn over two axes of the lattice."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tdtrain.figures.style import new_figure

from ..panels.panel import Panel
from ..panels.series import SeriesIndex
from .figures import MOST_LABELS, MOST_LETTERS, TITLES, short


def error_map(
    index: SeriesIndex, axes: list[str], error: str, totals: np.ndarray, counts: np.ndarray
) -> Figure:
    """The MAE, from each series' total error and number of targets."""
    figure = new_figure(9, 5)
    plot = figure.subplots()
    image = _draw(plot, index, axes, _means(index, axes, totals, counts), MOST_LABELS)
    figure.colorbar(image, label=TITLES[error])
    plot.tick_params("x", labelrotation=90)
    return figure


def forecast_map(
    panel: Panel, axes: list[str], step: int, lead: int, observed: np.ndarray, forecast: np.ndarray
) -> Figure:
    """A row for each of the first targets, from `(series,)` values. Any further axes are averaged."""
    index = panel.index
    names, target = index.targets[:4], np.arange(len(observed)) % len(index.targets)
    figure = new_figure(12, 0.5 + 3 * len(names))
    figure.suptitle(f"{panel.calendar.name(step)}, forecast {lead} step{'s' * (lead > 1)} ahead")
    for i, (name, plots) in enumerate(zip(names, figure.subplots(len(names), 3, squeeze=False), strict=True)):
        shown = (target == i) & ~np.isnan(observed + forecast)
        seen, made = (_means(index, axes, np.where(shown, own, 0), shown) for own in (observed, forecast))
        low, high, reach = (
            np.nan_to_num(reduce(values, None))
            for reduce, values in (
                (np.fmin.reduce, seen),
                (np.fmax.reduce, seen),
                (np.fmax.reduce, abs(made - seen)),
            )
        )
        panels = {"observed": seen, "forecast": made, "forecast − observed": made - seen}
        colours: list[dict[str, Any]] = [{"vmin": low, "vmax": high}] * 2
        colours += [{"vmin": -reach, "vmax": reach, "cmap": "RdBu_r"}]
        for plot, (title, values), own in zip(plots, panels.items(), colours, strict=True):
            figure.colorbar(_draw(plot, index, axes, values, 5, **own))
            plot.set_title(f"{short(name)}: {title}", fontsize="medium")
    return figure


def _means(index: SeriesIndex, axes: list[str], totals: np.ndarray, counts: np.ndarray) -> np.ndarray:
    places, sums = index.places(), np.zeros((2, *(index.sizes[axis] for axis in axes)))
    for cells, values in zip(sums, (totals, counts), strict=True):
        np.add.at(cells, tuple(places[axis] for axis in axes), values)
    return sums[0] / np.where(sums[1] > 0, sums[1], np.nan)


def _draw(
    plot: Axes, index: SeriesIndex, axes: list[str], values: np.ndarray, ticks: int, **colours: Any
) -> Any:
    image = plot.imshow(values, origin="lower", aspect="auto", interpolation="nearest", **colours)
    plot.set_facecolor("0.8")
    for axis, name in zip((plot.yaxis, plot.xaxis), axes, strict=True):
        labels = index.axes[name]
        places = np.arange(0, len(labels), -(-len(labels) // ticks))
        axis.set_ticks(places, [short(labels[i], MOST_LETTERS // 2) for i in places], fontsize="small")
        axis.set_label_text(short(name))
        if not isinstance(labels[0], str) and labels[0] > labels[-1]:  # north stays up
            axis.set_inverted(True)
    return image
