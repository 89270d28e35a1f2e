"""Tasks whose samples are generated, fresh for each training step."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from tdtrain.data.baselines import constant_baseline, majority_baseline
from tdtrain.data.batch import Batch
from tdtrain.data.description import Description, Scaling, fitting_batch
from tdtrain.data.draws import Draw, generator
from tdtrain.data.objectives import Classification, Regression
from tdtrain.data.task import Forward, Predict, Split, Task
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice

MAX_CELLS = 2**24
MAX_VALUES = 2**25  # of one sample
MAX_RANK = 32
FEWEST_SAMPLES, USUAL_SAMPLES, MAX_SAMPLES = 8, 512, 10**6  # of a fixed split
ENOUGH_TARGETS = 2**23  # to score a split; 512 samples of a large lattice would be slow
PILOT_CELLS = 2**17  # enough to know the targets' scale to about 1%
PILOT_VALUES = 2**27
DEFAULT_NAMES = {1: ("position",), 2: ("row", "column"), 3: ("depth", "row", "column")}


class SyntheticTask(Task):
    """Subclass this and write `generate`. Shapes, scaling and the chance level are read off its samples.

    Args:
        shape: the lattice, of any rank.
        names: a name for each axis.
        occupancy: the share of cells that are present.
        mask: whether each sample has a mask of its own, or all share one.
        n_val, n_test: the numbers of fixed samples; `auto` is 512, or fewer if each has over 16,384 targets.
            Training samples are fresh at each step.
        seed: chooses the samples and a fixed mask.
    """

    time = False
    """Whether samples have a time axis."""
    n_classes: int | None = None
    """Set it when targets are classes."""

    def __init__(
        self,
        shape: Sequence[PositiveInt] = (8, 8),
        names: Sequence[str] | None = None,
        occupancy: Annotated[float, Field(gt=0, le=1)] = 1.0,
        mask: Literal["per_sample", "fixed"] = "per_sample",
        n_val: PositiveInt | None = None,
        n_test: PositiveInt | None = None,
        seed: int = 0,
    ) -> None:
        self.occupancy, self.seed = occupancy, seed
        sizes = {"val": n_val, "test": n_test}
        self.per_sample = mask == "per_sample" and occupancy < 1
        self.lattice = Lattice(shape, names or DEFAULT_NAMES.get(len(shape)), time=self.time)
        self._check_limits(sizes)
        if round(occupancy * self.lattice.n_cells) < 1:
            raise UsageError(f"task.occupancy={occupancy} leaves an empty mask on {self.lattice}. Raise it.")
        if mask == "fixed" and occupancy < 1:
            valid = self.draw_mask(1, generator("mask", seed))[0]
            self.lattice = Lattice(shape, self.lattice.names, valid, self.time)
        self._describe()
        targets = 1 if self.description.pooled else self.lattice.n_cells * self.description.steps * occupancy
        enough = int(min(max(ENOUGH_TARGETS / targets, FEWEST_SAMPLES), USUAL_SAMPLES))
        self.sizes = {split: size or enough for split, size in sizes.items()}

    @abstractmethod
    def generate(self, present: Tensor, rng: torch.Generator) -> Batch:
        """Samples for the boolean masks `present`, `(B, *shape)`, with all randomness from `rng`.

        Give `x` and `y`; their values at absent cells are discarded.
        """

    def values_per_cell(self) -> int:
        """How many numbers `generate` makes for a cell. Override it if a key can make that large."""
        return 1

    def draw_mask(self, n: int, rng: torch.Generator) -> Tensor:
        """`(n, *shape)` masks. A fixed one has exactly its share of cells; others vary. None is empty."""
        noise = torch.rand(n, self.lattice.n_cells, generator=rng, dtype=torch.float32)
        if self.per_sample:
            limit = noise.amin(1, keepdim=True).clamp(min=self.occupancy)
        else:
            limit = noise.kthvalue(round(self.occupancy * self.lattice.n_cells), keepdim=True).values
        return (noise <= limit).view(n, *self.lattice.shape)

    @classmethod
    def predict_data(cls, trained: Description, options: dict[str, Any], forward: Forward, data: Any) -> Any:
        """NaN at absent cells."""

        def masked(x: Tensor, present: Tensor | None) -> Tensor:
            y, exists = forward(x, present), trained.lattice.mask
            exists = exists if present is None else exists & present
            return y if trained.pooled or exists.all() else torch.where(exists.unsqueeze(-1), y, torch.nan)

        return super().predict_data(trained, options, masked, data)

    def size(self, split: Split) -> int:
        return self.sizes[split]

    def batch(self, split: Split, samples: Tensor) -> Batch:
        return Batch.join([self._draw(1, generator(split, self.seed, i)) for i in samples.tolist()])

    def train_batch(self, draw: Draw) -> Batch:
        return self._draw(draw.size, generator("train", self.seed, draw.seed, draw.step)).take(draw.share)

    def defaults(self) -> dict[str, Any]:
        return {"batch_size": fitting_batch(self.description)}

    def choices(self) -> dict[str, Any]:
        return {f"n_{split}": size for split, size in self.sizes.items()}

    def baselines(self) -> dict[str, Predict]:
        return {"chance": self._chance}

    def summary(self) -> dict[str, str]:
        share = f", {self.occupancy:.0%} present in each sample" if self.per_sample else ""
        sizes = f"fresh each step; {self.size('val'):,} val, {self.size('test'):,} test"
        return {"lattice": f"{self.lattice}{share}", "samples": sizes}

    def _check_limits(self, sizes: dict[str, int | None]) -> None:
        shape, cells, width = list(self.lattice.shape), self.lattice.n_cells, self.values_per_cell()
        if cells > MAX_CELLS or len(shape) > MAX_RANK:
            raise UsageError(
                f"task.shape={shape} is past the limit of {MAX_CELLS:,} cells and {MAX_RANK} axes."
            )
        if cells * width > MAX_VALUES:
            raise UsageError(
                f"task.shape={shape}, with {width:,} values in each cell, is past the limit of "
                f"{MAX_VALUES:,} values in a sample."
            )
        for split, size in sizes.items():
            if size is not None and size > MAX_SAMPLES:
                raise UsageError(f"task.n_{split}={size:,} is past the limit of {MAX_SAMPLES:,} samples.")

    def _draw(self, n: int, rng: torch.Generator) -> Batch:
        present = (
            self.draw_mask(n, rng) if self.per_sample else self.lattice.mask.expand(n, *self.lattice.shape)
        )
        batch = self.generate(present, rng)
        if self.lattice.is_dense and not self.per_sample:
            return batch
        if self.time:
            present = present.unsqueeze(1).expand(batch.x.shape[:-1]).contiguous()
        x, y = torch.where(present[..., None], batch.x, torch.nan), batch.y
        if y.ndim >= present.ndim + (not self.n_classes):  # one target per cell
            y = (
                torch.where(present, y, -1)
                if self.n_classes
                else torch.where(present[..., None], y, torch.nan)
            )
        return Batch(x, y, present if self.per_sample else None, batch.extra)

    def _describe(self) -> None:
        cells = min(PILOT_CELLS, PILOT_VALUES // self.values_per_cell())
        pilot = self._draw(max(cells // self.lattice.n_cells, 1), generator("pilot", self.seed))
        self.description = Description(
            self.lattice,
            d_input=pilot.x.shape[-1],
            d_output=self.n_classes or pilot.y.shape[-1],
            pooled=pilot.y.ndim == (1 if self.n_classes else 2),
            steps=pilot.x.shape[1] if self.time else 1,
            occupancy=self.occupancy if self.per_sample else 1.0,
            other_shape="larger",
        )
        if self.n_classes:
            self.objective = Classification()
            self._chance = majority_baseline(pilot.y[pilot.y >= 0].bincount(minlength=self.n_classes))
        else:
            scaling = Scaling.fit([pilot.y.numpy()])
            self.description = replace(self.description, output_scaling=scaling)
            self.objective = Regression(scaling)
            self._chance = constant_baseline(torch.tensor(scaling.mean))
