"""Where the errors of a finished run lie, and what its fills look like."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from tdtrain.data.batch import Batch
from tdtrain.data.task import Findings, Predict
from tdtrain.figures.style import literal, new_figure

from ..panels.panel import Panel
from .estimates import Nearest
from .objective import z_unit
from .tiles import Tiles

SHOWN_SERIES = 4
SHOWN_STEPS = 96


def impute_findings(
    panel: Panel,
    tiles: Tiles,
    corners: np.ndarray,
    batches: Iterable[Batch],
    predict: Predict,
    visible: np.ndarray,
    scaled: bool,
) -> Findings:
    """`scaled` errors are in standard deviations, for targets that share no unit."""
    parts, start = [], 0
    for batch in batches:
        assert batch.extra
        steps, series = np.broadcast_arrays(*tiles.cut(corners[start : start + batch.size]))
        start, scored = start + batch.size, ~batch.y[..., 0].isnan().numpy()
        values = {"actual": batch.y, "model": predict(batch), "linear": batch.extra["linear"]}
        values["unit"] = z_unit(batch)
        columns = {"step": steps, "series": series} | {
            name: tensor[..., 0].numpy() for name, tensor in values.items()
        }
        parts.append(pd.DataFrame({name: column[scored] for name, column in columns.items()}))
    table = pd.concat(parts, ignore_index=True)
    before, after = (side[table["step"], table["series"]] for side in Nearest.find(~np.isnan(visible)))
    errors = table[["model", "linear"]].sub(table["actual"], axis=0).abs().add_prefix("mae_")
    if scaled:
        errors = errors.div(table["unit"], axis=0).add_prefix("z_")
    groups = errors.groupby(2 ** np.ceil(np.log2(after - before - 1)).astype(int))
    by_length = groups.mean().assign(count=groups.size()).reset_index(names="gap_up_to")
    return Findings({"fills": _fills_figure(panel, table, visible)}, {"errors_by_gap": by_length})


def _fills_figure(panel: Panel, table: pd.DataFrame, visible: np.ndarray) -> Figure:
    shown = table["series"].value_counts().index[:SHOWN_SERIES]
    figure = new_figure(9, 0.8 + 1.7 * len(shown))
    plots = figure.subplots(len(shown), squeeze=False)[:, 0]
    for plot, series in zip(plots, shown, strict=True):
        own = table[table["series"] == series]
        start = max(int(own["step"].quantile(0.5, "lower")) - SHOWN_STEPS // 2, 0)
        steps = np.arange(start, min(start + SHOWN_STEPS, len(visible)))
        own = own[own["step"].isin(steps)]
        plot.plot(steps, visible[steps, series], ".-", color="0.25", linewidth=1, markersize=2, label="seen")
        plot.plot(own["step"], own["actual"], ".", color="0.6", label="hidden")
        plot.plot(own["step"], own["model"], "x", color="C0", markersize=4, label="filled")
        plot.set_title(literal(panel.index.names(np.array([series]))[:80]), loc="left", fontsize="medium")
        ticks = np.unique(np.linspace(steps[0], steps[-1], 4).astype(int))
        plot.set_xticks(ticks, [panel.calendar.name(step) for step in ticks], fontsize="small")
    figure.legend(*plots[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure
