"""The contract between a source of data and the rest of tdtrain."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import Tensor

from tdtrain.data.batch import Batch
from tdtrain.data.description import Description
from tdtrain.data.draws import Draw
from tdtrain.data.objectives import Objective
from tdtrain.errors import UsageError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

Split = Literal["train", "val", "test"]
Predict = Callable[[Batch], Tensor]
"""A baseline, or the trained model: a batch to its prediction in the user's units."""
Forward = Callable[[Tensor, Tensor | None], Tensor]
"""The trained model's raw output for `(x, present)`, on the CPU and without gradients."""


@dataclass
class Findings:
    """What a task adds to a finished run. Keys of `figures` and `tables` become file names."""

    figures: dict[str, "Figure"] = field(default_factory=dict)
    tables: dict[str, "pd.DataFrame"] = field(default_factory=dict)
    test_metrics: dict[str, float] = field(default_factory=dict)


class Task(ABC):
    """Data with its shapes, splits, objective and baselines.

    The constructor's keyword arguments are the `task.*` keys; the command line checks them against
    their annotations. Every process builds its own copy, so it must be deterministic.
    """

    description: Description
    objective: Objective
    block: int = 1
    """How many neighbouring test samples share their errors, as overlapping windows in time do."""

    @abstractmethod
    def size(self, split: Split) -> int:
        """The number of samples in a split."""

    @abstractmethod
    def batch(self, split: Split, samples: Tensor) -> Batch:
        """The samples with these indices, of which there is at least one."""

    def train_batch(self, draw: Draw) -> Batch:
        """A function of `draw` alone. Override it to augment, with `draw.uniform`."""
        return self.batch("train", draw.samples(self.size("train")))

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]:
        """A whole split, in order."""
        for samples in torch.arange(self.size(split)).split(batch_size):
            yield self.batch(split, samples)

    def baselines(self) -> dict[str, Predict]:
        """Simple predictors that are scored on the model's own targets."""
        return {}

    def summary(self) -> dict[str, str]:
        """What was understood of the data, printed before training."""
        sizes = ", ".join(f"{self.size(split):,} {split}" for split in ("train", "val", "test"))
        return {"lattice": str(self.description.lattice), "samples": sizes}

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        """Figures, tables and further scores for the tested weights."""
        from tdtrain.figures.fields import prediction_figure

        if self.description.pooled:
            return Findings()
        batch = self.batch("test", torch.arange(1))
        present = None if batch.present is None else batch.present[0]
        figure = prediction_figure(
            self.description.lattice, batch.x[0], batch.y[0], predict(batch)[0], present
        )
        return Findings(figures={"prediction": figure})

    @classmethod
    def for_evaluation(cls, trained: Description, **options: Any) -> Self:
        """The task whose test split `tdtrain evaluate` scores. It must prepare data as `trained` was."""
        return cls(**options)

    @classmethod
    def predict_file(
        cls, trained: Description, options: dict[str, Any], forward: Forward, source: Path, target: Path
    ) -> None:
        """`tdtrain predict`: read `source` and write predictions to `target`, without the training data."""
        raise UsageError(
            f"{cls.__name__} cannot predict from a file. Call tdtrain.load(run) on tensors instead."
        )
