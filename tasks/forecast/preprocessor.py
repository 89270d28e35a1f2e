"""What a forecasting run learns beside its weights."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from tdtrain.data.description import Description
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice

from ..panels.attributes import Attributes
from ..panels.panel import Schema
from ..panels.series import SeriesIndex, unused_name
from .baselines import BASELINES, Ridges
from .features import Inputs
from .lone_features import Typical
from .volatility import Following
from .windows import Scales, WindowSpec

METHOD = 2
"""The format of the facts and arrays. The first release's have no number."""


class Choice(NamedTuple):
    """The share of a baseline in the forecast, as validation chose it."""

    baseline: str | None = None
    weight: float = 0.0

    def __str__(self) -> str:
        if not self.baseline:
            return "model"
        return self.baseline if self.weight == 1 else f"mean of model and {self.baseline}"


@dataclass(frozen=True)
class Additions:
    """What the second method adds. The names are a stored format."""

    attributes: Attributes
    typical: Typical
    smoothers: list[str]
    constants: np.ndarray
    """`(keys, targets, 4)` for the smoothers."""
    negative: np.ndarray
    """`(keys, targets)`: whether a series was ever below 0."""
    pooled: np.ndarray
    """`(2, channels)`: the mean and standard deviation over all series."""
    stretch: np.ndarray
    """`(horizon, quantiles)`: the band's calibration."""
    profile: np.ndarray
    """`(keys, targets, season or 0)`: the usual shape over a season."""
    choice: Choice = field(default_factory=Choice)
    following: Following = field(default_factory=Following)


@dataclass(frozen=True)
class Preprocessor:
    """A run folder keeps this as its description's `facts` and `arrays`, so its names are a stored format."""

    schema: Schema
    spec: WindowSpec
    scales: Scales
    ridges: Ridges
    anchor: str
    """The simple forecast that the model corrects."""
    quantiles: tuple[float, ...]
    band: np.ndarray
    """`(horizon, quantiles)` of the anchor's scaled errors: the untrained model's band."""
    inputs: Inputs
    first_unseen: int
    """The first step after validation, in the frequency's ticks since 1970."""
    mixes: bool = True
    """A sample is all the series at one origin, and not one of them."""
    added: Additions | None = None
    d_input: int = 0

    @classmethod
    def restore(cls, description: Description) -> Self:
        facts, arrays, added = description.facts, description.arrays, None
        if (method := facts.get("method", 1)) > METHOD:
            raise UsageError(
                f"The run has task.method={method}, and this tdtrain knows {METHOD}. Upgrade it."
            )
        if method > 1:
            added = Additions(
                Attributes(*(arrays[name] for name in Attributes._fields)),
                Typical(**facts["typical"]),
                facts["smoothers"],
                **{name: arrays[name] for name in ("constants", "negative", "pooled", "stretch")},
                profile=arrays.get("profile", np.zeros((*arrays["negative"].shape, 0))),
                choice=Choice(**facts["choice"]),
                following=Following(**facts.get("following", {})),
            )
        return cls(
            Schema.restore(description),
            WindowSpec(**facts["framing"]),
            Scales(*(arrays[name] for name in Scales._fields)),
            Ridges(*(arrays[name] for name in Ridges._fields)),
            facts["anchor"],
            tuple(facts["quantiles"]),
            arrays["band"],
            Inputs(**facts["inputs"]),
            facts["first_unseen"],
            facts["chosen"]["mix"] if added else True,
            added,
            description.d_input,
        )

    def describe(self) -> Description:
        facts = self.schema.facts() | {
            "framing": self.spec._asdict(),
            "anchor": self.anchor,
            "quantiles": list(self.quantiles),
            "inputs": self.inputs._asdict(),
            "first_unseen": self.first_unseen,
        }
        arrays = self.scales._asdict() | self.ridges._asdict() | {"band": self.band}
        if added := self.added:
            facts |= {
                "method": METHOD,
                "chosen": {"mix": self.mixes},
                "typical": added.typical._asdict(),
                "smoothers": added.smoothers,
                "choice": added.choice._asdict(),
                "following": added.following._asdict(),
            }
            arrays |= self.index.arrays() | added.attributes._asdict()
            arrays |= {name: each for name, each in vars(added).items() if isinstance(each, np.ndarray)}
        return Description(
            self.lattice,
            d_input=self.d_input,
            d_output=(1 if self.index.future else self.spec.horizon) * (1 + len(self.quantiles)),
            zero_head=True,
            steps=self.spec.time_tokens,
            facts=facts,
            arrays=arrays,
        )

    @property
    def index(self) -> SeriesIndex:
        return self.schema.series

    @property
    def baselines(self) -> tuple[str, ...]:
        return (*BASELINES, *(self.added.smoothers if self.added else ()))

    @property
    def choice(self) -> Choice:
        return self.added.choice if self.added else Choice()

    @cached_property
    def cells(self) -> np.ndarray:
        """Where a sample's series lie in its flattened lattice, leaving aside any axis of leads."""
        return self.index.cells if self.mixes else np.zeros(1, int)

    @cached_property
    def lattice(self) -> Lattice:
        """With covariates known ahead, each step of the horizon is a cell, and all share their effects."""
        timed, horizon = self.spec.time_tokens > 1, self.spec.horizon
        if not self.mixes:
            return (
                Lattice([horizon], ["lead"], time=timed)
                if self.index.future
                else Lattice([1], ["series"], time=timed)
            )
        series = self.index.lattice(timed)
        if not self.index.future:
            return series
        valid = None if series.is_dense else series.mask.numpy()[..., None].repeat(horizon, -1)
        return Lattice(
            [*series.shape, horizon], [*series.names, unused_name("lead", series.names)], valid, timed
        )
