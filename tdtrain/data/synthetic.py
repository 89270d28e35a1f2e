"""Tasks whose samples are generated, fresh for each training step."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from tdtrain.data.baselines import constant_baseline, majority_baseline
from tdtrain.data.batch import Batch
from tdtrain.data.description import Description, Scaling, fitting_batch
from tdtrain.data.draws import Draw, generator, mix_seed
from tdtrain.data.objectives import Classification, Regression
from tdtrain.data.planes import Planes, exact_mask, random_masks
from tdtrain.data.task import Forward, Inputs, Predict, Split, Task
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.slab import Slab, even_edges

MAX_CELLS, MAX_VALUES = 2**28, 2**31  # of one sample
MAX_WHOLE_CELLS, MAX_WHOLE_VALUES = 2**24, 2**25  # of one that cannot be made in slabs
FEW_CELLS = 1024  # up to which a whole batch costs less than its samples one by one
MAX_RANK = 32
FEWEST_SAMPLES, USUAL_SAMPLES, MAX_SAMPLES = 8, 512, 10**6  # of a fixed split
ENOUGH_TARGETS = 2**23  # to score a split; 512 samples of a large lattice would be slow
PILOT_CELLS = 2**17  # enough to know the targets' scale to about 1%
PILOT_VALUES = 2**27
PILOT_STRETCHES = 8  # along the axis that is cut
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
        draws: `parts` lets each process draw only its own samples, or its slab of them. `whole` draws each
            batch at once, and gives other samples. `auto` is `whole` up to 1,024 cells.
    """

    is_generated = True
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
        draws: Literal["whole", "parts"] | None = None,
    ) -> None:
        self.occupancy, self.seed = occupancy, seed
        sizes = {"val": n_val, "test": n_test}
        self.per_sample = mask == "per_sample" and occupancy < 1
        self.lattice = Lattice(shape, names or DEFAULT_NAMES.get(len(shape)), time=self.time)
        self.draws = draws or ("parts" if self.lattice.n_cells > FEW_CELLS else "whole")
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

    def generate_planes(self, planes: Planes) -> Batch:
        """Optional: the same kind of samples on `planes` alone, with all randomness from `planes`.

        A cell's values must not depend on which other planes are made. A subclass does not inherit this.
        """
        raise NotImplementedError

    def values_per_cell(self) -> int:
        """How many numbers `generate` makes for a cell. Override it if a key can make that large."""
        return 1

    def draw_mask(self, n: int, rng: torch.Generator) -> Tensor:
        """`(n, *shape)` masks. A fixed one has exactly its share of cells; others vary. None is empty."""
        shape, cells = self.lattice.shape, self.lattice.n_cells
        if not self.per_sample:
            return torch.stack([exact_mask(shape, round(self.occupancy * cells), rng) for _ in range(n)])
        noise = torch.rand(n, cells, generator=rng, dtype=torch.float32)
        return (noise <= noise.amin(1, keepdim=True).clamp(min=self.occupancy)).view(n, *shape)

    @classmethod
    def predict_data(cls, trained: Description, options: dict[str, Any], forward: Forward, data: Any) -> Any:
        """NaN at absent cells."""

        def masked(x: Tensor, present: Tensor | None) -> Tensor:
            y, exists = forward(x, present), trained.lattice.mask
            exists = exists if present is None else exists & present
            return y if trained.pooled or exists.all() else torch.where(exists.unsqueeze(-1), y, torch.nan)

        return super().predict_data(trained, options, masked, data)

    @classmethod
    def inputs_of(cls, trained: Description, options: dict[str, Any], data: Any) -> Iterator[Inputs]:
        return cls._given_inputs(data)

    def size(self, split: Split) -> int:
        return self.sizes[split]

    def batch(self, split: Split, samples: Tensor) -> Batch:
        return self._samples([mix_seed(split, self.seed, i) for i in samples.tolist()])

    def train_batch(self, draw: Draw) -> Batch:
        step = "train", self.seed, draw.seed, draw.step
        if self.draws == "whole":
            return self.own_part(self._draw(draw.size, generator(*step)).take(draw.share))
        return self._samples([mix_seed(*step, i) for i in range(draw.size)[draw.share]])

    @property
    def makes_slabs(self) -> bool:
        return "generate_planes" in vars(type(self))

    def defaults(self) -> dict[str, Any]:
        return {"batch_size": fitting_batch(self.description)}

    def choices(self) -> dict[str, Any]:
        return {f"n_{split}": size for split, size in self.sizes.items()} | {"draws": self.draws}

    def baselines(self) -> dict[str, Predict]:
        return {"chance": self._chance}

    def summary(self) -> dict[str, str]:
        share = f", {self.occupancy:.0%} present in each sample" if self.per_sample else ""
        sizes = f"fresh each step; {self.size('val'):,} val, {self.size('test'):,} test"
        return {"lattice": f"{self.lattice}{share}", "samples": sizes}

    @property
    def _by_planes(self) -> bool:
        return self.makes_slabs and self.draws == "parts"

    def _check_limits(self, sizes: dict[str, int | None]) -> None:
        shape, cells, width = list(self.lattice.shape), self.lattice.n_cells, self.values_per_cell()
        most_cells, most_values = (
            (MAX_CELLS, MAX_VALUES) if self._by_planes else (MAX_WHOLE_CELLS, MAX_WHOLE_VALUES)
        )
        hint = " task.draws=parts allows more." if self.makes_slabs and not self._by_planes else ""
        if cells > most_cells or len(shape) > MAX_RANK:
            raise UsageError(
                f"task.shape={shape} is past the limit of {most_cells:,} cells and {MAX_RANK} axes.{hint}"
            )
        if cells * width > most_values:
            raise UsageError(
                f"task.shape={shape}, with {width:,} values in each cell, is past the limit of "
                f"{most_values:,} values in a sample.{hint}"
            )
        for split, size in sizes.items():
            if size is not None and size > MAX_SAMPLES:
                raise UsageError(f"task.n_{split}={size:,} is past the limit of {MAX_SAMPLES:,} samples.")

    def _samples(self, seeds: list[int]) -> Batch:
        """This process's share of the samples with these seeds."""
        if not self._by_planes:
            samples = (self._draw(1, torch.Generator().manual_seed(seed)) for seed in seeds)
            return self.own_part(Batch.join(list(samples)))
        slab = self.share.slab or Slab(self.lattice.shape)
        return self.in_share(self._draw_planes(Planes(seeds, self._masks(seeds), slab.start, slab.stop)))

    def _masks(self, seeds: list[int]) -> Tensor:
        if self.per_sample:
            return random_masks(seeds, self.lattice.shape, self.occupancy)
        mask = torch.tensor(True) if self.lattice.is_dense else self.lattice.mask
        return mask.expand(len(seeds), *self.lattice.shape)

    def _draw(self, n: int, rng: torch.Generator) -> Batch:
        present = (
            self.draw_mask(n, rng) if self.per_sample else self.lattice.mask.expand(n, *self.lattice.shape)
        )
        return self._masked(self.generate(present, rng), present, present)

    def _draw_planes(self, planes: Planes) -> Batch:
        return self._masked(self.generate_planes(planes), planes.present, planes.mask)

    def _masked(self, batch: Batch, present: Tensor, whole: Tensor) -> Batch:
        """`present` is the part of the `whole` masks that the batch covers."""
        if self.lattice.is_dense and not self.per_sample:
            return batch
        if self.time:
            present, whole = (
                mask.unsqueeze(1).expand(*batch.x.shape[:2], *mask.shape[1:]) for mask in (present, whole)
            )
        x, y = torch.where(present[..., None], batch.x, torch.nan), batch.y
        if y.ndim >= present.ndim + (not self.n_classes):  # one target per cell
            y = (
                torch.where(present, y, -1)
                if self.n_classes
                else torch.where(present[..., None], y, torch.nan)
            )
        return Batch(x, y, whole.contiguous() if self.per_sample else None, batch.extra)

    def _pilot(self) -> Iterator[Batch]:
        """A few samples, or stretches of their planes, spread evenly."""
        cells = min(PILOT_CELLS, PILOT_VALUES // self.values_per_cell())
        count = max(cells // self.lattice.n_cells, 1)
        if not self._by_planes:
            yield self._draw(count, generator("pilot", self.seed))
            return
        seeds, length = [mix_seed("pilot", self.seed, i) for i in range(count)], max(self.lattice.shape)
        masks, stretches = self._masks(seeds), 1 if count > 1 else min(PILOT_STRETCHES, length)
        if self.occupancy * cells < FEW_CELLS:  # or the stretches might all be empty
            cells = int(FEW_CELLS / self.occupancy)
        thickness = max(cells * length // (self.lattice.n_cells * stretches), 1)
        for start, stop in pairwise(even_edges(length, stretches)):
            spare = max(stop - start - thickness, 0)
            yield self._draw_planes(Planes(seeds, masks, start + spare // 2, stop - (spare + 1) // 2))

    def _describe(self) -> None:
        pilots = self._pilot()
        pilot = next(pilots)
        targets = (batch.y for batch in chain([pilot], pilots))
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
            counts = torch.stack([y[y >= 0].bincount(minlength=self.n_classes) for y in targets])
            self._chance = majority_baseline(counts.sum(0))
        else:
            scaling = Scaling.fit(y.numpy() for y in targets)
            self.description = replace(self.description, output_scaling=scaling)
            self.objective = Regression(scaling)
            self._chance = constant_baseline(torch.tensor(scaling.mean))
