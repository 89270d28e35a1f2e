"""The task that a table and a grid share: windows of a panel, split in time."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt
from torch import Tensor

from tdtrain.data.batch import Batch
from tdtrain.data.description import Description
from tdtrain.data.draws import Draw
from tdtrain.data.task import Findings, Forward, Predict, Split
from tdtrain.errors import UsageError, note

from ..panels.panel import Panel
from ..panels.tables import plain_name
from ..panels.task import PanelTask, listed
from .baselines import BASELINES, Anchor
from .future import Forecast, forecast_future, note_doubtful_inputs
from .objective import Error, ForecastObjective
from .preprocessor import Preprocessor, fit_preprocessor
from .windows import SPLITS, WindowSpec, scorable_steps, split_origins, split_steps, usual_context

SCORED_TOKENS, SCORED_VALUES = 2**9, 2**19


@dataclass(kw_only=True, eq=False)
class Forecasting(PanelTask):
    """Forecast the next `horizon` steps of every series from the `context` steps before them."""

    context: PositiveInt | None = None
    horizon: PositiveInt = 1
    split: Sequence[Annotated[float, Field(allow_inf_nan=False)]] = (0.7, 0.1, 0.2)
    quantiles: Sequence[Annotated[float, Field(gt=0, lt=1)]] = ()
    season: PositiveInt | None = None
    calendar_features: bool = True
    time_tokens: PositiveInt = 1
    anchor: Literal["best"] | Anchor = "best"
    loss: Error = "z_mae"
    metric: Error = "mae"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.trained: Preprocessor | None = None
        """Set when the data is new to a finished run, and must be laid out and scaled as that run's was."""

    @cached_property
    def steps(self) -> dict[Split, range]:
        calendar = self.panel.calendar
        steps = split_steps(self.split, calendar.length)
        if unused := range(steps["test"].stop, calendar.length):
            note(
                f"task.split counts {unused.start:,} steps, so the newest {len(unused):,} of "
                f"{self.panel.source} are left out: {calendar.span(unused)}. To use them, raise its last "
                "count or give shares."
            )
        return steps

    @cached_property
    def spec(self) -> WindowSpec:
        if self.trained:
            return self.trained.spec
        season = self.season or self.panel.calendar.frequency.season
        context = self.context or usual_context(season, self.horizon, len(self.steps["train"]))
        if context % self.time_tokens:
            raise UsageError(f"task.time_tokens={self.time_tokens} must divide task.context={context}.")
        cells = math.prod(map(len, self.panel.index.labels.values()))
        width = context * (1 + len(self.panel.index.covariates)) + self.horizon * (1 + len(self.quantiles))
        if cells * width > self.max_values and context + self.horizon <= self.panel.calendar.length:
            raise UsageError(
                f"One window of {cells:,} cells would hold {cells * width:,} values, and the limit is "
                f"task.max_values={self.max_values}. Lower task.context={context} or "
                f"task.horizon={self.horizon}."
            )
        return WindowSpec(context, self.horizon, season, self.time_tokens)

    @cached_property
    def origins(self) -> dict[Split, np.ndarray]:
        """Each window's first target step. A finished run needs the test windows alone."""
        scorable = scorable_steps(self.panel)
        splits = SPLITS[-1:] if self.trained else SPLITS
        found = {
            name: split_origins(self.panel, self.spec, name, self.steps[name], scorable) for name in splits
        }
        if self.trained:
            self._note_overlap(found["test"], self.trained.first_unseen)
            note_doubtful_inputs(self.panel, self.trained, range(found["test"][0], self.steps["test"].stop))
        return {name: found.get(name, np.arange(0)) for name in SPLITS}

    @cached_property
    def preprocessor(self) -> Preprocessor:
        return self.trained or fit_preprocessor(
            self.panel,
            self.spec,
            self.origins["train"],
            self.steps["train"].stop,
            self.steps["val"].stop,
            quantiles=tuple(sorted(set(self.quantiles))),
            anchor=self.anchor,
            metric=self.metric,
            calendar_features=self.calendar_features,
        )

    @cached_property
    def description(self) -> Description:  # type: ignore[override]
        return self.preprocessor.describe()

    @cached_property
    def objective(self) -> ForecastObjective:  # type: ignore[override]
        return ForecastObjective(self.preprocessor, self.loss, self.metric)

    @cached_property
    def block(self) -> int:  # type: ignore[override]
        """Windows share targets for a horizon; beyond it, the usual cube root allows for lingering errors."""
        return max(self.spec.horizon, round(self.size("test") ** (1 / 3)))

    def size(self, split: Split) -> int:
        return len(self.origins[split])

    def batch(self, split: Split, samples: Tensor) -> Batch:
        return self.preprocessor.batch(self.panel, self.origins[split][samples.numpy()])

    def train_batch(self, draw: Draw) -> Batch:
        origins = self.origins["train"][draw.samples(self.size("train")).numpy()]
        return self.preprocessor.batch(self.panel, origins, baselines=())

    def scoring_batch_size(self, batch_size: int) -> int:
        """A few series have thousands of small windows, and each batch costs the same whatever it holds."""
        lattice = self.description.lattice
        tokens = lattice.n_cells * self.spec.time_tokens
        values = tokens * (self.description.d_input + self.description.d_output)
        return max(batch_size, min(SCORED_TOKENS // tokens, SCORED_VALUES // values))

    def baselines(self) -> dict[str, Predict]:
        return {name: partial(_ready_made, name) for name in BASELINES}

    def summary(self) -> dict[str, str]:
        (context, horizon, season, _), anchor = self.spec, self.preprocessor.anchor
        lines = self.panel.summary()
        lines["frequency"] += f", with a season of {season}"
        lines["windows"] = f"context {context}, horizon {horizon}; the model corrects the {anchor} forecast"
        for name, steps in self.steps.items():
            if windows := self.size(name):
                lines[name] = f"{self.panel.calendar.span(steps)}: {len(steps):,} steps, {windows:,} windows"
        return {name: text for name, text in lines.items() if text}

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        from .findings import forecast_findings

        return forecast_findings(
            self.panel, self.preprocessor, self.origins["test"], predict, self.scoring_batch_size(batch_size)
        )

    @classmethod
    def for_evaluation(cls, trained: Description, **options: Any) -> Self:
        task = cls(**options)
        task.trained = fitted = Preprocessor.restore(trained)
        task.schema = fitted.schema
        task._require_trained_settings(fitted)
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
        return forecast_future(panel, self.preprocessor, self.objective, forward)

    def _note_overlap(self, origins: np.ndarray, first_unseen: int) -> None:
        calendar = self.panel.calendar
        if len(seen := origins[calendar.first + origins * calendar.frequency.every < first_unseen]):
            note(
                f"The test holds {calendar.span(range(seen[0], seen[-1] + 1))}, which is no later than what "
                "the run was trained and validated on. These scores may flatter it."
            )

    def _require_trained_settings(self, preprocessor: Preprocessor) -> None:
        index = preprocessor.index
        settings: dict[str, tuple[Any, Any]] = {
            name: (getattr(self, name), value) for name, value in preprocessor.spec._asdict().items()
        }
        settings["quantiles"] = sorted(set(self.quantiles)), list(preprocessor.quantiles)
        settings["anchor"] = self.anchor != "best" and self.anchor, preprocessor.anchor
        given, frequency = self.given_frequency, preprocessor.schema.frequency
        settings["frequency"] = given and str(given), str(frequency)
        settings["calendar_features"] = (
            not self.calendar_features and bool(preprocessor.inputs.cycles) and "off",
            True,
        )
        for key, known in {
            "axes": index.axes,
            "target": index.targets,
            "covariates": index.covariates,
        }.items():
            settings[key] = (
                sorted(map(plain_name, listed(getattr(self, key)))),
                sorted(map(plain_name, known)),
            )
        for key, (asked, trained) in settings.items():
            if asked and asked != trained:
                raise UsageError(
                    f"The run was trained with task.{key}={trained}, so it cannot take {getattr(self, key)}. "
                    "Leave that key out, or train again."
                )


def _ready_made(name: str, batch: Batch) -> Tensor:
    assert batch.extra
    return batch.extra[name]
