"""Batches that users' own loaders make: reading them, and telling from them what model would fit."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from lightning import LightningDataModule
from torch import Tensor, distributed

from tdtrain.data.batch import Batch
from tdtrain.data.description import Description
from tdtrain.data.draws import seed_all
from tdtrain.distributed import DistInfo
from tdtrain.errors import UsageError, note
from tdtrain.lattice.geometry import Lattice

PILOT_SAMPLES = 4096  # that are read to count the classes, if the DataModule has no `num_classes`


def as_batch(batch: Any, needs_y: bool = True) -> Batch:
    """From `(x, y)`, `(x, y, present)` or a dict with those names. Targets at absent cells are not scored."""
    if isinstance(batch, Batch):
        return batch
    inputs = None
    if isinstance(batch, Mapping) and {"x", "y" if needs_y else "x"} <= batch.keys():
        fields = [batch.get(name) for name in Batch._fields[:3]]
        inputs = {
            name: value
            for name, value in batch.items()
            if name not in Batch._fields[:3] and torch.is_tensor(value)
        }
    else:
        fields = (
            [batch] if isinstance(batch, Tensor) else list(batch) if isinstance(batch, tuple | list) else []
        )
    if not 1 + needs_y <= len(fields) <= 3 or not all(
        field is None or torch.is_tensor(field) for field in fields
    ):
        raise UsageError(
            f"A batch is (x, y), (x, y, present) or a dict by those names, not this {type(batch).__name__}."
        )
    x, y, present = cast(tuple[Tensor, Tensor, Tensor | None], (*fields, None, None)[:3])
    if present is not None and y is not None and y.shape[: present.ndim] == present.shape:
        exists = present.bool().view(*present.shape, *[1] * (y.ndim - present.ndim))
        y = torch.where(exists, y, torch.nan if y.is_floating_point() else -1)
    return Batch(x, y, None if present is None else present.bool(), inputs=inputs)


def describe(datamodule: LightningDataModule | None, seed: int) -> Description:
    """From its first training batch, whose `x` has its channels last."""
    if datamodule is None:
        raise UsageError("The model is built to fit the data, so give the loaders as a datamodule=.")
    if not DistInfo.detect().local_rank:
        datamodule.prepare_data()
    if distributed.is_initialized():
        distributed.barrier()
    seed_all("data", seed)
    datamodule.setup("fit")
    batches = map(as_batch, datamodule.train_dataloader())
    if (batch := next(batches, None)) is None or batch.x.ndim < 3:
        raise UsageError("The datamodule's x must be (samples, *lattice, channels), to build a model for it.")
    x, y, shape = batch.x, batch.y, tuple(batch.x.shape[1:-1])
    if len(shape) == 2 and shape[0] in (1, 3) and shape[1] == x.shape[-1] > 4:
        raise UsageError(f"The datamodule's x is {tuple(x.shape)}, so channels first. Put them last.")
    is_number, per_cell = y.is_floating_point(), y.shape[1 : 1 + len(shape)] == shape
    if y.ndim != 1 + is_number + (len(shape) if per_cell else 0):
        raise UsageError(
            f"The datamodule's y is {tuple(y.shape)}, and its x {tuple(x.shape)}. Give numbers a last axis "
            "of channels and classes none, for each cell or for each sample."
        )
    d_output = (
        y.shape[-1]
        if is_number
        else getattr(datamodule, "num_classes", None) or _count_classes(batch, batches)
    )
    occupancy = 1.0 if batch.present is None else min(float(batch.present.float().mean()), 0.99)
    return Description(Lattice(shape), x.shape[-1], int(d_output), pooled=not per_cell, occupancy=occupancy)


def _count_classes(first: Batch, others: Iterator[Batch]) -> int:
    highest, seen = int(first.y.max()), first.size
    for batch in others:
        highest, seen = max(highest, int(batch.y.max())), seen + batch.size
        if seen >= PILOT_SAMPLES:
            note(f"{seen:,} samples show {highest + 1} classes. If there are more, set its num_classes.")
            break
    return highest + 1
