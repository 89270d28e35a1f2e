"""The user's own torch and Hugging Face data sets."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from tdtrain.data import Batch, Description, Draw, Findings, Forward, Predict, Scaling, Split
from tdtrain.data.baselines import constant_baseline, majority_baseline
from tdtrain.data.draws import generator
from tdtrain.data.pretraining import NOT_TO_LEARN
from tdtrain.data.task import Inputs
from tdtrain.errors import UsageError, note

from ..arrays.labels import MAX_CLASSES
from ..samples.catalog import Catalog
from ..samples.class_scores import add_class_scores
from ..samples.defaults import sample_defaults
from ..samples.keys import SampleKeys
from ..samples.simple_models import simple_models
from ..samples.splitting import Cut, cut_in_order, cut_shuffled
from ..samples.summary import channel_summary, chosen_units
from ..samples.task import SampleTask
from .describing import SampleForm, unscored
from .entries import GROUP, STAND_IN, Fields, has_targets
from .objectives import ShapedClassification, ShapedRegression
from .prediction import input_batches, predict_samples
from .reading import DatasetReader, class_labels, plain
from .streams import Stream, reader_for


@dataclass(frozen=True)
class DatasetKeys(SampleKeys):
    train: Any
    val: Any
    test: Any = None
    kind: Literal["auto", "regression", "classification"] = "auto"
    n_classes: Annotated[int, Field(ge=2, le=MAX_CLASSES)] | None = None
    names: list[str] | None = None
    time: bool = False
    _: KW_ONLY
    x: str = "x"
    y: str | None = "y"
    same_units: bool | None = None
    groups: str | None = None


class Datasets(SampleTask[DatasetReader], keys=DatasetKeys):
    """Learn from torch's or Hugging Face's data sets, map-style or iterable, or from lists.

    A sample is `(x, y)`, `(x, y, present)` or a dict, with channels last. A dict's other numeric entries go
    to the model's `forward`, if that takes their names. The model gets `x` as the Dataset gave it, and a PIL
    image in [0, 1]. The global generators of torch, NumPy and `random` are seeded for the reading, so that a
    Dataset may augment with them and still resume exactly.

    Args:
        train, val, test: without `test`, half of `val` is set aside for it.
        x, y: the entries of a dict, or the columns, that are the input and the target. For `pretrain`, a
            sample may be `x` alone, and `y` may be `null`.
        kind: by default one integer or boolean for each sample or cell is a class. Classes count from 0,
            and a negative one, like a NaN target, is not scored.
        n_classes: by default those of a `ClassLabel`, or one more than the largest class in a survey.
        names: a name for each axis of `x` but time and the channels.
        time: the first axis of `x` is causal time.
        same_units: whether several targets are pooled as they are, as in `Arrays`.
    """

    keys: DatasetKeys
    automatic = ("kind", "n_classes")

    def read(self) -> dict[Split, DatasetReader]:
        keys = self.keys
        if keys.n_classes and keys.kind == "regression":
            raise UsageError("task.n_classes has no meaning with task.kind=regression. Leave one out.")
        held_out = self._held_out()
        if "test" in held_out:
            self._require_defaults(["shuffle"], "task.test is given")
        readers = self._readers({"train": keys.train, **held_out})
        form, y = SampleForm(readers["train"].entries, False), readers["train"].survey["y"]
        are_whole = form.entries.has_whole_targets and not (y.double().nan_to_num() % 1).any()
        is_labels = keys.kind == "auto" and form.has_one_target and are_whole
        self.form = SampleForm(
            form.entries, keys.kind == "classification" or bool(keys.n_classes) or is_labels
        )
        return readers

    def read_to_evaluate(self) -> dict[Split, DatasetReader]:
        split, dataset = self._held_out().popitem()
        readers = self._readers({split: dataset}, self.description.facts["shapes"])
        self.form = SampleForm(readers[split].entries, self.keys.kind == "classification")
        return readers

    def catalog(self, pool: DatasetReader) -> Catalog:
        self.form.refuse_codes(pool)
        catalog = self.form.catalog(pool)
        if pool.key == "train":
            self._known_digests = catalog.digests
        return catalog

    def cut(self, catalogs: dict[Split, Catalog]) -> tuple[Split, Cut]:
        rows = {split: np.arange(len(catalog)) for split, catalog in catalogs.items()}
        if "test" in rows:
            return "val", Cut(rows, "as given")
        if (n := len(rows["val"])) < 2:
            raise UsageError(
                "Without task.test, half of task.val is the test split, so it needs two samples."
            )
        sizes: dict[Split, int] = {"val": n - n // 2, "test": n // 2}
        if self.keys.shuffle:
            halves = cut_shuffled(catalogs["val"], sizes, generator("halves"))
        else:
            halves = cut_in_order(catalogs["val"], sizes, 0, with_copies=not self.keys.allow_copies)
        tested = len(halves.rows["test"])
        note(
            f"There is no test set, so {tested:,} of the {n:,} validation samples are set aside as the test."
        )
        return "val", Cut(rows | halves.rows, f"validation is halved, {halves.method}")

    def fit(self) -> Description:
        keys, surveys = self.keys, [self.pools[split].survey for split in ("train", "val", "test")]
        labels = class_labels(keys.train, keys.y) if self.form.has_classes and keys.y else None
        n_classes = keys.n_classes or len(labels or ())
        described = self.form.describe(surveys, n_classes, keys.names, keys.time)
        described.facts.update({"lacks_targets": True} if self.lacks_targets else {})
        return replace(described, classes=labels if len(labels or ()) == described.d_output else None)

    @classmethod
    def fitted_keys(cls, trained: Description) -> dict[str, Any]:
        lattice, counts = trained.lattice, trained.facts.get("class_counts")
        kind = {"kind": "classification", "n_classes": len(counts)} if counts else {"kind": "regression"}
        return {"names": list(lattice.names), "time": lattice.time} | kind

    def load(self) -> None:
        facts = self.description.facts
        self.n_classes = len(facts.get("class_counts", ()))
        if self.n_classes:
            self._require_defaults(["same_units"], "y is read as classes (see task.kind)")
            self.objective = ShapedClassification(self.n_classes)
        else:
            self.objective = ShapedRegression(
                Scaling(*facts["target_scaling"]), same_units=self.keys.same_units
            )

    def predict(self, forward: Forward, data: Any) -> Any:
        """`y` as in training, for `x`, `(x, present)`, a dict of such arrays, or a data set of dicts."""
        return predict_samples(self.description, forward, data, self.keys.x, self.keys.rules)

    @classmethod
    def inputs_of(cls, trained: Description, options: dict[str, Any], data: Any) -> Iterator[Inputs]:
        keys = cls._for_run(trained, options).keys
        return input_batches(trained, data, keys.x, keys.rules)

    def size(self, split: Split) -> int:
        return len(self.rows[split] if self.pools[split].is_known_whole else self.pools[split])

    def batch(self, split: Split, samples: Tensor) -> Batch:
        rows = self.rows[split][samples.numpy()] if self.pools[split].is_known_whole else samples
        return self._batch(self.pools[split].read(rows.tolist()))

    def train_batch(self, draw: Draw) -> Batch:
        """Of samples that were not all compared beforehand, a copy of a test sample is not learned."""
        if (reader := self.pools["train"]).is_known_whole:
            return self._batch(reader.drawn(draw, self.rows["train"]))
        batch = self._batch(reader.drawn(draw))
        is_barred = torch.tensor([digest in self._barred for digest in self.form.digests(batch).tolist()])
        return batch._replace(y=unscored(batch.y, is_barred), extra={NOT_TO_LEARN: is_barred})

    def defaults(self) -> dict[str, Any]:
        return sample_defaults(self)

    def choices(self) -> dict[str, Any]:
        return super().choices() | chosen_units(self.objective, self.keys.same_units)

    def baselines(self) -> dict[str, Predict]:
        facts, fitted = self.description.facts, simple_models(self) if "train" in self.rows else {}
        if self.n_classes:
            return {"chance": majority_baseline(facts["class_counts"])} | fitted
        mean = torch.tensor(facts["target_scaling"][0], dtype=torch.float64)
        return {"chance": constant_baseline(mean)} | fitted

    def summary(self) -> dict[str, str]:
        summary = super().summary() | channel_summary(self.description, self.n_classes)
        if inputs := self.form.entries.inputs:
            summary["further inputs"] = ", ".join(inputs)
        if isinstance(stream := self.pools["train"], Stream):
            summary["stream"] = f"training samples are shuffled {stream.capacity:,} at a time"
        return summary

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        has_channels = len(self.form.cells) < len(self.form.entries.shapes["x"])
        findings = super().findings(predict, batch_size) if has_channels else Findings()
        if self.n_classes:
            classes = self.description.classes or range(self.n_classes)
            add_class_scores(findings, self, predict, batch_size, classes)
        return findings

    @cached_property
    def _barred(self) -> set[int]:
        """The digests of the test samples, and of the training samples that were found to be akin to some."""
        if self.keys.allow_copies:
            return set()
        return {*self._tested.digests.tolist(), *np.delete(self._known_digests, self.rows["train"]).tolist()}

    def _held_out(self) -> dict[Split, Any]:
        """A test set that is the validation set is halved, as if there were none."""
        val, test = self.keys.val, self.keys.test
        is_val = test is val and not self.keys.allow_copies
        return {"val": val} if test is None or is_val else {"val": val, "test": test}

    def _readers(
        self, datasets: dict[Split, Any], shapes: dict[str, list[int]] | None = None
    ) -> dict[Split, DatasetReader]:
        """The first of the `datasets` shows the entries, unless a run has settled their `shapes`."""
        keys, datasets = self.keys, {split: plain(dataset) for split, dataset in datasets.items()}
        kinds = {split: reader_for(split, dataset) for split, dataset in datasets.items()}
        first = next(iter(datasets))
        if shapes:
            is_labelled = not self.description.facts.get("lacks_targets")
        else:
            samples = kinds[first].first_samples(datasets[first])
            is_labelled = keys.y != "y" or not samples or has_targets(samples[0], keys.x, keys.groups)
        y = keys.y if keys.y and is_labelled else STAND_IN
        columns = {"x": keys.x, "y": y} | ({GROUP: keys.groups} if keys.groups else {})
        if y == STAND_IN:
            self.lacks_targets = (
                "The samples have no targets. Give each as (x, y), (x, y, present) or a dict."
            )
        entries = kinds[first].entries_of(first, datasets[first], columns, keys.rules)
        if shapes:
            entries = entries._replace(shapes=shapes | ({GROUP: []} if keys.groups else {}))
        return {split: kinds[split](split, dataset, entries) for split, dataset in datasets.items()}

    def _batch(self, fields: Fields) -> Batch:
        batch = self.form.batch(fields)
        if self.n_classes and (largest := int(batch.y.max())) >= self.n_classes:
            raise UsageError(
                f"A sample has the class {largest}, and the run has {self.n_classes}, counted from 0. "
                "Set task.n_classes to the number of all classes."
            )
        return batch
