"""A map-style Dataset's samples, the same on every reading."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tdtrain.data import Draw
from tdtrain.data.draws import generator, mix_seed
from tdtrain.errors import UsageError

from ..values import ValueRules
from .entries import Entries, Fields, stacked

FIRST_SAMPLES = 32  # that show which entries there are
SURVEYED_SAMPLES, SURVEYED_VALUES = 1024, 2**23  # of each split, for its scaling and classes
COMPARED_SAMPLES, COMPARED_VALUES = 2**16, 2**26  # the most of a training set that is all read beforehand
MOST_HELD_OUT = 2**22


class DatasetReader:
    """`key` is the task's key that holds the Dataset."""

    def __init__(self, key: str, dataset: Any, entries: Entries) -> None:
        self.key, self.dataset, self.entries = key, dataset, entries
        if not len(self):
            raise UsageError(f"task.{key} has no samples.")
        if key != "train" and len(self) > MOST_HELD_OUT:
            raise UsageError(f"task.{key} has more than the limit of {MOST_HELD_OUT:,} samples. Give a part.")

    @classmethod
    def entries_of(cls, key: str, dataset: Any, columns: dict[str, str], rules: ValueRules) -> Entries:
        if not (samples := cls.first_samples(dataset)):
            raise UsageError(f"task.{key} has no samples.")
        return Entries.of(samples, columns, rules, f"A sample of task.{key}")

    @staticmethod
    def first_samples(dataset: Any) -> list[Any]:
        with generators_restored():
            seed_generators(0)
            return [dataset[row] for row in range(min(len(dataset), FIRST_SAMPLES))]

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def is_known_whole(self) -> bool:
        """Whether `known` gives every sample that `drawn` may."""
        most = min(COMPARED_SAMPLES, COMPARED_VALUES // self.entries.n_values)
        return self.key != "train" or len(self) <= most

    def known(self) -> Iterator[Fields]:
        """In chunks, the samples that are compared with the other splits: all, or of very many the survey."""
        if not self.is_known_whole or len(self) <= self._surveyed:
            return iter([self.survey])
        return (self.read(rows.tolist()) for rows in torch.arange(len(self)).split(self._surveyed))

    @cached_property
    def survey(self) -> Fields:
        """A bounded choice: one from each equal stretch, so that sorted data shows all its parts."""
        count = min(len(self), self._surveyed)
        edges = torch.tensor([i * len(self) // count for i in range(count + 1)])
        offsets = torch.rand(count, generator=generator("survey"), dtype=torch.float64) * edges.diff()
        return self.read((edges[:-1] + offsets.long()).tolist())

    def read(self, rows: list[int], seeds: Iterable[int] | None = None) -> Fields:
        """Without `seeds`, a sample's randomness depends on its split and index."""
        seeds, samples = seeds or (mix_seed("sample", self.key, row) for row in rows), []
        with generators_restored():
            for row, seed in zip(rows, seeds, strict=True):
                seed_generators(seed)
                samples.append(self.entries.tensors(self.dataset[row], f"Sample {row} of task.{self.key}"))
        return stacked(samples)

    def drawn(self, draw: Draw, rows: np.ndarray | None = None) -> Fields:
        """A training batch, from those `rows` or from all."""
        seeds = (mix_seed("sample", draw.seed, draw.step, slot) for slot in range(draw.size)[draw.share])
        chosen = draw.samples(len(self)) if rows is None else rows[draw.samples(len(rows)).numpy()]
        return self.read(chosen.tolist(), seeds)

    @property
    def _surveyed(self) -> int:
        return min(SURVEYED_SAMPLES, max(SURVEYED_VALUES // self.entries.n_values, 2))


def plain(dataset: Any) -> Any:
    """A Hugging Face data set as Python's objects and pictures, whatever its format. A transform stays."""
    datasets = sys.modules.get("datasets")  # whoever has such a data set has imported it
    if not datasets or not isinstance(
        dataset, (getattr(datasets, "Dataset", ()), getattr(datasets, "IterableDataset", ()))
    ):
        return dataset
    if getattr(dataset, "format", {}).get("type") == "custom":
        return dataset
    features = dataset.features if isinstance(dataset, datasets.Dataset) else {}
    for name in [name for name, feature in features.items() if feature == datasets.Image()]:
        # Pillow would keep 8 bits of colour, and at most four bands.
        dataset = datasets.Dataset.cast_column(dataset, name, datasets.Image(decode=False))
    return dataset.with_format(None)


def class_labels(dataset: Any, column: str) -> list[str] | None:
    """The names of a Hugging Face `ClassLabel`."""
    features = getattr(dataset, "features", None)
    return getattr(features.get(column), "names", None) if isinstance(features, dict) else None


def seed_generators(seed: int) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would also visit every GPU
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def generators_restored() -> Iterator[None]:
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
