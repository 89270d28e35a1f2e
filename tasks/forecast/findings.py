"""Where the errors of a finished run lie: by horizon, by label and by quantile."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from tdtrain.data.task import Findings, Predict

from ..panels.panel import Panel, SeriesIndex
from .baselines import BASELINES
from .figures import error_map, forecast_figure, horizon_figure, label_figure
from .preprocessor import Preprocessor

FORECASTERS = ("model", *BASELINES)
SHOWN_STEPS = 48
SHOWN_SERIES = 4


class Errors:
    """Sums over the test windows for each series and lead, `(series, horizon)`."""

    def __init__(self) -> None:
        self.sums: dict[str, np.ndarray] = {}

    def add(self, name: str, values: np.ndarray) -> None:
        self.sums[name] = self.sums.get(name, 0) + np.nansum(values, 0)

    def table(self, over: int, groups: np.ndarray) -> pd.DataFrame:
        """Means within each group of series (`over=1`) or of leads (`over=0`)."""
        totals = (
            pd.DataFrame({name: sums.sum(over) for name, sums in self.sums.items()}).groupby(groups).sum()
        )
        totals = totals[totals["count"] > 0]
        return totals.div(totals["count"], axis=0).assign(count=totals["count"])


def forecast_findings(
    panel: Panel, preprocessor: Preprocessor, origins: np.ndarray, predict: Predict, batch_size: int
) -> Findings:
    horizon, index, quantiles = preprocessor.spec.horizon, panel.index, preprocessor.quantiles
    errors, below = Errors(), np.zeros(len(quantiles))
    for start in range(0, len(origins), batch_size):
        batch = preprocessor.batch(panel, origins[start : start + batch_size])
        assert batch.extra
        y, forecast = batch.y.numpy(), predict(batch).numpy()
        errors.add("count", ~np.isnan(y[..., 0]))
        for name in FORECASTERS:
            point = forecast if name == "model" else batch.extra[name].numpy()
            errors.add(f"mae_{name}", np.abs(y - point[..., :1])[..., 0])
        if len(quantiles) > 1:
            errors.add("coverage", (forecast[..., 1] <= y[..., 0]) & (y[..., 0] <= forecast[..., -1]))
        below += (y <= forecast[..., 1:]).sum((0, 1, 2))

    by_horizon = errors.table(0, np.arange(1, horizon + 1)).reset_index(names="horizon")
    by_label = _by_label(errors, index)
    counts = errors.sums["count"].sum(1)
    findings = Findings(
        figures={
            "forecast": _latest_forecasts(panel, preprocessor, origins, predict, batch_size, counts),
            "errors_by_horizon": horizon_figure(by_horizon, FORECASTERS),
            "errors_by_label": label_figure(by_label, _best_baseline(errors)),
        },
        tables={"errors_by_horizon": by_horizon, "errors_by_label": by_label},
    )
    if quantiles:
        findings.tables["quantiles"] = pd.DataFrame(
            {"quantile": quantiles, "share_below": below / counts.sum()}
        )
    if len(index.axes) > 1:
        findings.figures["error_map"] = error_map(index, errors.sums["mae_model"].sum(1), counts)
    return findings


def _by_label(errors: Errors, index: SeriesIndex) -> pd.DataFrame:
    tables = []
    for axis, places in index.places().items():
        table = errors.table(1, places)
        table.insert(0, "label", [str(index.labels[axis][place]) for place in table.index])
        table.insert(0, "axis", axis)
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


def _best_baseline(errors: Errors) -> str:
    return min(BASELINES, key=lambda name: errors.sums[f"mae_{name}"].sum())


def _latest_forecasts(
    panel: Panel,
    preprocessor: Preprocessor,
    origins: np.ndarray,
    predict: Predict,
    batch_size: int,
    counts: np.ndarray,
) -> Figure:
    """The last test windows, end to end, for a few of the best observed series, spread over the lattice."""
    context, horizon, *_ = preprocessor.spec
    ends = np.intersect1d(origins[-1] - np.arange(0, SHOWN_STEPS, horizon), origins)
    observed = np.flatnonzero(counts >= 0.9 * counts.max())
    series = np.unique(observed[np.linspace(0, len(observed) - 1, SHOWN_SERIES).astype(int)])
    steps = np.arange(ends[0] - context, ends[-1] + horizon)
    forecasts = np.full((len(series), len(steps), 1 + len(preprocessor.quantiles)), np.nan)
    for start in range(0, len(ends), batch_size):
        group = ends[start : start + batch_size]
        for origin, forecast in zip(
            group, predict(preprocessor.batch(panel, group))[:, series].numpy(), strict=True
        ):
            forecasts[:, origin - steps[0] :][:, :horizon] = forecast
    keys, targets = np.divmod(series, len(panel.index.targets))
    history = np.stack([panel.values[step : step + 1][0, keys, targets] for step in steps], 1)
    titles = [panel.index.names(series[i : i + 1]) for i in range(len(series))]
    return forecast_figure(panel.calendar, steps, titles, history, forecasts, preprocessor.quantiles, horizon)
