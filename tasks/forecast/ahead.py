"""Making several steps' batches in one go. On a small one, NumPy spends most of its time starting calls."""

from collections.abc import Callable

import numpy as np

from tdtrain.data.batch import Batch
from tdtrain.data.draws import Draw
from tdtrain.lattice.geometry import Lattice

from .windows import Picks

MOST_STEPS, MOST_VALUES = 8, 2**18


class BatchesAhead:
    """Steps go together by their numbers alone, so a batch is the same whichever was asked for before it."""

    def __init__(self, lattice: Lattice, values_per_window: int) -> None:
        self.lattice, self.values_per_window = lattice, values_per_window
        self._first: Draw | None = None
        self._ready: dict[str, Batch] = {}  # by their draws, of which an accumulating step has several

    def batch(self, draw: Draw, pick: Callable[[Draw], Picks], make: Callable[[Picks], Batch]) -> Batch:
        span = min(MOST_VALUES // (draw.size * self.values_per_window), MOST_STEPS)
        if span < 2:
            return make(pick(draw))
        first = Draw(draw.seed, draw.step - draw.step % span, draw.size)
        if first != self._first:
            self._first, self._ready = first, {}
        if repr(draw) not in self._ready:
            draws = [draw._replace(step=first.step + i) for i in range(span)]
            fields = zip(*map(pick, draws), strict=True)
            joined = make(
                Picks._make(None if parts[0] is None else np.concatenate(parts) for parts in fields)
            )
            size = joined.size // span
            for i, made in enumerate(draws):
                self._ready[repr(made)] = joined.take(slice(i * size, (i + 1) * size))
        batch = self._ready.pop(repr(draw))
        needs_mask = batch.present is not None and (batch.present != self.lattice.mask).any()
        return batch if needs_mask else batch._replace(present=None)
