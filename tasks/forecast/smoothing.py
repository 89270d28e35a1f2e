"""The ETS and Theta baselines.

statsmodels estimates each series' smoothing constants on the training steps. The recursions are run here, on
all windows at once: the library takes milliseconds for each, and a backtest may have a million.
"""

import warnings
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ..panels.observations import chunks
from ..panels.panel import Panel
from .windows import Windows, divide

SMOOTHERS = ("ets", "theta")
MOST_FITTED, SAMPLED = 2000, 200  # series
FITTED_STEPS, LEAST_STEPS = 128, 10
MOST_STEPS, MOST_SEASONS = 1024, 3  # a longer window is cut to whichever is more
USUAL = (0.3, 0.3, 0.0, 0.0)
SIGNIFICANT = 1.645  # standard errors of the autocorrelation at one season


class Season(NamedTuple):
    """A classical decomposition of `(series, steps)` values, which are NaN only before a series starts."""

    indices: np.ndarray
    """`(series, season)`, from the phase of the step after the last."""
    multiplies: np.ndarray

    @classmethod
    def find(cls, values: np.ndarray, season: int) -> Self:
        n, length = values.shape
        multiplies = np.nanmin(values, 1, keepdims=True) > 0
        if season < 2 or length < 2 * season:
            return cls(multiplies.astype(float), multiplies)
        sums = np.pad(np.nancumsum(values, 1), [(0, 0), (1, 0)])
        means = (
            np.where(np.isnan(values[:, : length - season + 1]), np.nan, sums[:, season:] - sums[:, :-season])
            / season
        )
        trend = means if season % 2 else (means[:, 1:] + means[:, :-1]) / 2
        middle = values[:, season // 2 : length - season // 2]
        parts = np.where(multiplies, middle / np.where(trend > 0, trend, np.nan), middle - trend)
        edges = -length % season + season // 2, season // 2
        cycles = np.pad(parts, [(0, 0), edges], constant_values=np.nan).reshape(n, -1, season)
        indices = divide(np.nansum(cycles, 1), (~np.isnan(cycles)).sum(1))
        mean = indices.mean(1, keepdims=True)
        indices = np.where(multiplies, divide(indices, mean), indices - mean)
        return cls(np.where(_is_seasonal(values, season), indices, multiplies), multiplies)

    def removed(self, values: np.ndarray) -> np.ndarray:
        own = self.indices[:, np.arange(-values.shape[1], 0) % self.indices.shape[1]]
        return np.where(self.multiplies, divide(values, own), values - own)

    def restored(self, forecast: np.ndarray) -> np.ndarray:
        own = self.indices[:, np.arange(forecast.shape[1]) % self.indices.shape[1]]
        return np.where(self.multiplies, forecast * own, forecast + own)


def smoothed_forecasts(
    windows: Windows, constants: np.ndarray, season: int, names: list[str]
) -> dict[str, np.ndarray]:
    """`constants` broadcast to `(windows, keys, channels, 4)`: Theta's α, then ETS's α, β and φ."""
    shape, recent = windows.seasonal.shape, slice(-_steps_read(season), None)
    values = np.where(windows.begun[..., recent], windows.filled[..., recent], np.nan)
    values = values.reshape(-1, values.shape[-1])
    values[:, -1] = np.nan_to_num(values[:, -1])
    simple, alpha, beta, phi = np.broadcast_to(constants, (*shape[:-1], 4)).reshape(-1, 4).T
    cycle, leads = Season.find(values, season), np.arange(1, shape[-1] + 1)
    adjusted, forecasts = cycle.removed(values), {}
    if "ets" in names:
        level, trend = _last_states(adjusted, alpha, beta, phi)
        forecasts["ets"] = level[:, None] + trend[:, None] * (phi[:, None] ** leads).cumsum(1)
    if "theta" in names:
        level, count = _last_states(adjusted, simple, 0 * beta, 0 * phi)[0], (~np.isnan(values)).sum(1)
        lag = (1 - (1 - simple) ** count) / simple
        forecasts["theta"] = level[:, None] + _slope(adjusted)[:, None] / 2 * (leads - 1 + lag[:, None])
    return {name: cycle.restored(forecast).reshape(shape) for name, forecast in forecasts.items()}


def fit_constants(panel: Panel, stop: int, context: int, season: int, most: int) -> np.ndarray:
    """`(keys, targets, 4)`. A series with too few training steps takes the median of the others.

    With more than `most` series, all take the median of a sample.
    """
    exists = panel.index.exists
    series = np.flatnonzero(exists)
    if shared := len(series) > most:
        series = np.sort(np.random.default_rng(0).choice(series, SAMPLED, replace=False))
    keys, targets = np.divmod(series, exists.shape[1])
    steps = chunks(panel.values, max(stop - max(min(context, _steps_read(season)), FITTED_STEPS), 0), stop)
    values = pd.DataFrame(np.concatenate([panel.values[part][:, keys, targets] for part in steps]))
    usable = ((values.count() >= LEAST_STEPS) & (values.min() < values.max())).to_numpy()
    constants = np.full((exists.size, 4), np.nan)
    if usable.any():
        filled = values.ffill().to_numpy().T[usable]
        adjusted = Season.find(filled, season).removed(filled)
        constants[series[usable]] = [_estimate(row[~np.isnan(row)]) for row in adjusted]
    usual = typical(constants)
    return np.where(np.isnan(constants) | shared, usual, constants).reshape(*exists.shape, 4)


def typical(constants: np.ndarray) -> np.ndarray:
    return pd.DataFrame(constants.reshape(-1, 4)).median().fillna(pd.Series(USUAL)).to_numpy()


def _steps_read(season: int) -> int:
    return max(MOST_STEPS, MOST_SEASONS * season)


def _estimate(values: np.ndarray) -> list[float]:
    """ETS has a damped trend where the AICc favours one."""
    from statsmodels.tsa.exponential_smoothing.ets import ETSModel

    values, n = (values - values.mean()) / (values.std() or 1), len(values)
    fits = []
    for trend in (None, "add"):
        with warnings.catch_warnings(action="ignore"):  # a search that ends early still has usable constants
            model = ETSModel(values, trend=trend, damped_trend=bool(trend))
            found = model.fit(disp=False, return_params=True, maxiter=30)
            k = len(found) + 1
            fits.append((2 * k * n / (n - k - 1) - 2 * model.loglike(found), found))
    (plain_cost, plain), (damped_cost, damped) = fits
    return [plain[0], *(damped[:3] if damped_cost < plain_cost else (plain[0], 0, 0))]


def _last_states(
    values: np.ndarray, alpha: np.ndarray, beta: np.ndarray, phi: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The level and trend after the last value, from the starting states that fit the window best.

    The recursion is linear, so it is run on the values, on a unit of level and on a unit of trend.
    """
    last, begun = values[:, -1], ~np.isnan(values).T
    offsets = np.nan_to_num(values - last[:, None]).T
    level, trend = np.zeros((2, 3, len(values)))
    level[1] = trend[2] = 1
    errors = np.empty((len(offsets), *level.shape))
    for error, offset, has_begun in zip(errors, offsets, begun, strict=True):
        trend *= np.where(has_begun, phi, 1)
        level += trend * has_begun
        np.multiply(level, -1.0 * has_begun, error)
        error[0] += offset
        level += alpha * error
        trend += beta * error
    products = np.einsum("tin,tjn->nij", errors[:, 1:], errors)
    # A few values cannot tell a trend, which the penalty keeps near 0.
    start = np.linalg.solve(products[..., 1:] + np.diag([1e-9, 1.0]), -products[..., :1])[..., 0].T
    return last + level[0] + (start * level[1:]).sum(0), trend[0] + (start * trend[1:]).sum(0)


def _slope(values: np.ndarray) -> np.ndarray:
    steps = np.where(np.isnan(values), np.nan, np.arange(values.shape[1]))
    steps -= np.nanmean(steps, 1, keepdims=True)
    return divide(np.nansum(steps * (values - values[:, -1:]), 1), np.nansum(steps**2, 1))


def _is_seasonal(values: np.ndarray, season: int) -> np.ndarray:
    """By the autocorrelation at one season. A trend would hide it in a window of a few seasons."""
    values = values - _slope(values)[:, None] * np.arange(values.shape[1])
    count = (~np.isnan(values)).sum(1)
    spectrum = np.fft.rfft(
        np.nan_to_num(values - np.nanmean(values, 1, keepdims=True)), values.shape[1] + season
    )
    covariances = np.fft.irfft(np.abs(spectrum) ** 2, values.shape[1] + season)[:, : season + 1]
    acf = divide(covariances, covariances[:, :1])
    limit = SIGNIFICANT * np.sqrt((1 + 2 * (acf[:, 1:season] ** 2).sum(1)) / count)
    return ((np.abs(acf[:, season]) > limit) & (count >= 2 * season))[:, None]
