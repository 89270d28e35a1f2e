"""What training reads off a Dataset's samples, and those samples as a batch."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tdtrain.data import Batch, Description, Scaling
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice

from ..arrays.labels import MAX_CLASSES
from ..samples.catalog import Catalog, array_digests
from ..values import as_array
from .entries import GROUP, Entries, Fields
from .reading import DatasetReader


class SampleForm:
    """How a sample's entries lie on its cells."""

    def __init__(self, entries: Entries, has_classes: bool) -> None:
        x, y, present = (entries.shapes.get(name) for name in ("x", "y", "present"))
        assert x is not None and y is not None
        if present is not None and (not present or present not in (x, x[:-1])):
            raise UsageError(f"present has shape {present}, and needs that of x, {x}, without its channels.")
        self.cells = present or x[:-1]
        """The axes of `x` before its channels. Only a `present` of its whole shape says that it has none."""
        self.pooled = not self.cells or self.cells not in (y, y[:-1])
        self.has_one_target = math.prod(y) == (1 if self.pooled else math.prod(self.cells))
        self.entries, self.has_classes = entries, has_classes

    def batch(self, fields: Fields) -> Batch:
        x, y, present = fields["x"], fields["y"], fields["present"].bool() if "present" in fields else None
        axes = 1 if self.pooled else 1 + len(self.cells)
        if self.has_classes:
            if y.is_floating_point() and (y.nan_to_num() % 1).any():
                raise UsageError("Classes are whole numbers, and y has fractions. Set task.kind=regression.")
            y = y.squeeze(-1) if y.ndim > axes else y
            y = (y.nan_to_num(-1) if y.is_floating_point() else y).long().clamp(min=-1)
        else:
            y = y.unsqueeze(-1) if y.ndim == axes else y
            y = y if y.dtype == torch.float64 else y.float()
        inputs = {name: fields[name] for name in self.entries.inputs}
        return Batch(
            x, y if self.pooled or present is None else unscored(y, ~present), present, None, inputs or None
        )

    def digests(self, batch: Batch) -> np.ndarray:
        """Further inputs may or may not tell samples apart, so with those a copy has the same target too."""
        digests = array_digests(self._observed(batch))
        # Not by XOR, under which all samples whose target is their input would be copies of one another.
        return digests + 2 * array_digests(batch.y.numpy()) if batch.inputs else digests

    def refuse_codes(self, reader: DatasetReader) -> None:
        batch, rules = self.batch(reader.survey), self.entries.rules
        x, y = self._present_inputs(batch).numpy(), batch.y.numpy()
        rules.refuse_codes([x], as_array(batch.x).dtype, f"x in task.{reader.key}")
        if not self.has_classes:  # a negative class is not scored in any case
            rules.refuse_codes([y], y.dtype, f"y in task.{reader.key}")

    def catalog(self, reader: DatasetReader) -> Catalog:
        digests, targets, groups = [], [], list[int]()

        def inputs() -> Iterator[np.ndarray]:
            for fields in reader.known():
                digests.append(self.digests(batch := self.batch(fields)))
                targets.append(batch.y.reshape(batch.size, -1)[:, :1].numpy().copy())
                groups.extend(fields[GROUP].tolist() if GROUP in fields else ())
                yield self._observed(batch)

        catalog = Catalog.of(inputs(), targets=targets)
        catalog = replace(catalog, digests=np.concatenate(digests)).grouped(groups or None)
        is_labelled = self.has_classes and self.pooled and self.has_one_target
        return catalog.labelled(np.concatenate(targets)[:, 0] if is_labelled else None)

    def describe(
        self, surveys: list[Fields], n_classes: int | None, names: list[str] | None, time: bool
    ) -> Description:
        """The first of the `surveys` is fitted to, and all are checked."""
        cells, shapes = self.cells, self.entries.shapes
        if time and not cells:
            raise UsageError(f"task.time needs an axis before the channels, and x has shape {shapes['x']}.")
        batches = [self.batch(fields) for fields in surveys]
        inputs = [self._present_inputs(batch) for batch in batches]
        y, present = batches[0].y, batches[0].present
        described = Description(
            Lattice((cells or [1])[time:], names, time=time),  # a flat vector is one cell's channels
            d_input=inputs[0].shape[-1],
            d_output=math.prod(y.shape[1:] if self.pooled else y.shape[1 + len(cells) :]),
            pooled=self.pooled,
            input_scaling=Scaling.fit([inputs[0].numpy()]),
            missing_inputs=any(bool(x.isnan().any()) for x in inputs),
            steps=cells[0] if time else 1,
            occupancy=1.0 if present is None else present.double().mean().item(),
            sample_shape=shapes["x"],
            facts={"shapes": {name: shape for name, shape in shapes.items() if name != GROUP}},
        )
        if not self.has_classes:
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

    def _observed(self, batch: Batch) -> np.ndarray:
        x = batch.x.double().reshape(batch.size, *self.cells, -1)
        return (x if batch.present is None else unscored(x, ~batch.present)).numpy()

    def _present_inputs(self, batch: Batch) -> Tensor:
        x = batch.x.double().reshape(batch.size, *self.cells, -1)
        return x if batch.present is None else x[batch.present]


def unscored(y: Tensor, where: Tensor) -> Tensor:
    """`where` lies on the first dimensions of `y`."""
    where = where.view(*where.shape, *[1] * (y.ndim - where.ndim))
    return torch.where(where, torch.nan if y.is_floating_point() else -1, y)
