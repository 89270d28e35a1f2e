"""The next frame of a field that spreads and drifts round absent cells."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from tdtrain.data import Batch, Planes, SyntheticTask
from tdtrain.data.task import Findings, Predict
from tdtrain.errors import UsageError

from ..arguments import checked

Share = Annotated[float, Field(ge=0, le=1)]
MAX_STEPS = 10_000
Steps = Annotated[int, Field(ge=1, le=MAX_STEPS)]


class Diffusion(SyntheticTask):
    """A field in which each cell hands shares of its content to its present neighbours.

    The velocity is no input: it takes two frames to see, so the first frame is not scored.
    The other options are those of `tdtrain.data.SyntheticTask`.

    Args:
        frames: the frames in a sample.
        substeps: hand-overs between two frames.
        spread: the share that goes to all sides alike.
        drift: the most that goes with the sample's velocity.
        rollout: the frames of `rollout_mse`, each predicted from the predictions before.
    """

    time = True

    @checked
    def __init__(
        self,
        frames: Annotated[int, Field(ge=2, le=MAX_STEPS)] = 4,
        substeps: Steps = 1,
        spread: Share = 0.3,
        drift: Share = 0.6,
        rollout: Steps = 4,
        occupancy: Annotated[float, Field(gt=0, le=1)] = 0.8,
        shape: Sequence[PositiveInt] = (6, 6),
        **options: Any,
    ) -> None:
        if spread + drift > 1:
            raise UsageError(
                f"task.spread={spread} and task.drift={drift} add up to more than 1, so a cell would give "
                "more than it has. Lower them, and raise task.substeps for a faster field."
            )
        if frames * substeps > MAX_STEPS:
            raise UsageError(f"task.frames times task.substeps is past the limit of {MAX_STEPS:,} steps.")
        self.frames, self.substeps, self.rollout = frames, substeps, rollout
        self.spread, self.drift = spread, drift
        super().__init__(occupancy=occupancy, shape=shape, **options)

    def values_per_cell(self) -> int:
        return self.frames

    def generate(self, present: Tensor, rng: torch.Generator) -> Batch:
        start = torch.randn(present.shape, generator=rng, dtype=torch.float32)
        velocity = 2 * torch.rand(len(present), self.lattice.rank, generator=rng, dtype=torch.float32) - 1
        return _batch([start, *self.evolve(start, present, velocity, self.frames)], velocity)

    def generate_planes(self, planes: Planes) -> Batch:
        near = planes.widened(self.frames * self.substeps)  # nothing travels further
        start, rank = near.normal("start"), self.lattice.rank
        axes = [*[torch.tensor(0)] * (rank - 1), torch.arange(rank)]
        velocity = 2 * planes.uniform("velocity", axes) - 1
        frames = [start, *self.evolve(start, near.present, velocity, self.frames)]
        return _batch([planes.within(near, frame) for frame in frames], velocity)

    def evolve(self, field: Tensor, present: Tensor, velocity: Tensor, frames: int) -> Iterator[Tensor]:
        """The frames that follow `field`, `(B, *shape)`. Edges and absent cells are walls."""
        rank = self.lattice.rank
        for _ in range(frames):
            for _ in range(self.substeps):
                change = torch.zeros_like(field)
                for axis, length in enumerate(field.shape[1:]):
                    low, high = (1 + axis, 0, length - 1), (1 + axis, 1, length - 1)
                    push = self.drift * velocity[:, axis].view(-1, *[1] * rank)
                    up, down = ((self.spread / 2 + (sign * push).relu()) / rank for sign in (1, -1))
                    flow = up * field.narrow(*low) - down * field.narrow(*high)
                    flow = torch.where(present.narrow(*low) & present.narrow(*high), flow, 0)
                    change.narrow(*low).sub_(flow)
                    change.narrow(*high).add_(flow)
                field = field + change
            yield field

    def baselines(self) -> dict[str, Predict]:
        return super().baselines() | {"persistence": _last_frame}

    def findings(self, predict: Predict, batch_size: int) -> Findings:
        findings = super().findings(predict, batch_size)
        findings.test_metrics = {
            "rollout_mse": self.rollout_error(predict, batch_size),
            "rollout_mse_persistence": self.rollout_error(_last_frame, batch_size),
        }
        return findings

    def rollout_error(self, predict: Predict, batch_size: int) -> float:
        """The mean squared error over `rollout` frames, each predicted from the predictions before it."""
        total = count = 0.0
        for batch in self.batches("test", batch_size):
            assert batch.extra
            near, own = batch.slabs.widened(batch.x[:, -1, ..., 0], 1, self.rollout * self.substeps)
            present = ~near.isnan()
            for truth in self.evolve(near, present, batch.extra["velocity"], self.rollout):
                frame = predict(batch)[:, -1]
                total += (frame[..., 0] - truth[own])[present[own]].double().square().sum().item()
                count += present[own].sum().item()
                batch = batch._replace(x=torch.cat([batch.x[:, 1:], frame.unsqueeze(1)], 1))
        total, count = self.share.summed(torch.tensor([total, count], dtype=torch.float64)).tolist()
        return total / count


def _batch(frames: list[Tensor], velocity: Tensor) -> Batch:
    x, y = torch.stack(frames[:-1], 1), torch.stack(frames[1:], 1)
    y[:, 0] = torch.nan
    return Batch(x.unsqueeze(-1), y.unsqueeze(-1), extra={"velocity": velocity})


def _last_frame(batch: Batch) -> Tensor:
    return batch.x.nan_to_num()
