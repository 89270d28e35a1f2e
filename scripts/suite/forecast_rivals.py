"""LightGBM, AutoETS, Chronos-2 and a ridge regression on a stencil."""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from forecasts import Forecasts, GridForecasts
from problem import Rival, tuned

TRAINING_ROWS = 100_000
LONGEST_CONTEXT = 1024  # steps, or three seasons if that is more


def _history(problem: Forecasts, origin: int) -> list[np.ndarray]:
    """Each series from its first value on, with gaps carried forward."""
    first = max(origin - max(LONGEST_CONTEXT, 3 * problem.season), 0)
    return [own.dropna().to_numpy() for _, own in pd.DataFrame(problem.values[first:origin]).ffill().items()]


def auto_ets(problem: Forecasts) -> float:
    """The form and the constants are chosen before the first origin, and the states follow the data."""
    from statsforecast.models import AutoETS

    models = [AutoETS(problem.season).fit(own) for own in _history(problem, problem.origins[0])]
    forecasts = [
        [model.forward(own, problem.horizon)["mean"] for model, own in zip(models, history, strict=True)]
        for history in (_history(problem, origin) for origin in problem.origins)
    ]
    return problem.error(np.array(forecasts).swapaxes(1, 2))


@cache
def _chronos() -> Any:
    from chronos import Chronos2Pipeline

    return Chronos2Pipeline.from_pretrained("amazon/chronos-2")


def chronos(problem: Forecasts) -> float:
    """The median, zero-shot, with the covariates."""
    known, forecasts = {name: own.to_numpy(float) for name, own in problem.known.items()}, []
    for origin in problem.origins:
        inputs = [
            {
                "target": own,
                "past_covariates": {name: known[name][origin - len(own) : origin] for name in known},
                "future_covariates": {name: known[name][origin : origin + problem.horizon] for name in known},
            }
            for own in _history(problem, origin)
        ]
        medians, _ = _chronos().predict_quantiles(inputs, problem.horizon, [0.5], batch_size=64)
        forecasts.append(np.stack([median[0, :, 0].numpy() for median in medians], 1))
    return problem.error(np.array(forecasts))


def lightgbm(problem: Forecasts, leaves: int, trees: int) -> float:
    """One model for all series and leads, on lags in units of each window's changes."""
    from lightgbm import LGBMRegressor

    values, season, stop = problem.values, problem.season, problem.origins[0]
    context = min(max(7 * season if season >= 24 else 3 * season, 24), stop * 2 // 3)
    filled = np.pad(pd.DataFrame(values).ffill().bfill(), [(context, 0), (0, 0)], "edge")
    known = problem.known.to_numpy(float) if len(problem.known) else np.zeros((len(values), 0))
    least = np.nanmean(np.abs(np.diff(values[:stop], axis=0))) / 100

    def examples(origins: np.ndarray, leads: np.ndarray, series: np.ndarray) -> tuple[np.ndarray, ...]:
        window = filled[origins[:, None] + np.arange(context), series[:, None]]
        level, steps = window[:, -season:].mean(1), origins + leads
        scale = np.abs(np.diff(window)).mean(1) + least
        z = (window - level[:, None]) / scale[:, None]
        backs = context - season * np.arange(1, context // season + 1) + (leads % season)[:, None]
        alike, same_phase = np.take_along_axis(z, backs, 1), origins - season + leads % season
        parts = [z[:, -24:], alike, alike.mean(1), alike[:, 0] + z[:, -1] - z[:, -min(season + 1, context)]]
        parts += [z.mean(1), level / scale, leads, steps % season, steps % (7 * season), series]
        parts += [known[steps], known[steps] - known[same_phase], known[steps] - known[origins - 1]]
        return np.column_stack(parts), level, scale

    rng = np.random.default_rng(0)
    steps, series = np.nonzero(~np.isnan(values[:stop] * problem.units))
    drawn, leads = (
        rng.integers(len(steps), size=TRAINING_ROWS),
        rng.integers(problem.horizon, size=TRAINING_ROWS),
    )
    usable = steps[drawn] - leads - np.isnan(values).argmin(0)[series[drawn]] >= min(season, context)
    steps, series, leads = steps[drawn][usable], series[drawn][usable], leads[usable]
    x, level, scale = examples(steps - leads, leads, series)
    model = LGBMRegressor(objective="l1", num_leaves=leaves, n_estimators=trees, colsample_bytree=0.7)
    model.set_params(max_bin=63, verbose=-1, n_jobs=1)
    model.fit(x, (values[steps, series] - level) / scale, sample_weight=scale / problem.units[series])
    forecast, scored = np.full(problem.actual.shape, np.nan), np.nonzero(~np.isnan(problem.actual))
    x, level, scale = examples(problem.origins[scored[0]], *scored[1:])
    forecast[scored] = level + scale * model.predict(x)
    return problem.error(forecast)


def stencil_ridge(problem: GridForecasts, frames: int, seasonal: bool, penalty: float) -> float:
    """From every variable in the 5 × 5 cells round a cell, as departures from the cells' training means."""
    stop, horizon, season = problem.origins[0], problem.horizon, problem.season
    mean = pd.DataFrame(problem.values[:stop]).mean().to_numpy().reshape(problem.frames.shape[1:])
    std = np.nanstd(problem.frames[:stop] - mean, (0, 1, 2))
    z = (problem.frames - mean) / std
    seen = pd.DataFrame(z.reshape(len(z), -1)).ffill().fillna(0).to_numpy().reshape(z.shape)
    padded = np.pad(seen, [(0, 0), (2, 2), (2, 2), (0, 0)], "edge")
    stencils = np.lib.stride_tricks.sliding_window_view(padded, (5, 5), (1, 2))
    lags = np.arange(-season - 1, horizon - season) if seasonal else np.arange(0)

    def inputs(origins: np.ndarray, *cell: np.ndarray) -> np.ndarray:
        parts = [stencils[origins - back, *cell].reshape(len(origins), -1) for back in range(1, frames + 1)]
        return np.column_stack([*parts, *(seen[origins + lag, *cell] for lag in lags), np.ones(len(origins))])

    rng, cells = np.random.default_rng(0), np.nonzero(~np.isnan(mean).all(-1))
    origins = rng.integers(season + 1 if seasonal else frames, stop - horizon + 1, TRAINING_ROWS)
    drawn = rng.choice(np.array(cells), TRAINING_ROWS, axis=1)
    y = np.stack([z[origins + lead, *drawn] for lead in range(horizon)], 1).reshape(len(origins), -1)
    x, y = inputs(origins, *drawn)[whole := ~np.isnan(y).any(1)], y[whole]
    weights = np.linalg.solve(x.T @ x + penalty * len(x) * np.eye(x.shape[1]), x.T @ y)
    forecast = np.full((len(problem.origins), horizon, *mean.shape), np.nan)
    for own, origin in zip(forecast, problem.origins, strict=True):
        found = inputs(np.full(len(cells[0]), origin), *cells) @ weights
        own[:, *cells] = found.reshape(len(found), horizon, -1).swapaxes(0, 1)
    return problem.error((mean + std * forecast).reshape(problem.actual.shape))


_BOOSTED = {"LightGBM": tuned(lightgbm, leaves=[15, 63], trees=[100, 400])}
OF_TABLES: dict[str, Rival] = _BOOSTED | {"AutoETS": tuned(auto_ets), "Chronos-2": tuned(chronos)}
OF_GRIDS: dict[str, Rival] = _BOOSTED | {
    "stencil ridge": tuned(stencil_ridge, frames=[1, 2], seasonal=[False, True], penalty=[1e-5, 1e-3, 1e-2])
}
