"""Samples from a file or from memory, and telling their lattice from their channels."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdtrain.errors import UsageError

from .files import ArrayFile, portable

Array = np.ndarray | Tensor
MAX_GUESSED_CHANNELS = 4
IN_MEMORY = "the given arrays"


class Samples(NamedTuple):
    """`x` is `(N, *cells, C)`. `y` is as stored. `mask` is `(N, *cells)`, or `cells` if all share it."""

    source: str
    x: np.ndarray
    y: np.ndarray | None
    mask: np.ndarray | None

    @classmethod
    def from_file(
        cls, path: str | Path, key: str, x: str, y: str | None, present: str | None, rank: int | None
    ) -> "Samples":
        """`x`, `y` and `present` are names. Without `y`, the file may be a single array."""
        file = ArrayFile(path, key)
        inputs, targets = (file.find(x, "task.x"), file.find(y, "task.y")) if y else (file.inputs(x), None)
        mask = file.find(present, "task.present") if present else file.get("present")
        return cls.of(inputs, targets, mask, rank, str(file.path))

    @classmethod
    def of(cls, x: Any, y: Any, mask: Any, rank: int | None, source: str = IN_MEMORY) -> "Samples":
        x, y, mask = (_as_numpy(each) for each in (x, y, mask))
        rank = rank or guess_rank(x, y)
        if x.dtype.kind not in "biuf":
            raise UsageError(f"x in {source} holds {x.dtype}, and must hold real numbers.")
        if not x.size or rank < 1 or x.ndim - 1 not in (rank, rank + 1):
            raise UsageError(
                f"x in {source} has shape {x.shape}, not (samples, {max(rank, 1)} axes[, channels])."
            )
        if y is not None and y.shape[:1] != x.shape[:1]:
            raise UsageError(
                f"In {source}, x has shape {x.shape} and y has {y.shape}: their samples differ in number."
            )
        x = x[..., None] if x.ndim == rank + 1 else x
        if mask is not None and (
            mask.shape not in (x.shape[:-1], x.shape[1:-1]) or mask.dtype.kind not in "biu"
        ):
            raise UsageError(
                f"present in {source} must be boolean with shape {x.shape[:-1]} or {x.shape[1:-1]}."
            )
        if mask is not None and not mask.any():
            raise UsageError(f"present in {source} is an empty mask: no cell exists.")
        return cls(source, x, y, mask)

    @property
    def present(self) -> np.ndarray | None:
        """`(N, *cells)`."""
        return None if self.mask is None else np.broadcast_to(self.mask, self.x.shape[:-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Samples, tuple(map(portable, self))

    def is_per_cell(self) -> bool:
        assert self.y is not None
        cells = self.x.shape[:-1]
        if cells in (self.y.shape, self.y.shape[:-1]):
            return True
        if self.y.ndim > 2:
            raise UsageError(
                f"In {self.source}, x lies on {cells[1:]} and y has shape {self.y.shape}. y needs values "
                "for each sample or cell, with channels last. If the axes are miscounted, set task.rank."
            )
        return False


def guess_rank(x: np.ndarray, y: np.ndarray) -> int:
    """The number of axes between the samples and the channels. A short last axis is taken for channels."""
    if y.ndim > 1 and y.shape != x.shape:
        if y.shape == x.shape[:-1] or (y.ndim > 2 and y.shape[:-1] == x.shape[:-1]):
            return x.ndim - 2
        if y.shape[:-1] == x.shape:
            return x.ndim - 1
    return x.ndim - 1 - (x.ndim > 2 and x.shape[-1] <= MAX_GUESSED_CHANNELS)


def _as_numpy(values: Any) -> Any:
    """Without a copy, where NumPy has the type."""
    if not isinstance(values, Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
