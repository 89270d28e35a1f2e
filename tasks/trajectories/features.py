"""What the model sees: a few frames, the constant fields and the parameters, all as channels."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdtrain.data import Description, Scaling
from tdtrain.data.share import WHOLE, Share
from tdtrain.errors import UsageError, note
from tdtrain.lattice.geometry import Lattice

from ..values import needs_double
from .reading import Trajectory, sources_of
from .source import Source, Variable

SCALED_FROM = 2**25, 512  # the most values, and the most pairs of frames, that the scaling is measured on
WIDE_RANGE = 10  # a positive parameter that spans more than this factor is given as its logarithm
SAME_INTERVAL = 0.02
TOKENS = 1024  # the most that `model.patch=auto` leaves, unless the patch would be wider than WIDEST_PATCH
WIDEST_PATCH = 8


class Features(NamedTuple):
    """Plain data, which a run keeps among its facts."""

    context: int
    fields: list[list[Any]]
    """The name, channels and order of each."""
    constants: list[list[Any]]
    parameters: list[str]
    logarithms: list[str]
    intervals: Sequence[float] = ()
    """The times between frames, in the training files that give them."""
    precision: str = "float32"
    """`float64` for data that float32 would blur."""

    @classmethod
    def fit(cls, trajectories: Sequence[Trajectory], context: int) -> "Features":
        first = trajectories[0].source
        plain = cls(context, _listed(first.fields), _listed(first.constants), sorted(first.parameters), [])
        sources = sources_of(trajectories)
        settings = [
            np.concatenate([source.parameters.get(name, []) for source in sources])
            for name in plain.parameters
        ]
        if any(source.precision == "float64" for source in sources) or any(
            needs_double(own[:, None]) for own in settings
        ):
            plain = plain._replace(precision="float64")
        for source in sources:
            plain.align(source, first)
        intervals = sorted(
            {float(f"{interval:.3g}") for interval in map(Source.interval, sources) if interval}
        )
        if intervals and intervals[-1] > (1 + SAME_INTERVAL) * intervals[0]:
            note(
                f"The files' frames lie from {intervals[0]:g} to {intervals[-1]:g} apart in time. "
                "The model is not told, unless a parameter says so."
            )
        plain = plain._replace(intervals=intervals)
        values = np.array([plain.parameter_values(trajectory) for trajectory in trajectories]).T
        wide = [0 < WIDE_RANGE * column.min() < column.max() for column in values]
        return plain._replace(
            logarithms=[name for name, is_wide in zip(plain.parameters, wide, strict=True) if is_wide]
        )

    @property
    def n_channels(self) -> int:
        return sum(channels for _, channels, _ in self.fields)

    def align(self, source: Source, first: Source | None = None) -> None:
        """Put a file's variables in this order, or say how it differs. A lone field may have any name."""
        if len(source.fields) == len(self.fields) == 1 and (source.arrays is not None or not first):
            source.fields = [source.fields[0]._replace(name=self.fields[0][0])]
        source.precision = self.precision
        found = _sizes(_listed(source.fields), _listed(source.constants), source.parameters)
        wanted = _sizes(self.fields, self.constants, self.parameters)
        if found != wanted:
            has, lacks = (
                ", ".join(sorted(a - b)) or "nothing" for a, b in ((found, wanted), (wanted - found, set()))
            )
            raise UsageError(
                f"Beside {first or 'the run'}, {source} lacks {lacks}, and adds {has}. "
                "All data needs the same variables; task.ignore leaves some out."
            )
        for variables, listed in ((source.fields, self.fields), (source.constants, self.constants)):
            names = [name for name, *_ in listed]
            variables[:] = [{variable.name: variable for variable in variables}[name] for name in names]

    def other_interval(self, source: Source) -> str | None:
        """How its frames lie apart, if the training files' all lie otherwise."""
        own = source.interval()
        if (
            own
            and self.intervals
            and all(abs(own / interval - 1) > SAME_INTERVAL for interval in self.intervals)
        ):
            step = self.intervals[0]
            return f"The frames of {source} lie {own:.3g} apart in time, but the model steps by {step:g}."
        return None

    def parameter_values(self, trajectory: Trajectory) -> list[float]:
        values = {
            name: float(trajectory.source.parameters[name][trajectory.number]) for name in self.parameters
        }
        for name, value in values.items():
            if not math.isfinite(value) or (name in self.logarithms and value <= 0):
                kind = "positive, as in training" if name in self.logarithms else "finite"
                raise UsageError(f"The parameter {name} of {trajectory} is {value}. It must be {kind}.")
        return [math.log(value) if name in self.logarithms else value for name, value in values.items()]

    def read(
        self, trajectory: Trajectory, start: int, ahead: int, lattice: Lattice, share: Share = WHOLE
    ) -> tuple[Tensor, Tensor]:
        """The input for predicting frame `start`, and that frame with the next, `(*shape, ahead · C)`."""
        source, number = trajectory
        frames, constants = source.read(number, start - self.context, start + ahead, share.slab)
        parameters = np.array(self.parameter_values(trajectory), self.precision)
        everywhere = np.broadcast_to(parameters, (*constants.shape[:-1], len(parameters)))
        x = np.concatenate([*frames[: self.context], constants, everywhere], -1)
        y = np.concatenate([x[..., :0], *frames[self.context :]], -1)
        if not lattice.is_dense:
            absent = ~share.cut(lattice.mask.numpy(), 0)
            x[absent] = y[absent] = 0
        if not (np.isfinite(x).all() and np.isfinite(y).all()):
            raise UsageError(
                f"Frames {start - self.context} to {start + ahead - 1} of {trajectory} hold NaN or infinity, "
                "or a missing code. Only cells that are missing in all the data can be left out."
            )
        if not lattice.is_dense:
            y[absent] = np.nan
        return torch.from_numpy(x), torch.from_numpy(y)

    def last_frame(self, x: Tensor) -> Tensor:
        return x[..., (self.context - 1) * self.n_channels : self.context * self.n_channels]

    def advanced(self, x: Tensor, frame: Tensor) -> Tensor:
        """The input one step later."""
        seen = self.context * self.n_channels
        return torch.cat([x[..., self.n_channels : seen], frame, x[..., seen:]], -1)

    def channel_names(self, axes: tuple[str, ...]) -> list[str]:
        variables = (Variable(name, (), channels, order) for name, channels, order in self.fields)
        return [name for variable in variables for name in variable.channel_names(axes)]


def describe(features: Features, training: Sequence[Trajectory], lattice: Lattice) -> Description:
    """The scaling comes from pairs of frames spread evenly over the training trajectories."""
    pair, channels = features._replace(context=1), features.n_channels
    count = max(min(SCALED_FROM[0] // (2 * lattice.n_cells * channels), SCALED_FROM[1]), 8)
    chosen = [i * len(training) // count for i in range(count)]
    shares = np.random.default_rng(0).random(count)
    frames = [
        1 + int(share * (training[row].source.length - 1)) for row, share in zip(chosen, shares, strict=True)
    ]

    @cache  # in small data, the same pair is drawn many times
    def cells(row: int, frame: int) -> np.ndarray:
        x, y = pair.read(training[row], frame, 1, lattice)
        return lattice.gather(torch.cat([y - pair.last_frame(x), x], -1)).numpy()

    scaling = Scaling.fit(map(cells, chosen, frames))
    given = np.array([features.parameter_values(trajectory) for trajectory in training], features.precision)
    of_parameters = Scaling.fit([given]) if features.parameters else Scaling([], [])
    constants = slice(2 * channels, len(scaling.mean) - len(features.parameters))
    inputs = Scaling(
        *(
            moments[channels : 2 * channels] * features.context + moments[constants] + own
            for moments, own in zip(scaling, of_parameters, strict=True)
        )
    )
    # The model's output is the change, so that an output of 0 is persistence.
    changes = Scaling([0.0] * channels, np.hypot(scaling.mean, scaling.std)[:channels].tolist())
    return Description(
        lattice,
        len(inputs.mean),
        channels,
        input_scaling=inputs,
        output_scaling=changes,
        zero_head=True,
        patch=_patch(lattice),
        facts={"features": features._asdict()},
    )


def valid_cells(trajectory: Trajectory) -> np.ndarray | None:
    """Cells that are NaN in the first frame, such as land or an obstacle, do not exist."""
    valid = ~np.isnan(trajectory.source.read(trajectory.number, 0, 1).frames[0]).any(-1)
    if not valid.any():
        raise UsageError(f"The first frame of {trajectory} is NaN in every cell.")
    return None if valid.all() else valid


def _patch(lattice: Lattice) -> int:
    patch = 2 if lattice.rank > 1 and max(lattice.shape) >= 20 else 1
    while patch < WIDEST_PATCH and math.prod(-(-length // patch) for length in lattice.shape) > TOKENS:
        patch *= 2
    return patch


def _listed(variables: Sequence[Variable]) -> list[list[Any]]:
    return [[variable.name, variable.channels, variable.order] for variable in variables]


def _sizes(fields: list[list[Any]], constants: list[list[Any]], parameters: Any) -> set[str]:
    described = {f"the field {name} of {channels} channel(s)" for name, channels, _ in fields}
    described |= {f"the constant field {name} of {channels} channel(s)" for name, channels, _ in constants}
    return described | {f"the parameter {name}" for name in parameters}
