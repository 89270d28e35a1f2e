"""Randomness as a pure function of integers, which is what makes resuming and sharding exact."""

import hashlib
import random
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


def mix_seed(*parts: int | str) -> int:
    """A seed that depends on every part, and on nothing else."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def generator(*parts: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(mix_seed(*parts))


def seed_all(*parts: int | str) -> None:
    """The CPU's generators: torch's, NumPy's and Python's. `torch.manual_seed` would be far slower."""
    seed = mix_seed(*parts)
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


class Draw(NamedTuple):
    """One process's share of the global training batch of one step."""

    seed: int
    step: int
    size: int
    share: slice = slice(None)

    def samples(self, n: int) -> Tensor:
        """Which of `n` samples these are: each pass over the data is a fresh shuffle."""
        start, stop = self.step * self.size, (self.step + 1) * self.size
        passes = range(start // n, (stop - 1) // n + 1)
        pieces = [_shuffle(self.seed, i, n)[max(start - i * n, 0) : stop - i * n] for i in passes]
        return torch.cat(pieces)[self.share]

    def uniform(self, *shape: int) -> Tensor:
        """`(samples, *shape)` numbers in [0, 1), for augmentation."""
        rng = generator("augment", self.seed, self.step)
        return torch.rand(self.size, *shape, generator=rng, dtype=torch.float32)[self.share]


@lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, n: int) -> Tensor:
    return torch.randperm(n, generator=generator("order", seed, epoch))
