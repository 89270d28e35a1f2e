"""What was understood of the data, in words."""

import numpy as np

from tdtrain.data.task import Split

from .history import chunks
from .panel import Panel
from .recipe import Recipe


def describe_panel(
    panel: Panel, recipe: Recipe, steps: dict[Split, range], origins: dict[Split, np.ndarray]
) -> dict[str, str]:
    layout, calendar = panel.layout, panel.calendar
    series, cells = recipe.lattice.n_valid, recipe.lattice.n_cells
    context, horizon, season, _ = recipe.framing
    lacking = calendar.length - len(np.unique(calendar.steps))
    gaps = f"{lacking:,} of them missing; {calendar.longest_gap()[1]}" if lacking else "no gaps"
    lines = {
        "data": panel.source,
        "axes": " × ".join(f"{name}={len(labels):,}" for name, labels in layout.labels.items()),
        "targets": ", ".join(layout.targets),
        "covariates": ", ".join(layout.covariates),
        "frequency": f"{calendar.frequency}, with a season of {season}",
        "time": f"{calendar.length:,} steps, {calendar.span(range(calendar.length))}, {gaps}",
        "occupancy": f"{series:,} series in {cells:,} cells ({series / cells:.1%})",
        "missing": f"{_missing_share(panel):.1%} of the series' values",
        "windows": f"context {context}, horizon {horizon}; the model corrects the {recipe.anchor} forecast",
    }
    for name, held in origins.items():
        if len(held):
            lines[name] = f"{calendar.span(steps[name])}: {len(steps[name]):,} steps, {len(held):,} windows"
    return {name: text for name, text in lines.items() if text}


def _missing_share(panel: Panel) -> float:
    values, exists = panel.history.values, panel.layout.exists
    runs = chunks(values, 0, values.shape[0])
    missing = sum((np.isnan(values[steps][..., : exists.shape[1]]) & exists).sum() for steps in runs)
    return missing / (values.shape[0] * exists.sum())
