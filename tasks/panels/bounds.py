"""The lowest and highest values that a series can take, as far as its data shows."""

from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import AfterValidator, FiniteFloat

from .observations import Values, chunks

LEAST_VALUES, LEAST_SHARE = 10, 0.01  # that lie at an extreme, for it to be a bound
NEAR = 0.02  # of a target's range
Pair = tuple[FiniteFloat | None, FiniteFloat | None]


def _in_order(pair: Pair) -> Pair:
    low, high = pair
    if low is not None and high is not None and low >= high:
        raise ValueError("the lowest value comes first, and must be less than the highest")
    return pair


BoundsKey = Literal["auto"] | Annotated[Pair, AfterValidator(_in_order)] | None
"""The type of `task.bounds`."""


class Bounds(NamedTuple):
    """Each is `(keys, targets, 3)`, for a bound of three kinds, and is infinite where a series has none.

    The kinds are 0, for a series that was never negative; an extreme at which the series itself has often
    stood; and an extreme that its target's series crowd against.
    """

    floors: np.ndarray
    ceilings: np.ndarray
    slack: np.ndarray
    """How far a later value may pass a bound without disproving it."""

    @classmethod
    def given(cls, pair: Pair | None, shape: tuple[int, ...]) -> Self:
        low, high = pair or (None, None)
        ends = -np.inf if low is None else low, np.inf if high is None else high, np.inf
        return cls(*(np.full((*shape, 3), end, float) for end in ends))

    @classmethod
    def fit(cls, values: Values, stop: int, n_targets: int) -> Self:
        """From the steps before `stop`."""
        lowest, highest = np.full((2, values.shape[1], n_targets), np.nan)
        for steps in chunks(values, 0, stop):
            chunk = values[steps][..., :n_targets]
            lowest = np.fmin(lowest, np.fmin.reduce(chunk))
            highest = np.fmax(highest, np.fmax.reduce(chunk))
        own = np.stack([lowest, highest])
        shared = np.stack([np.fmin.reduce(lowest), np.fmax.reduce(highest)])[:, None]
        spread = shared[1] - shared[0]
        # A small series lies near the lowest value of a panel that has large ones, and shows nothing by it.
        is_wide = highest - lowest > spread / 2
        counts, at_own, near_shared = np.zeros((3, 2, *own.shape))  # by half of the steps, and by end
        for half, (start, end) in enumerate([(0, stop // 2), (stop // 2, stop)]):
            for steps in chunks(values, start, end):
                chunk = values[steps][:, None, :, :n_targets]
                counts[half] += (~np.isnan(chunk)).sum(0)
                at_own[half] += (chunk == own).sum(0)
                near_shared[half] += (np.abs(chunk - shared) <= NEAR * spread).sum(0)
        stands = _is_often(at_own.sum(0), counts.sum(0)) & (lowest < highest)
        # In both halves, since a trend is near its extreme only at one end.
        crowds = _is_often(*((part * is_wide).sum(2, keepdims=True) for part in (near_shared, counts))).all(0)
        none = np.array([-np.inf, np.inf])[:, None, None]
        zero = np.stack([np.where(lowest < 0, -np.inf, 0), np.full_like(lowest, np.inf)])
        kinds = np.broadcast_arrays(zero, np.where(stands, own, none), np.where(crowds, shared, none))
        floors, ceilings = np.stack(kinds, -1)
        slack = np.nan_to_num(NEAR * spread)[..., None] * [0, 0, 1]
        return cls(floors, ceilings, np.broadcast_to(slack, floors.shape).copy())

    @property
    def of_new_series(self) -> "Bounds":
        """`(3,)`: a floor at 0, and what all the known series share."""
        floors, ceilings = self.floors[..., 2].min(), self.ceilings[..., 2].max()
        return Bounds(
            np.array([0, -np.inf, floors]), np.array([np.inf, np.inf, ceilings]), self.slack.max((0, 1))
        )

    def widest(self, exists: np.ndarray) -> list[float | None]:
        """The bounds that all the series keep to, as `task.bounds` spells them."""
        ends = self.floors.max(-1)[exists].min(), self.ceilings.min(-1)[exists].max()
        return [float(end) if np.isfinite(end) else None for end in ends]

    def disproved_at(self, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """For `floors` and `ceilings`: the first step whose value lies beyond, or one that never comes."""
        never, n_targets = np.iinfo(int).max, self.floors.shape[1]
        first = np.full((2, *self.floors.shape), never)
        for steps in chunks(values, 0, values.shape[0]):
            chunk = values[steps][..., :n_targets, None]
            beyond = np.stack([chunk < self.floors - self.slack, chunk > self.ceilings + self.slack])
            if beyond.any():
                first = np.minimum(first, np.where(beyond.any(1), steps.start + beyond.argmax(1), never))
        return first[0], first[1]


def _is_often(hits: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return hits >= np.maximum(LEAST_VALUES, LEAST_SHARE * counts)
