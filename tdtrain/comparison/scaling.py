"""A study over model sizes: error against parameters and FLOPs, and the power laws that fit them."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from tdtrain.comparison.plots import short_label, tidied
from tdtrain.comparison.study_plots import MOST_PANELS, Series
from tdtrain.figures.style import literal, new_figure

SIZES = {"parameters": "parameters", "flops": "FLOPs per step"}
SIZE_KEYS = ("model.", "mixer.", "module.", "budget.parameters")
"""With any other swept key the data or the training changes too, and a slope would mean nothing."""
LEAST_GROWTH = 1.2  # of the largest size over the smallest


class PowerLaw(NamedTuple):
    """`error = scale × size^slope`, by least squares on the logarithms."""

    candidate: str
    against: str
    sizes: list[float]
    errors: list[float]
    slope: float
    scale: float


def power_laws(series: Series) -> list[PowerLaw]:
    """Of each candidate whose size grows. The error of a score that rises to 1 is what it lacks of that."""
    names = {row["name"] for result in series.results for row in result["rows"] if row["kind"] == "candidate"}
    laws = []
    for name in sorted(names):
        rows = [row for _, row in series.points(name) if _error(series, row) > 0]
        for against in SIZES:
            points = sorted((row[against], _error(series, row)) for row in rows if row.get(against))
            if points and points[-1][0] >= LEAST_GROWTH * points[0][0]:
                sizes, errors = map(list, zip(*points, strict=True))
                slope, offset = np.polyfit(np.log(sizes), np.log(errors), 1)
                laws.append(PowerLaw(name, against, sizes, errors, float(slope), float(np.exp(offset))))
    return laws


def scaling_figures(all_series: list[Series]) -> dict[str, Figure]:
    shown = [(series, laws) for series in all_series if (laws := power_laws(series))][:MOST_PANELS]
    if not shown:
        return {}
    names = sorted({law.candidate for _, laws in shown for law in laws})
    figure = new_figure(9, 0.4 + 3.4 * len(shown))
    rows = figure.subplots(len(shown), len(SIZES), sharey="row", squeeze=False)
    for (series, laws), panels in zip(shown, rows, strict=True):
        for axes, (against, label) in zip(panels, SIZES.items(), strict=True):
            own, lines = [law for law in laws if law.against == against], []
            for law in own:
                colour, ends = f"C{names.index(law.candidate)}", np.array([law.sizes[0], law.sizes[-1]])
                axes.plot(law.sizes, law.errors, "o", color=colour)
                lines += axes.plot(ends, law.scale * ends**law.slope, color=colour)
            axes.legend(
                lines, [f"{short_label(law.candidate)}: slope {law.slope:.2f}" for law in own], frameon=False
            )
            axes.set(xscale="log", yscale="log", xlabel=label)
            axes.set_title(short_label(series.title), fontsize="medium")
            for axis, ticks in ((axes.xaxis, EngFormatter(sep="")), (axes.yaxis, "{x:g}")):
                low, high = axis.get_view_interval()
                axis.set_major_locator(LogLocator(subs=[1] if high > 300 * low else [1, 2, 5]))
                axis.set_major_formatter(ticks)
                axis.set_minor_formatter(NullFormatter() if high > 5 * low else ticks)
        result = series.results[0]
        panels[0].set_ylabel(
            literal(f"{'1 − ' if result['higher_is_better'] else ''}test {result['metric']}")
        )
    return {"scaling": tidied(figure)}


def _error(series: Series, row: dict[str, Any]) -> float:
    score = row["test"]["mean"]
    return float(1 - score if series.results[0]["higher_is_better"] else score)
