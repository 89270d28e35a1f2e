"""Feeding a model its own predictions, and scoring the result against the truth and against persistence."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tdtrain.data import Batch
from tdtrain.data.share import Share
from tdtrain.data.task import Findings, Predict
from tdtrain.errors import note
from tdtrain.lattice.geometry import Lattice

from .features import Features
from .figures import animation, energy_spectrum, lead_time_figure, middle_plane, spectrum_figure
from .objective import vrmse
from .reading import Trajectory

BLOWN_UP = 10  # a VRMSE this many times that of persistence, and of a frame's own mean


def rolled_out(
    step: Callable[[Tensor], Tensor], features: Features, x: Tensor, count: int
) -> Iterator[Tensor]:
    """One frame after another, `(B, *shape, C)`. `step` maps an input to the next frame."""
    for _ in range(count):
        yield (frame := step(x))
        x = features.advanced(x, frame)


def rollout_findings(
    predict: Predict,
    features: Features,
    lattice: Lattice,
    trajectories: Sequence[Trajectory],
    start: int,
    steps: int,
    batch_size: int,
    share: Share,
) -> Findings:
    """Each trajectory is rolled out from frame `start`. Only one frame of each is in memory at a time."""
    channels = features.channel_names(lattice.names)
    errors = torch.zeros(2, len(trajectories), steps, len(channels), dtype=torch.float64)
    spectra: list[Tensor] = []
    planes: list[np.ndarray] = []

    def step(x: Tensor) -> Tensor:
        return predict(Batch(x, features.last_frame(x)))

    for first in range(0, len(trajectories), batch_size):
        own = trajectories[first : first + batch_size]
        x = torch.stack([features.read(trajectory, start, 0, lattice, share)[0] for trajectory in own])
        for lead, frame in enumerate(rolled_out(step, features, x, steps)):
            y = torch.stack(
                [
                    features._replace(context=1).read(trajectory, start + lead, 1, lattice, share)[1]
                    for trajectory in own
                ]
            )
            for row, prediction in zip(errors, (frame, features.last_frame(x)), strict=True):
                row[first : first + len(own), lead] = vrmse(prediction.double(), y.double(), slabs=share)
            if not first:
                planes.append(middle_plane(y[0], frame[0], lattice, share))
        spectra.append(torch.stack([energy_spectrum(field, lattice, share) for field in (y, frame)]))

    model, persistence = errors.nan_to_num(nan=torch.inf, posinf=torch.inf)
    blown = (model > BLOWN_UP * persistence.clamp(min=1)).any(2)  # (trajectories, steps)
    if count := int(blown.any(1).sum()):
        worst, lead = min(blown.nonzero().tolist(), key=lambda at: at[1])
        note(
            f"{count:,} of the {len(trajectories):,} test rollouts blew up, first {trajectories[worst]} at "
            f"step {lead + 1}. rollout_vrmse includes them. Training with task.unroll=4 may steady the model."
        )
    by_lead = pd.DataFrame(
        {"step": range(1, steps + 1), "vrmse": model.mean((0, 2)), "persistence": persistence.mean((0, 2))}
        | {"blown_up": blown.cummax(1).values.sum(0)}
        | {f"vrmse_{name}": model[..., c].mean(0) for c, name in enumerate(channels)}
    )
    by_trajectory = pd.DataFrame(
        {
            "file": [
                trajectory.source.path.name if trajectory.source.path else "" for trajectory in trajectories
            ],
            "trajectory": [trajectory.number for trajectory in trajectories],
            "rollout_vrmse": model.mean((1, 2)),
            "persistence": persistence.mean((1, 2)),
            "blown_up": blown.any(1),
        }
    )
    return Findings(
        figures={
            "lead_time": lead_time_figure(model.mean(2).numpy(), persistence.mean(2).numpy(), count),
            "spectrum": spectrum_figure(torch.cat(spectra, 1).mean(1).numpy(), channels, steps),
        },
        tables={"lead_time": by_lead, "rollouts": by_trajectory},
        test_metrics={"rollout_vrmse": float(model.mean()), "blown_up": count},
        baseline_metrics={"persistence": {"rollout_vrmse": float(persistence.mean()), "blown_up": 0}},
        animations={"rollout": animation(planes, lattice.names[:2], channels[0])},
    )
