"""A batch of samples."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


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

    @property
    def size(self) -> int:
        return len(self.x)

    def take(self, samples: slice | Tensor) -> "Batch":
        return Batch(
            self.x[samples],
            self.y[samples],
            None if self.present is None else self.present[samples],
            self.extra and {name: value[samples] for name, value in self.extra.items()},
        )

    def to(self, device: torch.device) -> "Batch":
        def moved(value: Tensor) -> Tensor:
            return value.to(device, non_blocking=device.type != "cpu")

        return Batch(
            moved(self.x),
            moved(self.y),
            None if self.present is None else moved(self.present),
            self.extra and {name: moved(value) for name, value in self.extra.items()},
        )

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        xs, ys, masks, extras = zip(*batches, strict=True)
        return Batch(
            torch.cat(xs),
            torch.cat(ys),
            None if masks[0] is None else torch.cat(masks),
            extras[0] and {name: torch.cat([extra[name] for extra in extras]) for name in extras[0]},
        )
