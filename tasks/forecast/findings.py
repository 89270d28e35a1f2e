"""Where the errors of a finished run lie: by horizon, by label and by quantile."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from tdtrain.data.batch import Batch
from tdtrain.data.task import Findings, Predict

from ..panels.observations import CHUNK_VALUES, chunks
from ..panels.panel import Panel
from ..panels.series import SeriesIndex
from .figures import forecast_figure, horizon_figure, label_figure
from .maps import error_map, forecast_map
from .objective import ForecastObjective
from .preprocessor import Preprocessor

SHOWN_STEPS = 48
SHOWN_SERIES = 4


class Errors:
    """Sums over the test windows for each series and lead, `(series, horizon)`."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.sums: dict[str, np.ndarray] = {}
        self.shape = shape

    def add(self, name: str, series: np.ndarray, values: np.ndarray) -> None:
        if name not in self.sums:
            self.sums[name] = np.zeros(self.shape)
        np.add.at(self.sums[name], series, np.nan_to_num(values))

    def table(self, over: int, groups: np.ndarray) -> pd.DataFrame:
        """Means within each group of series (`over=1`) or of leads (`over=0`)."""
        totals = (
            pd.DataFrame({name: sums.sum(over) for name, sums in self.sums.items()}).groupby(groups).sum()
        )
        totals = totals[totals["count"] > 0]
        return totals.div(totals.pop("area"), axis=0).assign(count=totals["count"].astype(int))


def forecast_findings(
    panel: Panel,
    objective: ForecastObjective,
    origins: np.ndarray,
    batches: Iterable[Batch],
    predict: Predict,
    is_map: bool,
) -> Findings:
    fitted, index, quantiles = objective.fitted, panel.index, objective.quantiles
    context, horizon, *_ = fitted.spec
    mae, units = "mae", np.ones(index.exists.size)
    if not objective.scores.pools_units:
        mae, units = "scaled_mae", objective.quantity_std.numpy()
    errors, below = Errors((index.exists.size, horizon)), np.zeros(len(quantiles))
    # The figure has the last test windows, end to end.
    ends = np.intersect1d(origins[-1] - np.arange(0, SHOWN_STEPS, horizon), origins)
    steps = np.arange(max(ends[0] - context, 0), ends[-1] + horizon)
    shown = _well_observed(panel, steps)
    latest = np.full((len(shown), len(steps), 1 + len(quantiles)), np.nan)
    final = np.full((2, index.exists.size), np.nan)  # the last step's values, and their forecasts
    for batch in batches:
        assert batch.extra
        y, forecast = batch.y.numpy(), predict(batch).numpy()
        series, starts = (batch.extra[name][..., 0, 0].numpy() for name in ("series", "origin"))
        is_last, area = starts == origins[-1], objective.area.numpy()[series, None]
        final[:, series[is_last]] = y[is_last][:, -1, 0], forecast[is_last][:, -1, 0]
        errors.add("count", series, ~np.isnan(y[..., 0]))
        errors.add("area", series, ~np.isnan(y[..., 0]) * area)
        for name in ("model", *fitted.baselines):
            point = forecast if name == "model" else batch.extra[name].numpy()
            errors.add(
                f"{mae}_{name}", series, np.abs(y - point[..., :1])[..., 0] / units[series, None] * area
            )
        if len(quantiles) > 1:
            is_covered = (forecast[..., 1] <= y[..., 0]) & (y[..., 0] <= forecast[..., -1])
            errors.add("coverage", series, is_covered * area)
        below += (y <= forecast[..., 1:]).sum((0, 1, 2))
        for at in map(tuple, np.argwhere(np.isin(series, shown) & np.isin(starts, ends))):
            latest[np.searchsorted(shown, series[at]), starts[at] - steps[0] :][:horizon] = forecast[at]

    by_horizon = errors.table(0, np.arange(1, horizon + 1)).reset_index(names="horizon")
    by_label = _by_label(errors, index)
    counts = errors.sums["count"].sum(1)
    best = min(fitted.baselines, key=lambda name: errors.sums[f"{mae}_{name}"].sum())
    findings = Findings(
        figures={
            "forecast": _latest_figure(panel, fitted, steps, shown, latest),
            "errors_by_horizon": horizon_figure(by_horizon, mae, ("model", *fitted.baselines)),
            "errors_by_label": label_figure(by_label, mae, best),
        },
        tables={"errors_by_horizon": by_horizon, "errors_by_label": by_label},
        facts={"forecaster": str(fitted.choice)},
    )
    if quantiles:
        findings.tables["quantiles"] = pd.DataFrame(
            {"quantile": quantiles, "share_below": below / counts.sum()}
        )
    mapped = [axis for axis in index.axes if axis not in index.nested][-2:]
    if len(mapped) == 2 and index.sizes[mapped[0]] * index.sizes[mapped[1]] <= CHUNK_VALUES:
        sums = (errors.sums[name].sum(1) for name in (f"{mae}_model", "area"))
        findings.figures["error_map"] = error_map(index, mapped, mae, *sums)
        if is_map:
            findings.figures["forecast_map"] = forecast_map(panel, mapped, steps[-1], horizon, *final)
    return findings


def _by_label(errors: Errors, index: SeriesIndex) -> pd.DataFrame:
    tables = []
    for axis, places in index.places().items():
        table = errors.table(1, places)
        table.insert(0, "label", [str(index.labels[axis][place]) for place in table.index])
        table.insert(0, "axis", axis)
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


def _well_observed(panel: Panel, steps: np.ndarray) -> np.ndarray:
    """A few such series, spread over the lattice."""
    parts = (
        panel.values[part][..., : len(panel.index.targets)]
        for part in chunks(panel.values, steps[0], steps[-1] + 1)
    )
    counts = np.sum([(~np.isnan(part)).sum(0).ravel() for part in parts], 0)
    observed = np.flatnonzero(counts >= 0.9 * counts.max())
    return np.unique(observed[np.linspace(0, len(observed) - 1, SHOWN_SERIES).astype(int)])


def _latest_figure(
    panel: Panel, fitted: Preprocessor, steps: np.ndarray, series: np.ndarray, forecasts: np.ndarray
) -> Figure:
    keys, targets = np.divmod(series, len(panel.index.targets))
    history = np.stack([panel.values[step : step + 1][0, keys, targets] for step in steps], 1)
    titles = [panel.index.names(series[i : i + 1]) for i in range(len(series))]
    return forecast_figure(
        panel.calendar, steps, titles, history, forecasts, fitted.quantiles, fitted.spec.horizon
    )
