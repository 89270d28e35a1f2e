"""Whether a model should see the other series when it forecasts one."""

import math

import numpy as np

from tdtrain.data.task import Split

from ..panels.observations import CHUNK_VALUES
from ..panels.panel import Panel
from .baselines import Ridges, simple_forecast
from .features import correction_scale
from .windows import Scales, Windows, WindowSpec, divide, usual_context

MOST_MIXED = 512  # series. It bounds the cost of a step
LEAST_GAIN = 0.05  # of the squared error
LEAST_ERRORS = 200
PENALTIES = (0.03, 0.3, 3)  # for each training window
OUTLIER = 3  # times the usual error


def gain_from_others(panel: Panel, steps: dict[Split, range], horizon: int, season: int) -> float:
    """The share of a linear forecast's validation error that the other series' latest surprises explain.

    A regression stands in for the model, which would have to be trained both ways.
    """
    stop, n_targets = steps["train"].stop, len(panel.index.targets)
    spec = WindowSpec(usual_context(season, 1, stop), horizon, season, 1)
    most = CHUNK_VALUES // (math.prod(panel.values.shape[1:]) * (spec.context + horizon))
    train = np.arange(spec.context, stop - horizon + 1)[-max(most, 1) :]
    val = np.arange(stop - 1, steps["val"].stop - horizon + 1)[:most]
    if len(train) < 10 or (len(val) - 1) * panel.index.exists.sum() < LEAST_ERRORS:
        return 0.0
    scales = Scales.fit(panel.values, stop, season)
    examples = []
    for origins in (train, val):
        cut = Windows.cut(panel.observations, origins, spec, scales).channels(slice(n_targets))
        examples.append((cut, cut.targets(panel.observations, origins, steps["val"].stop)))
    ridges = Ridges.fit(examples[:1], spec)
    errors = [
        np.nan_to_num(divide(targets - simple_forecast("local", cut, ridges), correction_scale(cut))).reshape(
            len(targets), -1, horizon
        )
        for cut, targets in examples
    ]
    usual = np.sqrt((errors[0] ** 2).mean((0, 2), keepdims=True))
    (x, y), (val_x, val_y) = (
        (z[:-1, :, 0], z[1:]) for z in (divide(part, usual).clip(-OUTLIER, OUTLIER) for part in errors)
    )
    own = divide(np.einsum("ns,nsh->sh", x, y), (x**2).sum(0)[:, None])
    y, val_y = y - x[..., None] * own, val_y - val_x[..., None] * own
    gram, products = x.T @ x, x.T @ y.reshape(len(y), -1)
    fits = (np.linalg.solve(gram + penalty * len(x) * np.eye(len(gram)), products) for penalty in PENALTIES)
    left = [((val_y.reshape(len(val_y), -1) - val_x @ weights) ** 2).sum() for weights in fits]
    return float(1 - min(left) / total) if (total := (val_y**2).sum()) else 0.0
