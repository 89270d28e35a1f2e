"""Samples of a torch Dataset as tensors, the same on every reading."""

import math
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from tdtrain.data.draws import generator, mix_seed
from tdtrain.errors import UsageError

SURVEYED_SAMPLES, SURVEYED_VALUES = 1024, 2**23  # of each split
FIELDS = ("x", "y", "present")
Shapes = list[list[int]]
"""Those of one sample's `x`, `y` and, if it has one, `present`."""


class Reader(NamedTuple):
    key: str
    dataset: Any

    @classmethod
    def of(cls, key: str, dataset: Any) -> "Reader":
        indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if not indexed or isinstance(dataset, IterableDataset | str | dict | Tensor | np.ndarray):
            raise UsageError(
                f"task.{key} must be a map-style Dataset or a list, not a {type(dataset).__name__}. "
                "Samples are read by index, so that a run can be resumed and shared among processes."
            )
        if not len(dataset):
            raise UsageError(f"task.{key} has no samples.")
        return cls(key, dataset)

    def shapes(self) -> Shapes:
        with _generators_restored():
            return [list(field.shape) for field in self._sample(0, seed=0)]

    def read(self, rows: list[int], shapes: Shapes, seeds: Iterable[int] | None = None) -> list[Tensor]:
        """Each field, stacked. Without `seeds`, a sample's randomness depends on its split and index."""
        seeds = seeds or (mix_seed("sample", self.key, row) for row in rows)
        with _generators_restored():
            samples = [self._sample(row, seed) for row, seed in zip(rows, seeds, strict=True)]
        for row, sample in zip(rows, samples, strict=True):
            if (found := [list(field.shape) for field in sample]) != shapes:
                raise UsageError(
                    f"Sample {row} of task.{self.key} has the shapes {found}, and the run takes {shapes}. "
                    "Pad all samples to one shape, and mark the padding false in a third item, present."
                )
        return [torch.stack(field) for field in zip(*samples, strict=True)]

    def _sample(self, row: int, seed: int) -> list[Tensor]:
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would also visit every GPU
        np.random.seed(seed % 2**32)
        random.seed(seed)
        sample = self.dataset[row]
        if not isinstance(sample, tuple | list) or len(sample) not in (2, 3):
            raise UsageError(
                f"Sample {row} of task.{self.key} is a {type(sample).__name__} "
                "that is neither (x, y) nor (x, y, present)."
            )
        return [self._tensor(row, name, value) for name, value in zip(FIELDS, sample, strict=False)]

    def _tensor(self, row: int, name: str, value: Any) -> Tensor:
        """A copy, since a Dataset may fill the same buffer again."""
        if isinstance(value, Tensor):
            return value.detach().to("cpu", copy=True)
        try:
            if isinstance(value, bool | int | float | list | tuple):
                return torch.tensor(value)
            array = np.asarray(value)
            return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(
                f"{name} in sample {row} of task.{self.key} is a {type(value).__name__} that is no array of "
                "numbers. Give a tensor, an array or a number, and a class as its index."
            ) from None


def surveyed(n: int, shapes: Shapes) -> Tensor:
    """A bounded choice of `n` samples: one from each equal stretch, so that sorted data shows all parts."""
    values = max(sum(map(math.prod, shapes)), 1)
    count = min(n, SURVEYED_SAMPLES, max(SURVEYED_VALUES // values, 2))
    edges = torch.tensor([i * n // count for i in range(count + 1)])
    offsets = torch.rand(count, generator=generator("survey"), dtype=torch.float64) * edges.diff()
    return edges[:-1] + offsets.long()


@contextmanager
def _generators_restored() -> Iterator[None]:
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
