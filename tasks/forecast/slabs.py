"""Batches of the series in one slab of the lattice. Only their windows are read."""

from collections.abc import Iterable

import numpy as np
import torch

from tdtrain.data.batch import Batch
from tdtrain.lattice.slab import Slab

from ..panels.observations import chunks
from ..panels.panel import Panel
from .batches import JointBatcher, Source
from .windows import Picks, Scales, Windows

CELL = "cell"
"""In the `extra` of a slab's batch, `(B, series)`: each series' place in the flattened slab."""
NEVER = np.iinfo(np.int32).max


class SlabBatcher(JointBatcher):
    """The slab must be cut across an axis of labels, so that a key's targets stay together."""

    def __init__(self, whole: JointBatcher, slab: Slab) -> None:
        vars(self).update(vars(whole))
        shape, n_targets = [*self.index.lattice_sizes.values()], len(self.index.targets)
        places = np.stack(np.unravel_index(self.fitted.cells, shape))
        is_own = (slab.start <= places[slab.axis]) & (places[slab.axis] < slab.stop)
        places[slab.axis] -= slab.start
        self.whole, self.slab, self.is_empty = whole, slab, not is_own.any()
        if self.is_empty:  # a stand-in, in cells that are absent, keeps this process in step
            self.keys, self.cells = np.zeros(1, int), np.arange(n_targets)
        else:
            self.keys = np.flatnonzero(is_own[::n_targets])
            self.cells = np.ravel_multi_index(tuple(places[:, is_own]), slab.own_shape[: len(shape)])
        self.observations = self.panel.observations.of_keys(self.keys)
        self.own_scales = Scales(*(scale[self.keys] for scale in self.scales))
        self.gaps = long_gaps(self.panel, self.fitted.spec.context)

    def batch(self, picks: Picks, stop: int, baselines: Iterable[str] = ()) -> Batch:
        batch = super().batch(picks, 0 if self.is_empty else stop, baselines)
        return batch._replace(
            extra=(batch.extra or {}) | {CELL: torch.tensor(self.cells).repeat(batch.size, 1)}
        )

    def _read(self, picks: Picks) -> tuple[Source, Windows]:
        return self.observations, Windows.cut(
            self.observations, picks.origins, self.fitted.spec, self.own_scales
        )

    def _of(self, array: np.ndarray, picks: Picks) -> np.ndarray:
        return array[None, self.keys]

    def _identity(self, picks: Picks, scale: np.ndarray) -> list[np.ndarray]:
        return [self._attributes[None, None, self.keys, None]]

    def _present(self, windows: Windows, picks: Picks) -> torch.Tensor | None:
        """Of the whole lattice."""
        (series, before, after), origins = self.gaps, picks.origins[:, None]
        active = np.ones((len(origins), self.index.exists.size), bool)
        window, gap = np.nonzero((before < origins - self.fitted.spec.context) & (origins <= after))
        active[window, series[gap]] = False
        return self.whole.mask_of(active)

    def _on_lattice(self, series: np.ndarray) -> torch.Tensor:
        shape = self.slab.own_shape[: len(self.index.lattice_sizes)]
        cells = np.zeros((*series.shape[:2], np.prod(shape), *series.shape[3:]), series.dtype)
        cells[:, :, self.cells] = series
        lead = series.shape[: 1 + self.fitted.lattice.time]
        return torch.from_numpy(cells.reshape(*lead, *shape, *series.shape[3:]))


def long_gaps(panel: Panel, context: int) -> np.ndarray:
    """`(3, gaps)`, for those that may hold a whole window: the series, and its steps before and after."""
    last, found = np.full(panel.index.exists.size, -NEVER), []
    for span in chunks(panel.values, 0, panel.calendar.length):
        steps = np.arange(span.start, span.stop)[:, None]
        seen = ~np.isnan(panel.values[span][..., : len(panel.index.targets)]).reshape(len(steps), -1)
        latest = np.maximum.accumulate(np.concatenate([last[None], np.where(seen, steps, -NEVER)]))
        row, series = np.nonzero(seen & (steps > 0) & (steps - latest[:-1] > context))
        found.append([series, latest[row, series], steps[row, 0]])
        last = latest[-1]
    ended = np.flatnonzero(panel.calendar.length - last > context)
    return np.concatenate([*found, [ended, last[ended], np.full_like(ended, NEVER)]], 1)
