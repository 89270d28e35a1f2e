"""Stored arrays as a model's inputs and targets, a few samples at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice

from .samples import Samples

CHUNK_VALUES = 2**22
MAX_CLASSES = 100_000


def chunks(
    source: Samples, rows: np.ndarray | None = None, values: int = CHUNK_VALUES
) -> Iterator[np.ndarray]:
    """`rows`, or all samples, in pieces that are small enough to hold."""
    rows = np.arange(len(source.x)) if rows is None else rows
    size = max(values // source.x[0].size, 1)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def inputs_at(source: Samples, rows: np.ndarray, lattice: Lattice) -> tuple[Tensor, Tensor | None]:
    x = torch.from_numpy(_floats(source.x[rows]))
    if source.present is None or (
        not lattice.is_dense and (source.present[rows] == lattice.mask.numpy()).all()
    ):
        return x, None
    return x, torch.from_numpy(source.present[rows].astype(bool))


def scan_inputs(source: Samples) -> tuple[bool, float]:
    """Whether any present input is missing, and the share of cells that are present. Refuses infinity."""
    missing, present = False, 0.0
    for rows in chunks(source):
        x = source.x[rows]
        if source.present is not None:
            x = np.where(source.present[rows][..., None], x, 0)
        _require_finite("x", x, source, rows)
        missing |= bool(np.isnan(x).any())
        present += len(rows) * (1 if source.present is None else source.present[rows].astype(bool).mean())
    return missing, float(present / len(source.x))


def masked(values: np.ndarray, source: Samples, rows: np.ndarray) -> np.ndarray:
    return values if source.present is None else np.where(source.present[rows][..., None], values, np.nan)


def find_classes(sources: list[Samples]) -> list[Any]:
    found: set[Any] = set()
    for source in sources:
        for rows in chunks(source):
            y = _stored_labels(source, rows)
            found.update(np.unique(y[_labelled(source, rows, y)]).tolist())
            if len(found) > MAX_CLASSES:
                raise UsageError(
                    f"y has more than the limit of {MAX_CLASSES:,} classes. Set task.kind=regression."
                )
    if len(found) < 2:
        raise UsageError(f"y has {len(found)} class, and classification needs at least two.")
    return sorted(found)


def _stored_labels(source: Samples, rows: np.ndarray) -> np.ndarray:
    assert source.y is not None
    y = source.y[rows].reshape(len(rows), *(source.x.shape[1:-1] if source.is_per_cell() else ()))
    return y.astype(str) if y.dtype.kind == "S" else y


def _labelled(source: Samples, rows: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (y == y) & (True if y.ndim == 1 or source.present is None else source.present[rows].astype(bool))


def targets_at(source: Samples, rows: np.ndarray, classes: list[Any] | None, pooled: bool) -> np.ndarray:
    """Class indices with -1 where not scored, or channels-last numbers with NaN there."""
    assert source.y is not None
    if classes:
        y, known = _stored_labels(source, rows), np.array(classes)
        index, scored = known.searchsorted(y).clip(max=len(known) - 1), _labelled(source, rows, y)
        if (unknown := scored & (known[index] != y)).any():
            raise UsageError(
                f"y in {source.source} has the class {y[unknown][0].item()!r}, which the run never saw."
            )
        return np.where(scored, index, -1)
    y = source.y[rows].reshape(len(rows), *(() if pooled else source.x.shape[1:-1]), -1)
    y = _floats(y) if pooled else masked(_floats(y), source, rows)
    _require_finite("y", y, source, rows)
    return y


def _floats(values: np.ndarray) -> np.ndarray:
    """float32, unless the values need more."""
    return values.astype(np.float64 if np.result_type(values.dtype, np.float32).itemsize > 4 else np.float32)


def _require_finite(name: str, values: np.ndarray, source: Samples, rows: np.ndarray) -> None:
    if (infinite := np.isinf(values).reshape(len(rows), -1).any(1)).any():
        raise UsageError(
            f"{name} in {source.source} is infinite in sample {rows[infinite][0]}. Use NaN for missing."
        )
