"""The figures of a study: score and cost against the swept key."""

import itertools
import math
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, StrMethodFormatter

from tdtrain.comparison.plots import DASHES, FAR, GREY, logarithmic, short_label, tidied
from tdtrain.comparison.tables import Result
from tdtrain.figures.style import literal, new_figure

COSTS = {"seconds": "seconds of training", "flops": "FLOPs per step", "memory": "bytes of tensors"}
WIDE = 20  # the ratio of largest to smallest from which a scale is logarithmic
MOST_PANELS = 12


class Series(NamedTuple):
    """Comparisons that differ in one key."""

    key: str
    title: str
    """The other swept keys."""
    values: list[Any]
    ticks: list[str]
    results: list[Result]

    @property
    def is_numeric(self) -> bool:
        return all(type(value) in (int, float) for value in self.values)

    @property
    def positions(self) -> list[float]:
        return self.values if self.is_numeric else list(range(len(self.values)))

    @property
    def has_order(self) -> bool:
        """Between names, such as those of two tasks, a line would mean nothing."""
        return not all(isinstance(value, str) for value in self.values)

    def points(self, name: str, kind: str = "candidate") -> list[tuple[float, dict[str, Any]]]:
        pairs = zip(self.positions, self.results, strict=True)
        rows = ((x, row) for x, result in pairs for row in result["rows"] if _is_scored(row))
        return [(x, row) for x, row in rows if (row["name"], row["kind"]) == (name, kind)]


def study_figures(all_series: list[Series]) -> dict[str, Figure]:
    """With a row of panels for each series."""
    rows = [
        row for series in all_series for result in series.results for row in result["rows"] if _is_scored(row)
    ]
    names = sorted({row["name"] for row in rows if row["kind"] == "candidate"})
    if not names:
        return {}
    colours, shown = {name: f"C{index}" for index, name in enumerate(names)}, all_series[:MOST_PANELS]
    baselines = dict.fromkeys(row["name"] for row in rows if row["kind"] == "baseline")
    dashes = dict(zip(baselines, itertools.cycle(DASHES)))
    score, cost = new_figure(9, 0.6 + 3.4 * len(shown)), new_figure(9, 0.6 + 2.6 * len(shown))
    for series, axes in zip(shown, score.subplots(len(shown), squeeze=False)[:, 0], strict=True):
        _draw_scores(axes, series, colours, dashes)
    for series, panels in zip(shown, cost.subplots(len(shown), len(COSTS), squeeze=False), strict=True):
        for axes, key in zip(panels, COSTS, strict=True):
            _draw_cost(axes, series, colours, key)
    for figure in (score, cost):
        lines = {str(line.get_gid()): line for axes in figure.axes for line in axes.lines if line.get_gid()}
        figure.legend(
            lines.values(), map(short_label, lines), loc="outside lower center", ncols=4, frameon=False
        )
        for line in (line for axes in figure.axes for line in axes.lines):
            line.set_gid(None)  # it would become an id in the SVG
    return {"score": tidied(score), "cost": tidied(cost)}


def _draw_scores(axes: Axes, series: Series, colours: dict[str, str], dashes: dict[str, Any]) -> None:
    means: list[float] = []
    gap = 0 if series.is_numeric else (0.12 if series.has_order else 0.5) / len(colours)
    aside = {name: gap * (index - (len(colours) - 1) / 2) for index, name in enumerate(colours)}
    for name, colour in colours.items():
        points = series.points(name)
        means += (own := [row["test"]["mean"] for _, row in points])
        marks = "o-" if series.has_order else "o"
        axes.plot([x + aside[name] for x, _ in points], own, marks, color=colour, gid=name)
    for name, style in dashes.items():
        levels = {x: row["test"]["mean"] for x, row in series.points(name, "baseline")}
        if means and any(abs(level) <= FAR * max(map(abs, means)) for level in levels.values()):
            short = [([x - 0.3, x + 0.3], [level] * 2) for x, level in levels.items()]
            for line in [([*levels], [*levels.values()])] if series.has_order else short:
                axes.plot(*line, color=GREY, linestyle=style, linewidth=1, gid=name)
    if means and 0 < WIDE * min(means) < max(means):
        logarithmic(axes)
    axes.margins(y=0.12)
    axes.set_ylim(axes.get_ylim())  # the wide interval of few seeds must not flatten the lines
    for name, colour in colours.items():
        for x, row in series.points(name):
            ends = [row["test"]["low"], row["test"]["high"]]
            axes.plot([x + aside[name]] * 2, ends, color=colour, linewidth=1.2, alpha=0.6)
    leaders = [
        (x, result["verdict"]["best"]) for x, result in zip(series.positions, series.results, strict=True)
    ]
    for x, name in leaders:
        if leader := dict(series.points(name)).get(x):
            centre = x + aside[name], leader["test"]["mean"]
            axes.plot(*centre, "o", markersize=13, fillstyle="none", color="black", gid="best on validation")
    for (start, old), (end, new) in itertools.pairwise(leaders):
        if old and new and old != new and series.has_order:
            axes.axvspan(start, end, color="0.93", zorder=0)
    axes.set_ylabel(
        literal(f"test {' or '.join(dict.fromkeys(result['metric'] for result in series.results))}")
    )
    _label_key(axes, series)


def _draw_cost(axes: Axes, series: Series, colours: dict[str, str], key: str) -> None:
    costs: list[float] = []
    for name, colour in colours.items():
        points = [(x, row[key]) for x, row in series.points(name) if row.get(key)]
        costs += (own := [cost for _, cost in points])
        axes.plot([x for x, _ in points], own, "o-", color=colour, markersize=4, gid=name)
    label = EngFormatter(sep="") if key != "seconds" else StrMethodFormatter("{x:g}")
    if costs and WIDE * min(costs) < max(costs):
        axes.set_yscale("log")
        axes.yaxis.set_minor_locator(LogLocator(subs=[3]))
        axes.yaxis.set_minor_formatter(label)
    else:
        axes.set_ylim(0, 1.1 * max(costs, default=1))
    axes.yaxis.set_major_formatter(label)
    axes.set_ylabel(COSTS[key])
    _label_key(axes, series)


def _label_key(axes: Axes, series: Series) -> None:
    if series.is_numeric and 0 < WIDE / 4 * min(series.values) < max(series.values):
        axes.set_xscale("log")
        axes.xaxis.minorticks_off()
    every, crowded = math.ceil(len(series.ticks) / 10), sum(map(len, series.ticks)) > 24
    ticks = [short_label(tick) for tick in series.ticks[::every]]
    axes.set_xticks(series.positions[::every], ticks, rotation=30 * crowded)
    axes.set(xlabel=literal(series.key))
    axes.set_title(short_label(series.title), fontsize="medium")


def _is_scored(row: dict[str, Any]) -> bool:
    return row["test"]["mean"] is not None
