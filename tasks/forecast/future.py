"""The forecast that follows the last observation, and those of a backtest."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from tdtrain.data.batch import Batch
from tdtrain.data.task import Forward, Predict
from tdtrain.errors import UsageError, note

from ..panels.observations import chunks
from .batches import Batcher, JointBatcher
from .newcomers import peers_of, pooled, substitutions
from .objective import ForecastObjective
from .splits import observed_spans
from .windows import BATCH_TOKENS, Picks

CUTOFF = "cutoff"
OTHER_SIZE = 200


class Forecast(NamedTuple):
    """One forecast of the future, or those of a backtest."""

    origins: np.ndarray
    values: np.ndarray
    """`(origins, keys, targets, horizon, 1 + quantiles)`, NaN for a series that has none."""
    quantiles: tuple[float, ...]
    actual: np.ndarray | None = None
    """`(origins, keys, targets, horizon)`, in a backtest."""

    def of_target(self, target: int, name: str) -> list[tuple[str, np.ndarray]]:
        """Each is `(origins, keys, horizon)`: the point forecast, the quantiles, and any actual values."""
        names = [name, *(f"{name}_q{level}" for level in self.quantiles)]
        found = [(column, self.values[:, :, target, :, i]) for i, column in enumerate(names)]
        return found if self.actual is None else [*found, (f"{name}_actual", self.actual[:, :, target])]


def backtest(
    batcher: Batcher, origins: np.ndarray, batches: Iterable[Batch], predict: Predict, max_values: int
) -> Forecast:
    """Every forecast of the `batches` that has a value to be scored against."""
    exists, quantiles = batcher.index.exists, batcher.fitted.quantiles
    shape = (len(origins), exists.size, batcher.fitted.spec.horizon, 2 + len(quantiles))
    if np.prod(shape) > max_values:
        raise UsageError(
            f"The backtest has {np.prod(shape):,} values, and the limit is task.max_values={max_values}. "
            "Raise it, or shorten the test with task.split."
        )
    values = np.full(shape, np.nan)
    for batch in batches:
        assert batch.extra
        scored = ~batch.y.isnan().all(2)[..., 0].numpy()
        at, series = (batch.extra[name][..., 0, 0].numpy()[scored] for name in ("origin", "series"))
        values[np.searchsorted(origins, at), series] = np.concatenate([predict(batch), batch.y], -1)[scored]
    values = values.reshape(len(origins), *exists.shape, *shape[2:])
    return Forecast(origins, values[..., :-1], quantiles, values[..., -1])


def forecast_future(batcher: Batcher, objective: ForecastObjective, forward: Forward) -> Forecast:
    panel, fitted = batcher.panel, batcher.fitted
    first, last = (steps.ravel() for steps in observed_spans(panel, panel.calendar.length))
    origin, exists = int(last.max()) + 1, panel.index.exists.ravel()
    is_new = exists.copy()
    is_new[batcher.known] &= ~fitted.index.exists.ravel()
    started, blank = (last >= 0) & exists, np.flatnonzero((last < 0) & is_new)
    _note_doubts(batcher, origin, first, last, is_new)
    values = np.full((len(exists), fitted.spec.horizon, 1 + len(fitted.quantiles)), np.nan)
    now = Picks(np.array([origin]))

    def run(batcher: Batcher, picks: Picks) -> np.ndarray:
        batch = batcher.batch(picks, origin)
        return objective.predict(forward(batch.x, batch.present), batch).flatten(0, 1).numpy()

    def run_alone(series: np.ndarray, peers: np.ndarray | None = None) -> np.ndarray:
        picks = Picks(np.full(len(series), origin), series, peers=peers)
        size = max(BATCH_TOKENS // (fitted.lattice.n_cells * fitted.spec.time_tokens), 1)
        parts = (picks.take(slice(i, i + size)) for i in range(0, len(series), size))
        return np.concatenate([run(batcher, part) for part in parts])

    if isinstance(batcher, JointBatcher):
        values[batcher.known] = run(batcher, now)
        usable, newcomers = fitted.index.exists.ravel(), np.flatnonzero(started & is_new)
        for members in substitutions(panel, batcher.known, usable, newcomers):
            values[members[is_new[members]]] = run(batcher.with_members(members), now)[is_new[members]]
    else:
        values[started] = run_alone(np.flatnonzero(started))
    values[~started] = np.nan
    if len(blank):
        recent = panel.values[max(origin - fitted.spec.context, 0) : origin][..., : len(panel.index.targets)]
        peers, factors = peers_of(
            panel, blank, pd.DataFrame(recent.reshape(len(recent), -1)).mean().to_numpy()
        )
        theirs = values[peers]
        if not fitted.mix:  # with the new series' own attributes and plans
            theirs = run_alone(blank.repeat(peers.shape[1]), peers.ravel()).reshape(theirs.shape)
        guess = pooled(theirs * factors[..., None, None], fitted.quantiles, objective.error.endswith("mse"))
        shared = (bound[..., -1].ravel()[blank, None, None] for bound in batcher.bounds[:2])
        values[blank] = guess.clip(*shared)
    _note_assumed_floor(batcher, values[..., 0])
    values = values.reshape(1, *panel.index.exists.shape, *values.shape[1:])
    return Forecast(now.origins, values, fitted.quantiles)


def _note_assumed_floor(batcher: Batcher, points: np.ndarray) -> None:
    """A series that has only ever been above 0 may be a balance, which can go on falling."""
    floors, values = batcher.bounds.floors, batcher.panel.values
    held = (points == 0).any(1) & ((floors[..., 0] == 0) & (floors[..., 1:] < 0).all(-1)).ravel()
    for steps in chunks(values, 0, values.shape[0]) if held.any() else ():
        held &= ~(values[steps][..., : floors.shape[1]] <= 0).any(0).ravel()
    if held.any():
        note(
            "These series are forecast to stop at 0, though they have never touched it: "
            f"{batcher.index.names(np.flatnonzero(held))}. If they can go below 0, set "
            "task.bounds=[null,null]."
        )


def _note_doubts(
    batcher: Batcher, origin: int, first: np.ndarray, last: np.ndarray, is_new: np.ndarray
) -> None:
    panel, fitted = batcher.panel, batcher.fitted
    (context, _, season, _), calendar, exists = fitted.spec, panel.calendar, panel.index.exists.ravel()
    needed = max(context, season) if fitted.anchor == "seasonal" else context
    started = (last >= 0) & exists
    if panel.index.future:
        _require_plans(batcher, origin, started | is_new)
    elif origin < calendar.length:
        note(
            f"The last steps of {panel.source} are empty, so the forecast starts at {calendar.name(origin)}."
        )
    short, stale = started & (first > origin - needed), started & (last < origin - 1)
    doubts = {
        "are new since training": is_new & started,
        "have no value yet, so their forecasts are those of like series": is_new & ~started,
        f"have too short a history, under {needed} steps, so their forecasts are rough": short,
        f"have no value at {calendar.name(origin - 1)}, so their forecasts rest on older ones": stale,
        f"are not in {panel.source}, and get no forecast": exists & ~started & ~is_new,
    }
    for doubt, series in doubts.items():
        if series.any():
            note(f"These series {doubt}: {panel.index.names(np.flatnonzero(series))}.")
    for name in fitted.covariates.constant:
        note(f"The forecast does not use {name!r}, which never varied in training.")
    if fitted.choice.weight == 1:
        note(f"This is the {fitted.choice} baseline's forecast: the model did not beat it on validation.")
    note_doubtful_inputs(batcher, range(max(origin - context, 0), origin))


def _require_plans(batcher: Batcher, origin: int, wanted: np.ndarray) -> None:
    """The future covariates, over the horizon."""
    panel, index, horizon = batcher.panel, batcher.index, batcher.fitted.spec.horizon
    ahead = panel.observations.observed(np.array([origin]), horizon)[0, :, -len(index.future) :]
    keys = wanted.reshape(index.exists.shape).any(1)
    for name, blank in zip(index.future, np.isnan(ahead).swapaxes(0, 1), strict=True):
        if name in batcher.fitted.covariates.constant:
            continue
        if len(lacking := origin + np.flatnonzero(blank[keys].all(0))):
            when = panel.calendar.span(range(lacking[0], lacking[-1] + 1))
            raise UsageError(
                f"{panel.source} has no {name!r} for {when}. "
                f"It is in task.future_covariates, so give it for the {horizon} steps after the last "
                f"{index.targets[0]!r}, in rows where that is blank."
            )
        if (partly := blank.any(1) & keys).any():
            note(
                f"{name!r} is blank in some of the steps to forecast, and is taken at its recent mean: "
                f"{index.names(np.flatnonzero(partly) * len(index.targets))}."
            )


def note_doubtful_inputs(batcher: Batcher, steps: range) -> None:
    """Covariates that are blank, and values of quite another size than training's, in `steps` of new data."""
    panel, index, trained = batcher.panel, batcher.index, batcher.scales
    n_targets = len(index.targets)
    last, largest = np.full(trained.mean.shape, -1), np.full(trained.mean.shape, np.nan)
    for part in chunks(panel.values, steps.start, steps.stop):
        values = panel.values[part]
        seen = ~np.isnan(values)
        last = np.where(seen.any(0), part.stop - 1 - seen[::-1].argmax(0), last)
        largest = np.fmax(largest, np.fmax.reduce(np.abs(values)))
    ratios = largest / np.hypot(trained.mean, trained.std)
    for channel, name in enumerate(index.channels):
        if name in batcher.fitted.covariates.constant:
            continue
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
