"""The task: hide observed values, and learn to fill them."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from tdtrain.data.batch import Batch
from tdtrain.data.description import Description
from tdtrain.data.draws import Draw, mix_seed
from tdtrain.data.task import Findings, Forward, Predict, Split
from tdtrain.errors import UsageError, note

from ..panels.bands import fit_stretch
from ..panels.bounds import Bounds, BoundsKey
from ..panels.grids.files import XarrayObject, is_grid
from ..panels.grids.task import GridTask
from ..panels.panel import Panel
from ..panels.tables.task import TableTask
from ..panels.task import Auto, ReadOptions
from ..panels.writers import grid_writer, table_writer
from .estimates import Method
from .exposure import Exposure, exposure_by_settings, restore_exposures, stored_exposures, unexposed
from .features import Filler
from .filled_table import FilledTable, filled_table
from .fitting import fit_filler, usual_context
from .gaps import Gaps
from .objective import Error, ImputeObjective
from .samples import Masked
from .table_files import write_filled
from .telltales import Telltales
from .tiles import Tiles

if TYPE_CHECKING:
    from .filled_grid import FilledGrid

VALUES_PER_VALUE = 10  # the features and estimates of each, counted as float64
MASKINGS_PER_PASS = 2  # each needs all the estimates anew, but fewer give worse fills
Share = Annotated[float, Field(gt=0, lt=1)]


@dataclass(kw_only=True, eq=False)
class Impute(TableTask, GridTask):
    """Fill the gaps in whatever `Table` or `Grid` reads.

    `Impute(frame, time="hour", axes=["station"], target="pm25")`. The keywords are the `task.*` keys.

    Args:
        path: whatever `Table` or `Grid` takes.
        context: the steps in a window; by default 24, or as few as 6 where there are many series.
        split: the shares of time in which hidden values are trained on, validated and tested.
        hide_together: hide with a value what its real gaps lack too: other series, and covariates.
        quantiles: as in `[0.1,0.9]`, for a band beside each filled value.
        bounds: the lowest and highest fill; either may be `null`. `auto` takes those that the data sits at.
        season: the steps in a season, for the climatology.
        calendar_features: show the model the time of day, week and year.
        anchor: the baseline that the model corrects. `auto` chooses on validation.
        loss: what is trained on: `mae`, `mse`, `z_mae` or `z_mse`.
        metric: which of those chooses the weights. `auto` is `mae`, or `z_mae` if the targets' units differ.
        mark: `predict` adds `TARGET_filled`, which is true where it made the value.
    """

    path: str | Path | pd.DataFrame | XarrayObject | None = field(default=None, repr=False, kw_only=False)
    context: Annotated[PositiveInt | None, Auto] = None
    split: Sequence[Share] = (0.8, 0.1, 0.1)
    hide_together: bool = True
    quantiles: Sequence[Share] = ()
    bounds: BoundsKey = "auto"
    season: Annotated[PositiveInt | None, Auto] = None
    calendar_features: bool = True
    anchor: Literal["auto"] | Method = "auto"
    loss: Error = "z_mae"
    metric: Annotated[Error | None, Auto] = None
    mark: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.split) != 3 or not np.isclose(sum(self.split), 1):
            raise UsageError(f"task.split={list(self.split)} must be three shares that add up to 1.")
        self.trained: Filler | None = None
        self.source: Description | None = None
        """Of the run whose weights are scored, or are the start of this one's."""
        self.is_writing = False
        self._masking: tuple[tuple[int, int], Masked, np.ndarray, np.ndarray] | None = None

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(other_columns=self.is_writing, seeded=True)

    @cached_property
    def on_grid(self) -> bool:
        if not is_grid(self.path):
            return False
        for key in {key.name for key in fields(TableTask)} - {key.name for key in fields(GridTask)}:
            if getattr(self, key) != getattr(TableTask, key):
                raise UsageError(f"task.{key} has no meaning for a grid. Leave it out.")
        return True

    def read(self) -> Panel:
        return GridTask.read(self) if self.on_grid else TableTask.read(self)

    @cached_property
    def gaps(self) -> Gaps:
        if (count := math.prod(self.panel.values.shape)) * VALUES_PER_VALUE > self.max_values:
            raise UsageError(
                f"{self.panel.source} has {count:,} values with its gaps, and filling takes up to a "
                f"{VALUES_PER_VALUE}th of task.max_values={self.max_values}. Use a part of it, or raise the "
                "limit if you have the memory."
            )
        context = self.trained.context if self.trained else self.context or usual_context(self.panel)
        return Gaps(self.panel, context, self.hide_together, self.absent_rows == "zero")

    @property
    def values(self) -> np.ndarray:
        return self.gaps.values

    @cached_property
    def held(self) -> dict[Split, np.ndarray]:
        """The values that are scored, which neither this run nor the one that it starts from trains on."""
        fresh, inherited = unexposed(self._exposures, self.panel, self.values)
        seen = ~np.isnan(self.values)
        val, test = self.gaps.hider.hold_out(seen, fresh, self.split[1:], self.seed) | (inherited & seen)
        if self.trained and self.source and not fresh.any():
            self._require_settings(
                self.source, ("seed", "split"), "would score values that it was trained on"
            )
        if test.any() and (val.any() or self.trained):
            return {"val": val, "test": test}
        if not fresh.all():
            raise UsageError(
                f"The weights were trained on the series and times of {self.panel.source}, so too few of its "
                "values are left to score. Add later times or other series."
            )
        raise UsageError(f"{self.panel.source} has too few values to hide some and learn from the rest.")

    @cached_property
    def visible(self) -> np.ndarray:
        return np.where(self.held["val"] | self.held["test"], np.nan, self.values)

    @cached_property
    def filler(self) -> Filler:
        source = self.source  # its weights need the inputs that they had
        return self.trained or fit_filler(
            self.panel,
            self.visible,
            np.where(self.held["val"], self.values, np.nan),
            self.gaps.find_telltales(self.visible),
            context=self.gaps.context,
            season=self.season or self.panel.calendar.frequency.season,
            quantiles=sorted(set(self.quantiles)),
            calendar_features=self.calendar_features,
            anchor=self.anchor,
            metric=self.metric,
            on_grid=self.on_grid and bool(self.panel.index.axes),
            may_regress=not source or "filler" not in source.facts or Filler.restore(source).regresses,
        )

    @cached_property
    def tiles(self) -> Tiles:
        return Tiles(self.panel.index, len(self.values), self.gaps.context)

    @cached_property
    def description(self) -> Description:  # type: ignore[override]
        exposures = self._exposures
        if not (self.trained and exposures):
            exposures = [*exposures, Exposure.of(self.panel, self.values, np.stack([*self.held.values()]))]
        (facts, arrays), (seen, seen_arrays) = self.filler.stored(), stored_exposures(exposures)
        return Description(
            self.tiles.lattice,
            d_input=self.batch("test", torch.arange(1)).x.shape[-1],
            d_output=1 + len(self.filler.quantiles),
            zero_head=True,
            steps=int(self.tiles.shape[0]),
            labels=self.panel.index.labels_on(self.tiles.lattice),
            facts=facts | seen | {"settings": self._settings},
            arrays=arrays | seen_arrays,
        )

    @cached_property
    def objective(self) -> ImputeObjective:  # type: ignore[override]
        return ImputeObjective(self.filler, self.loss, self.metric or self.filler.usual_metric)

    def size(self, split: Split) -> int:
        if split == "train":
            return max(self.values.size // int(self.tiles.shape.prod()), 1)
        return len(self._corners[split])

    def batch(self, split: Split, samples: Tensor) -> Batch:
        if split == "train":
            return Batch.join([self.train_batch(Draw(self.seed, int(i), 1)) for i in samples])
        corners = self._corners[split][samples.numpy()]
        batch = self._scored.batch(corners, self.values, self.held[split], self.filler.methods)
        return batch._replace(
            y=batch.y.where(torch.from_numpy(self.tiles.owned(corners))[..., None], torch.nan)
        )

    def train_batch(self, draw: Draw) -> Batch:
        """Values are hidden in the whole panel at once, so that a gap may be longer than a window."""
        key = draw.seed, draw.step * draw.size // max(self.size("train") // MASKINGS_PER_PASS, draw.size)
        if not self._masking or self._masking[0] != key:
            seen, rng = ~np.isnan(self.visible), np.random.default_rng(mix_seed("hidden", *key))
            hidden = self.gaps.hider.hide(seen, rng)
            masked = self._without(hidden | self.held["val"] | self.held["test"], rng)
            self._masking = key, masked, hidden, np.flatnonzero(hidden if hidden.any() else seen)
        _, masked, hidden, places = self._masking
        uniform = draw.uniform(2 + len(self.tiles.shape)).double().numpy()
        chosen = places[((uniform[:, 0] + uniform[:, 1] / 2**24) * len(places)).astype(int)]
        steps, series = np.divmod(chosen, hidden.shape[1])
        corners = self.tiles.around(steps, series, uniform[:, 2:])
        return masked.batch(corners, self.visible, hidden)

    def baselines(self) -> dict[str, Predict]:
        return {name: partial(_ready_made, name) for name in self.filler.methods}

    def choices(self) -> dict[str, Any]:
        filler = self.filler
        chosen = {
            "context": filler.context,
            "season": filler.season,
            "bounds": Bounds(*filler.bounds).widest(self.panel.index.exists),
            "anchor": filler.anchor,
            "metric": filler.usual_metric,
        }
        left_open = {key for key in chosen if getattr(self, key) == getattr(Impute, key)}
        return super().choices() | {key: value for key, value in chosen.items() if key in left_open}

    def summary(self) -> dict[str, str]:
        lines = self.panel.summary()
        tile = " × ".join(map(str, self.tiles.shape))
        lines["windows"] = f"{tile} values; the model corrects the {self.filler.anchor} estimate"
        index, often = self.panel.index, self.filler.blank_shares.max((0, 2)) > 0.5
        lines["hidden too"] = ", ".join(compress(index.channels[len(index.targets) :], often))
        lines |= {name: f"{held.sum():,} hidden values" for name, held in self.held.items()}
        return {name: text for name, text in lines.items() if text}

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        from .findings import impute_findings

        return impute_findings(
            self.panel,
            self.tiles,
            self._corners["test"],
            self.batches("test", batch_size),
            predict,
            self.visible,
            scaled=not self.objective.scores.pools_units,
        )

    def calibrated(self, forward: Forward, batch_size: int) -> Self:
        if not (levels := self.filler.quantiles):
            return self
        parts = []
        for batch in self.batches("val", batch_size):
            assert batch.extra
            fill, scored = (
                self.objective.predict(forward(batch.x, batch.present), batch),
                ~batch.y[..., 0].isnan(),
            )
            parts.append(
                [part[scored][:, None] for part in (fill, batch.y, self.filler.unit * batch.extra["std"])]
            )
        fills, y, scale = map(torch.cat, zip(*parts, strict=True))
        filler = replace(self.filler, stretch=fit_stretch(fills, y, scale, levels))
        return self.changed(("gaps", "held", "_exposures", "_corners", "_scored"), filler=filler)

    def starting_from(self, source: Description) -> Self:
        return self.changed((), source=source, _masking=None)

    def resuming(self, stored: Description) -> Self:
        task = self.as_trained(stored)
        assert task.trained
        task.trained = replace(task.trained, stretch=np.zeros_like(task.trained.stretch))
        return task

    def as_trained(self, trained: Description) -> Self:
        task, filler = copy.copy(self), Filler.restore(trained)
        task.trained, task.schema, task.source, task._masking = filler, filler.schema, trained, None
        if "panel" in vars(self) and self.panel.schema.facts() == filler.schema.facts():
            task.panel = self.panel
        asked = {"context": task.context, "season": task.season, "quantiles": sorted(set(task.quantiles))}
        task.require_trained(
            {key: (value, getattr(filler, key)) for key, value in asked.items()}
            | {"anchor": (task.anchor != "auto" and task.anchor, filler.anchor)}
        )
        task._require_settings(trained, ("calendar_features", "hide_together", "loss"), "needs new training")
        return task

    @classmethod
    def for_evaluation(cls, trained: Description, **options: Any) -> Self:
        return cls(**trained.facts["settings"] | options).as_trained(trained)

    @classmethod
    def predict_data(cls, trained: Description, options: dict[str, Any], forward: Forward, data: Any) -> Any:
        if data is None:
            raise UsageError("Give the data whose gaps are to be filled.")
        task = cls.for_evaluation(trained, **options | {"path": data})
        if task.on_grid:
            return task._filled_grid(forward).for_user()
        table = task._filled_table(forward, as_text=False)
        return table.like(data) if isinstance(data, pd.DataFrame) else table.frame

    @classmethod
    def predict_file(
        cls, trained: Description, options: dict[str, Any], forward: Forward, source: Path, target: Path
    ) -> None:
        task = cls.for_evaluation(trained, **options | {"path": source})
        if task.on_grid:
            grid_writer(target)(target, *task._filled_grid(forward).for_file())
        else:
            table_writer(target)  # refuses an unknown format before the work
            write_filled(target, task._filled_table(forward, as_text=target.suffix.lower() == ".csv"))

    def _filled_table(self, forward: Forward, as_text: bool) -> FilledTable:
        self.is_writing = True
        reading = self.read_rows()
        fills = self._fills(reading.panel, forward)
        return filled_table(self, reading, fills, self._shown_quantiles, self.mark, as_text)

    def _filled_grid(self, forward: Forward) -> "FilledGrid":
        from .filled_grid import FilledGrid

        chosen = self.select()
        grid = FilledGrid(self, chosen, reading := self.read_cells(chosen))
        grid.fill(self._fills(reading.panel, forward), self._shown_quantiles, self.mark)
        return grid

    def _fills(self, panel: Panel, forward: Forward) -> np.ndarray:
        """`(steps, keys, targets, 1 + quantiles)`, NaN where nothing is made."""
        assert self.source
        self._require_settings(self.source, ("seed", "split"), "changes no fill")
        self.panel = panel
        missing = np.isnan(self.values)
        if (empty := missing.all(0) & self.panel.index.exists.ravel()).any():
            names = self.panel.index.names(np.flatnonzero(empty))
            note(f"These series have no value, and stay empty: {names}.")
        wanted = missing & ~missing.all(0) & self.panel.index.exists.ravel()
        masked = self._masked(self.values, missing, self.filler.telltales.certain, np.random.default_rng(0))
        return self.gaps.by_key(masked.fill(wanted, self.objective, forward))

    @property
    def _shown_quantiles(self) -> list[float]:
        return self.filler.quantiles if self.quantiles else []

    @property
    def _settings(self) -> dict[str, Any]:
        """The keys that a finished run cannot change, and that its `Filler` does not show."""
        keys = ("seed", "hide_together", "calendar_features", "loss")
        return {key: getattr(self, key) for key in keys} | {"split": list(self.split)}

    def _require_settings(self, trained: Description, keys: Sequence[str], consequence: str) -> None:
        for key in keys:
            if (asked := self._settings[key]) != (used := trained.facts["settings"][key]):
                raise UsageError(
                    f"The run was trained with task.{key}={used}, so {asked} {consequence}. Leave it out."
                )

    @cached_property
    def _exposures(self) -> list[Exposure]:
        if not self.source:
            return []
        if "seen" in self.source.facts or "filler" not in self.source.facts:
            return restore_exposures(self.source)
        return exposure_by_settings(self.source, self.panel, self.values)

    @cached_property
    def _corners(self) -> dict[Split, np.ndarray]:
        return {name: self.tiles.covering(held) for name, held in self.held.items()}

    @cached_property
    def _dates(self) -> np.ndarray:
        return self.filler.date_features(self.panel)

    @cached_property
    def _scored(self) -> Masked:
        rng = np.random.default_rng(mix_seed("covariates", self.seed))
        return self._without(self.held["val"] | self.held["test"], rng)

    def _without(self, hidden: np.ndarray, rng: np.random.Generator) -> Masked:
        return self._masked(np.where(hidden, np.nan, self.values), hidden, self.filler.telltales, rng)

    def _masked(
        self, values: np.ndarray, hidden: np.ndarray, telltales: Telltales, rng: np.random.Generator
    ) -> Masked:
        gaps, shape = self.gaps, self.panel.index.exists.shape
        covariates = telltales.hide(gaps.covariates, gaps.by_key(hidden), gaps.context, rng)
        bounds = Bounds(*self.filler.bounds) if self.bounds == "auto" else Bounds.given(self.bounds, shape)
        return Masked(self.filler, self.tiles, values, covariates, self._dates, bounds)


def _ready_made(name: str, batch: Batch) -> Tensor:
    assert batch.extra
    return batch.extra[name]
