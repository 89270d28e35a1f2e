"""What is learned from the training steps before any gradient, and how it turns windows into batches."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch

from tdtrain.data.batch import Batch
from tdtrain.data.description import Description
from tdtrain.lattice.geometry import Lattice

from .baselines import baseline_forecasts
from .calendars import Frequency
from .cycles import cycle_features
from .features import cell_features, correction_scale, feature_count, token_ends
from .panel import Layout, Panel
from .scales import Scales
from .windows import Framing, Windows


@dataclass(frozen=True)
class Recipe:
    """A run folder keeps this as its description's `facts` and `arrays`, so its names are a stored format."""

    layout: Layout
    frequency: Frequency
    framing: Framing
    scales: Scales
    ridge: np.ndarray
    anchor: str
    """The baseline that the model corrects."""
    quantiles: tuple[float, ...]
    band: np.ndarray
    """`(horizon, quantiles)` of the anchor's scaled errors: the untrained model's band."""
    cycles: list[float]
    gap_flags: bool
    """Whether training had missing inputs, without which a model cannot learn what their flags mean."""
    dayfirst: bool | None

    @classmethod
    def restore(cls, description: Description) -> Self:
        facts, arrays = description.facts, description.arrays
        return cls(
            Layout.restore(facts, description.lattice),
            Frequency(**facts["frequency"]),
            Framing(**facts["framing"]),
            Scales(*(arrays[name] for name in Scales._fields)),
            arrays["ridge"],
            facts["anchor"],
            tuple(facts["quantiles"]),
            arrays["band"],
            facts["cycles"],
            facts["gap_flags"],
            facts["dayfirst"],
        )

    def describe(self) -> Description:
        facts = self.layout.facts() | {
            "frequency": self.frequency._asdict(),
            "framing": self.framing._asdict(),
            "anchor": self.anchor,
            "quantiles": list(self.quantiles),
            "cycles": self.cycles,
            "gap_flags": self.gap_flags,
            "dayfirst": self.dayfirst,
        }
        return Description(
            self.lattice,
            d_input=feature_count(self.framing, len(self.layout.covariates), self.cycles, self.gap_flags),
            d_output=self.framing.horizon * (1 + len(self.quantiles)),
            zero_head=True,
            steps=self.framing.time_tokens,
            facts=facts,
            arrays=self.scales._asdict() | {"ridge": self.ridge, "band": self.band},
        )

    @cached_property
    def lattice(self) -> Lattice:
        return self.layout.lattice(time=self.framing.time_tokens > 1)

    def batch(self, panel: Panel, origins: np.ndarray, future: bool = False) -> Batch:
        """Only `x` and `present` span the lattice; the rest is `(B, series, horizon or 1, 1)`."""
        everything = Windows.cut(panel.history, origins, self.framing, self.scales)
        n_targets = len(self.layout.targets)
        windows = everything.channels(slice(n_targets))
        covariates = everything.channels(slice(n_targets, None))
        cycles = cycle_features(panel.calendar, self.cycles, token_ends(origins, self.framing))
        features = cell_features(windows, covariates, cycles, self.gap_flags)
        active = ~np.isnan(windows.observed).all(-1).reshape(len(origins), 1, -1)
        present = None
        if (active != self.layout.exists.ravel()).any():
            present = self._on_lattice(active.repeat(self.framing.time_tokens, 1))
        y = np.full(windows.seasonal.shape, np.nan) if future else windows.targets(panel.history, origins)
        extra = baseline_forecasts(windows, self.ridge) | {"scale": correction_scale(windows), "std": windows.std}
        return Batch(self._on_lattice(features), _by_series(y), present, {k: _by_series(v) for k, v in extra.items()})

    def _on_lattice(self, series: np.ndarray) -> torch.Tensor:
        """`(B, tokens, series, ...)` to `(B, [T,] *shape, ...)`."""
        lead, rest = series.shape[:2], series.shape[3:]
        if series.shape[2] < self.lattice.n_cells:
            # np.zeros maps its pages only when they are written, so absent cells take no memory.
            cells = np.zeros((*lead, self.lattice.n_cells, *rest), series.dtype)
            cells[:, :, self.layout.cells] = series
            series = cells
        return torch.from_numpy(series.reshape(*lead[: 1 + self.lattice.time], *self.lattice.shape, *rest))


def _by_series(array: np.ndarray) -> torch.Tensor:
    return torch.tensor(array).flatten(1, 2).unsqueeze(-1)
