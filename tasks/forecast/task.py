"""The task that a table and a grid share: windows of a panel, split in time."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor

from tdtrain.data.batch import Batch
from tdtrain.data.description import Description
from tdtrain.data.draws import Draw
from tdtrain.data.task import Findings, Forward, Predict, Split
from tdtrain.errors import UsageError, note

from ..panels.panel import Panel
from ..panels.time.cycles import cycle_lengths, has_weekday_effects
from .ahead import BatchesAhead
from .batches import Batcher
from .calibration import calibrate
from .features import Inputs
from .fitting import best_anchor, fit_additions, fit_ridges, unfitted, with_anchor
from .future import Forecast, forecast_future, note_doubtful_inputs
from .objective import ForecastObjective
from .preprocessor import Preprocessor
from .sampling import TrainingWindows, scorable_picks, some_of, thinned
from .settings import ForecastSettings
from .splits import SPLITS, scorable_steps, split_origins
from .windows import Picks, Scales

SCORED_TOKENS, SCORED_VALUES = 2**12, 2**20
VALIDATED_TOKENS = 2**15
STEP_TOKENS, MIXED_STEP_TOKENS = 768, 2560
FITTED_WINDOWS = 2**20


@dataclass(kw_only=True, eq=False)
class Forecasting(ForecastSettings):
    """Forecast the next `horizon` steps of every series from the `context` steps before them."""

    @cached_property
    def origins(self) -> dict[Split, np.ndarray]:
        """Each window's first target step. A finished run needs the test windows alone."""
        scorable, found = scorable_steps(self.panel), dict.fromkeys(SPLITS, np.arange(0))
        for name in SPLITS[-1:] if self.trained else self.steps:
            # A series that is forecast alone may have less than a whole context to train on.
            shortest = self.spec.context if self.mixes or name != "train" else len(self.steps[name]) // 3 or 1
            spec = self.spec._replace(context=min(self.spec.context, shortest))
            found[name] = split_origins(self.panel, spec, name, self.steps[name], scorable)
        if self.trained:
            self._note_overlap(found["test"], self.trained.first_unseen)
            note_doubtful_inputs(self.batcher, range(found["test"][0], self.steps["test"].stop))
        return found

    @cached_property
    def picks(self) -> dict[Split, Picks]:
        """The windows that are scored, and for `train` those that the regressions are fitted to."""
        if self.mixes:
            return {name: Picks(origins) for name, origins in self.origins.items()}
        n_series, horizon = int(self.panel.index.exists.sum()), self.spec.horizon
        tokens = self.spec.time_tokens * (horizon if self.panel.index.future else 1)
        most = {"train": FITTED_WINDOWS, "val": self.max_forecasts, "test": self.max_forecasts}
        picks = {name: Picks(origins) for name, origins in self.origins.items()}
        for name, origins in self.origins.items():
            if len(kept := thinned(origins, most[name] // n_series)):
                picks[name] = scorable_picks(self.panel, kept, horizon)
            if name == "test" and len(kept) < len(origins):
                note(
                    f"The test is scored at {len(kept):,} of its {len(origins):,} cutoffs, spread evenly, to "
                    f"keep within task.max_forecasts={self.max_forecasts}."
                )
        return picks | {"val": some_of(picks["val"], max(VALIDATED_TOKENS // tokens, 2**12))}

    @cached_property
    def preprocessor(self) -> Preprocessor:
        if self.trained:
            return self.trained
        calendar, stop, dated = self.panel.calendar, self.steps["train"].stop, self.calendar_features
        cycles = cycle_lengths(calendar, self.spec.season, stop) if dated else []
        weekdays = dated and has_weekday_effects(calendar, stop)
        inputs = Inputs(cycles, weekdays, gaps=False, levels=False, profile=self.needs_profile)
        fitted = self._fit(inputs, self.anchor, self.smoothers if self.method > 1 else [])
        return replace(
            fitted, first_unseen=calendar.first + self.steps["val"].stop * calendar.frequency.every
        )

    @cached_property
    def batcher(self) -> Batcher:
        return Batcher(self.preprocessor, self.panel, 0 if self.trained else self.steps["train"].stop)

    @cached_property
    def description(self) -> Description:  # type: ignore[override]
        return self.preprocessor.describe()

    @cached_property
    def objective(self) -> ForecastObjective:  # type: ignore[override]
        scales = Scales(*(each[:, : len(self.panel.index.targets)] for each in self.batcher.scales))
        return ForecastObjective(self.preprocessor, scales, self.loss, self.main_metric)

    @cached_property
    def block(self) -> int:  # type: ignore[override]
        """Windows share targets for a horizon; beyond it, the usual cube root allows for lingering errors."""
        origins = len(self.origins["test"])
        return -(-max(self.spec.horizon, round(origins ** (1 / 3))) * self.size("test") // origins)

    def size(self, split: Split) -> int:
        return len(self._training if split == "train" and not self.mixes else self.picks[split].origins)

    def batch(self, split: Split, samples: Tensor) -> Batch:
        if split == "train" and not self.mixes:
            return self.batcher.batch(
                self._training[samples.numpy()], self.preprocessor.baselines, self.steps[split].stop
            )
        return self.batcher.batch(self.picks[split].take(samples.numpy()), self.preprocessor.baselines)

    def train_batch(self, draw: Draw) -> Batch:
        stop = None if self.mixes else self.steps["train"].stop
        return self._ahead.batch(draw, self._training_picks, partial(self.batcher.batch, stop=stop))

    def _training_picks(self, draw: Draw) -> Picks:
        if self.mixes:
            return self.picks["train"].take(draw.samples(self.size("train")).numpy())
        return self._training.draw(draw)

    @cached_property
    def _ahead(self) -> BatchesAhead:
        _, keys, channels = self.panel.values.shape
        series = keys * channels if self.mixes else 1 + channels - len(self.panel.index.targets)
        return BatchesAhead(self.description.lattice, series * (self.spec.context + self.spec.horizon))

    def defaults(self) -> dict[str, Any]:
        """The presets' sizes suit samples that hold every series."""
        if self.mixes:
            tokens = self.description.lattice.n_valid * self.description.steps
            batch_size = min(MIXED_STEP_TOKENS // tokens, self.size("train") // 256, 32) // 8 * 8
            larger = {"batch_size": batch_size} if batch_size > 8 else {}  # for a long panel of few series
            optim = {"name": "muon", "lr": 0.004 if larger else 0.002}
            return larger | {"optim": optim, "scheduler": {"name": "trapezoid"}}
        by_lead = bool(self.panel.index.future)
        return {
            "batch_size": min(max(STEP_TOKENS // self.spec.horizon, 16), 256) if by_lead else 256,
            "model": {"d_model": 64 if by_lead else 128, "n_layers": 2, "dropout": 0.1},
            "optim": {"name": "muon"},
            "trainer": {"max_steps": 800, "val_check_interval": 50},
        }

    def scoring_batch_size(self, batch_size: int) -> int:
        if self.mixes:
            return batch_size
        description = self.description
        tokens = description.lattice.n_cells * self.spec.time_tokens
        values = tokens * (description.d_input + description.d_output)
        return max(batch_size, min(SCORED_TOKENS // tokens, SCORED_VALUES // values))

    def baselines(self) -> dict[str, Predict]:
        return {name: partial(_ready_made, name) for name in self.preprocessor.baselines}

    def summary(self) -> dict[str, str]:
        (context, horizon, season, _), anchor = self.spec, self.preprocessor.anchor
        lines = self.panel.summary()
        lines["frequency"] += f", with a season of {season}"
        lines["windows"] = f"context {context}, horizon {horizon}; the model corrects the {anchor} forecast"
        lines["mixing"] = "each series sees the others" if self.mixes else "each series is forecast alone"
        for name, steps in self.steps.items():
            if windows := self.size(name):
                lines[name] = f"{self.panel.calendar.span(steps)}: {len(steps):,} steps, {windows:,} windows"
        return {name: text for name, text in lines.items() if text}

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        from .findings import forecast_findings

        batches = self.batches("test", self.scoring_batch_size(batch_size))
        return forecast_findings(
            self.panel, self.preprocessor, np.unique(self.picks["test"].origins), batches, predict
        )

    def calibrated(self, forward: Forward, batch_size: int) -> Self:
        if not self.preprocessor.added or not (self.fallback or self.quantiles):
            return self
        batches = self.batches("val", self.scoring_batch_size(batch_size))
        size = self.size("val") * len(self.preprocessor.cells) * self.spec.horizon
        fitted = calibrate(self.preprocessor, self.objective, batches, forward, self.fallback, size)
        if fitted.choice.baseline:
            note(
                f"The {fitted.choice} forecast did best on validation, so it is tested and `predict` uses it."
            )
        return self._with(fitted)

    def as_trained(self, trained: Description) -> Self:
        return self._with(Preprocessor.restore(trained))

    def for_refit(self) -> Self | None:
        """Validation's choices stay. The scales and regressions are fitted anew."""
        if not self.refit:
            return None
        tested = self.preprocessor
        task = self.changed(("mixes", "spec"), steps={"train": range(self.length)})
        used = [name for name in self.smoothers if name == tested.choice.baseline]
        fitted = task._fit(tested.inputs, tested.anchor, used)
        if fitted.added and tested.added:
            kept = {name: getattr(tested.added, name) for name in ("choice", "following", "stretch")}
            fitted = replace(fitted, added=replace(fitted.added, **kept))
        task.preprocessor = fitted
        return task

    @classmethod
    def for_evaluation(cls, trained: Description, **options: Any) -> Self:
        task = cls(**options)
        task.obey(Preprocessor.restore(trained))
        return task

    @classmethod
    def predict_data(cls, trained: Description, options: dict[str, Any], forward: Forward, data: Any) -> Any:
        """What follows `data`, which is an object or a path, with that data's own labels."""
        if data is None:
            raise UsageError("Give the recent data to forecast from.")
        return cls.for_evaluation(trained, **options | {"path": data}).forecast_data(forward)

    @abstractmethod
    def forecast_data(self, forward: Forward) -> Any:
        """The forecast as a data frame or as xarray."""

    def forecast(self, panel: Panel, forward: Forward) -> Forecast:
        self.panel = panel
        return forecast_future(self.batcher, self.objective, forward)

    def backtest(self, predict: Predict, batch_size: int) -> Forecast:
        """Every test forecast that has a value to be scored against."""
        origins, exists, fitted = (
            np.unique(self.picks["test"].origins),
            self.panel.index.exists,
            self.preprocessor,
        )
        shape = (len(origins), exists.size, fitted.spec.horizon, 2 + len(fitted.quantiles))
        if np.prod(shape) > self.max_values:
            raise UsageError(
                f"The backtest has {np.prod(shape):,} values, and the limit is "
                f"task.max_values={self.max_values}. Raise it, or shorten the test with task.split."
            )
        values = np.full(shape, np.nan)
        for batch in self.batches("test", self.scoring_batch_size(batch_size)):
            assert batch.extra
            scored = ~batch.y.isnan().all(2)[..., 0].numpy()
            at, series = (batch.extra[name][..., 0, 0].numpy()[scored] for name in ("origin", "series"))
            values[np.searchsorted(origins, at), series] = np.concatenate([predict(batch), batch.y], -1)[
                scored
            ]
        values = values.reshape(len(origins), *exists.shape, *shape[2:])
        return Forecast(origins, values[..., :-1], fitted.quantiles, values[..., -1])

    @cached_property
    def _training(self) -> TrainingWindows:
        """For an error in the user's units, a series is drawn the more often the more it moves."""
        sizes = pd.Series(self.batcher.scales.naive_error[:, : len(self.panel.index.targets)].ravel())
        power = (not self.loss.startswith("z_")) / 2 + (self.main_metric in ("mae", "mse")) / 2
        weights = (sizes / sizes.median()).fillna(1).to_numpy() ** power
        recency = self.usual_recency if self.recency is None else self.recency
        return TrainingWindows(self.panel, self.steps["train"].stop, self.spec.context, weights, recency)

    def _fit(self, inputs: Inputs, anchor: str, smoothers: list[str]) -> Preprocessor:
        panel, stop, train = self.panel, self.steps["train"].stop, self.picks["train"]
        fitted = unfitted(panel, self.spec, stop, tuple(sorted(set(self.quantiles))), inputs, self.mixes)
        if self.method > 1:
            fitted = replace(fitted, added=fit_additions(panel, fitted, stop, smoothers))
        batcher = Batcher(replace(fitted, ridges=fit_ridges(Batcher(fitted, panel), train)), panel)
        if anchor in ("auto", "best"):
            anchor = best_anchor(batcher, self.picks["val"] if anchor == "auto" else train, self.main_metric)
        return with_anchor(batcher, train, anchor)

    def _with(self, fitted: Preprocessor) -> Self:
        return self.changed(("steps", "mixes", "spec", "origins", "picks"), preprocessor=fitted)

    def _note_overlap(self, origins: np.ndarray, first_unseen: int) -> None:
        calendar = self.panel.calendar
        if len(seen := origins[calendar.first + origins * calendar.frequency.every < first_unseen]):
            note(
                f"The test holds {calendar.span(range(seen[0], seen[-1] + 1))}, which is no later than what "
                "the run was trained and validated on. These scores may flatter it."
            )


def _ready_made(name: str, batch: Batch) -> Tensor:
    assert batch.extra
    return batch.extra[name]
