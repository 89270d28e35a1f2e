"""A trained run on other samples."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tdtrain.data import Description, Forward
from tdtrain.data.task import PREDICTED_AT_ONCE, Inputs
from tdtrain.errors import UsageError

from ..values import ValueRules
from .describing import unscored
from .entries import OWN, Entries, Fields, stacked
from .objectives import logits, shaped
from .reading import plain
from .streams import Stream, reader_for


def predict_samples(trained: Description, forward: Forward, data: Any, column: str, rules: ValueRules) -> Any:
    """An absent cell is NaN, or the class -1. Tensors give a tensor, and all else an array."""
    shapes, n_classes, pieces = trained.facts["shapes"], len(trained.facts.get("class_counts", ())), []
    data = _by_column(data, column)
    for x, present, further in input_batches(trained, data, column, rules):
        output, shape = forward(x, present, **further or {}), (len(x), *shapes["y"])
        y = logits(output, shape, n_classes).argmax(-1) if n_classes else shaped(output, shape)
        pieces.append(y if present is None or trained.pooled else unscored(y, ~present))
    if not pieces:
        raise UsageError("There are no samples to predict from.")
    is_tensor = isinstance(data, Mapping) and isinstance(data[column], Tensor)
    return torch.cat(pieces) if is_tensor else torch.cat(pieces).numpy()


def input_batches(trained: Description, data: Any, column: str, rules: ValueRules) -> Iterator[Inputs]:
    shapes = trained.facts["shapes"]
    for fields in _batches(_samples(_by_column(data, column), column, shapes["x"]), shapes, column, rules):
        x, present = fields.pop("x"), fields.pop("present").bool() if "present" in fields else None
        _check_inputs(x, present, trained, rules)
        yield Inputs(x, present, fields)


def _by_column(data: Any, column: str) -> Any:
    data = dict(zip((column, "present"), data, strict=False)) if isinstance(data, tuple) else data
    return {column: data} if isinstance(data, Tensor | np.ndarray) else data


def _check_inputs(x: Tensor, present: Tensor | None, trained: Description, rules: ValueRules) -> None:
    observed = (x if present is None else x[present]).reshape(-1, trained.d_input).numpy()
    rules.refuse_codes([observed], observed.dtype, "x in the input")
    if not trained.missing_inputs and np.isnan(observed).any():
        raise UsageError(
            "x has missing values, and the run never saw one. Fill them, or train on data with gaps."
        )


def _samples(data: Any, column: str, shape: list[int]) -> Iterator[Any]:
    if isinstance(data, Mapping):
        columns = {name: values for name, values in data.items() if values is not None}
        if (
            list(getattr(columns.get(column), "shape", ()))[1:] != shape
            or len({*map(len, columns.values())}) > 1
        ):
            raise UsageError(
                f"The run predicts from {column} of shape {('N', *shape)}, and N of each other entry."
            )
        return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
    is_stream = reader_for("input", data := plain(data)) is Stream
    samples = iter(data) if is_stream else (data[row] for row in range(len(data)))
    return (
        {column: sample} if isinstance(sample, Tensor | np.ndarray | Image.Image) else sample
        for sample in samples
    )


def _batches(
    samples: Iterator[Any], shapes: dict[str, list[int]], column: str, rules: ValueRules
) -> Iterator[Fields]:
    """With those of the run's entries that the samples have."""
    while chunk := list(itertools.islice(samples, PREDICTED_AT_ONCE)):
        found = Entries.of(chunk, {"x": column}, rules, "The input")
        kept = {
            name: shapes.get(name, shape) for name, shape in found.shapes.items() if name in (*shapes, *OWN)
        }
        yield stacked([found._replace(shapes=kept).tensors(sample, "The input") for sample in chunk])
