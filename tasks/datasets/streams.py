"""An iterable data set, read so that a training batch is still a function of the seed and the step."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import worker

from tdtrain.data import Draw
from tdtrain.data.draws import generator, mix_seed
from tdtrain.errors import UsageError, note

from .entries import Entries, Fields, stacked
from .reading import FIRST_SAMPLES, DatasetReader, generators_restored, seed_generators

BUFFER_SAMPLES, BUFFER_VALUES = 2**13, 2**24  # of training samples, which are shuffled among themselves
HELD_SAMPLES, HELD_VALUES = 2**18, 2**28  # of a held-out stream, which is kept in memory


@dataclass
class Cursor:
    """Where one process is in the endless row of shuffled samples."""

    owner: tuple[int, int]
    """The process, since a fork must not share its parent's open files, and the run's seed."""
    buffers: Iterator[Fields]
    start: int
    held: Fields

    @property
    def stop(self) -> int:
        return self.start + len(self.held["x"])


class Stream(DatasetReader):
    """Every process reads the whole stream from its start, a buffer at a time, and keeps its own share.

    The first buffer stands for the samples wherever they are needed by index. Of a held-out stream it is all.
    """

    def __init__(self, key: str, dataset: Any, entries: Entries) -> None:
        samples, values = (BUFFER_SAMPLES, BUFFER_VALUES) if key == "train" else (HELD_SAMPLES, HELD_VALUES)
        self.key, self.dataset, self.entries = key, dataset, entries
        self.capacity = min(samples, max(values // entries.n_values, 2))
        self.cursor: Cursor | None = None
        self.first = next(self._buffers(0, self.capacity))
        if key != "train" and len(self) == self.capacity:
            raise UsageError(
                f"task.{key} is a stream that reaches the limit of {self.capacity:,} such samples, which are "
                "kept in memory. Give a part that ends, or a map-style Dataset."
            )
        if key == "train" and not torch.equal(
            *(next(self._buffers(0, 1))["x"].nan_to_num() for _ in range(2))
        ):
            note(
                "task.train gives other samples at each reading, so a resumed run or one on several "
                "processes will not repeat this one. Use the global generators, or seed yours in __iter__."
            )

    @staticmethod
    def first_samples(dataset: Any) -> list[Any]:
        with _reading_alone(0):
            return list(itertools.islice(dataset, FIRST_SAMPLES))

    def __len__(self) -> int:
        knows_length = self.key == "train" and isinstance(self.dataset, Sized)
        return len(self.dataset) if knows_length else len(self.first["x"])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cursor": None}

    @property
    def is_known_whole(self) -> bool:
        return self.key != "train"

    def known(self) -> Iterator[Fields]:
        return (self.read(rows.tolist()) for rows in torch.arange(len(self.first["x"])).split(self._surveyed))

    def read(self, rows: list[int], seeds: Iterable[int] | None = None) -> Fields:
        return {name: field[torch.tensor(rows) % len(field)] for name, field in self.first.items()}

    def drawn(self, draw: Draw, rows: np.ndarray | None = None) -> Fields:
        start, owner, cursor = draw.step * draw.size, (os.getpid(), draw.seed), self.cursor
        if not cursor or cursor.owner != owner or start < cursor.start:
            buffers = self._shuffled_buffers(draw.seed)
            cursor = self.cursor = Cursor(owner, buffers, 0, next(buffers))
        while cursor.stop < start + draw.size:  # this step's samples stay, for its other shares
            passed, added = min(start, cursor.stop) - cursor.start, next(cursor.buffers)
            cursor.held = {
                name: torch.cat([field[passed:], added[name]]) for name, field in cursor.held.items()
            }
            cursor.start += passed
        chosen = torch.arange(start, start + draw.size)[draw.share] - cursor.start
        return {name: field[chosen] for name, field in cursor.held.items()}

    def _shuffled_buffers(self, seed: int) -> Iterator[Fields]:
        for number, buffer in enumerate(self._buffers(seed, self.capacity)):
            order = torch.randperm(len(buffer["x"]), generator=generator("order", seed, number))
            yield {name: field[order] for name, field in buffer.items()}

    def _buffers(self, seed: int, capacity: int) -> Iterator[Fields]:
        """Without end: a stream that ends starts again."""
        samples, where = None, f"A sample of task.{self.key}"
        for number in itertools.count():
            with _reading_alone(mix_seed("stream", self.key, seed, number)):
                is_fresh, samples = samples is None, iter(self.dataset) if samples is None else samples
                buffer = [
                    self.entries.tensors(sample, where) for sample in itertools.islice(samples, capacity)
                ]
            if is_fresh and not buffer:
                raise UsageError(f"task.{self.key} has no samples, or gives them only at its first reading.")
            samples = samples if len(buffer) == capacity else None
            if buffer:
                yield stacked(buffer)


@contextmanager
def _reading_alone(seed: int) -> Iterator[None]:
    """A stream that saw itself in a loader's worker would give only that worker's shard."""
    info, worker._worker_info = worker._worker_info, None
    try:
        with generators_restored():
            seed_generators(seed)
            yield
    finally:
        worker._worker_info = info


def reader_for(key: str, dataset: Any) -> type[DatasetReader]:
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    is_stream = isinstance(dataset, IterableDataset) or (
        not is_indexed and isinstance(dataset, Iterable) and not isinstance(dataset, Iterator | DataLoader)
    )
    if not (is_indexed or is_stream) or isinstance(dataset, str | Mapping | torch.Tensor | np.ndarray):
        raise UsageError(
            f"task.{key} must be a Dataset, a list, or an iterable of samples that can be read again, not a "
            f"{type(dataset).__name__}."
        )
    return Stream if is_stream else DatasetReader
