"""What a forecasting run learns beside its weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from tdtrain.data.description import Description
from tdtrain.lattice.geometry import Lattice

from ..panels.attributes import Attributes
from ..panels.bounds import Bounds
from ..panels.panel import Schema
from ..panels.periods import Period, restore_periods, stored_periods
from ..panels.series import SeriesIndex, unused_name
from .baselines import Ridges
from .climatology import Climatology
from .covariates import Covariates
from .features import Inputs
from .retired import VolatilityScaling
from .series_features import TypicalChange
from .windows import Scales, WindowSpec

# The fields that are stored as they are.
FACTS = ("mix", "training_keys", "baselines", "anchor", "metric", "splits_blank_end")
ARRAYS = ("constants", "band")
ARRAY_GROUPS: dict[str, Any] = {
    "scales": Scales,
    "bounds": Bounds,
    "attributes": Attributes,
    "ridges": Ridges,
    "climatology": Climatology,
}


class Choice(NamedTuple):
    """The share of a baseline in the forecast, as validation chose it."""

    baseline: str | None = None
    weight: float = 0.0

    def __str__(self) -> str:
        if not self.baseline:
            return "model"
        return self.baseline if self.weight == 1 else f"mean of model and {self.baseline}"


class Calibration(NamedTuple):
    """What validation made of the trained weights."""

    choice: Choice
    stretch: np.ndarray
    """`(horizon, quantiles)`: how far each quantile moves, in widths of the band."""
    volatility: VolatilityScaling | None = None


@dataclass(frozen=True)
class Preprocessor:
    """A run folder keeps this as its description's `facts` and `arrays`, so its names are a stored format."""

    schema: Schema
    spec: WindowSpec
    mix: bool
    """A sample is all the series at one origin, and not one of them."""
    quantiles: tuple[float, ...]
    training_keys: dict[str, Any]
    """The keys that have had their effect once the run is trained."""
    seen: list[Period]
    """What the weights were trained and validated on, in this run and in those that it started from."""
    inputs: Inputs
    scales: Scales
    typical: TypicalChange
    bounds: Bounds
    attributes: Attributes
    covariates: Covariates
    climatology: Climatology
    periodic: list[str]
    baselines: list[str]
    constants: np.ndarray
    """`(keys, targets, 4)` for exponential smoothing."""
    ridges: Ridges
    band: np.ndarray
    """`(horizon, quantiles)` of the anchor's scaled errors: the untrained model's band."""
    anchor: str = "persistence"
    """The simple forecast that the model corrects."""
    metric: str = "mae"
    d_input: int = 0
    splits_blank_end: bool = False
    """The shares of the split count the steps after the last target too."""
    calibration: Calibration | None = None
    profiles: np.ndarray | None = None
    """Only a migrated run has these, or its calibration a `volatility`."""

    @classmethod
    def restore(cls, description: Description) -> Self:
        facts, arrays, calibration = description.facts, description.arrays, None
        if "choice" in facts:
            volatility = VolatilityScaling(**facts["volatility"]) if "volatility" in facts else None
            calibration = Calibration(Choice(**facts["choice"]), arrays["stretch"], volatility)
        plain: dict[str, Any] = {name: facts[name] for name in FACTS} | {
            name: arrays[name] for name in ARRAYS
        }
        groups = {name: kind(*(arrays[part] for part in kind._fields)) for name, kind in ARRAY_GROUPS.items()}
        return cls(
            schema=Schema.restore(description),
            spec=WindowSpec(**facts["framing"]),
            quantiles=tuple(facts["quantiles"]),
            seen=restore_periods(description),
            inputs=Inputs(**facts["inputs"]),
            typical=TypicalChange(**facts["typical"]),
            covariates=Covariates(**facts["of_covariates"]),
            d_input=description.d_input,
            periodic=list(description.lattice.periodic),
            calibration=calibration,
            profiles=arrays.get("profiles"),
            **plain | groups,
        )

    def describe(self) -> Description:
        facts, arrays = stored_periods(self.seen)
        facts |= self.schema.facts() | {name: getattr(self, name) for name in FACTS}
        facts |= {
            "framing": self.spec._asdict(),
            "quantiles": list(self.quantiles),
            "inputs": self.inputs._asdict(),
            "typical": self.typical._asdict(),
            "of_covariates": self.covariates._asdict(),
        }
        arrays |= self.index.arrays() | {name: getattr(self, name) for name in ARRAYS}
        for name in ARRAY_GROUPS:
            arrays |= getattr(self, name)._asdict()
        if self.profiles is not None:
            arrays["profiles"] = self.profiles
        if self.calibration:
            choice, arrays["stretch"], volatility = self.calibration
            facts |= {"choice": choice._asdict()} | (
                {"volatility": volatility._asdict()} if volatility else {}
            )
        return Description(
            self.lattice,
            d_input=self.d_input,
            d_output=(1 if self.index.future else self.spec.horizon) * (1 + len(self.quantiles)),
            zero_head=True,
            steps=self.spec.time_tokens,
            labels=self.index.labels_on(self.lattice) if self.mix else {},
            facts=facts,
            arrays=arrays,
        )

    @property
    def index(self) -> SeriesIndex:
        return self.schema.series

    @property
    def choice(self) -> Choice:
        return self.calibration.choice if self.calibration else Choice()

    @cached_property
    def cells(self) -> np.ndarray:
        """Where a sample's series lie in its flattened lattice, leaving aside any axis of leads."""
        return self.index.cells if self.mix else np.zeros(1, int)

    @cached_property
    def lattice(self) -> Lattice:
        """With covariates known ahead, each step of the horizon is a cell, and all share their effects."""
        timed, horizon = self.spec.time_tokens > 1, self.spec.horizon
        if not self.mix:
            size, name = (horizon, "lead") if self.index.future else (1, "series")
            return Lattice([size], [name], time=timed)
        series = self.index.lattice(timed)
        shape, names, valid = series.shape, series.names, series.mask.numpy()
        if self.index.future:
            shape, names = (*shape, horizon), (*names, unused_name("lead", names))
            valid = valid[..., None].repeat(horizon, -1)
        return Lattice(shape, names, None if series.is_dense else valid, timed, self.periodic)
