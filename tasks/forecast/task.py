"""The task that a table and a grid share: windows of a panel, split in time."""

import copy
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from torch import Tensor

from tdtrain.data.batch import Batch
from tdtrain.data.description import Description
from tdtrain.data.draws import Draw
from tdtrain.data.share import Share
from tdtrain.data.task import Findings, Forward, Predict, Split
from tdtrain.errors import UsageError, note

from ..panels.panel import Panel, Schema
from ..panels.periods import Period, restore_periods
from ..panels.time.cycles import cycle_lengths, has_weekday_effects
from .batches import Batcher, JointBatcher, batcher_for
from .calibration import calibrate
from .climatology import CLIMATIC
from .features import Inputs
from .fitting import best_anchor, fit_statistics, with_anchor, with_ridges
from .future import Forecast, backtest, forecast_future, note_doubtful_inputs
from .leaks import refuse_telling_blanks
from .objective import ForecastObjective
from .preprocessor import Preprocessor
from .sampling import TrainingOrigins, TrainingWindows, scorable_picks, series_weights, some_of, thinned
from .settings import ForecastSettings
from .slabs import SlabBatcher
from .splits import scorable_steps, split_origins
from .windows import BATCH_TOKENS, BATCH_VALUES, FITTED_VALUES, Picks

VALIDATED_TOKENS = 2**15
STEP_TOKENS, MIXED_STEP_TOKENS = 768, 2560


@dataclass(kw_only=True, eq=False)
class Forecasting(ForecastSettings):
    """Forecast the next `horizon` steps of every series from the `context` steps before them."""

    is_map = False
    """Neighbouring labels are neighbouring places."""

    @cached_property
    def preprocessor(self) -> Preprocessor:
        if self.stored:
            return self.stored
        if self.anchor in CLIMATIC and not self.is_map:
            raise UsageError(
                f"task.anchor={self.anchor} is for task=grid. For a table, try seasonal or local."
            )
        for split in self.steps:  # one that is too short is refused before any work
            self.picks(split)
        self.refuse_leaks()
        calendar, stop, dated = self.panel.calendar, self.steps["train"].stop, self.calendar_features
        cycles = cycle_lengths(calendar, self.spec.season, stop) if dated else []
        weekdays = dated and has_weekday_effects(calendar, stop)
        inputs = Inputs(cycles, weekdays, gaps=False, levels=False)
        seen = [*self.seen_before, Period.first_steps(self.panel, self.steps["val"].stop)]
        fitted = self._fit(self._schema(), seen, inputs, self.anchor, self.further_baselines)
        for name in fitted.covariates.constant:
            note(f"The covariate {name!r} never varies in training, so the forecasts cannot use it.")
        return fitted

    @cached_property
    def batcher(self) -> Batcher:
        fitted, _ = self.preprocessor, self.mixes  # which may load the panel into memory
        return batcher_for(fitted, self.panel, bounds=self.bounds)

    @cached_property
    def description(self) -> Description:  # type: ignore[override]
        return self.preprocessor.describe()

    @cached_property
    def objective(self) -> ForecastObjective:  # type: ignore[override]
        return ForecastObjective(self.batcher, self.loss, self.main_metric(self.batcher), self.areas)

    @cached_property
    def block(self) -> int:  # type: ignore[override]
        """Windows share targets for a horizon; beyond it, the usual cube root allows for lingering errors."""
        origins = len(self._origins("test"))
        return -(-max(self.spec.horizon, round(origins ** (1 / 3))) * self.size("test") // origins)

    def picks(self, split: Split) -> Picks:
        """The windows that are scored, and for `train` those that the regressions are fitted to."""
        if split not in self._picks:
            self._picks[split] = self._pick(split)
        return self._picks[split]

    def size(self, split: Split) -> int:
        return len(self._training if split == "train" else self.picks(split).origins)

    def batch(self, split: Split, samples: Tensor) -> Batch:
        windows = self._training if split == "train" else self.picks(split)
        picks = windows.take(samples.numpy())
        return self.in_share(
            self._own_batcher.batch(picks, self.steps[split].stop, self.preprocessor.baselines)
        )

    def train_batch(self, draw: Draw) -> Batch:
        return self.in_share(self._own_batcher.batch(self._training.draw(draw), self.steps["train"].stop))

    def shared(self, share: Share) -> Self:
        task = super().shared(share)
        assert isinstance(self.batcher, JointBatcher) and share.slab
        task._own_batcher = SlabBatcher(self.batcher, share.slab)
        return task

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

    def choices(self) -> dict[str, Any]:
        chosen = {
            "context": self.spec.context,
            "season": self.spec.season,
            "bounds": self.batcher.bounds.widest(self.panel.index.exists),
            "anchor": self.preprocessor.anchor,
            "mix": self.mixes,
            "recency": self.chosen_recency,
            "metric": self.objective.metric,
            "max_forecasts": self.most_forecasts,
        }
        is_open = {key: getattr(self, key) in ("auto", None) for key in chosen} | {
            "bounds": self.bounds == "auto"
        }
        return super().choices() | {key: value for key, value in chosen.items() if is_open[key]}

    def scoring_batch_size(self, batch_size: int) -> int:
        if self.mixes:
            return batch_size
        description = self.description
        tokens = description.lattice.n_cells * self.spec.time_tokens
        values = tokens * (description.d_input + description.d_output)
        return max(batch_size, min(BATCH_TOKENS // tokens, BATCH_VALUES // values))

    def baselines(self) -> dict[str, Predict]:
        return {name: partial(_ready_made, name) for name in self.preprocessor.baselines}

    def summary(self) -> dict[str, str]:
        (context, horizon, season, _), anchor = self.spec, self.preprocessor.anchor
        lines = self.panel.summary()
        lines["frequency"] += f", with a season of {season}"
        lines["windows"] = f"context {context}, horizon {horizon}; the model corrects the {anchor} forecast"
        lines["mixing"] = "each series sees the others" if self.mixes else "each series is forecast alone"
        for name, steps in self.steps.items():
            lines[name] = (
                f"{self.panel.calendar.span(steps)}: {len(steps):,} steps, {self.size(name):,} windows"
            )
        return {name: text for name, text in lines.items() if text}

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        from .findings import forecast_findings

        batches = self.unshared().batches("test", self.scoring_batch_size(batch_size))
        return forecast_findings(self.panel, self.objective, self._cutoffs, batches, predict, self.is_map)

    def calibrated(self, forward: Forward, batch_size: int) -> Self:
        if not (self.fallback or self.quantiles):
            return self
        batches = self.batches("val", self.scoring_batch_size(batch_size))
        size = self.size("val") * len(self.preprocessor.cells) * self.spec.horizon
        calibration = calibrate(self.objective, batches, forward, self.fallback, size)
        if calibration.choice.baseline:
            note(
                f"Validation chose the {calibration.choice} forecast, so it is tested and `predict` uses it."
            )
        fitted = replace(self.preprocessor, calibration=calibration)
        return self.changed(("steps", "mixes", "_picks"), stored=fitted)

    def as_trained(self, trained: Description) -> Self:
        fitted = Preprocessor.restore(trained)
        copy.copy(self).obey(fitted)  # for its refusals: the data is the run's own, and is read already
        return self.changed((), stored=fitted)

    def resuming(self, stored: Description) -> Self:
        return self.changed((), stored=replace(Preprocessor.restore(stored), calibration=None))

    def starting_from(self, source: Description) -> Self:
        fitted = Preprocessor.restore(source) if "framing" in source.facts else None
        return self.changed((), source=fitted, seen_before=restore_periods(source))

    def for_refit(self) -> Self | None:
        """Validation's choices stay. The scales and regressions are fitted anew."""
        if not self.refit:
            return None
        tested = self.preprocessor
        task = self.changed(("mixes",), stored=tested, trains_on_all=True)
        seen = [*tested.seen, Period.first_steps(self.panel, self.length)]
        used = [name for name in self.further_baselines if name in (tested.anchor, tested.choice.baseline)]
        fitted = task._fit(tested.schema, seen, tested.inputs, tested.anchor, used)
        task.stored = replace(fitted, calibration=tested.calibration)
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
        batches = self.batches("test", self.scoring_batch_size(batch_size))
        return backtest(self.batcher, self._cutoffs, batches, predict, self.max_values)

    def refuse_leaks(self) -> None:
        refuse_telling_blanks(self.panel, self.steps["train"].stop)

    def _fit(
        self, schema: Schema, seen: list[Period], inputs: Inputs, anchor: str, further: list[str]
    ) -> Preprocessor:
        spec, train, stop = self.spec, self.picks("train"), self.steps["train"].stop
        settings = {"schema": schema, "seen": seen, "mix": self.mixes, "training_keys": self.training_keys}
        settings |= {"quantiles": tuple(sorted(set(self.quantiles))), "periodic": self.wrapping_axes}
        if self.stored:
            settings["profiles"] = self.stored.profiles
        elif self.source and self.source.profiles is not None:  # its weights have a place for them
            settings["profiles"] = np.zeros((*self.panel.index.exists.shape, spec.season))
        fitted = fit_statistics(self.panel, stop, spec, inputs, further, **settings)
        batcher = batcher_for(with_ridges(batcher_for(fitted, self.panel), train, stop), self.panel)
        metric = self.main_metric(batcher)
        if anchor in ("auto", "best"):
            split: Split = "val" if anchor == "auto" else "train"
            anchor = best_anchor(batcher, self.picks(split), self.steps[split].stop, metric)
        return replace(with_anchor(batcher, train, stop, anchor), metric=metric)

    def _schema(self) -> Schema:
        """Weights from another run need its lattice, so an axis that it kept apart stays so."""
        index, source = self.panel.index, self.source and self.source.index
        if source and list(source.axes) == list(index.axes):
            index = replace(index, nested=[axis for axis in index.nested if axis in source.nested])
        return self.panel.schema._replace(series=index)

    def _origins(self, split: Split) -> np.ndarray:
        steps, context = self.steps[split], self.spec.context
        # A series that is forecast alone may have less than a whole context to train on.
        needed = min(context, len(steps) // 3 or 1) if split == "train" and not self.mixes else context
        spec, key = self.spec._replace(context=needed), None if self.stored else self.context
        return split_origins(self.panel, spec, split, steps, self._scorable, key)

    def _pick(self, split: Split) -> Picks:
        origins, index, (context, horizon, _, time_tokens) = self._origins(split), self.panel.index, self.spec
        fitted = None if self.mixes else FITTED_VALUES // max(context + horizon, 64)
        most = fitted if split == "train" else self.most_forecasts
        kept = thinned(origins, most // int(index.exists.sum())) if most else origins
        if split == "test" and len(kept) < len(origins):
            note(
                f"The test is scored at {len(kept):,} of its {len(origins):,} cutoffs, spread evenly, to "
                f"keep within task.max_forecasts={most}."
            )
        if split == "test" and self.schema:
            note_doubtful_inputs(self.batcher, range(origins[0], self.steps["test"].stop))
        if self.mixes:
            return Picks(kept)
        picks, tokens = (
            scorable_picks(self.panel, kept, horizon),
            time_tokens * (horizon if index.future else 1),
        )
        return some_of(picks, max(VALIDATED_TOKENS // tokens, 2**12)) if split == "val" else picks

    @property
    def _cutoffs(self) -> np.ndarray:
        return np.unique(self.picks("test").origins)

    @cached_property
    def _picks(self) -> dict[Split, Picks]:
        return {}

    @cached_property
    def _scorable(self) -> np.ndarray:
        return scorable_steps(self.panel)

    @cached_property
    def _training(self) -> TrainingOrigins | TrainingWindows:
        if self.mixes:
            return TrainingOrigins(self.picks("train").origins, self.chosen_recency)
        objective, stop = self.objective, self.steps["train"].stop
        sizes = (objective.naive_error / objective.usual_std).numpy()
        weights = series_weights(sizes, self.loss, objective.metric)
        return TrainingWindows(self.panel, stop, self.spec.context, weights, self.chosen_recency)

    @cached_property
    def _own_batcher(self) -> Batcher:
        return self.batcher


def _ready_made(name: str, batch: Batch) -> Tensor:
    assert batch.extra
    return batch.extra[name]
