"""The task that a table and a grid share: windows of a panel, split in time."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt
from torch import Tensor

from tdtrain.data.batch import Batch
from tdtrain.data.description import Description
from tdtrain.data.draws import Draw
from tdtrain.data.task import Findings, Forward, Predict, Split, Task
from tdtrain.errors import UsageError, note

from .baselines import BASELINES, Anchor
from .calendars import Calendar, Frequency, Stamps
from .fitting import fit_recipe
from .future import Forecast, forecast_future
from .objective import Error, ForecastObjective
from .panel import Panel
from .recipe import Recipe
from .sheets import plain_name
from .splits import SPLITS, scorable_steps, split_origins, split_steps
from .summary import describe_panel
from .windows import Framing, usual_context

Names = str | int | Sequence[str | int] | None
"""One name or several. The command line reads a name such as 2020 as a number."""


@dataclass(kw_only=True, eq=False)
class Forecasting(Task):
    """The fields are the `task.*` keys. The data is read when it is first needed."""

    path: str | None = None
    time: Names = None
    axes: Names = None
    target: Names = None
    covariates: Names = None
    context: PositiveInt | None = None
    horizon: PositiveInt = 1
    split: Sequence[Annotated[float, Field(allow_inf_nan=False)]] = (0.7, 0.1, 0.2)
    quantiles: Sequence[Annotated[float, Field(gt=0, lt=1)]] = ()
    frequency: str | int | None = None
    season: PositiveInt | None = None
    calendar_features: bool = True
    time_tokens: PositiveInt = 1
    anchor: Literal["best"] | Anchor = "best"
    loss: Error = "z_mae"
    metric: Error = "mae"
    max_values: PositiveInt = 100_000_000
    missing: str | float | Sequence[str | float] = ()
    seed: int = 0

    def __post_init__(self) -> None:
        self.trained: Recipe | None = None
        """Set when the data is new to a finished run, and must be laid out and scaled as that run's was."""

    @abstractmethod
    def read(self) -> Panel:
        """The data at `path`, or an example."""

    @abstractmethod
    def write_forecast(self, forward: Forward, target: Path) -> None:
        """Forecast what follows the data at `path`, and write it with that data's own labels."""

    @cached_property
    def panel(self) -> Panel:
        return self.read()

    @cached_property
    def steps(self) -> dict[Split, range]:
        return split_steps(self.split, self.panel.calendar.length)

    @cached_property
    def framing(self) -> Framing:
        if self.trained:
            return self.trained.framing
        season = self.season or self.panel.calendar.frequency.season
        context = self.context or usual_context(season, self.horizon, len(self.steps["train"]))
        if context % self.time_tokens:
            raise UsageError(f"task.time_tokens={self.time_tokens} must divide task.context={context}.")
        return Framing(context, self.horizon, season, self.time_tokens)

    @cached_property
    def origins(self) -> dict[Split, np.ndarray]:
        """Each window's first target step. A finished run needs the test windows alone."""
        scorable = scorable_steps(self.panel)
        splits = SPLITS[-1:] if self.trained else SPLITS
        found = {
            name: split_origins(self.panel, self.framing, name, self.steps[name], scorable) for name in splits
        }
        if self.trained:
            self._note_overlap(found["test"], self.trained.first_unseen)
        return {name: found.get(name, np.arange(0)) for name in SPLITS}

    @cached_property
    def recipe(self) -> Recipe:
        return self.trained or fit_recipe(
            self.panel,
            self.framing,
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
        return self.recipe.describe()

    @cached_property
    def objective(self) -> ForecastObjective:  # type: ignore[override]
        return ForecastObjective(self.recipe, self.loss, self.metric)

    @cached_property
    def block(self) -> int:  # type: ignore[override]
        """Windows share targets for a horizon; beyond it, the usual cube root allows for lingering errors."""
        return max(self.framing.horizon, round(self.size("test") ** (1 / 3)))

    def size(self, split: Split) -> int:
        return len(self.origins[split])

    def batch(self, split: Split, samples: Tensor) -> Batch:
        return self.recipe.batch(self.panel, self.origins[split][samples.numpy()])

    def train_batch(self, draw: Draw) -> Batch:
        origins = self.origins["train"][draw.samples(self.size("train")).numpy()]
        return self.recipe.batch(self.panel, origins, baselines=())

    def baselines(self) -> dict[str, Predict]:
        return {name: partial(_ready_made, name) for name in BASELINES}

    def summary(self) -> dict[str, str]:
        return describe_panel(self.panel, self.recipe, self.steps, self.origins)

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        from .findings import forecast_findings

        return forecast_findings(self.panel, self.recipe, self.origins["test"], predict, batch_size)

    @classmethod
    def for_evaluation(cls, trained: Description, **options: Any) -> Self:
        task = cls(**options)
        task.trained = Recipe.restore(trained)
        task._require_trained_settings(task.trained)
        return task

    @classmethod
    def predict_file(
        cls, trained: Description, options: dict[str, Any], forward: Forward, source: Path, target: Path
    ) -> None:
        cls.for_evaluation(trained, **options | {"path": str(source)}).write_forecast(forward, target)

    def forecast(self, panel: Panel, forward: Forward) -> Forecast:
        return forecast_future(panel, self.recipe, self.objective, forward)

    def calendar_of(self, source: str, stamps: Stamps) -> Calendar:
        if not self.trained:
            return Calendar(stamps, None if self.frequency is None else Frequency.parse(str(self.frequency)))
        calendar = Calendar(stamps, self.trained.frequency)
        held = np.unique(calendar.steps)
        if len(held) > 3 and (apart := np.gcd.reduce(np.diff(held))) > 1:
            raise UsageError(
                f"The run was trained on steps of {calendar.frequency}, but the times of {source} are "
                f"{apart} such steps apart. Give data of the same frequency, or train again."
            )
        return calendar

    def _note_overlap(self, origins: np.ndarray, first_unseen: int) -> None:
        calendar = self.panel.calendar
        if len(seen := origins[calendar.first + origins * calendar.frequency.every < first_unseen]):
            note(
                f"The test holds {calendar.span(range(seen[0], seen[-1] + 1))}, which is no later than what "
                "the run was trained and validated on. These scores may flatter it."
            )

    def _require_trained_settings(self, recipe: Recipe) -> None:
        layout = recipe.layout
        settings: dict[str, tuple[Any, Any]] = {
            name: (getattr(self, name), value) for name, value in recipe.framing._asdict().items()
        }
        settings["quantiles"] = sorted(set(self.quantiles)), list(recipe.quantiles)
        settings["anchor"] = self.anchor != "best" and self.anchor, recipe.anchor
        for key, known in {
            "axes": layout.axes,
            "target": layout.targets,
            "covariates": layout.covariates,
        }.items():
            settings[key] = (
                sorted(map(plain_name, listed(getattr(self, key)))),
                sorted(map(plain_name, known)),
            )
        for key, (given, trained) in settings.items():
            if given and given != trained:
                raise UsageError(
                    f"The run was trained with task.{key}={trained}, so it cannot take {getattr(self, key)}. "
                    "Leave that key out, or train again."
                )


def listed(names: str | float | Sequence[str | float] | None) -> list[str]:
    return [str(name) for name in ([names] if isinstance(names, str | int | float) else names or ())]


def _ready_made(name: str, batch: Batch) -> Tensor:
    assert batch.extra
    return batch.extra[name]
