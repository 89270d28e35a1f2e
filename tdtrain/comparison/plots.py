"""The figures of a comparison."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator

from tdtrain.comparison.tables import Result
from tdtrain.figures.style import literal, new_figure

GREY = "0.45"
LONGEST_LABEL = 40
DASHES = ("--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))
FAR = 1.5  # times the candidates' level; a baseline beyond it would squeeze them into a line


def figures(comparison: Result) -> dict[str, Figure]:
    if not _scored(comparison):
        return {}
    return {
        "intervals": intervals_figure(comparison),
        "curves": curves_figure(comparison),
        "cost": cost_figure(comparison),
    }


def intervals_figure(comparison: Result) -> Figure:
    """Each test score, and its paired distance from the best."""
    rows, best = _scored(comparison), comparison["verdict"]["best"]
    figure = new_figure(9, 1 + 0.32 * len(rows))
    scores, gaps = figure.subplots(1, 2, sharey=True)
    for height, row in enumerate(rows):
        colour = _colour(comparison, row)
        for axes, interval in ((scores, row["test"]), (gaps, row["behind_best"])):
            if interval:
                axes.plot([interval["low"], interval["high"]], [height] * 2, color=colour, linewidth=2)
                axes.plot(interval["mean"], height, "o", color=colour)
        seeds = [run["test"] for run in row.get("runs", ()) if "test" in run]
        scores.plot(seeds, [height] * len(seeds), "|", color="black", markersize=9, alpha=0.6)
    gaps.axvline(0, color="black", linewidth=1)
    for axes in (scores, gaps):
        axes.locator_params("x", nbins=4)
    scores.set_yticks(range(len(rows)), [short_label(row["name"]) for row in rows])
    scores.set(xlabel=literal(f"test {comparison['metric']}"), ylim=(len(rows) - 0.5, -0.5))
    gaps.set_xlabel("worse than the best by" if best else "no candidate finished")
    return tidied(figure)


def curves_figure(comparison: Result) -> Figure:
    figure = new_figure(9, 3.6)
    axes = figure.subplots()
    values: list[float] = []
    for row in _scored(comparison, "candidate"):
        for run in row["runs"]:
            if run.get("curve"):
                steps, scores = zip(*run["curve"], strict=True)
                axes.plot(steps, scores, color=_colour(comparison, row), linewidth=1.2, alpha=0.8)
                values += scores
    axes.set(xlabel="step", ylabel=literal(f"validation {comparison['metric']}"))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _finish(figure, comparison, "val", values)
    return tidied(figure)


def cost_figure(comparison: Result) -> Figure:
    figure, rows = new_figure(9, 3.4), _scored(comparison, "candidate")
    labels = {"seconds": "seconds of training", "flops": "FLOPs per step"}
    if not any(row["flops"] for row in rows):
        labels = {"seconds": labels["seconds"], "parameters": "parameters"}
    for axes, (key, label) in zip(figure.subplots(1, 2, sharey=True), labels.items(), strict=True):
        for row in (row for row in rows if row[key] is not None):
            test, colour = row["test"], _colour(comparison, row)
            axes.plot([row[key]] * 2, [test["low"], test["high"]], color=colour, linewidth=1.2)
            axes.plot(row[key], test["mean"], "o", color=colour)
        axes.set(xlabel=label, xlim=(0, 1.1 * max(row[key] or 0 for row in rows) or 1))
        axes.xaxis.set_major_locator(MaxNLocator(5))
    figure.axes[1].xaxis.set_major_formatter(EngFormatter())
    figure.axes[0].set_ylabel(literal(f"test {comparison['metric']}"))
    _finish(figure, comparison, "test", [row["test"]["mean"] for row in rows])
    return tidied(figure)


def _finish(figure: Figure, comparison: Result, split: str, values: list[float]) -> None:
    """Add the baselines' levels and a legend, and choose a scale for `values`."""
    candidates = _scored(comparison, "candidate")
    lines = {row["name"]: Line2D([], [], color=_colour(comparison, row)) for row in candidates}
    for index, row in enumerate(_scored(comparison, "baseline")):
        level = row[split]["mean"]
        if level is not None and (index == 0 or abs(level) <= FAR * max(map(abs, values), default=0)):
            for axes in figure.axes:
                style = DASHES[index % len(DASHES)]
                lines[row["name"]] = axes.axhline(level, color=GREY, linestyle=style, linewidth=1)
    if values and 0 < 20 * min(values) < max(values):
        logarithmic(figure.axes[0])
    figure.legend(lines.values(), map(short_label, lines), loc="outside right upper", frameon=False)


def logarithmic(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(0, 0)))


def tidied(figure: Figure) -> Figure:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="0.92")
    return figure


def _scored(comparison: Result, kind: str | None = None) -> list[dict[str, Any]]:
    return [
        row for row in comparison["rows"] if row["test"]["mean"] is not None and kind in (None, row["kind"])
    ]


def _colour(comparison: Result, row: dict[str, Any]) -> str:
    candidates = sorted(other["name"] for other in comparison["rows"] if other["kind"] == "candidate")
    return f"C{candidates.index(row['name'])}" if row["kind"] == "candidate" else GREY


def short_label(name: str) -> str:
    """A long path loses its middle."""
    return literal(name if len(name) <= LONGEST_LABEL else f"{name[:10]}…{name[11 - LONGEST_LABEL :]}")
