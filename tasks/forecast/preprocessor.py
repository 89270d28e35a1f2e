"""What is learned from the training steps before any gradient, and how it turns windows into batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch

from tdtrain.data.batch import Batch
from tdtrain.data.description import Description
from tdtrain.lattice.geometry import Lattice

from ..panels.observations import chunks
from ..panels.panel import Panel, Schema, SeriesIndex
from .baselines import BASELINES, Ridges, simple_forecast
from .features import Inputs, correction_scale, cycle_lengths, has_weekday_effects, token_ends
from .windows import Scales, Windows, WindowSpec, divide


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

    @classmethod
    def restore(cls, description: Description) -> Self:
        facts, arrays = description.facts, description.arrays
        return cls(
            Schema.restore(facts, description.lattice),
            WindowSpec(**facts["framing"]),
            Scales(*(arrays[name] for name in Scales._fields)),
            Ridges(*(arrays[name] for name in Ridges._fields)),
            facts["anchor"],
            tuple(facts["quantiles"]),
            arrays["band"],
            Inputs(**facts["inputs"]),
            facts["first_unseen"],
        )

    def describe(self) -> Description:
        facts = self.schema.facts() | {
            "framing": self.spec._asdict(),
            "anchor": self.anchor,
            "quantiles": list(self.quantiles),
            "inputs": self.inputs._asdict(),
            "first_unseen": self.first_unseen,
        }
        return Description(
            self.lattice,
            d_input=self.inputs.width(self.spec, len(self.index.covariates)),
            d_output=self.spec.horizon * (1 + len(self.quantiles)),
            zero_head=True,
            steps=self.spec.time_tokens,
            facts=facts,
            arrays=self.scales._asdict() | self.ridges._asdict() | {"band": self.band},
        )

    @property
    def index(self) -> SeriesIndex:
        return self.schema.series

    @cached_property
    def lattice(self) -> Lattice:
        return self.index.lattice(time=self.spec.time_tokens > 1)

    def batch(
        self, panel: Panel, origins: np.ndarray, future: bool = False, baselines: tuple[str, ...] = BASELINES
    ) -> Batch:
        """Only `x` and `present` span the lattice; the rest is `(B, series, horizon or 1, 1)`."""
        everything = Windows.cut(panel.observations, origins, self.spec, self.scales)
        n_targets = len(self.index.targets)
        windows = everything.channels(slice(n_targets))
        covariates = everything.channels(slice(n_targets, None))
        features = self.inputs.of_cells(windows, covariates, panel.calendar, token_ends(origins, self.spec))
        active = ~np.isnan(windows.observed).all(-1).reshape(len(origins), 1, -1)
        present = None
        if (active != self.index.exists.ravel()).any():
            present = self._on_lattice(active.repeat(self.spec.time_tokens, 1))
        y = (
            np.full(windows.seasonal.shape, np.nan)
            if future
            else windows.targets(panel.observations, origins)
        )
        extra = {name: simple_forecast(name, windows, self.ridges) for name in {*baselines, self.anchor}}
        extra |= {"scale": correction_scale(windows), "std": windows.std}
        return Batch(
            self._on_lattice(features), _by_series(y), present, {k: _by_series(v) for k, v in extra.items()}
        )

    def _on_lattice(self, series: np.ndarray) -> torch.Tensor:
        """`(B, tokens, series, ...)` to `(B, [T,] *shape, ...)`."""
        lead, rest = series.shape[:2], series.shape[3:]
        if series.shape[2] < self.lattice.n_cells:
            # np.zeros maps its pages only when they are written, so absent cells take no memory.
            cells = np.zeros((*lead, self.lattice.n_cells, *rest), series.dtype)
            cells[:, :, self.index.cells] = series
            series = cells
        return torch.from_numpy(series.reshape(*lead[: 1 + self.lattice.time], *self.lattice.shape, *rest))


def _by_series(array: np.ndarray) -> torch.Tensor:
    return torch.tensor(array).flatten(1, 2).unsqueeze(-1)


# How many values of training windows to read, at most. Past these, the windows are a random sample.
RIDGE_VALUES = 2**26
ANCHOR_VALUES = 2**24
GROUP_VALUES = 2**19

Examples = Iterator[tuple[Windows, np.ndarray]]


def fit_preprocessor(
    panel: Panel,
    spec: WindowSpec,
    training_origins: np.ndarray,
    stop: int,
    test_start: int,
    *,
    quantiles: tuple[float, ...],
    anchor: str,
    metric: str,
    calendar_features: bool,
) -> Preprocessor:
    scales = Scales.fit(panel.values, stop, spec.season)

    def examples(budget: int) -> Examples:
        size = scales.mean.size * (spec.context + spec.horizon)
        origins = np.sort(np.random.default_rng(0).permutation(training_origins)[: max(budget // size, 8)])
        for group in np.array_split(origins, min(len(origins) * size // GROUP_VALUES + 1, len(origins))):
            windows = Windows.cut(panel.observations, group, spec, scales).channels(
                slice(len(panel.index.targets))
            )
            yield windows, windows.targets(panel.observations, group)

    ridges = Ridges.fit(examples(RIDGE_VALUES), spec)
    if anchor == "best":
        anchor = _best_anchor(examples(ANCHOR_VALUES), ridges, metric)
    band = _band(examples(ANCHOR_VALUES), ridges, anchor, quantiles)
    inputs = Inputs(
        cycles=cycle_lengths(panel.calendar, spec.season, stop) if calendar_features else [],
        weekdays=calendar_features and has_weekday_effects(panel.calendar, stop),
        gaps=_has_gaps(panel, stop, scales),
        levels=anchor == "linear",
    )
    return Preprocessor(
        panel.schema,
        spec,
        scales,
        ridges,
        anchor,
        quantiles,
        band,
        inputs,
        panel.calendar.first + test_start * panel.calendar.frequency.every,
    )


def _best_anchor(examples: Examples, ridges: Ridges, metric: str) -> str:
    """`linear` is no candidate: it fits the training steps well, and fails outside their range."""
    totals = dict.fromkeys(("persistence", "seasonal", "mean", "local"), 0.0)
    for windows, targets in examples:
        for name in totals:
            forecast = simple_forecast(name, windows, ridges)
            error = divide(targets - forecast, windows.std) if metric.startswith("z_") else targets - forecast
            totals[name] += np.nansum(np.abs(error) ** (2 if metric.endswith("mse") else 1))
    return min(totals, key=totals.__getitem__)


def _band(examples: Examples, ridges: Ridges, anchor: str, quantiles: tuple[float, ...]) -> np.ndarray:
    band = np.zeros((ridges.linear.shape[1], len(quantiles)))
    if not quantiles:
        return band
    errors = []
    for windows, targets in examples:
        scale = correction_scale(windows)
        errors.append(divide(targets - simple_forecast(anchor, windows, ridges), scale)[scale[..., 0] > 0])
    for lead, at_lead in enumerate(np.concatenate(errors).T):
        if len(known := at_lead[~np.isnan(at_lead)]):
            band[lead] = np.quantile(known, quantiles)
    return band


def _has_gaps(panel: Panel, stop: int, scales: Scales) -> bool:
    values, trained = panel.values, ~np.isnan(scales.mean)
    return any((np.isnan(values[steps]) & trained).any() for steps in chunks(values, 0, stop))
