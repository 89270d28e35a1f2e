"""The lattice: named axes, optional time, and the cells that exist."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from tdtrain.errors import UsageError, require_choice
from tdtrain.lattice.transfer import send

TIME = "time"
OTHER_SHAPES = {
    "larger": "another number of cells of the same size",
    "finer": "the same domain in other cells",
}
"""What another size of lattice may mean to trained weights."""


class Lattice:
    """A grid of named axes. Data on it is channels-last: `(B, [T,] *shape, D)`.

    `valid` is a boolean array of `shape`, true where a cell exists. With `time`, an axis of any length
    comes before the others. `periodic` names the axes that wrap round, so that their two ends are neighbours.
    """

    def __init__(
        self,
        shape: Sequence[int],
        names: Sequence[str] | None = None,
        valid: Any = None,
        time: bool = False,
        periodic: Sequence[str] = (),
    ) -> None:
        if not _is_shape(shape) or not (len(shape) or time):
            raise UsageError(f"A lattice's shape is one or more whole numbers of at least 1, not {shape}.")
        if names is not None and (isinstance(names, str) or not all(isinstance(name, str) for name in names)):
            raise UsageError(f"Axis names are a list of strings, not {names!r}.")
        self.shape = tuple(int(size) for size in shape)
        self.names = tuple(f"axis{i}" for i in range(self.rank)) if names is None else tuple(names)
        self.time = bool(time)
        if len(self.names) != self.rank:
            raise UsageError(f"Shape {self.shape} needs {self.rank} axis names, not {self.names}.")
        if len(set(self.axis_names)) != len(self.axis_names):
            raise UsageError(f"Axis names must differ from one another, but they are {self.axis_names}.")
        if isinstance(periodic, str):
            raise UsageError(f"periodic is a list of axis names, not {periodic!r}.")
        for name in periodic:
            require_choice("periodic axis", name, self.names)
        self.periodic = tuple(name for name in self.names if name in periodic)
        self.valid = None if valid is None else _checked_mask(valid, self.shape)
        self.n_valid = self.n_cells if self.valid is None else int(self.valid.count_nonzero())

    @property
    def rank(self) -> int:
        """The number of axes, not counting time."""
        return len(self.shape)

    @property
    def axis_names(self) -> tuple[str, ...]:
        return (TIME, *self.names) if self.time else self.names

    @property
    def long_axes(self) -> tuple[str, ...]:
        """The axes along which there is something to mix: time, and those longer than 1."""
        names = tuple(name for name, size in zip(self.names, self.shape, strict=True) if size > 1)
        return (TIME, *names) if self.time else names

    @property
    def wraps(self) -> tuple[bool, ...]:
        """For each of `shape`'s axes, whether it is periodic."""
        return tuple(name in self.periodic for name in self.names)

    @property
    def n_cells(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        return self.n_valid == self.n_cells

    @property
    def mask(self) -> Tensor:
        """Boolean, of `shape`: true where a cell exists."""
        return torch.ones(self.shape, dtype=torch.bool, device="cpu") if self.valid is None else self.valid

    def resized(self, shape: Sequence[int], valid: Any = None) -> "Lattice":
        """The same axes with other lengths, and with `valid` in place of this lattice's mask."""
        return Lattice(shape, self.names, valid, self.time, self.periodic)

    def axis_index(self, axis: str | int) -> int:
        """The place in `axis_names` of an axis given by name or by index, which may be negative."""
        count = len(self.axis_names)
        if isinstance(axis, str):
            require_choice("axis", axis, self.axis_names)
            return self.axis_names.index(axis)
        if not -count <= axis < count:
            raise UsageError(f"There is no axis {axis}: the lattice has {count}, {self.axis_names}.")
        return axis % count

    def gather(self, x: Tensor) -> Tensor:
        """`(..., *shape, D)` to `(..., n_valid, D)`, in row-major order."""
        lead = x.ndim - self.rank - 1
        if lead < 0 or x.shape[lead:-1] != self.shape:
            raise UsageError(f"Expected a tensor of shape (..., *{self.shape}, D), not {tuple(x.shape)}.")
        cells = x.reshape(*x.shape[:lead], self.n_cells, x.shape[-1])
        return cells if self.is_dense else cells.index_select(-2, self._index(x.device))

    def scatter(self, cells: Tensor) -> Tensor:
        """`(..., n_valid, D)` to `(..., *shape, D)`, with 0 at absent cells."""
        if cells.ndim < 2 or cells.shape[-2] != self.n_valid:
            raise UsageError(
                f"Expected a tensor of shape (..., {self.n_valid}, D), not {tuple(cells.shape)}."
            )
        *lead, _, width = cells.shape
        if not self.is_dense:
            cells = cells.new_zeros(*lead, self.n_cells, width).index_copy(
                -2, self._index(cells.device), cells
            )
        return cells.reshape(*lead, *self.shape, width)

    def _index(self, device: torch.device) -> Tensor:
        return send(self.mask.flatten().nonzero()[:, 0], device)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Lattice)
            and (self.shape, self.axis_names, self.periodic)
            == (other.shape, other.axis_names, other.periodic)
            and torch.equal(self.mask, other.mask)
        )

    def __hash__(self) -> int:
        return hash((self.shape, self.axis_names, self.n_valid))

    def __str__(self) -> str:
        axes = [
            f"{name}={size} (periodic)" if wraps else f"{name}={size}"
            for name, size, wraps in zip(self.names, self.shape, self.wraps, strict=True)
        ]
        text = " × ".join([TIME, *axes] if self.time else axes)
        return text if self.is_dense else f"{text}, {self.n_valid} of {self.n_cells} cells present"

    def __repr__(self) -> str:
        return f"Lattice({self})"


def checked_trained_shape(lattice: Lattice, trained_shape: Sequence[int] | None) -> tuple[int, ...]:
    """The shape that a model's weights belong to: the lattice's own, unless another is given."""
    if trained_shape is None:
        return lattice.shape
    if not _is_shape(trained_shape) or len(trained_shape) != lattice.rank:
        raise UsageError(f"trained_shape={trained_shape} needs one size for each axis of {lattice!r}.")
    return tuple(int(size) for size in trained_shape)


def _is_shape(shape: object) -> bool:
    return isinstance(shape, Iterable) and all(
        isinstance(size, Integral) and int(size) >= 1 for size in shape
    )


def _checked_mask(valid: Any, shape: tuple[int, ...]) -> Tensor:
    valid = valid.copy() if hasattr(valid, "strides") else valid  # torch refuses a reversed NumPy view
    mask = torch.as_tensor(valid, device="cpu")
    if mask.shape != shape:
        raise UsageError(f"The valid mask has shape {tuple(mask.shape)}, but the lattice has {shape}.")
    if mask.dtype != torch.bool:
        raise UsageError(f"The valid mask must be boolean, not {mask.dtype}.")
    if not mask.any():
        raise UsageError("The valid mask is empty: a lattice needs at least one present cell.")
    return mask.clone(memory_format=torch.contiguous_format)
