"""Training steps of the real model, on a lattice that may be cut down to something affordable."""

import copy
import itertools
import math
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdtrain.config.architecture import Architecture
from tdtrain.costs.meter import FlopMeter, MemoryMeter, WithoutProducts
from tdtrain.data.calling import stand_in_inputs
from tdtrain.data.description import Description
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.errors import UsageError

SMALLEST_GRID = 128  # patches, present or not, below which a lattice is not cut down any further
GROWTH = 3  # in cells, from one size of lattice to the next
TIMING_SECONDS, TIMED_STEPS = 0.25, 5
HALF_TYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Measurement(NamedTuple):
    cells: int
    """Of one sample, over all its steps, present or not."""
    memory: float
    """The peak of the batch, the activations and their gradients."""
    flops: dict[str, int]
    """Of the forward pass, by kind of operation."""
    seconds: float
    sent: float = 0
    """The bytes that change hands between slabs, counting those that stay with their process."""


@dataclass(frozen=True)
class Probe:
    """Leaves torch's global generators as they were."""

    description: Description
    architecture: Architecture
    device: torch.device
    precision: str = "32-true"
    stands_in: bool = False
    """For a GPU that is not here. The CPU's own kernels would keep less than that does."""

    @property
    def cells(self) -> int:
        return self.description.lattice.n_cells * self.description.steps

    @property
    def tokens(self) -> int:
        """The patches that a usual sample has: those with a present cell."""
        lattice, absent = self.description.lattice, 1 - self.description.occupancy
        if lattice.is_dense:  # counted without a mask, which may be huge
            edges = [
                ((size, length // size), (length % size, 1))
                for length, size in zip(lattice.shape, self._patch, strict=True)
            ]
            kinds = [np.prod(kind, 0) for kind in itertools.product(*edges)] if edges else [(1, 1)]
        else:
            places = (lattice.mask.nonzero() // torch.tensor(self._patch)).T.numpy()
            kinds = list(enumerate(np.bincount(np.bincount(np.ravel_multi_index(places, lattice.shape)))))
        steps = -(-self.description.steps // self._time_patch)
        return round(float(steps * sum(n * (1 - absent**cells) for cells, n in kinds)))

    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.skeleton().parameters())

    def skeleton(self) -> ScaledModel:
        """The model on the meta device, where weights take no memory."""
        lattice = self.description.lattice
        dense = replace(self.description, lattice=lattice.resized(lattice.shape))
        with self._undisturbed():
            try:
                with torch.device("meta"):
                    return self._build(dense)
            except UsageError:
                raise
            except (RuntimeError, TypeError):  # a part reads values while it is built
                return self._build(self.description)

    def ladder(self) -> list["Probe"]:
        """The same model on ever larger lattices of the same proportions, ending with this one."""
        if not self.architecture.is_built_in:  # a user's whole model may need the true shape
            return [self]
        lattice, steps = self.description.lattice, self.description.steps
        patches = [self._time_patch, *self._patch]
        grid = [-(-length // patch) for length, patch in zip([steps, *lattice.shape], patches, strict=True)]
        rungs, previous, scale = [self], grid, 1.0
        while math.prod(previous) > SMALLEST_GRID and max(previous) > 2:
            scale *= 0.95
            smaller = [max(round(length * scale), min(length, 2)) for length in grid]
            if GROWTH * math.prod(smaller) <= math.prod(previous) or max(smaller) <= 2:
                rungs.append(self._cut_to(*(n * patch for n, patch in zip(smaller, patches, strict=True))))
                previous = smaller
        return rungs[::-1]

    def read(self, batch_size: int, timed: bool = False) -> Measurement:
        """Unless `timed`, the seconds include the meter's own."""
        with self._undisturbed(), torch.enable_grad(), WithoutProducts() if self.stands_in else nullcontext():
            model = self._build(self.description).to(self.device)
            model = model.double() if self.precision == "64-true" else model
            for parameter in model.parameters():  # so that the meter leaves these to the weights' share
                parameter.grad = torch.zeros_like(parameter)
            with MemoryMeter(allows_kernels=not self.stands_in) as memory:
                batch = self._batch(batch_size)
                times = [self._step(model, *batch)]
            with FlopMeter() as arithmetic, torch.no_grad():
                self._loss(model, *batch)
            if timed:
                optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
                times = []
                while len(times) < TIMED_STEPS and sum(times) < TIMING_SECONDS:
                    times.append(self._step(model, *batch, optimizer=optimizer))
        return Measurement(self.cells, memory.peak, dict(arithmetic.flops), min(times))

    def _step(
        self,
        model: ScaledModel,
        x: Tensor,
        present: Tensor | None,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> float:
        start = time.perf_counter()
        loss = self._loss(model, x, present)
        loss.backward()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # waits for a GPU
        return time.perf_counter() - start

    def _loss(self, model: ScaledModel, x: Tensor, present: Tensor | None) -> Tensor:
        half = HALF_TYPES.get(self.precision)
        # Kept casts of the weights would hide how memory grows with the lattice.
        with torch.autocast(self.device.type, half, enabled=half is not None, cache_enabled=False):
            return model(x, present, **stand_in_inputs(model.model, len(x))).square().mean()

    def _build(self, description: Description) -> ScaledModel:
        """From a copy, since a part may be the user's own object."""
        return copy.deepcopy(self.architecture).build(description)

    def _batch(self, size: int) -> tuple[Tensor, Tensor | None]:
        x, present = self._whole_batch(size)
        if (masking := self.architecture.masking(self.description)) is None:
            return x, present
        cells = self.description.on_lattice(x).shape[:-1]
        exists = self.description.lattice.mask.expand(cells) & (True if present is None else present)
        return x, exists & ~masking.hidden(exists, torch.rand(size, *masking.grid(cells[1:])))

    def _whole_batch(self, size: int) -> tuple[Tensor, Tensor | None]:
        description, lattice = self.description, self.description.lattice
        x = torch.randn(size, *description.input_shape(description.steps), device=self.device)
        if description.occupancy == 1:
            return x, None
        noise = torch.rand(size, lattice.n_cells)
        limit = noise.kthvalue(math.ceil(description.occupancy * lattice.n_cells), keepdim=True).values
        present = (noise <= limit).view(size, *[1] * lattice.time, *lattice.shape)
        return x, present.expand(size, *[description.steps] * lattice.time, *lattice.shape)

    @property
    def _time_patch(self) -> int:
        is_used = self.architecture.model is None and self.description.lattice.time
        return self.architecture.options.get("time_patch", 1) if is_used else 1

    @property
    def _patch(self) -> list[int]:
        patch, shape = (
            self.architecture.options.get("patch", 1) if self.architecture.model is None else 1,
            self.description.lattice.shape,
        )
        sizes = [patch] * len(shape) if isinstance(patch, int) else patch
        return [min(size, length) for size, length in zip(sizes, shape, strict=True)]

    def _cut_to(self, steps: int, *shape: int) -> "Probe":
        lattice, valid = self.description.lattice, self.description.lattice.valid
        if valid is not None:
            for axis, length in enumerate(shape):
                valid = valid.index_select(axis, torch.arange(length) * lattice.shape[axis] // length)
            valid.view(-1)[0] |= ~valid.any()
        smaller = lattice.resized(shape, valid)
        options = self.architecture.options | {"trained_shape": list(shape)}
        return replace(
            self,
            description=replace(self.description, lattice=smaller, steps=steps),
            architecture=replace(self.architecture, options=options),
        )

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(0)
            yield
