"""Masked pretraining: any task's inputs, with some cells hidden, as a task of their own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdtrain.data.baselines import constant_baseline
from tdtrain.data.batch import Batch
from tdtrain.data.description import Description, Scaling
from tdtrain.data.draws import Draw, generator, mix_seed
from tdtrain.data.objectives import Objective, Regression, Tally
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.data.task import Findings, Predict, Split, Task
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.scales import coarsened
from tdtrain.lattice.slab import Slab

ABOUT_TARGETS = ("classes", "target", "targets", "output")  # lines of a task's summary
NOT_TO_LEARN = "not_to_learn"
"""In a training batch's `extra`: the samples that a task has left in, but whose targets it has blanked."""


class Masking(NamedTuple):
    """Which cells are hidden: a `ratio` of the blocks. `block` has a length for each axis, time included."""

    ratio: float
    block: Sequence[int]

    @classmethod
    def of_tokens(
        cls, ratio: float, block: int | list[int], lattice: Lattice, time_patch: int, patch: int | list[int]
    ) -> "Masking":
        """`block` counts tokens. One number is for the spatial axes."""
        cells = [patch] * lattice.rank if isinstance(patch, int) else patch
        tokens = [*[1] * lattice.time, *[block] * lattice.rank] if isinstance(block, int) else block
        if len(tokens) != len(lattice.axis_names):
            raise UsageError(f"pretrain.block={block} needs one length for each axis of {lattice}.")
        # The model itself refuses a patch of another rank.
        pairs = zip(tokens, [*[time_patch] * lattice.time, *cells, *tokens], strict=False)
        return cls(ratio, [count * size for count, size in pairs])

    def grid(self, shape: Sequence[int]) -> list[int]:
        return [-(-length // size) for length, size in zip(shape, self.block, strict=True)]

    def hidden(self, exists: Tensor, luck: Tensor) -> Tensor:
        """The cells that exist, `(B, [T,] *shape)`, in the blocks with the least `luck`, `(B, *grid)`.

        Only blocks that have a cell count. One always stays visible, and of several one is always hidden.
        """
        sizes = [min(size, length) for size, length in zip(self.block, exists.shape[1:], strict=True)]
        blocks = coarsened(exists, sizes).flatten(1)
        count = blocks.sum(1, keepdim=True)
        wanted = (self.ratio * count.double()).round().clamp(min=1).minimum(count - 1)
        rank = torch.where(blocks, luck.flatten(1), 2).argsort(dim=1, stable=True).argsort(1)
        hidden = (rank < wanted).view_as(luck)
        for dim, size in enumerate(sizes, 1):
            hidden = hidden.index_select(dim, torch.arange(exists.shape[dim]) // size)
        return hidden & exists


class Restoration(Objective):
    """The squared error at hidden cells, in standard deviations of each channel."""

    names = ("mse",)
    metric = "mse"

    def __init__(self, scaling: Scaling) -> None:
        self._squared_error = Regression(scaling)

    def loss(self, output: Tensor, batch: Batch) -> Tally:
        return self._squared_error.loss(output, batch)

    def tally(self, prediction: Tensor, batch: Batch) -> dict[str, Tally]:
        return {"mse": self.loss(prediction.double(), batch._replace(y=batch.y.double()))}


class MaskedTask(Task):
    """In its batches hidden cells are absent, with NaN in `x`. `y` has their values, and is NaN elsewhere.

    It has the splits and the description of `task`, so a run records what it has seen as any other does.
    """

    def __init__(self, task: Task, masking: Masking) -> None:
        self.task, self.masking, self.block = task, masking, task.block
        self.is_generated = task.is_generated
        self.description = described = task.description
        if max(masking.grid(_cells(described))) < 2:
            raise UsageError(
                f"pretrain needs two or more tokens in a sample, and {described.lattice} in blocks of "
                f"{list(masking.block)} has one. Lower model.patch or pretrain.block, "
                "or for a forecast raise task.time_tokens."
            )
        self._scaling = described.input_scaling or Scaling(
            [0.0] * described.d_input, [1.0] * described.d_input
        )
        self.objective = Restoration(self._scaling)

    def size(self, split: Split) -> int:
        return self.task.size(split)

    def batch(self, split: Split, samples: Tensor) -> Batch:
        """A held-out sample hides the same cells in every run."""
        batch = on_lattice(self.task, split, samples)
        grid = self.masking.grid(batch.x.shape[1:-1])
        luck = [torch.rand(grid, generator=generator("hidden", split, i)) for i in samples.tolist()]
        return self._masked(batch, torch.stack(luck))

    def train_batch(self, draw: Draw) -> Batch:
        """Cells are hidden after the task's augmentation, and with luck that it does not share."""
        batch = _with_all_axes(self.task.train_batch(draw), self.description)
        own = draw._replace(seed=mix_seed("hidden", draw.seed))
        return self._masked(batch, own.uniform(*self.masking.grid(batch.x.shape[1:-1])))

    def scoring_batch_size(self, batch_size: int) -> int:
        return self.task.scoring_batch_size(batch_size)

    def baselines(self) -> dict[str, Predict]:
        mean = torch.tensor(self._scaling.mean, dtype=torch.float64)
        return {"chance": constant_baseline(mean), "visible_mean": self._visible_mean}

    def summary(self) -> dict[str, str]:
        kept = {key: text for key, text in self.task.summary().items() if key not in ABOUT_TARGETS}
        block = " × ".join(map(str, self.masking.block))
        return kept | {
            "pretraining": f"{self.masking.ratio:.0%} of the inputs are hidden, in blocks of {block}"
        }

    def pretraining_defaults(self) -> dict[str, Any]:
        return self.task.pretraining_defaults()

    def choices(self) -> dict[str, object]:
        return self.task.choices()

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        from tdtrain.data.shown import shown_prediction

        batch = self.batch("test", torch.arange(1))
        whole, restored = (torch.where(batch.y.isnan(), batch.x, y) for y in (batch.y, predict(batch)))
        figure = shown_prediction(restoring(self.description), Batch(batch.x, whole), restored)
        return Findings(figures={"prediction": figure})

    def _visible_mean(self, batch: Batch) -> Tensor:
        means = batch.x.double().flatten(1, -2).nanmean(1)
        means = torch.where(means.isnan(), means.new_tensor(self._scaling.mean), means)
        return means.view(batch.size, *[1] * (batch.x.ndim - 2), -1).expand_as(batch.y)

    def _masked(self, batch: Batch, luck: Tensor) -> Batch:
        exists = self.description.lattice.mask.expand(batch.x.shape[:-1])
        exists = exists if batch.present is None else exists & batch.present
        if (barred := (batch.extra or {}).get(NOT_TO_LEARN)) is not None:
            exists = exists & ~barred.view(-1, *[1] * (exists.ndim - 1))
        hidden = self.masking.hidden(exists, luck)
        visible = exists & ~hidden
        x, y = (torch.where(cells.unsqueeze(-1), batch.x, torch.nan) for cells in (visible, hidden))
        return Batch(x, y, visible, inputs=batch.inputs)


class RestoringModel(ScaledModel):
    """Its output is in the units of the task's inputs, and absent cells have one too."""

    def _exists(self, x: Tensor, present: Tensor | None, slab: Slab | None = None) -> Tensor | None:
        return super()._exists(x, None, slab)


def restoring(description: Description) -> Description:
    """For a model whose outputs are the task's inputs."""
    return replace(
        description,
        d_output=description.d_input,
        output_scaling=description.input_scaling,
        pooled=False,
        zero_head=False,
        classes=None,
        upsampling=None,
        sample_shape=None if description.upsampling else description.sample_shape,
    )


def on_lattice(task: Task, split: Split, samples: Tensor) -> Batch:
    """The samples as the model takes them. Of one that has a shape of its own, that is the middle."""
    if not task.mixed_sizes:
        return _with_all_axes(task.batch(split, samples), task.description)
    return Batch.join([_middle(task.batch(split, one), _cells(task.description)) for one in samples.split(1)])


def _cells(described: Description) -> list[int]:
    return [*[described.steps] * described.lattice.time, *described.lattice.shape]


def _with_all_axes(batch: Batch, described: Description) -> Batch:
    """A Dataset's `x` may lack axes of length 1, and may be whole numbers."""
    return batch._replace(x=described.on_lattice(batch.x if batch.x.is_floating_point() else batch.x.float()))


def _middle(whole: Batch, shape: Sequence[int]) -> Batch:
    """What the sample does not fill is absent."""
    x = whole.x.new_zeros(1, *shape, whole.x.shape[-1])
    present, inner, outer = torch.zeros(x.shape[:-1], dtype=torch.bool), [slice(None)], [slice(None)]
    for own, wanted in zip(whole.x.shape[1:-1], shape, strict=True):
        length = min(own, wanted)
        inner.append(slice(length))
        outer.append(slice((own - length) // 2, (own + length) // 2))
    x[*inner] = whole.x[*outer]
    present[*inner] = True if whole.present is None else whole.present[*outer]
    return Batch(x, x, present, inputs=whole.inputs)
