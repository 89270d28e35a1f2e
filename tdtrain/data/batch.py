"""A batch of samples."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdtrain.data.share import WHOLE, Share


class Batch(NamedTuple):
    """Samples in the user's units. Every field has the samples on its first dimension."""

    x: Tensor
    """`(B, [T,] *shape, d_input)`. NaN at a present cell is a missing input."""
    y: Tensor
    """Numbers with a last dimension of channels, NaN where not scored; or classes, -1 where not scored."""
    present: Tensor | None = None
    """Boolean `(B, [T,] *shape)`, where samples differ in which cells exist."""
    extra: dict[str, Tensor] | None = None
    """Whatever else the task's own objective or baselines need."""
    inputs: dict[str, Tensor] | None = None
    """Further inputs, each of which goes to the model's `forward` if that takes its name."""
    share: Share | None = None
    """Set where `y` is only this process's slab of the targets, as `x` is. `present` stays whole."""

    @property
    def slabs(self) -> Share:
        """It adds up what an objective needs of whole samples, whether or not they are cut."""
        return self.share or WHOLE

    @property
    def size(self) -> int:
        return len(self.x)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """With `change` applied to every tensor."""
        return Batch(*(_mapped(change, field) for field in self))

    def take(self, samples: slice | Tensor) -> "Batch":
        return self.map(lambda tensor: tensor[samples])

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=device.type != "cpu"))

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        return Batch(*map(_joined, zip(*batches, strict=True)))


class Pair(NamedTuple):
    """A `Batch` that has no more, for a module of the user's: it unpacks as `x, y`."""

    x: Tensor
    y: Tensor

    @property
    def present(self) -> None:
        return None


class MaskedPair(NamedTuple):
    """The same, as `x, y, present`."""

    x: Tensor
    y: Tensor
    present: Tensor


def _mapped(change: Callable[[Tensor], Tensor], field: Any) -> Any:
    if isinstance(field, dict):
        return {name: change(tensor) for name, tensor in field.items()}
    return field if isinstance(field, Share | None) else change(field)


def _joined(fields: Sequence[Any]) -> Any:
    if isinstance(fields[0], dict):
        return {name: torch.cat([field[name] for field in fields]) for name in fields[0]}
    return fields[0] if isinstance(fields[0], Share | None) else torch.cat(list(fields))
