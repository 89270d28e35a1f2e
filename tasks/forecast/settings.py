"""The keys of a forecast, and what follows from them and the data: the splits, the windows, the mixing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from functools import cached_property
from importlib.util import find_spec
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveInt

from tdtrain.data.task import Split
from tdtrain.errors import UsageError, note

from ..panels.bounds import BoundsKey
from ..panels.observations import Observations
from ..panels.panel import fits_a_lattice, require_values
from ..panels.periods import Period, unseen_part
from ..panels.task import Auto, PanelTask, ReadOptions
from .baselines import Anchor
from .batches import Batcher
from .mixing import LEAST_GAIN, MOST_MIXED, gain_from_others
from .objective import Error
from .preprocessor import Preprocessor
from .smoothing import SMOOTHERS
from .splits import observed_spans, split_at_dates, split_steps
from .windows import WindowSpec, long_context, usual_context

TRAINING_KEYS = ("calendar_features", "recency", "loss", "smoothing", "fallback", "refit")
TESTED_FORECASTS = 500_000


@dataclass(kw_only=True, eq=False)
class ForecastSettings(PanelTask):
    """The keys of a forecast.

    Args:
        context: the steps that the model sees. `auto` takes some whole seasons.
        horizon: the steps that it forecasts, all at once.
        split: train, validation and test in time order, as shares or step counts; or the two dates on which
            validation and test start.
        quantiles: as in `[0.1,0.9]`, for a band beside the point forecast.
        bounds: the lowest and the highest forecast, as in `[0,1]`; either may be `null`. `auto` keeps each
            series to the bounds that its data sits at, and above 0 if it was never negative.
        season: the steps in a season. `auto` takes a day, week or year, whichever is the shortest that spans
            several.
        calendar_features: show the model the time of day, week and year, for cycles that training sees twice.
        time_tokens: cut the context into this many tokens, so that the mixer also runs along time.
        anchor: the simple forecast that the model corrects: `persistence`, `seasonal`, `mean`, `local`,
            `linear` or, on a grid, `anomaly_persistence`. `auto` chooses on validation, and `best` on the
            training steps.
        mix: whether a series sees the others. `auto` lets validation decide, for up to 512 series.
        recency: how much training favours recent origins; 0 is not at all. `auto` takes 2 for series that
            are forecast alone from two years of training or more, and else 0.
        loss: `mae` or `z_mae` for the median; `mse` or `z_mse` for the mean, whose totals add up.
        metric: what chooses the weights: one of those, or `mase`. `auto` takes `mae`, or `mse` for a forecast
            of the mean; for several targets, `z_mae` or `z_mse`.
        smoothing: score ETS and Theta too. They need the `baselines` extra.
        fallback: let validation put a baseline, or its mean with the model, in the model's place.
        refit: after the test, train on all the data. `predict` then uses those weights.
        max_forecasts: the most forecasts, each of one series from one cutoff, that a test scores. `auto` is
            no limit where series see each other, and else 500,000 over the number of targets.
    """

    context: Annotated[PositiveInt | None, Auto] = None
    horizon: PositiveInt = 1
    split: Sequence[Annotated[float, Field(allow_inf_nan=False)] | str | datetime | date] = (0.7, 0.1, 0.2)
    quantiles: Sequence[Annotated[float, Field(gt=0, lt=1)]] = ()
    bounds: BoundsKey = "auto"
    season: Annotated[PositiveInt | None, Auto] = None
    calendar_features: bool = True
    time_tokens: PositiveInt = 1
    anchor: Literal["auto", "best"] | Anchor = "auto"
    mix: bool | Literal["auto"] = "auto"
    recency: Annotated[Annotated[float, Field(ge=0, le=100)] | None, Auto] = None
    loss: Error = "z_mae"
    metric: Annotated[Error | Literal["mase"] | None, Auto] = None
    smoothing: bool = True
    fallback: bool = True
    refit: bool = False
    max_forecasts: Annotated[PositiveInt | None, Auto] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stored: Preprocessor | None = None
        """Set for a run that has begun, whose choices and scales then stand."""
        self.source: Preprocessor | None = None
        """Of the forecast whose weights a new run starts from."""
        self.seen_before: list[Period] = []
        self.trains_on_all = False

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(lattice=self.mix is True, new_series=True)

    @cached_property
    def further_baselines(self) -> list[str]:
        if self.smoothing and not find_spec("statsmodels"):
            note("The ETS and Theta baselines are left out. They need: pip install 'tdtrain[baselines]'.")
            return []
        return list(SMOOTHERS) if self.smoothing else []

    @cached_property
    def length(self) -> int:
        """The steps up to the last target. Later rows hold plans, or are waiting for their values."""
        if self.stored and self.stored.splits_blank_end:
            return self.panel.calendar.length
        return int(observed_spans(self.panel, self.panel.calendar.length)[1].max()) + 1

    @cached_property
    def steps(self) -> dict[Split, range]:
        calendar, length = self.panel.calendar, self.length
        if self.trains_on_all:
            return {"train": range(length)}
        if len(self.split) == 2:
            steps = split_at_dates(self.split, calendar, length)
        else:
            steps = split_steps(self.split, length, self.horizon)
        if unused := range(steps["test"].stop, length):
            note(
                f"task.split counts {unused.start:,} steps, so the newest {len(unused):,} of "
                f"{self.panel.source} are left out: {calendar.span(unused)}. To use them, raise its last "
                "count or give shares."
            )
        return steps | {"test": self._unseen(steps["test"])}

    @cached_property
    def mixes(self) -> bool:
        """Whether a sample is all the series at one origin, and not one of them."""
        if self.stored:
            mixes = self.stored.mix
        elif self.mix != "auto":
            mixes = self.mix
        else:
            mixes = self.source.mix if self.source else self._gains_from_mixing()
        if not mixes:
            require_values(self.panel.source, math.prod(self.panel.values.shape), self.max_values)
            self.panel = replace(self.panel, observations=Observations(self.panel.values[:]))
        return mixes

    @cached_property
    def spec(self) -> WindowSpec:
        if self.stored:
            return self.stored.spec
        index, tokens, usual = (
            self.panel.index,
            self.time_tokens,
            usual_context if self.mixes else long_context,
        )
        wanted = usual(self._season, self.horizon, len(self.steps["train"]))
        context = self.context or max(wanted // tokens, 1) * tokens
        if context % tokens:
            raise UsageError(f"task.time_tokens={tokens} must divide task.context={context}.")
        cells = math.prod(index.lattice_sizes.values()) if self.mixes else 1
        width = context * (1 + len(index.covariates)) * (self.horizon if index.future else 1)
        width += self.horizon * (1 + len(self.quantiles))
        if cells * width > self.max_values and context + self.horizon <= self.panel.calendar.length:
            raise UsageError(
                f"One window of {cells:,} cells would hold {cells * width:,} values, and the limit is "
                f"task.max_values={self.max_values}. Set task.context below {context}, or lower "
                f"task.horizon={self.horizon}."
            )
        return WindowSpec(context, self.horizon, self._season, tokens)

    @property
    def wrapping_axes(self) -> list[str]:
        return []

    @property
    def areas(self) -> np.ndarray | None:
        """Each key's weight, if they differ."""
        return None

    @property
    def training_keys(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in TRAINING_KEYS}

    @property
    def chosen_recency(self) -> float:
        """The end of under two years is just one season, which should not be favoured."""
        if self.recency is not None:
            return self.recency
        calendar = self.panel.calendar
        year = max(calendar.frequency.cycles(calendar.year_days), default=0)
        return 0.0 if self.mixes or len(self.steps["train"]) * calendar.frequency.every < 2 * year else 2.0

    @property
    def most_forecasts(self) -> int | None:
        """Each of several targets has scores of its own to keep, for every forecast."""
        n_targets = 1 if self.panel.conventions.wide else len(self.panel.index.targets)
        return self.max_forecasts or (None if self.mixes else TESTED_FORECASTS // n_targets)

    def main_metric(self, batcher: Batcher) -> str:
        """A model that is trained for the mean is judged as one. Constant series have no unit to scale by."""
        quantities, (_, std, naive_error) = batcher.quantities, batcher.target_scales
        are_alike = quantities.same_units and (len(quantities.names) == 1 or self.panel.conventions.wide)
        error = self.loss.removeprefix("z_")
        usual = error if are_alike else f"z_{error}"
        metric = self.metric or (self.stored.metric if self.stored else usual)
        if np.isnan(naive_error if metric == "mase" else std).all():
            return "mse" if metric.endswith("mse") else "mae"
        return metric

    def obey(self, trained: Preprocessor) -> None:
        """Read and scale data as a finished run did. A key that says otherwise is refused."""
        self.stored, self.schema = trained, trained.schema
        settings = {key: (getattr(self, key), value) for key, value in trained.spec._asdict().items()}
        settings |= {
            "quantiles": (sorted(set(self.quantiles)), list(trained.quantiles)),
            "anchor": (self.anchor not in ("auto", "best") and self.anchor, trained.anchor),
            "mix": (self.mix != "auto" and str(self.mix), str(trained.mix)),
        }
        for key, value in trained.training_keys.items():
            if key in self.given[1] and getattr(self, key) != value:
                settings[key] = True, "auto" if value is None else str(value)
        self.require_trained(settings)

    @property
    def _season(self) -> int:
        return self.season or self.panel.calendar.frequency.season

    def _unseen(self, test: range) -> range:
        """The test steps that the weights have not been trained or validated on."""
        seen, span = self.stored.seen if self.stored else self.seen_before, self.panel.calendar.span
        unseen = unseen_part(test, self.panel, seen)
        if len(unseen) == len(test):
            return test
        if len(unseen) < self.horizon:
            raise UsageError(
                f"The test would be {span(test)} of {self.panel.source}, but the weights have been trained "
                f"or validated on too much of that to leave task.horizon={self.horizon} steps. Give data "
                "that goes on for longer, or a task.split that tests later."
            )
        note(f"The test is {span(unseen)}: the weights have already seen the rest of {span(test)}.")
        return unseen

    def _gains_from_mixing(self) -> bool:
        index = self.panel.index
        return bool(
            1 < index.exists.sum() <= MOST_MIXED
            and fits_a_lattice(index.lattice_sizes, self.max_values)
            # The probe does not see plans or attributes, and would credit other series with their effects.
            and not (index.future or index.static)
            and self.horizon < self.panel.calendar.length
            and gain_from_others(self.panel, self.steps, self.horizon, self._season) > LEAST_GAIN
        )
