"""Samples from a file or from memory, and telling their lattice from their channels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tdtrain.data.share import Share
from tdtrain.errors import UsageError, note

from ..values import ValueRules, as_array
from .files import ArrayFile, portable

Array = np.ndarray | Tensor
MAX_GUESSED_CHANNELS = 4
MAX_SAMPLE_VALUES = 2**27
IN_MEMORY = "the given arrays"


class Samples(NamedTuple):
    """`x` is `(N, *cells, C)`. `y` may lack its channel. `mask` is `(N, *cells)`, or `cells` for all."""

    source: str
    x: np.ndarray
    y: np.ndarray | None
    mask: np.ndarray | None
    rules: ValueRules
    groups: np.ndarray | None = None

    @property
    def present(self) -> np.ndarray | None:
        """`(N, *cells)`."""
        return None if self.mask is None else np.broadcast_to(self.mask, self.x.shape[:-1])

    @property
    def upsampling(self) -> list[int] | None:
        """Along each axis, how many times as fine `y` is, if it is."""
        assert self.y is not None
        coarse = np.array(self.x.shape[1:-1])
        if self.y.ndim < 3 or self.y.ndim not in (self.x.ndim - 1, self.x.ndim):
            return None
        factors, rest = np.divmod(self.y.shape[1 : self.x.ndim - 1], coarse)
        return factors.tolist() if factors.max() > 1 and not rest.any() else None

    @property
    def target_cells(self) -> tuple[int, ...]:
        return tuple(np.multiply(self.x.shape[1:-1], self.upsampling or 1).tolist())

    def is_per_cell(self) -> bool:
        assert self.y is not None
        cells = self.x.shape[:-1]
        if cells in (self.y.shape, self.y.shape[:-1]) or self.upsampling:
            return True
        if self.y.ndim > 2:
            raise UsageError(
                f"In {self.source}, x lies on {cells[1:]} and y has shape {self.y.shape}. y needs values "
                "for each sample, for each cell, or on a grid that is finer by whole factors, with channels "
                "last. If they come first, set "
                "task.channels_first=true. If the axes are miscounted, set task.rank."
            )
        return False

    def within(self, share: Share, time: bool) -> "Samples":
        """Views of that share of each sample. They read nothing."""
        if not share.slab:
            return self
        y = share.cut(self.y, 1 + time) if self.is_per_cell() else self.y
        mask = None if self.mask is None else share.cut(self.present, 1 + time)
        return self._replace(x=share.cut(self.x, 1 + time), y=y, mask=mask)

    def __reduce__(self) -> tuple[Any, ...]:
        return Samples, tuple(map(portable, self))


class ArrayReader(NamedTuple):
    """The keys that say how arrays are read. The first four are their names in a file."""

    x: str = "x"
    y: str = "y"
    present: str | None = None
    groups: str | None = None
    rank: int | None = None
    channels_first: bool | None = None
    missing: Sequence[float | str] | None = None
    not_missing: Sequence[float | str] = ()
    mask_and_scale: bool = True

    @property
    def own_marks(self) -> ValueRules:
        """For masks and tags alone. Named codes are looked for as each batch is read."""
        return ValueRules(None, self.not_missing, self.mask_and_scale)

    def file(self, path: str | Path, key: str, *, targets: bool | None = True) -> Samples:
        """Without `targets`, the file may be a single array. None reads them if it has any further array."""
        file = ArrayFile(path, key, self.own_marks)
        x = file.find(self.x, "task.x") if targets else file.inputs(self.x)
        mask = file.find(self.present, "task.present") if self.present else file.get("present")
        groups = file.get(self.groups) if self.groups else None
        y = file.find(self.y, "task.y") if targets or (targets is None and file.unread()) else None
        if unused := [name for name in file.unread() if name.lower() != self.y.lower()]:
            note(
                f"{len(unused):,} array(s) of {file.path} are not used: {', '.join(unused[:5])}. "
                "task.x, task.y and task.present name those that are."
            )
        return self.arrays(x, y, mask, str(file.path))._replace(groups=groups)

    def arrays(self, x: Any, y: Any, mask: Any, source: str = IN_MEMORY) -> Samples:
        x, y = self.own_marks.numbers(x, f"x in {source}"), None if y is None else self._targets(y, source)
        mask = None if mask is None else np.ma.filled(as_array(mask), False)
        if self.channels_first:
            rank = self.rank or max(x.ndim, np.ndim(y)) - 2
            x, y = (np.moveaxis(part, 1, -1) if np.ndim(part) == rank + 2 > 2 else part for part in (x, y))
        else:
            rank = self.rank or _guess_rank(x, y)
        if not x.size or rank < 1 or x.ndim - 1 not in (rank, rank + 1):
            raise UsageError(
                f"x in {source} has shape {x.shape}, not (samples, {max(rank, 1)} axes[, channels])."
            )
        if y is not None and (y.shape[:1] != x.shape[:1] or not y.size):
            raise UsageError(
                f"In {source}, x has shape {x.shape} and y has {y.shape}: their samples differ in number."
            )
        if max(x.size, np.size(y)) > MAX_SAMPLE_VALUES * len(x):
            raise UsageError(
                f"A sample of {source} has more than the limit of {MAX_SAMPLE_VALUES:,} values. Cut it up."
            )
        x = x[..., None] if x.ndim == rank + 1 else x
        shapes = x.shape[:-1], x.shape[1:-1]
        if mask is not None and (mask.shape not in shapes or mask.dtype.kind not in "biu"):
            raise UsageError(f"present in {source} must be boolean with shape {shapes[0]} or {shapes[1]}.")
        if mask is not None and not mask.any():
            raise UsageError(f"present in {source} is an empty mask: no cell exists.")
        samples = Samples(source, x, y, mask, self.own_marks._replace(missing=self.missing))
        if mask is not None and y is not None and samples.upsampling:
            raise UsageError(f"In {source}, y is on a finer grid than x, so use NaN in place of present.")
        return samples

    def _targets(self, values: Any, source: str) -> np.ndarray:
        """Labels keep their type, which says that they are labels, and so keep their mask too."""
        y = as_array(values)
        if y.dtype.kind not in "biuUS":
            return self.own_marks.numbers(y, f"y in {source}")
        return y if self.mask_and_scale else np.ma.getdata(y)


def note_if_channels_seem_first(samples: Samples) -> None:
    """A short first axis, or one before larger equal axes, as (3, 32, 48) and (13, 64, 64) have."""
    *cells, channels = samples.x.shape[1:]
    first, *others = cells if channels == 1 else (*cells, channels)
    if (
        others
        and first < min(others)
        and (first <= MAX_GUESSED_CHANNELS < min(others) or others[1:] == others[:1])
    ):
        note(
            f"x is read as a lattice of {' × '.join(map(str, cells))} with {channels} channel(s). If its "
            f"axis of {first} holds the channels, set task.channels_first=true; false says that it does not."
        )


def _guess_rank(x: np.ndarray, y: np.ndarray | None) -> int:
    """The number of axes between the samples and the channels. A short last axis is taken for channels."""
    if y is not None and y.ndim > 1 and y.shape != x.shape:
        if y.shape == x.shape[:-1] or (y.ndim > 2 and y.shape[:-1] == x.shape[:-1]):
            return x.ndim - 2
        if y.shape[:-1] == x.shape:
            return x.ndim - 1
        if x.ndim == y.ndim > 2 and y.shape[-1] > max(x.shape[-1], MAX_GUESSED_CHANNELS) and x.shape[-1] > 1:
            return x.ndim - 1  # the last axis is finer too
    return x.ndim - 1 - (x.ndim > 2 and x.shape[-1] <= MAX_GUESSED_CHANNELS)
