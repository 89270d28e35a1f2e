"""The task: hide observed values, and learn to fill them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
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
from ..panels.grids.files import XarrayObject, is_grid
from ..panels.grids.task import GridTask
from ..panels.panel import Panel
from ..panels.tables.task import TableTask
from ..panels.task import Layout
from ..panels.writers import grid_writer, table_writer
from .estimates import Method
from .features import METHODS, Filler
from .filled_table import FilledTable, filled_table
from .fitting import fit_filler, usual_context
from .masks import hold_out, like_the_gaps
from .objective import Error, ImputeObjective
from .samples import Masked
from .table_files import write_filled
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
        quantiles: as in `[0.1,0.9]`, for a band beside each filled value.
        season: the steps in a season, for the climatology.
        calendar_features: show the model the time of day, week and year.
        anchor: the baseline that the model corrects. `auto` chooses on validation.
        loss, metric: what is trained on, and what chooses the weights: `mae`, `mse`, `z_mae` or `z_mse`.
        mark: `predict` adds `TARGET_filled`, which is true where it made the value.
    """

    path: str | Path | pd.DataFrame | XarrayObject | None = field(default=None, repr=False, kw_only=False)
    context: PositiveInt | None = None
    split: Sequence[Share] = (0.8, 0.1, 0.1)
    quantiles: Sequence[Share] = ()
    season: PositiveInt | None = None
    calendar_features: bool = True
    anchor: Literal["auto"] | Method = "auto"
    loss: Error = "z_mae"
    metric: Error = "mae"
    mark: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.split) != 3 or not np.isclose(sum(self.split), 1):
            raise UsageError(f"task.split={list(self.split)} must be three shares that add up to 1.")
        self.trained: Filler | None = None
        self.is_writing = False
        self._masking: tuple[tuple[int, int], Masked, np.ndarray, np.ndarray] | None = None

    @property
    def layout(self) -> Layout:
        return Layout(other_columns=self.is_writing)

    @cached_property
    def on_grid(self) -> bool:
        if not is_grid(self.path):
            return False
        for key in {each.name for each in fields(TableTask)} - {each.name for each in fields(GridTask)}:
            if getattr(self, key) != getattr(TableTask, key):
                raise UsageError(f"task.{key} has no meaning for a grid. Leave it out.")
        return True

    def read(self) -> Panel:
        return GridTask.read(self) if self.on_grid else TableTask.read(self)

    @cached_property
    def values(self) -> np.ndarray:
        """`(steps, series)`."""
        return self._targets(self.panel)

    @cached_property
    def held(self) -> dict[Split, np.ndarray]:
        """The values that are scored, and that training never sees."""
        seen, rng = ~np.isnan(self.values), np.random.default_rng(mix_seed("held out", self.seed))
        held = hold_out(seen, tuple(self.split[1:]), self._context // 2, rng) if len(seen) > 1 else []
        if not held or not all(each.any() for each in held):
            raise UsageError(f"{self.panel.source} has too few values to hide some and learn from the rest.")
        return {"val": held[0], "test": held[1]}

    @cached_property
    def visible(self) -> np.ndarray:
        return np.where(self.held["val"] | self.held["test"], np.nan, self.values)

    @cached_property
    def filler(self) -> Filler:
        return self.trained or fit_filler(
            self.panel,
            self.visible,
            np.where(self.held["val"], self.values, np.nan),
            context=self._context,
            season=self.season or self.panel.calendar.frequency.season,
            quantiles=sorted(set(self.quantiles)),
            calendar_features=self.calendar_features,
            anchor=self.anchor,
            metric=self.metric,
            on_grid=self.on_grid and bool(self.panel.index.axes),
        )

    @cached_property
    def tiles(self) -> Tiles:
        return Tiles(self.panel.index, len(self.values), self._context)

    @cached_property
    def description(self) -> Description:  # type: ignore[override]
        facts, arrays = self.filler.stored()
        return Description(
            self.tiles.lattice,
            d_input=self.batch("val", torch.arange(1)).x.shape[-1],
            d_output=1 + len(self.filler.quantiles),
            zero_head=True,
            steps=int(self.tiles.shape[0]),
            facts=facts,
            arrays=arrays,
        )

    @cached_property
    def objective(self) -> ImputeObjective:  # type: ignore[override]
        return ImputeObjective(self.filler, self.loss, self.metric)

    def size(self, split: Split) -> int:
        if split == "train":
            return max(self.values.size // int(self.tiles.shape.prod()), 1)
        return len(self._corners[split])

    def batch(self, split: Split, samples: Tensor) -> Batch:
        if split == "train":
            return Batch.join([self.train_batch(Draw(self.seed, int(i), 1)) for i in samples])
        corners = self._corners[split][samples.numpy()]
        batch = self._scored.batch(corners, self.values, self.held[split], METHODS)
        return batch._replace(
            y=batch.y.where(torch.from_numpy(self.tiles.owned(corners))[..., None], torch.nan)
        )

    def train_batch(self, draw: Draw) -> Batch:
        """Values are hidden in the whole panel at once, so that a gap may be longer than a window."""
        key = draw.seed, draw.step * draw.size // max(self.size("train") // MASKINGS_PER_PASS, draw.size)
        if not self._masking or self._masking[0] != key:
            seen, rng = ~np.isnan(self.visible), np.random.default_rng(mix_seed("hidden", *key))
            hidden = like_the_gaps(seen, self._context // 2, rng)
            masked = self._masked(np.where(hidden, np.nan, self.visible))
            self._masking = key, masked, hidden, np.flatnonzero(hidden if hidden.any() else seen)
        _, masked, hidden, places = self._masking
        uniform = draw.uniform(2 + len(self.tiles.shape)).double().numpy()
        chosen = places[((uniform[:, 0] + uniform[:, 1] / 2**24) * len(places)).astype(int)]
        steps, series = np.divmod(chosen, hidden.shape[1])
        corners = self.tiles.around(steps, series, uniform[:, 2:])
        return masked.batch(corners, self.visible, hidden)

    def baselines(self) -> dict[str, Predict]:
        return {name: partial(_ready_made, name) for name in METHODS}

    def summary(self) -> dict[str, str]:
        lines = self.panel.summary()
        tile = " × ".join(map(str, self.tiles.shape))
        lines["windows"] = f"{tile} values; the model corrects the {self.filler.anchor} estimate"
        lines |= {name: f"{each.sum():,} hidden values" for name, each in self.held.items()}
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
                [each[scored][:, None] for each in (fill, batch.y, self.filler.unit * batch.extra["std"])]
            )
        fills, y, scale = map(torch.cat, zip(*parts, strict=True))
        return self._with(replace(self.filler, stretch=fit_stretch(fills, y, scale, levels)))

    def as_trained(self, trained: Description) -> Self:
        return self._with(Filler.restore(trained))

    @classmethod
    def for_evaluation(cls, trained: Description, **options: Any) -> Self:
        task = cls(**options)
        task.trained = filler = Filler.restore(trained)
        task.schema = filler.schema
        asked = {"context": task.context, "season": task.season, "quantiles": sorted(set(task.quantiles))}
        task.require_trained(
            {key: (each, getattr(filler, key)) for key, each in asked.items()}
            | {"anchor": (task.anchor != "auto" and task.anchor, filler.anchor)}
            | {"calendar_features": (not task.calendar_features and bool(filler.cycles) and "off", True)}
        )
        return task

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
        self.panel = panel
        missing = np.isnan(self.values)
        if (empty := missing.all(0) & self.panel.index.exists.ravel()).any():
            names = self.panel.index.names(np.flatnonzero(empty))
            note(f"These series have no value, and stay empty: {names}.")
        wanted = missing & ~missing.all(0) & self.panel.index.exists.ravel()
        fills = self._masked(self.values).fill(wanted, self.objective, forward)
        return fills.reshape(len(fills), *self.panel.index.exists.shape, -1)

    @property
    def _shown_quantiles(self) -> list[float]:
        return self.filler.quantiles if self.quantiles else []

    @property
    def _context(self) -> int:
        return self.trained.context if self.trained else self.context or usual_context(self.panel)

    @cached_property
    def _corners(self) -> dict[Split, np.ndarray]:
        return {name: self.tiles.covering(each) for name, each in self.held.items()}

    @cached_property
    def _surroundings(self) -> tuple[np.ndarray, np.ndarray]:
        return self.filler.surroundings(self.panel)

    @cached_property
    def _scored(self) -> Masked:
        return self._masked(self.visible)

    def _masked(self, values: np.ndarray) -> Masked:
        return Masked(self.filler, self.tiles, self.filler.standardised(values), self._surroundings)

    def _targets(self, panel: Panel) -> np.ndarray:
        n_steps, n_keys, width = panel.values.shape
        if (count := n_steps * n_keys * width) * VALUES_PER_VALUE > self.max_values:
            raise UsageError(
                f"{panel.source} has {count:,} values with its gaps, and filling takes up to a "
                f"{VALUES_PER_VALUE}th of task.max_values={self.max_values}. Use a part of it, or raise the "
                "limit if you have the memory."
            )
        return panel.values[:][..., : len(panel.index.targets)].reshape(n_steps, -1)

    def _with(self, filler: Filler) -> Self:
        return self.changed(("held", "_corners", "_scored"), filler=filler)


def _ready_made(name: str, batch: Batch) -> Tensor:
    assert batch.extra
    return batch.extra[name]
