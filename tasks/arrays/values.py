"""Stored arrays as a model's inputs and numeric targets, a few samples at a time."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tdtrain.data.share import WHOLE, Share
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice

from ..values import as_floats, require_real
from .samples import Samples

CHUNK_VALUES = 2**22


def chunks(
    source: Samples, rows: np.ndarray | None = None, values: int = CHUNK_VALUES
) -> Iterator[np.ndarray]:
    """`rows`, or all samples, in pieces that are small enough to hold."""
    rows = np.arange(len(source.x)) if rows is None else rows
    size = max(values // source.x[0].size, 1)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def inputs_at(
    source: Samples, rows: np.ndarray, lattice: Lattice, share: Share = WHOLE
) -> tuple[Tensor, Tensor | None]:
    """`x` and `present`, as a model takes them."""
    x = torch.from_numpy(_floats(share.cut(source.x, 1 + lattice.time)[rows], source))
    if source.present is None:
        return x, None
    present = source.present[rows].astype(bool)
    is_the_lattice = not lattice.is_dense and (present == lattice.mask.numpy()).all()
    return x, None if is_the_lattice else torch.from_numpy(present)


def observed_inputs(source: Samples, rows: np.ndarray) -> np.ndarray:
    """`x` with NaN where it is missing or absent."""
    return _masked(_floats(source.x[rows], source), source, rows)


def numbers_at(source: Samples, rows: np.ndarray) -> np.ndarray:
    """`y` with channels last, and NaN where it is not scored."""
    assert source.y is not None
    if not source.is_per_cell():
        return _floats(source.y[rows].reshape(len(rows), -1), source)
    y = source.y[rows].reshape(len(rows), *source.target_cells, -1)
    return _masked(_floats(y, source), source, rows)


def check_inputs(source: Samples) -> bool:
    """Refuse infinity and unnamed codes. Returns whether any present input is missing."""
    any_missing = False
    for rows in chunks(source):
        x = _finite("x", observed_inputs(source, rows), source, rows)
        exists = True if source.present is None else source.present[rows].astype(bool)[..., None]
        any_missing |= bool((np.isnan(x) & exists).any())
    inputs = (observed_inputs(source, rows) for rows in chunks(source))
    source.rules.refuse_codes(inputs, source.x.dtype, f"x in {source.source}")
    return any_missing


def check_numbers(source: Samples) -> None:
    """Refuse targets that are no finite numbers, or are unnamed codes."""
    assert source.y is not None
    require_real(source.y.dtype, what := f"y in {source.source}")
    for rows in chunks(source):
        _finite("y", numbers_at(source, rows), source, rows)
    source.rules.refuse_codes((numbers_at(source, rows) for rows in chunks(source)), source.y.dtype, what)


def _floats(values: np.ndarray, source: Samples) -> np.ndarray:
    return as_floats(source.rules.numbers(values, source.source))


def _masked(values: np.ndarray, source: Samples, rows: np.ndarray) -> np.ndarray:
    return values if source.present is None else np.where(source.present[rows][..., None], values, np.nan)


def _finite(name: str, values: np.ndarray, source: Samples, rows: np.ndarray) -> np.ndarray:
    if (infinite := np.isinf(values).reshape(len(rows), -1).any(1)).any():
        raise UsageError(
            f"{name} in {source.source} is infinite in sample {rows[infinite][0]}. Use NaN for missing."
        )
    return values
