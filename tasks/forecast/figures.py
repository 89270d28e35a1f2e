"""Figures of forecasts and of their errors."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tdtrain.figures.style import literal, new_figure

from ..panels.time.calendars import Calendar

MOST_LABELS = 20
MOST_LETTERS = 40
TITLES = {"mae": "test MAE", "scaled_mae": "test MAE over each target's standard deviation"}


def forecast_figure(
    calendar: Calendar,
    steps: np.ndarray,
    titles: list[str],
    history: np.ndarray,
    forecasts: np.ndarray,
    quantiles: Sequence[float],
    horizon: int,
) -> Figure:
    """`history` is `(series, steps)` and `forecasts` is `(series, steps, 1 + quantiles)`."""
    figure = new_figure(9, 0.8 + 1.7 * len(titles))
    plots = figure.subplots(len(titles), sharex=True, squeeze=False)[:, 0]
    for plot, title, observed, forecast in zip(plots, titles, history, forecasts, strict=True):
        plot.plot(steps, observed, ".-", color="0.25", linewidth=1, markersize=2, label="observed")
        ahead = "1 step" if horizon == 1 else f"1 to {horizon} steps"
        plot.plot(steps, forecast[:, 0], ".-", color="C0", markersize=2, label=f"forecast, {ahead} ahead")
        if len(quantiles) > 1:
            band = f"{quantiles[-1] - quantiles[0]:.0%} band"
            plot.fill_between(
                steps, forecast[:, 1], forecast[:, -1], color="C0", alpha=0.25, linewidth=0, label=band
            )
        plot.set_title(short(title, 2 * MOST_LETTERS), loc="left", fontsize="medium")
    ticks = np.unique(np.linspace(steps[0], steps[-1], 5).astype(int))
    plots[-1].set_xticks(ticks, [calendar.name(step) for step in ticks], fontsize="small")
    figure.legend(*plots[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def horizon_figure(table: pd.DataFrame, error: str, forecasters: Sequence[str]) -> Figure:
    figure = new_figure(6, 3.5)
    plot = figure.subplots()
    if len(table) == 1:
        plot.bar(
            forecasters,
            [table[f"{error}_{name}"].item() for name in forecasters],
            color=["C0"] + ["0.6"] * (len(forecasters) - 1),
        )
        plot.set_xlabel("1 step ahead")
    else:
        for name in forecasters:
            plot.plot(
                table["horizon"],
                table[f"{error}_{name}"],
                linewidth=2.5 if name == "model" else 1,
                label=name,
            )
        plot.xaxis.set_major_locator(MaxNLocator(integer=True))
        plot.set_xlabel("steps ahead")
        figure.legend(loc="outside right upper", frameon=False)
    plot.set_ylabel(TITLES[error])
    plot.set_ylim(bottom=0)
    return figure


def label_figure(table: pd.DataFrame, error: str, baseline: str) -> Figure:
    """For each axis, the labels with the largest errors."""
    groups = dict(list(table.groupby("axis", sort=False)))
    heights = [min(len(rows), MOST_LABELS) + 3 for rows in groups.values()]
    figure = new_figure(8, 0.8 + 0.22 * sum(heights))
    plots = figure.subplots(len(groups), height_ratios=heights, squeeze=False)[:, 0]
    for plot, (axis, rows) in zip(plots, groups.items(), strict=True):
        worst = rows.nlargest(MOST_LABELS, f"{error}_model")[::-1]
        places = np.arange(len(worst))
        plot.barh(places, worst[f"{error}_model"], color="C0", label="model")
        plot.plot(worst[f"{error}_{baseline}"], places, "|", color="0.1", markersize=10, label=baseline)
        plot.set_yticks(places, [short(label) for label in worst["label"]], fontsize="small")
        part = f": the worst {len(worst)} of {len(rows):,}" if len(worst) < len(rows) else ""
        plot.set_title(short(axis) + part, loc="left", fontsize="medium")
    plots[-1].set_xlabel(TITLES[error])
    figure.legend(*plots[0].get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False)
    return figure


def short(label: object, most: int = MOST_LETTERS) -> str:
    text = f"{label:g}" if isinstance(label, float) else str(label)
    return literal(text if len(text) <= most else f"{text[: most - 1]}…")
