"""What is learned from the visible values before any gradient."""

from dataclasses import replace

import numpy as np
import pandas as pd

from tdtrain.errors import UsageError

from ..panels.attributes import Attributes
from ..panels.bounds import Bounds
from ..panels.panel import Panel
from ..panels.time.cycles import cycle_lengths
from .estimates import MOST_PAIRED, fills_by_eofs, likeness
from .features import Filler
from .telltales import Telltales

WINDOW_VALUES = 2**11


def usual_context(panel: Panel) -> int:
    """Up to 24 steps, and fewer where each has many series."""
    return int(np.clip(WINDOW_VALUES // panel.index.exists.size, 6, 24))


def fit_filler(
    panel: Panel,
    visible: np.ndarray,
    validation: np.ndarray,
    telltales: Telltales,
    *,
    context: int,
    season: int,
    quantiles: list[float],
    calendar_features: bool,
    anchor: str,
    metric: str | None,
    on_grid: bool,
    may_regress: bool,
) -> Filler:
    """`visible` and `validation` are `(steps, series)`. The second chooses the anchor."""
    index, n_steps = panel.index, len(visible)
    values = panel.values[:].copy()
    values[..., : len(index.targets)] = visible.reshape(n_steps, *index.exists.shape)
    table = pd.DataFrame(values.reshape(n_steps, -1))
    mean, std = (
        pd.DataFrame(part.to_numpy().reshape(values.shape[1:])) for part in (table.mean(), table.std(ddof=0))
    )
    std = std.where(std > 1e-13 * mean.abs())
    # A grid's cells share their unit, so that the difference between neighbours keeps its meaning.
    std = std.where(np.full(std.shape, not on_grid)).fillna(std.median()).fillna(1.0)
    filler = Filler(
        panel.schema,
        context,
        season,
        cycle_lengths(panel.calendar, season, n_steps) if calendar_features else [],
        quantiles,
        on_grid,
        mean.fillna(mean.median()).fillna(0.0).to_numpy(),
        std.to_numpy(),
        Attributes.fit(panel).of_statics(panel),
        likeness=np.zeros(0),
        bounds=np.stack(Bounds.fit(values, n_steps, len(index.targets))),
        blanks=telltales.blanks,
        blank_shares=telltales.shares,
        stretch=np.zeros((1, len(quantiles))),
    )
    z, scored = filler.standardised(visible), ~np.isnan(validation)
    if not on_grid and z.shape[1] <= MOST_PAIRED:
        filler = replace(filler, likeness=likeness(z), regresses=may_regress and z.shape[1] > 1)
    if anchor not in ("auto", *filler.methods):
        raise UsageError(f"task.anchor={anchor} needs a table of 2 to {MOST_PAIRED:,} series.")
    held = filler.standardised(validation)
    by_rank = {rank: np.abs(fill - held)[scored].sum() for rank, fill in fills_by_eofs(z)}
    filler = replace(filler, rank=min(by_rank, key=by_rank.__getitem__))
    errors = {name: np.abs(fill - held)[scored] for name, fill in filler.estimate(z).fills.items()}
    if anchor == "auto":
        metric = metric or filler.usual_metric
        size = (
            1 if metric.startswith("z_") else np.broadcast_to(filler.of_series(filler.std), z.shape)[scored]
        )
        power = 2 if metric.endswith("mse") else 1
        anchor = min(errors, key=lambda name: ((size * errors[name]) ** power).sum())
    return replace(filler, anchor=anchor, unit=max(float(errors[anchor].mean()), 1e-6))
