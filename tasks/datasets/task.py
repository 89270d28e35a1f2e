"""The user's own torch Datasets."""

import math
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from tdtrain.data import Batch, Description, Scaling, Task
from tdtrain.data.baselines import constant_baseline, majority_baseline
from tdtrain.data.draws import Draw, generator, mix_seed
from tdtrain.data.task import Findings, Forward, Predict, Split
from tdtrain.errors import UsageError, note
from tdtrain.lattice.geometry import Lattice

from ..arguments import checked, require_as_trained
from ..arrays.labels import MAX_CLASSES
from ..samples.class_scores import class_scores
from ..samples.defaults import sample_defaults
from ..samples.overlap import array_digests, check_unseen, remember
from ..samples.simple_models import simple_models
from .objectives import ShapedClassification, ShapedRegression, logits, shaped
from .reading import Reader, surveyed

SPLITS: tuple[Split, ...] = ("train", "val", "test")


class Datasets(Task):
    """Learn from map-style Datasets, or lists, of `(x, y)` or `(x, y, present)`, with channels last.

    The model gets `x` as the Dataset gave it. Shapes, scaling and classes are read off a bounded sample.
    The global generators of torch, NumPy and `random` are seeded for each sample, so that a Dataset may
    augment with them and still resume exactly.

    Args:
        train, val, test: without `test`, half of `val` is set aside for it.
        kind: by default one integer or boolean for each sample or cell is a class. Classes count from 0,
            and a negative one, like a NaN target, is not scored.
        n_classes: by default one more than the largest class that the sample shows.
        names: a name for each axis of `x` but time and the channels.
        time: the first axis of `x` is causal time.
    """

    @checked
    def __init__(
        self,
        train: Any,
        val: Any,
        test: Any = None,
        kind: Literal["auto", "regression", "classification"] = "auto",
        n_classes: Annotated[int, Field(ge=2, le=MAX_CLASSES)] | None = None,
        names: list[str] | None = None,
        time: bool = False,
        _trained: Description | None = None,
    ) -> None:
        given = {"train": train, "val": val} | ({} if test is None else {"test": test})
        used = list(given)[-1:] if _trained else given
        self.readers = {split: Reader.of(split, given[split]) for split in used}
        self.halves: dict[str, Tensor] = {}
        if test is None:
            self._halve_validation()
        self.shapes = _trained.facts["shapes"] if _trained else self.readers["train"].shapes()
        self.cells = _cells(self.shapes)
        surveys = {split: self._survey(split) for split in (SPLITS[-1:] if _trained else SPLITS)}
        self.description = _trained or self._describe(list(surveys.values()), kind, n_classes, names, time)
        *seen, tested = (array_digests([fields[0].double().numpy()]) for fields in surveys.values())
        if not _trained:
            self.description.arrays.update(remember(np.concatenate(seen), tested))
        if test is not None and (test is train or test is val):
            note("task.test is the Dataset that is trained on or validated on. Its scores may be too good.")
        else:
            check_unseen(self.description.arrays, tested, "a survey of the test set")
        self.n_classes = len(self.description.facts.get("class_counts", ()))
        if self.n_classes:
            self.objective = ShapedClassification(self.n_classes)
        else:
            self.objective = ShapedRegression(Scaling(*self.description.facts["target_scaling"]))

    @classmethod
    def for_evaluation(cls, trained: Description, **options: Any) -> Self:
        lattice, n_classes = trained.lattice, len(trained.facts.get("class_counts", ()))
        require_as_trained(
            options, {"names": list(lattice.names), "time": lattice.time, "n_classes": n_classes}
        )
        options = {"train": None, "val": None} | options
        return cls(**options, _trained=trained)

    @classmethod
    def predict_data(cls, trained: Description, options: dict[str, Any], forward: Forward, data: Any) -> Any:
        """`y` as in training, for `x` or `(x, present)`. An absent cell is NaN, or the class -1."""
        x, present = data if isinstance(data, tuple) else (data, None)
        x_shape, y_shape = trained.facts["shapes"][:2]
        if list(getattr(x, "shape", ()))[1:] != x_shape or not len(x):
            raise UsageError(f"The run predicts from an array or a tensor of shape {('N', *x_shape)}.")
        output = torch.as_tensor(super().predict_data(trained, options, forward, data))
        shape, n_classes = (len(x), *y_shape), len(trained.facts.get("class_counts", ()))
        y = logits(output, shape, n_classes).argmax(-1) if n_classes else shaped(output, shape)
        if present is not None and not trained.pooled:
            y = _masked(y, torch.as_tensor(present).bool())
        return y if isinstance(x, Tensor) else y.numpy()

    def size(self, split: Split) -> int:
        return len(self.halves.get(split, self.readers[split].dataset))

    def batch(self, split: Split, samples: Tensor) -> Batch:
        rows = self.halves[split][samples] if split in self.halves else samples
        return self._batch(self.readers[split].read(rows.tolist(), self.shapes))

    def train_batch(self, draw: Draw) -> Batch:
        seeds = (mix_seed("sample", draw.seed, draw.step, place) for place in range(draw.size)[draw.share])
        rows = draw.samples(self.size("train")).tolist()
        return self._batch(self.readers["train"].read(rows, self.shapes, seeds))

    def defaults(self) -> dict[str, Any]:
        return sample_defaults(self, fill=None)  # a Dataset augments itself

    def baselines(self) -> dict[str, Predict]:
        facts, fitted = self.description.facts, simple_models(self) if "train" in self.readers else {}
        if self.n_classes:
            return {"chance": majority_baseline(facts["class_counts"])} | fitted
        mean = torch.tensor(facts["target_scaling"][0], dtype=torch.float64)
        return {"chance": constant_baseline(mean)} | fitted

    def summary(self) -> dict[str, str]:
        described = self.description
        target = f"{self.n_classes} classes" if self.n_classes else f"{described.d_output} channel(s)"
        return super().summary() | {
            "input": f"{described.d_input} channel(s)",
            "target": f"{target} for each {'sample' if described.pooled else 'cell'}",
        }

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        has_channels = len(self.cells) < len(self.shapes[0])
        findings = super().findings(predict, batch_size) if has_channels else Findings()
        if self.n_classes:
            findings.tables["classes"] = class_scores(self, predict, batch_size, range(self.n_classes))
        return findings

    def _halve_validation(self) -> None:
        n = len(self.readers["val"].dataset)
        if n < 2:
            raise UsageError(
                "Without task.test, half of task.val is the test split, so it needs two samples."
            )
        halves = torch.randperm(n, generator=generator("halves")).tensor_split(2)
        self.halves = {"val": halves[0].sort().values, "test": halves[1].sort().values}
        self.readers["test"] = self.readers["val"]
        note(
            f"There is no test set, so {n // 2:,} of the {n:,} validation samples are set aside as the test."
        )

    def _batch(self, fields: list[Tensor]) -> Batch:
        batch = _as_batch(fields, self.cells, self.description.pooled, bool(self.n_classes))
        if self.n_classes and (largest := int(batch.y.max())) >= self.n_classes:
            raise UsageError(
                f"A sample has the class {largest}, and the run has {self.n_classes}, counted from 0. "
                "Set task.n_classes to the number of all classes."
            )
        return batch

    def _survey(self, split: Split) -> list[Tensor]:
        places = surveyed(self.size(split), self.shapes)
        rows = self.halves[split][places] if split in self.halves else places
        return self.readers[split].read(rows.tolist(), self.shapes)

    def _describe(
        self,
        surveys: list[list[Tensor]],
        kind: str,
        n_classes: int | None,
        names: list[str] | None,
        time: bool,
    ) -> Description:
        cells, y_shape = self.cells, self.shapes[1]
        if time and not cells:
            raise UsageError(
                f"task.time needs an axis before the channels, and x has shape {self.shapes[0]}."
            )
        if n_classes and kind == "regression":
            raise UsageError("task.n_classes has no meaning with task.kind=regression. Leave one out.")
        pooled = not cells or cells not in (y_shape, y_shape[:-1])
        one_each = math.prod(y_shape) == (1 if pooled else math.prod(cells))
        whole = not surveys[0][1].is_floating_point()
        classes = kind == "classification" or bool(n_classes) or (kind == "auto" and one_each and whole)
        batches = [_as_batch(fields, cells, pooled, classes) for fields in surveys]
        inputs = [_present_inputs(batch, cells) for batch in batches]
        y, present = batches[0].y, batches[0].present
        described = Description(
            Lattice((cells or [1])[time:], names, time=time),  # a flat vector is one cell's channels
            d_input=inputs[0].shape[-1],
            d_output=math.prod(y.shape[1:] if pooled else y.shape[1 + len(cells) :]),
            pooled=pooled,
            input_scaling=Scaling.fit([inputs[0].numpy()]),
            missing_inputs=any(bool(each.isnan().any()) for each in inputs),
            steps=cells[0] if time else 1,
            occupancy=1.0 if present is None else present.double().mean().item(),
            facts={"shapes": self.shapes},
        )
        if not classes:
            mean, std = Scaling.fit([y.numpy()])
            repeats = described.d_output // len(mean)
            described.facts["target_scaling"] = [mean, std]
            return replace(described, output_scaling=Scaling(mean * repeats, std * repeats))
        largest = max(int(batch.y.max()) for batch in batches)
        if largest >= (n_classes or MAX_CLASSES):
            raise UsageError(
                f"y has the class {largest:,}, past the limit of {n_classes or MAX_CLASSES:,} classes "
                "counted from 0. Raise task.n_classes, or if y is a quantity, set task.kind=regression."
            )
        n_classes = n_classes or max(largest + 1, 2)
        described.facts["class_counts"] = y[y >= 0].bincount(minlength=n_classes).tolist()
        return replace(described, d_output=described.d_output * n_classes)


def _cells(shapes: list[list[int]]) -> list[int]:
    """The axes of `x` before its channels. Only a `present` of its whole shape says that it has none."""
    x, _, *present = shapes
    if present and (not present[0] or present[0] not in (x, x[:-1])):
        raise UsageError(f"present has shape {present[0]}, and needs that of x, {x}, without its channels.")
    return present[0] if present else x[:-1]


def _as_batch(fields: list[Tensor], cells: list[int], pooled: bool, classes: bool) -> Batch:
    x, y, present = fields[0], fields[1], fields[2].bool() if len(fields) > 2 else None
    axes = 1 if pooled else 1 + len(cells)
    if classes:
        if y.is_floating_point() and (y.nan_to_num() % 1).any():
            raise UsageError("Classes are whole numbers, and y has fractions. Set task.kind=regression.")
        y = y.squeeze(-1) if y.ndim > axes else y
        y = (y.nan_to_num(-1) if y.is_floating_point() else y).long().clamp(min=-1)
    else:
        y = y.unsqueeze(-1) if y.ndim == axes else y
        y = y if y.dtype == torch.float64 else y.float()
    return Batch(x, y if pooled or present is None else _masked(y, present), present)


def _masked(y: Tensor, present: Tensor) -> Tensor:
    exists = present.view(*present.shape, *[1] * (y.ndim - present.ndim))
    return torch.where(exists, y, torch.nan if y.is_floating_point() else -1)


def _present_inputs(batch: Batch, cells: list[int]) -> Tensor:
    x = batch.x.double().reshape(batch.size, *cells, -1)
    return x if batch.present is None else x[batch.present]
