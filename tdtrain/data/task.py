"""The contract between a source of data and the rest of tdtrain."""

import copy
import glob
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from tdtrain.data.batch import Batch
from tdtrain.data.description import Description
from tdtrain.data.draws import Draw
from tdtrain.data.listing import users_files
from tdtrain.data.objectives import Objective
from tdtrain.data.share import WHOLE, Share
from tdtrain.errors import UsageError, without_notes

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

PREDICTED_AT_ONCE = 64
CLOCK_GRAIN = 0.02  # seconds by which a file's time may lag

Split = Literal["train", "val", "test"]
Predict = Callable[[Batch], Tensor]
"""A baseline, or the trained model: a batch to its prediction in the user's units."""
Forward = Callable[..., Tensor]
"""The trained model's raw output for `(x, present, **inputs)`, on the CPU and without gradients."""


class Inputs(NamedTuple):
    """What the model takes of some samples."""

    x: Tensor
    present: Tensor | None = None
    further: dict[str, Tensor] | None = None


@dataclass
class Findings:
    """What a task adds to a finished run. Keys of `figures` and `tables` become file names."""

    figures: dict[str, "Figure"] = field(default_factory=dict)
    tables: dict[str, "pd.DataFrame"] = field(default_factory=dict)
    test_metrics: dict[str, float] = field(default_factory=dict)
    baseline_metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    """Further test scores, by the name of a baseline."""
    animations: dict[str, bytes] = field(default_factory=dict)
    """GIFs, which are written beside the figures."""
    facts: dict[str, Any] = field(default_factory=dict)
    """More entries for `result.json`."""


class Task(ABC):
    """Data with its shapes, splits, objective and baselines.

    The constructor's keyword arguments are the `task.*` keys; the command line checks them against
    their annotations. Every process builds its own copy, so it must be deterministic.
    """

    description: Description
    objective: Objective
    block: int = 1
    """How many neighbouring test samples share their errors, as overlapping windows in time do."""
    mixed_sizes: bool = False
    """Held-out samples have shapes of their own. They come one at a time, for `Objective.output` to tile."""
    is_generated: bool = False
    """Each training batch is new, so the training split has no size."""
    lacks_targets: str | None = None
    """If its data has inputs alone, and its `y` only stands in: what to say where targets are needed."""
    keys_of_its_data: ClassVar[tuple[str, ...]] = ()
    """Those that vouch for one data set, and so are not inherited through `init_from` for another."""
    cuts_samples: ClassVar[bool] = False
    """A changed file might move samples that were trained on into the test split, so it is refused."""
    share: Share = WHOLE
    """What its batches hold of each sample."""

    given: tuple[tuple[Any, ...], dict[str, Any]]
    """The constructor's arguments, which become the `task.*` keys of a run that is given this object."""
    _built_at: float
    _unshared: Any = None

    def __new__(cls, *args: Any, **options: Any) -> Self:
        task = super().__new__(cls)
        task.given, task._built_at = (args, options), time.time()
        return task

    def fresh(self) -> Self:
        """A copy for one run. It is built anew if its data may have changed since this one read it."""
        args, options = self.given
        with without_notes():
            return copy.copy(self) if self.is_current else type(self)(*args, **options)

    @property
    def is_current(self) -> bool:
        """False if one of its files has been touched, or if it holds arrays, which change without a trace."""
        for value in (*self.given[0], *self.given[1].values()):
            for source in (
                value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            ):
                if hasattr(source, "shape") or hasattr(source, "data_vars") or self._is_touched(source):
                    return False
        return True

    def _is_touched(self, source: Any) -> bool:
        if not isinstance(source, str | os.PathLike) or not os.fspath(source).strip("./"):
            return False
        try:
            files = self.data_files(Path(source).expanduser())
            # A folder is touched when a file leaves it.
            paths = {*files, *(file.parent for file in files if file != Path(source).expanduser())}
            return any(path.stat().st_ctime > self._built_at - CLOCK_GRAIN for path in paths)
        except (OSError, ValueError):  # text that cannot be a path
            return False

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

    @property
    def makes_slabs(self) -> bool:
        """Whether its batches, baselines and findings all keep to `share`.

        If not, each process of a split model gets whole samples, and the model's whole output. A subclass of
        a built-in task must say so again, since what it changes may need whole samples.
        """
        return False

    def shared(self, share: Share) -> Self:
        """A copy whose batches hold that share of each sample."""
        return self._shallow_copy(share=share, _unshared=self.unshared())

    def _shallow_copy(self, **attributes: Any) -> Self:
        task = object.__new__(type(self))  # `copy` would go through a subclass's form for pickling
        vars(task).update(vars(self), **attributes)
        return task

    def unshared(self) -> Self:
        """The task with whole samples."""
        return self._unshared or self

    def own_part(self, whole: Batch) -> Batch:
        """This process's share of a batch of whole samples."""
        if not self.share.slab:
            return whole
        lead = 1 + self.description.lattice.time
        y = whole.y if self.description.pooled else self.share.cut(whole.y, lead)
        return self.in_share(whole._replace(x=self.share.cut(whole.x, lead), y=y))

    def in_share(self, batch: Batch) -> Batch:
        """A batch of this process's share, marked as such if its targets are cut."""
        return batch._replace(share=self.share) if self.share.slab and not self.description.pooled else batch

    def scoring_batch_size(self, batch_size: int) -> int:
        """The samples in a batch of validation or test. Small samples are cheaper to score in bulk."""
        return batch_size

    def baselines(self) -> dict[str, Predict]:
        """Simple predictors that are scored on the model's own targets."""
        return {}

    def defaults(self) -> dict[str, Any]:
        """Config keys that suit this data, such as `{"trainer": {"max_steps": 3000}}`, for new runs.

        They replace the presets' values, and yield to an experiment and to the user's own keys. A key that
        the chosen model or optimiser does not have is passed over. One of the task's own keys is also set
        as its attribute of that name.
        """
        return {}

    def pretraining_defaults(self) -> dict[str, Any]:
        """In place of `defaults`, for a run with `pretrain`."""
        return self.defaults()

    def for_pretraining(self) -> Self:
        """For `pretrain`: a copy that also trains on any samples that were left out for lack of a target."""
        return self

    def require_targets(self) -> None:
        if self.lacks_targets:
            raise UsageError(f"{self.lacks_targets} To learn from the inputs alone, add pretrain=masked.")

    def choices(self) -> dict[str, Any]:
        """What the task made of its own keys that were left at `auto`. A new run prints each with its key."""
        return {}

    def starting_from(self, source: Description) -> Self:
        """For `init_from`: a copy that scores nothing that the weights of `source` were trained on."""
        return self

    def unseen_by(self, sources: Sequence[Description]) -> Self:
        """A copy whose test split none of those runs has seen. If it cannot, `starting_from` must refuse."""
        return self

    def resuming(self, stored: Description) -> Self:
        """For a run that goes on: a copy that prepares and splits its data as `stored` did."""
        return self

    def summary(self) -> dict[str, str]:
        """What was understood of the data, printed before training."""
        sizes = ", ".join(f"{self.size(split):,} {split}" for split in ("train", "val", "test"))
        occupancy = self.description.occupancy
        share = f", {occupancy:.0%} present in each sample" if occupancy < 1 else ""
        return {"lattice": f"{self.description.lattice}{share}", "samples": sizes}

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        """Figures, tables and further scores for the tested weights."""
        from tdtrain.data.shown import shown_prediction

        if self.description.pooled:
            return Findings()
        batch = self.batch("test", torch.arange(1))
        return Findings(figures={"prediction": shown_prediction(self.description, batch, predict(batch))})

    def calibrated(self, forward: Forward, batch_size: int) -> Self:
        """The task that is tested: a copy that has learned from the best weights' errors on validation.

        Its description replaces the stored one. This object stays as it is, for it may train again.
        """
        return self

    def as_trained(self, trained: Description) -> Self:
        """The copy that `calibrated` made, from the description that it left."""
        return self

    def for_refit(self) -> Self | None:
        """A copy that trains on all the data, if `predict` should use such weights instead of the tested."""
        return None

    def write_predictions(self, predict: Predict, batch_size: int, target: Path) -> None:
        """`tdtrain evaluate output=`: write each test prediction beside its target."""
        raise UsageError(f"{type(self).__name__} writes scores alone, so output={target} must end in .json.")

    @classmethod
    def evaluation_keys(
        cls, stored: dict[str, Any], changes: dict[str, Any], origins: dict[str, str | None]
    ) -> dict[str, Any]:
        """The keys for `for_evaluation`, from a run's own and those that the user gives.

        For each key that gives data, `origins` has the key under which the run had that data, or None.
        """
        return stored | changes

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
            f"{cls.__name__} cannot predict from a file. Call tdtrain.Run(run).predict on an array instead."
        )

    @classmethod
    def predict_folder(
        cls, trained: Description, options: dict[str, Any], forward: Forward, source: Path
    ) -> dict[str, Callable[[Path], None]] | None:
        """In place of `predict_file`, for a folder of outputs: by name, a function that writes each."""
        return None

    @classmethod
    def predict_data(cls, trained: Description, options: dict[str, Any], forward: Forward, data: Any) -> Any:
        """`Run.predict`: predictions of the same kind as `data`, without the training data.

        Unless overridden, `data` is `x` or `(x, present)`, as arrays or tensors, and classes come as logits.
        """
        y = torch.cat([forward(x, present) for x, present, _ in cls._given_inputs(data)])
        return y if isinstance(data[0] if isinstance(data, tuple) else data, Tensor) else y.numpy()

    @classmethod
    def inputs_of(cls, trained: Description, options: dict[str, Any], data: Any) -> Iterator[Inputs]:
        """`Run.embed`: the samples of `data`, which is as for `predict_data`, a few at a time."""
        if cls.predict_data.__func__ is not Task.predict_data.__func__:  # type: ignore[attr-defined]
            raise UsageError(
                f"{cls.__name__} cuts its data into windows. run.embed() takes those of the test split, and "
                "the keys of evaluate, such as path=, choose other data."
            )
        return cls._given_inputs(data)

    @classmethod
    def _given_inputs(cls, data: Any) -> Iterator[Inputs]:
        x, present = data if isinstance(data, tuple) else (data, None)
        if not isinstance(x, Tensor | np.ndarray):
            raise UsageError(f"{cls.__name__} predicts from an array or a tensor, not a {type(x).__name__}.")
        inputs = torch.as_tensor(x)
        masks = None if present is None else torch.as_tensor(present)
        pieces = torch.arange(len(inputs)).split(PREDICTED_AT_ONCE)
        return (Inputs(inputs[rows], None if masks is None else masks[rows]) for rows in pieces)

    @classmethod
    def data_files(cls, path: Path) -> list[Path]:
        """The files that the task reads at `path`, which may be a glob. A run knows its data by them."""
        if not path.exists():
            matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
            return [file for match in matches if match.exists() for file in cls.data_files(match)]
        return [file for file in users_files(path) if file.exists()]
