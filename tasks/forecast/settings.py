"""The keys of a forecast, and what follows from them and the data: the splits, the windows, the mixing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from functools import cached_property
from importlib.util import find_spec
from typing import Annotated, Literal, get_args

from pydantic import Field, PositiveInt

from tdtrain.data.task import Split
from tdtrain.errors import UsageError, note

from ..panels.observations import Observations
from ..panels.panel import fits_a_lattice, require_values
from ..panels.task import Layout, PanelTask
from .baselines import Anchor
from .mixing import LEAST_GAIN, MOST_MIXED, gain_from_others
from .objective import Error
from .preprocessor import Preprocessor
from .smoothing import Smoother
from .splits import observed_spans, split_at_dates, split_steps
from .windows import ENOUGH_SEASONS, WindowSpec, long_context, usual_context

ALONE_KEYS = ("recency", "max_forecasts")
METHOD_2_KEYS = ("future_covariates", "static_covariates", "smoothing", "fallback", *ALONE_KEYS)


@dataclass(kw_only=True, eq=False)
class ForecastSettings(PanelTask):
    """The keys of a forecast.

    Args:
        context: the steps that the model sees; by default some whole seasons.
        horizon: the steps that it forecasts, all at once.
        split: train, validation and test in time order, as shares or step counts; or the two dates on which
            validation and test start.
        quantiles: as in `[0.1,0.9]`, for a band beside the point forecast.
        season: the steps in a season; by default a day, week or year, whichever is the shortest that spans
            several.
        calendar_features: show the model the time of day, week and year, for cycles that training sees twice.
        time_tokens: cut the context into this many tokens, so that the mixer also runs along time.
        anchor: the simple forecast that the model corrects: `persistence`, `seasonal`, `mean`, `local` or
            `linear`. `auto` chooses on validation, and `best` on the training steps.
        mix: whether a series sees the others. `auto` lets validation decide, for up to 512 series.
        recency: how much training favours recent origins, for series that are forecast alone. By default
            2; but 0, which is not at all, if training spans under two years, whose end is just one season.
        loss: `mae` or `z_mae` for the median; `mse` or `z_mse` for the mean, whose totals add up.
        metric: what chooses the weights: one of those, or `mase`. By default `mae`, or `mse` for a forecast
            of the mean.
        smoothing: score ETS and Theta too. They need the `baselines` extra.
        fallback: let validation put a baseline, or its mean with the model, in the model's place.
        refit: after the test, train on all the data. `predict` then uses those weights.
        method: 1 is that of tdtrain 0.1, which its runs keep.
        max_forecasts: the most windows that a test scores, for series that are forecast alone.
    """

    context: PositiveInt | None = None
    horizon: PositiveInt = 1
    split: Sequence[Annotated[float, Field(allow_inf_nan=False)] | str | datetime | date] = (0.7, 0.1, 0.2)
    quantiles: Sequence[Annotated[float, Field(gt=0, lt=1)]] = ()
    season: PositiveInt | None = None
    calendar_features: bool = True
    time_tokens: PositiveInt = 1
    anchor: Literal["auto", "best"] | Anchor = "auto"
    mix: bool | Literal["auto"] = "auto"
    recency: Annotated[float, Field(ge=0, le=100)] | None = None
    loss: Error = "z_mae"
    metric: Error | Literal["mase"] | None = None
    smoothing: bool = True
    fallback: bool = True
    refit: bool = False
    method: Literal[1, 2] = 2
    max_forecasts: PositiveInt = 500_000

    def __post_init__(self) -> None:
        super().__post_init__()
        self.trained: Preprocessor | None = None
        """Set when the data is new to a finished run, and must be laid out and scaled as that run's was."""
        if self.method == 1 and (keys := self._changed(METHOD_2_KEYS) + ["mix"] * (not self.mix)):
            raise UsageError(
                f"task.method=1 is the first release's, which has no task.{keys[0]}. Set it to 2."
            )

    @property
    def layout(self) -> Layout:
        is_first = self.method == 1
        return Layout(lattice=is_first or self.mix is True, nests=not is_first, new_series=not is_first)

    @property
    def main_metric(self) -> str:
        """A model that is trained for the mean is judged as one."""
        return self.metric or ("mse" if self.loss.endswith("mse") else "mae")

    @cached_property
    def smoothers(self) -> list[str]:
        if self.smoothing and not find_spec("statsmodels"):
            note("The ETS and Theta baselines are left out. They need: pip install 'tdtrain[baselines]'.")
            return []
        return list(get_args(Smoother)) if self.smoothing else []

    @cached_property
    def length(self) -> int:
        """The steps up to the last target. Later rows hold plans, or are waiting for their values."""
        length = self.panel.calendar.length
        return int(observed_spans(self.panel, length)[1].max()) + 1 if self.method > 1 else length

    @cached_property
    def steps(self) -> dict[Split, range]:
        calendar, length = self.panel.calendar, self.length
        if len(self.split) == 2:
            return split_at_dates(self.split, calendar, length)
        steps = split_steps(self.split, length, least=self.horizon * (self.method > 1))
        if unused := range(steps["test"].stop, length):
            note(
                f"task.split counts {unused.start:,} steps, so the newest {len(unused):,} of "
                f"{self.panel.source} are left out: {calendar.span(unused)}. To use them, raise its last "
                "count or give shares."
            )
        return steps

    @cached_property
    def mixes(self) -> bool:
        """Whether a sample is all the series at one origin, and not one of them."""
        if self.trained:
            return self.trained.mixes
        index = self.panel.index
        mixes = self.method == 1 or self.mix is True
        may_mix = 1 < index.exists.sum() <= MOST_MIXED and fits_a_lattice(
            index.lattice_sizes, self.max_values
        )
        # The probe does not see plans or attributes, and would credit the other series with their effects.
        if self.mix == "auto" and not mixes and may_mix and not (index.future or index.static):
            mixes = (
                self.horizon < self.panel.calendar.length
                and gain_from_others(self.panel, self.steps, self.horizon, self._season) > LEAST_GAIN
            )
        for key in self._changed(ALONE_KEYS) if mixes else ():
            note(f"task.{key} has no effect, because the series are forecast together. See task.mix.")
        if not mixes:
            require_values(self.panel.source, math.prod(self.panel.values.shape), self.max_values)
            self.panel = replace(self.panel, observations=Observations(self.panel.values[:]))
        return mixes

    @cached_property
    def spec(self) -> WindowSpec:
        if self.trained:
            return self.trained.spec
        index, usual = self.panel.index, usual_context if self.mixes else long_context
        context = self.context or usual(self._season, self.horizon, len(self.steps["train"]))
        if context % self.time_tokens:
            raise UsageError(f"task.time_tokens={self.time_tokens} must divide task.context={context}.")
        cells = math.prod(index.lattice_sizes.values()) if self.mixes else 1
        width = context * (1 + len(index.covariates)) * (self.horizon if index.future else 1)
        width += self.horizon * (1 + len(self.quantiles))
        if cells * width > self.max_values and context + self.horizon <= self.panel.calendar.length:
            raise UsageError(
                f"One window of {cells:,} cells would hold {cells * width:,} values, and the limit is "
                f"task.max_values={self.max_values}. Lower task.context={context} or "
                f"task.horizon={self.horizon}."
            )
        return WindowSpec(context, self.horizon, self._season, self.time_tokens)

    def obey(self, trained: Preprocessor) -> None:
        """Read and scale data as a finished run did. A key that says otherwise is refused."""
        self.trained, self.schema = trained, trained.schema
        settings = {name: (getattr(self, name), value) for name, value in trained.spec._asdict().items()}
        self.require_trained(
            settings
            | {
                "quantiles": (sorted(set(self.quantiles)), list(trained.quantiles)),
                "anchor": (self.anchor not in ("auto", "best") and self.anchor, trained.anchor),
                "calendar_features": (
                    not self.calendar_features and bool(trained.inputs.cycles) and "off",
                    True,
                ),
                "method": (self.method, 2 if trained.added else 1),
                "mix": (self.mix != "auto" and str(self.mix), str(trained.mixes)),
                "fallback": (not self.fallback and bool(trained.choice.baseline) and "off", True),
            }
        )

    @property
    def usual_recency(self) -> float:
        calendar = self.panel.calendar
        year = max(calendar.frequency.cycles(calendar.year_days), default=0)
        return 0.0 if len(self.steps["train"]) * calendar.frequency.every < 2 * year else 2.0

    @property
    def needs_profile(self) -> bool:
        """Whether training knows much more of a series' seasons than a context does."""
        context, _, season, _ = self.spec
        is_short = context < ENOUGH_SEASONS * season and 2 * max(context, season) <= len(self.steps["train"])
        return season > 1 and is_short and not (self.mixes or self.panel.index.future)

    @property
    def _season(self) -> int:
        return self.season or self.panel.calendar.frequency.season

    def _changed(self, keys: Sequence[str]) -> list[str]:
        return [key for key in keys if getattr(self, key) not in (getattr(type(self), key), [])]
