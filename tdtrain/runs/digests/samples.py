"""The samples that a map-style Dataset gives, which may come from disk."""

import hashlib
import random
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from tdtrain.runs.digests.objects import Walk

SAMPLES = 64
READ_TWICE = 16
MOST_SAMPLES = 100_000  # that are read one by one


def is_dataset(value: Any) -> bool:
    kind = type(value)
    is_plain = kind.__module__ == "builtins" or any(
        hasattr(kind, name) for name in ("shape", "sizes", "keys")
    )
    is_indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    return is_indexed and not (is_plain or isinstance(value, torch.nn.Module | IterableDataset))


def samples_digest(dataset: Any, every_one: bool) -> str | None:
    """Of some that are spread over it, or of all. None if they are too many, or differ at each reading."""
    size = len(dataset)
    count = size if every_one else min(size, SAMPLES)
    if count > MOST_SAMPLES:
        return None
    rows = [i * size // count for i in range(count)]
    digests = [_sample_digest(dataset, row) for row in rows]
    if None in digests or digests[:READ_TWICE] != [_sample_digest(dataset, row) for row in rows[:READ_TWICE]]:
        return None
    return hashlib.sha256(repr(digests).encode()).hexdigest()


def _sample_digest(dataset: Any, row: int) -> str | None:
    states = np.random.get_state(), random.getstate()
    with torch.random.fork_rng(devices=[]):
        for seed in (torch.default_generator.manual_seed, np.random.seed, random.seed):
            seed(row)
        try:
            walk = Walk(dataset[row])
        except Exception:  # the task says what is wrong with a sample
            return None
        finally:
            np.random.set_state(states[0])
            random.setstate(states[1])
    return None if walk.opaque else walk.digest
