"""What is learned from the training steps before any gradient, and how it turns windows into batches."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch

from tdtrain.data.batch import Batch
from tdtrain.data.description import Description
from tdtrain.lattice.geometry import Lattice

from .baselines import BASELINES, Ridges, simple_forecast
from .calendars import Frequency
from .features import Inputs, correction_scale, token_ends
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
    ridges: Ridges
    anchor: str
    """The simple forecast that the model corrects."""
    quantiles: tuple[float, ...]
    band: np.ndarray
    """`(horizon, quantiles)` of the anchor's scaled errors: the untrained model's band."""
    inputs: Inputs
    dayfirst: bool | None
    first_unseen: int
    """The first step after validation, as a count of the frequency's unit since 1970."""

    @classmethod
    def restore(cls, description: Description) -> Self:
        facts, arrays = description.facts, description.arrays
        return cls(
            Layout.restore(facts, description.lattice),
            Frequency(**facts["frequency"]),
            Framing(**facts["framing"]),
            Scales(*(arrays[name] for name in Scales._fields)),
            Ridges(*(arrays[name] for name in Ridges._fields)),
            facts["anchor"],
            tuple(facts["quantiles"]),
            arrays["band"],
            Inputs(**facts["inputs"]),
            facts["dayfirst"],
            facts["first_unseen"],
        )

    def describe(self) -> Description:
        facts = self.layout.facts() | {
            "frequency": self.frequency._asdict(),
            "framing": self.framing._asdict(),
            "anchor": self.anchor,
            "quantiles": list(self.quantiles),
            "inputs": self.inputs._asdict(),
            "dayfirst": self.dayfirst,
            "first_unseen": self.first_unseen,
        }
        return Description(
            self.lattice,
            d_input=self.inputs.width(self.framing, len(self.layout.covariates)),
            d_output=self.framing.horizon * (1 + len(self.quantiles)),
            zero_head=True,
            steps=self.framing.time_tokens,
            facts=facts,
            arrays=self.scales._asdict() | self.ridges._asdict() | {"band": self.band},
        )

    @cached_property
    def lattice(self) -> Lattice:
        return self.layout.lattice(time=self.framing.time_tokens > 1)

    def batch(
        self, panel: Panel, origins: np.ndarray, future: bool = False, baselines: tuple[str, ...] = BASELINES
    ) -> Batch:
        """Only `x` and `present` span the lattice; the rest is `(B, series, horizon or 1, 1)`."""
        everything = Windows.cut(panel.history, origins, self.framing, self.scales)
        n_targets = len(self.layout.targets)
        windows = everything.channels(slice(n_targets))
        covariates = everything.channels(slice(n_targets, None))
        features = self.inputs.of_cells(
            windows, covariates, panel.calendar, token_ends(origins, self.framing)
        )
        active = ~np.isnan(windows.observed).all(-1).reshape(len(origins), 1, -1)
        present = None
        if (active != self.layout.exists.ravel()).any():
            present = self._on_lattice(active.repeat(self.framing.time_tokens, 1))
        y = np.full(windows.seasonal.shape, np.nan) if future else windows.targets(panel.history, origins)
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
            cells[:, :, self.layout.cells] = series
            series = cells
        return torch.from_numpy(series.reshape(*lead[: 1 + self.lattice.time], *self.lattice.shape, *rest))


def _by_series(array: np.ndarray) -> torch.Tensor:
    return torch.tensor(array).flatten(1, 2).unsqueeze(-1)
