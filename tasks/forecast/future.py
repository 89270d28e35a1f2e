"""The forecast that follows the last observation."""

from typing import Any, NamedTuple

import numpy as np

from tdtrain.data.task import Forward
from tdtrain.errors import UsageError, note

from ..panels.observations import chunks
from ..panels.panel import Panel
from .objective import ForecastObjective
from .preprocessor import Preprocessor

OTHER_SIZE = 200


class Forecast(NamedTuple):
    times: list[Any]
    values: np.ndarray
    """`(keys, targets, horizon, 1 + quantiles)`, NaN for a series that the input lacks."""
    quantiles: tuple[float, ...]

    def of_target(self, target: int, name: str) -> dict[str, np.ndarray]:
        """The `(keys, horizon)` point forecast under `name`, then each quantile as in `name_q0.9`."""
        names = [name, *(f"{name}_q{level}" for level in self.quantiles)]
        return {each: self.values[:, target, :, i] for i, each in enumerate(names)}


def forecast_future(
    panel: Panel, preprocessor: Preprocessor, objective: ForecastObjective, forward: Forward
) -> Forecast:
    context, horizon, season, _ = preprocessor.spec
    first, last = _observed_spans(panel)
    known = (last >= 0) & panel.index.exists
    origin = int(last.max()) + 1
    needed = max(context, season) if preprocessor.anchor == "seasonal" else context
    if origin < needed:
        raise UsageError(
            f"The history in {panel.source} is too short: it has {origin:,} steps of "
            f"{panel.calendar.frequency}, and the run needs a context of {needed:,}. Add earlier rows, from "
            f"{panel.calendar.name(origin - needed)} on."
        )
    if origin < panel.calendar.length:
        note(
            f"The last steps of {panel.source} are empty, so the forecast starts at "
            f"{panel.calendar.name(origin)}."
        )
    short, stale = known & (first > origin - needed), known & (last < origin - 1)
    doubts = {
        f"have too short a history, under {needed} steps, so their forecasts are rough": short,
        f"have no value at {panel.calendar.name(origin - 1)}, so their forecasts rest on older ones": stale,
        f"are not in {panel.source}, and get no forecast": panel.index.exists & ~known,
    }
    for doubt, series in doubts.items():
        if series.any():
            note(f"These series {doubt}: {panel.index.names(np.flatnonzero(series))}.")
    note_doubtful_inputs(panel, preprocessor, range(origin - context, origin))
    batch = preprocessor.batch(panel, np.array([origin]), future=True)
    values = objective.predict(forward(batch.x, batch.present), batch)[0].numpy()
    values = np.where(known[..., None, None], values.reshape(*known.shape, horizon, -1), np.nan)
    return Forecast(
        [panel.calendar.time(origin + lead) for lead in range(horizon)], values, preprocessor.quantiles
    )


def note_doubtful_inputs(panel: Panel, preprocessor: Preprocessor, steps: range) -> None:
    """Covariates that are blank, and values of quite another size than training's, in `steps` of new data."""
    index, trained = panel.index, preprocessor.scales
    n_targets = len(index.targets)
    last, largest = np.full(trained.mean.shape, -1), np.full(trained.mean.shape, np.nan)
    for part in chunks(panel.values, steps.start, steps.stop):
        values = panel.values[part]
        seen = ~np.isnan(values)
        last = np.where(seen.any(0), part.stop - 1 - seen[::-1].argmax(0), last)
        largest = np.fmax(largest, np.fmax.reduce(np.abs(values)))
    ratios = largest / np.hypot(trained.mean, trained.std)
    for channel, name in enumerate((*index.targets, *index.covariates)):
        ratio = np.median(known) if len(known := ratios[ratios[:, channel] > 0, channel]) else 1
        if not 1 / OTHER_SIZE < ratio < OTHER_SIZE:
            note(
                f"{name} in {panel.source} is about {ratio:.2g} times its size in training. Check its units "
                "and task.decimal."
            )
        behind = (last[:, channel] < last[:, :n_targets].max(1)) & ~np.isnan(trained.mean[:, channel])
        if channel >= n_targets and behind.any():
            blank = (last[behind, channel] < 0).all()
            when = "" if blank else " in the latest steps"
            note(
                f"The covariate {name!r} is blank{when} in {panel.source}, though the run was trained with "
                f"it, so these forecasts are less sure: {index.names(np.flatnonzero(behind) * n_targets)}."
            )


def _observed_spans(panel: Panel) -> tuple[np.ndarray, np.ndarray]:
    """The first and last observed step of each series; the last is -1 where there is none."""
    values, shape = panel.values, panel.index.exists.shape
    first, last = np.full(shape, values.shape[0]), np.full(shape, -1)
    for steps in chunks(values, 0, values.shape[0]):
        seen = ~np.isnan(values[steps][..., : shape[1]])
        first = np.where(seen.any(0), np.minimum(first, steps.start + seen.argmax(0)), first)
        last = np.where(seen.any(0), steps.stop - 1 - seen[::-1].argmax(0), last)
    return first, last
