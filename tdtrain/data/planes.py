"""Part of some generated samples, with random numbers that depend only on the sample and the cell."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tdtrain.data.draws import mix_seed
from tdtrain.lattice.slab import Slab

CELLS_AT_ONCE = 2**16  # that stay in the cache
BITS = 23  # that float32 holds, with a half added
GAMMA = 0x9E3779B97F4A7C15  # what SplitMix64 adds to its state for each output
STEPS = np.arange(CELLS_AT_ONCE, dtype=np.uint64) * GAMMA


@dataclass(frozen=True)
class Planes:
    """The planes `start` to `stop`, across the lattice's longest axis, of the samples with these `seeds`.

    Tensors over them are `(B, *shape)`. Streams of different names are independent.
    """

    seeds: Sequence[int]
    mask: Tensor
    """The present cells of the whole samples."""
    start: int
    stop: int

    @property
    def dim(self) -> int:
        """The dimension that is cut."""
        return 1 + Slab(self.mask.shape[1:]).axis

    @property
    def present(self) -> Tensor:
        return self.mask.narrow(self.dim, self.start, self.stop - self.start)

    def coordinates(self) -> list[Tensor]:
        """The cells' places along each axis. They broadcast to `shape`."""
        spans = [torch.arange(length) for length in self.present.shape[1:]]
        spans[self.dim - 1] += self.start
        return [span.view(-1, *[1] * later) for later, span in enumerate(spans[::-1])][::-1]

    def cells(self, at: Sequence[Tensor] | None = None) -> Tensor:
        """The row-major numbers of these planes' cells, or of those `at` other coordinates."""
        numbers = torch.zeros((), dtype=torch.long)
        for places, length in zip(at or self.coordinates(), self.mask.shape[1:], strict=True):
            numbers = numbers * length + places
        return numbers

    def uniform(self, stream: str, at: Sequence[Tensor] | None = None) -> Tensor:
        """A number in (0, 1) for each sample and each of `cells(at)`."""
        cells = None if at is None and self.dim == 1 else self.cells(at)  # these would follow one another
        shape = (self.stop - self.start, *self.mask.shape[2:]) if cells is None else cells.shape
        listed = None if cells is None else cells.flatten().numpy().view(np.uint64)
        values, first = np.empty((len(self.seeds), math.prod(shape)), "f"), self.start * math.prod(shape[1:])
        for row, seed in zip(values, self.seeds, strict=True):
            key = mix_seed(seed, stream)
            for chunk in chunks(len(row)):
                if listed is None:
                    state = STEPS[: len(row[chunk])] + (key + (first + chunk.start) * GAMMA) % 2**64
                else:
                    state = listed[chunk] * GAMMA + key
                row[chunk] = (_splitmix(state) >> 64 - BITS).view(np.int64)
        return torch.from_numpy(values).add_(0.5).mul_(2**-BITS).view(len(values), *shape)

    def normal(self, stream: str, at: Sequence[Tensor] | None = None) -> Tensor:
        """The same, but standard normal."""
        return self.uniform(stream, at).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))

    def widened(self, reach: int) -> Self:
        """With up to `reach` more planes on each side."""
        stop = min(self.stop + reach, self.mask.shape[self.dim])
        return replace(self, start=max(self.start - reach, 0), stop=stop)

    def within(self, wider: "Planes", tensor: Tensor) -> Tensor:
        """These planes of a tensor over `wider` ones."""
        return tensor.narrow(self.dim, self.start - wider.start, self.stop - self.start)


def random_masks(seeds: Sequence[int], shape: Sequence[int], occupancy: float) -> Tensor:
    """`(B, *shape)`, where each cell is present with this probability. None is empty."""
    masks = np.empty((len(seeds), math.prod(shape)), bool)
    for mask, seed in zip(masks, seeds, strict=True):
        bits = np.random.PCG64(mix_seed(seed, "mask"))
        for piece in map(mask.__getitem__, chunks(len(mask))):
            noise = bits.random_raw(-(-len(piece) // 2)).view(np.uint32)
            np.less(noise[: len(piece)], int(occupancy * 2**32), out=piece)
        if not mask.any():
            mask[bits.random_raw() % len(mask)] = True
    return torch.from_numpy(masks).view(-1, *shape)


def exact_mask(shape: Sequence[int], count: int, rng: torch.Generator) -> Tensor:
    """The `count` cells with the least noise. Only the few near the limit are kept and ranked."""
    mask = torch.empty(math.prod(shape), dtype=torch.bool)
    low, high = ((count + sign * (10 * math.sqrt(count) + 50)) / len(mask) for sign in (-1, 1))
    doubtful, noises = [], []
    for chunk in chunks(len(mask)):
        noise = torch.rand(len(mask[chunk]), generator=rng, dtype=torch.float32)
        mask[chunk] = noise < low
        near = ((noise < high) & ~mask[chunk]).nonzero()[:, 0]
        doubtful.append(near + chunk.start)
        noises.append(noise[near])
    noise = torch.cat(noises)
    mask[torch.cat(doubtful)] = noise <= noise.kthvalue(count - int(mask.count_nonzero())).values
    return mask.view(*shape)


def chunks(length: int) -> Iterator[slice]:
    return (slice(start, start + CELLS_AT_ONCE) for start in range(0, length, CELLS_AT_ONCE))


def _splitmix(state: np.ndarray) -> np.ndarray:
    """In place, the high bits of SplitMix64's outputs (Steele, Lea and Flood, 2014) from these states."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> shift
        state *= factor
    return state
