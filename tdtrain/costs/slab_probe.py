"""Training steps of the fullest of the processes that share a lattice, without the others."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdtrain.costs.probe import Measurement, Probe
from tdtrain.data.description import Description
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.parallel import Slab, group_of, split_model
from tdtrain.parallel.collectives import DryGroup
from tdtrain.parallel.cuts import balanced_cut, imbalance

FEWEST_CELLS = 200  # with fewer, the weights' own gradients would hide the trend
MOST_PARTS_WHEN_CUT_DOWN = 4  # more would need a larger lattice, and tell nothing new


def with_parts(probe: Probe, parts: int) -> Probe:
    """The same model, split over so many processes."""
    same = {field.name: getattr(probe, field.name) for field in fields(Probe)}
    return SlabProbe(**same, parts=parts) if parts > 1 else Probe(**same)


@dataclass(frozen=True)
class SlabProbe(Probe):
    parts: int = 2

    @property
    def cells(self) -> int:
        """The fullest process's share."""
        return max(round(super().cells * self._fullest[1] / self.parts), 1)

    def ladder(self) -> list[Probe]:
        parts = min(self.parts, MOST_PARTS_WHEN_CUT_DOWN)
        whole = with_parts(self, 1).ladder()[:-1]
        rungs = [with_parts(rung, parts) for rung in whole if max(rung.description.lattice.shape) >= parts]
        return [*(rung for rung in rungs if FEWEST_CELLS <= rung.cells <= self.cells / 2), self]

    def read(self, batch_size: int, timed: bool = False) -> Measurement:
        reading = super().read(batch_size, timed)
        return reading._replace(sent=self._step_traffic.pop() / (1 - 1 / self.parts))

    def _step(self, model: ScaledModel, *batch: Any, **options: Any) -> float:
        group = group_of(model)
        assert isinstance(group, DryGroup)
        group.sent_bytes = 0
        seconds = super()._step(model, *batch, **options)
        self._step_traffic[:] = [group.sent_bytes]
        return seconds

    def _build(self, description: Description) -> ScaledModel:
        model = super()._build(description)
        split_model(model.model, DryGroup(self._fullest[0], self.parts))  # type: ignore[arg-type]
        return model

    def _batch(self, size: int) -> tuple[Tensor, Tensor | None]:
        description, lattice = self.description, self.description.lattice
        shape = Slab(lattice.shape, self._fullest[0], self.parts).own_shape
        present = super()._batch(size)[1] if description.occupancy < 1 else None
        steps = [description.steps] * lattice.time
        return torch.randn(size, *steps, *shape, description.d_input, device=self.device), present

    @cached_property
    def _step_traffic(self) -> list[float]:
        return []

    @cached_property
    def _fullest(self) -> tuple[int, float]:
        """Its rank, and its cells over the mean. Sweeps take turns, so the second best axis counts."""
        lattice, found = self.description.lattice, []
        for axis, (length, patch) in enumerate(zip(lattice.shape, self._patch, strict=True)):
            others = tuple(other for other in range(lattice.rank) if other != axis)
            cells = np.ones(length) if lattice.is_dense else lattice.mask.numpy().sum(others)
            owners = balanced_cut(axis, cells, np.arange(length) // patch, self.parts).owners
            found.append((int(np.bincount(owners, cells).argmax()), imbalance(owners, cells, self.parts)))
        in_turn = lattice.rank > 1 and self.architecture.composition in ("axial", "kernel")
        return sorted(found, key=lambda entry: entry[1])[in_turn]
