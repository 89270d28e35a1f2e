"""From a panel's windows to the model's batches: of all the series at once, or of one series at a time."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tdtrain.data.batch import Batch

from ..panels.attributes import label_codes
from ..panels.bounds import Bounds, BoundsKey
from ..panels.observations import Observations
from ..panels.panel import Panel
from ..panels.scores import Quantities
from .baselines import simple_forecast
from .climatology import CLIMATIC
from .features import correction_scale, token_ends
from .preprocessor import Preprocessor
from .retired import profile_at
from .series_features import change_scale, history_features, joined, lead_features
from .smoothing import SMOOTHERS, smoothed_forecasts, typical
from .windows import PickedSeries, Picks, Scales, Windows, divide

Source = Observations | PickedSeries


def batcher_for(fitted: Preprocessor, panel: Panel, **options: Any) -> "Batcher":
    return (JointBatcher if fitted.mix else SeriesBatcher)(fitted, panel, **options)


class Batcher(ABC):
    """`panel` may have more series than the run that `fitted` is from."""

    n_targets: int
    """Of one window. Its other channels are the past and then the future covariates."""

    def __init__(self, fitted: Preprocessor, panel: Panel, bounds: BoundsKey = "auto") -> None:
        self.fitted, self.panel, self.index = fitted, panel, panel.index
        self._keys, n_targets = fitted.index.keys_in(panel.index), len(panel.index.targets)
        self.known = (self._keys[:, None] * n_targets + np.arange(len(fitted.index.targets))).ravel()
        """Where the run's own series are among the panel's."""
        self.scales = Scales(*(self._placed(scale, np.nan) for scale in fitted.scales))
        self.target_scales = Scales(*(scale[:, :n_targets] for scale in self.scales))
        self.quantities = Quantities.of(self.index, fitted.schema.conventions.wide, *self.target_scales[:2])
        self.bounds = (
            Bounds(*map(self._placed, fitted.bounds, fitted.bounds.of_new_series))
            if bounds == "auto"
            else Bounds.given(bounds, self.index.exists.shape)
        )

    @property
    def values_per_window(self) -> int:
        _, keys, channels = self.panel.values.shape
        series = keys * channels if self.fitted.mix else 1 + channels - len(self.index.targets)
        return series * (self.fitted.spec.context + self.fitted.spec.horizon)

    def cut(self, picks: Picks, stop: int) -> tuple[Windows, np.ndarray]:
        """The windows of the targets alone, and what follows them up to `stop`."""
        source, everything = self._read(picks)
        windows = everything.channels(slice(self.n_targets))
        return windows, windows.targets(source, picks.origins, stop)

    def scale(self, windows: Windows, picks: Picks) -> np.ndarray:
        """The unit of the model's correction. It is 0 for a constant series."""
        return np.hypot(self._own_scale(windows, picks), self.fitted.typical.guess(windows))

    def series(self, picks: Picks) -> np.ndarray:
        """`(windows or 1, keys, targets, 1)`: the number of the series whose past each window shows."""
        return self._of(np.arange(self.index.exists.size).reshape(*self.index.exists.shape, 1), picks)

    def simple_forecasts(
        self, names: Collection[str], windows: Windows, picks: Picks
    ) -> dict[str, np.ndarray]:
        fitted, found = self.fitted, dict[str, np.ndarray]()
        if {*names} & {*CLIMATIC}:
            own = fitted.climatology._replace(departures=self._of(self._departures, picks))
            found |= own.forecasts(windows, picks.origins, self.panel.calendar)
        if smoothers := [name for name in SMOOTHERS if name in names]:
            constants = self._of(self._constants, picks)
            found |= smoothed_forecasts(windows, constants, fitted.spec.season, smoothers)
        if found:
            floor, ceiling = self._limits(picks)
            found = {name: forecast.clip(floor, ceiling) for name, forecast in found.items()}
        return {
            name: found[name] if name in found else simple_forecast(name, windows, fitted.ridges)
            for name in sorted(names)
        }

    def batch(self, picks: Picks, stop: int, baselines: Iterable[str] = ()) -> Batch:
        """Only `x` and `present` span the lattice; the rest is `(B, series, horizon or 1, 1)`.

        Targets from `stop` on are hidden.
        """
        fitted, (source, everything) = self.fitted, self._read(picks)
        windows = everything.channels(slice(self.n_targets))
        scale, (floor, ceiling) = self.scale(windows, picks), self._limits(picks)
        names = {*baselines, fitted.anchor, fitted.choice.baseline or fitted.anchor}
        extra = self.simple_forecasts(names, windows, picks)
        extra |= {"scale": scale, "std": windows.std, "level": windows.level, "spread": windows.spread}
        extra |= {"floor": floor, "ceiling": ceiling, "series": self.series(picks)}
        extra["origin"] = picks.origins[:, None, None, None]
        if scaling := fitted.calibration and fitted.calibration.volatility:
            extra["volatility"] = scaling.volatility(windows, fitted.spec.season, scale)

        def by_series(array: np.ndarray) -> torch.Tensor:
            whole = np.broadcast_to(array, (*scale.shape[:-1], array.shape[-1]))
            return torch.tensor(whole.reshape(len(whole), -1, array.shape[-1], 1)[:, self._members])

        features = self._features(source, everything, picks, scale, extra[fitted.anchor])
        return Batch(
            self._on_lattice(features[:, :, self._members]),
            by_series(windows.targets(source, picks.origins, stop)),
            self._present(windows, picks),
            {name: by_series(array) for name, array in extra.items()},
        )

    @abstractmethod
    def _read(self, picks: Picks) -> tuple[Source, Windows]:
        """The windows of every channel, and where to read what follows them."""

    @abstractmethod
    def _of(self, array: np.ndarray, picks: Picks) -> np.ndarray:
        """`(keys, targets, ...)` to `(windows or 1, keys, targets, ...)`, for the series of the windows."""

    @abstractmethod
    def _own_scale(self, windows: Windows, picks: Picks) -> np.ndarray:
        """How much each window moves."""

    @abstractmethod
    def _history(self, windows: Windows, scale: np.ndarray) -> np.ndarray:
        """`(windows, tokens, keys, targets, features)` of the targets' past."""

    @abstractmethod
    def _identity(self, picks: Picks, scale: np.ndarray) -> list[np.ndarray]:
        """Features that tell the model which series it forecasts."""

    @cached_property
    def _members(self) -> Any:
        """Those of a window's series that the model is shown."""
        return slice(None)

    def _present(self, windows: Windows, picks: Picks) -> torch.Tensor | None:
        return None

    def _on_lattice(self, series: np.ndarray) -> torch.Tensor:
        """`(B, tokens, series, [horizon,] ...)` to `(B, [T,] *shape, ...)`."""
        lattice, features = self.fitted.lattice, series.shape[4 if self.index.future else 3 :]
        return torch.from_numpy(series.reshape(*series.shape[: 1 + lattice.time], *lattice.shape, *features))

    def _features(
        self, source: Source, everything: Windows, picks: Picks, scale: np.ndarray, anchor: np.ndarray
    ) -> np.ndarray:
        """`(windows, tokens, series, [horizon,] features)`."""
        index, calendar, covariates = self.index, self.panel.calendar, self.fitted.covariates
        spec, inputs, first_future = (
            self.fitted.spec,
            self.fitted.inputs,
            self.n_targets + len(index.covariates),
        )
        targets, past = map(everything.channels, (slice(self.n_targets), slice(self.n_targets, first_future)))
        parts = [
            self._history(targets, scale),
            inputs.dates(calendar, token_ends(picks.origins, spec))[:, :, None, None],
            *covariates.of_past(past, index, inputs, spec.time_tokens),
            *self._identity(picks, scale),
        ]
        features = joined(parts, parts[0].shape[:-1])
        if index.future:
            plans = source.observed(picks.origins, spec.horizon)[:, :, first_future:]
            known = covariates.of_future(everything.channels(slice(first_future, None)), plans, index)
            parts = [
                features[..., None, :],
                lead_features(targets, scale, anchor, *known, spec)[:, None],
                inputs.dates(calendar, picks.origins[:, None] + np.arange(spec.horizon))[:, None, None, None],
            ]
            features = joined(parts, (*features.shape[:-1], spec.horizon))
        return features.reshape(*features.shape[:2], -1, *features.shape[4:])

    def _limits(self, picks: Picks) -> tuple[np.ndarray, np.ndarray]:
        """Each window's tightest floor and ceiling that no value before its origin has disproved."""
        floors, ceilings = (
            np.where(self._of(step, picks) < picks.origins[:, None, None, None], none, self._of(bound, picks))
            for bound, step, none in zip(self.bounds[:2], self._disproved_at, (-np.inf, np.inf), strict=True)
        )
        return floors.max(-1, keepdims=True), ceilings.min(-1, keepdims=True)

    def _placed(self, array: np.ndarray, blank: Any) -> np.ndarray:
        """The run's `(keys, channels or targets, ...)` for the panel's keys and targets."""
        trained = len(self.fitted.index.targets)
        added, channels = len(self.index.targets) - trained, np.arange(array.shape[1])
        placed = np.full((len(self.index.keys), array.shape[1] + added, *array.shape[2:]), blank, array.dtype)
        placed[np.ix_(self._keys, channels + added * (channels >= trained))] = array
        return placed

    @cached_property
    def _disproved_at(self) -> tuple[np.ndarray, np.ndarray]:
        return self.bounds.disproved_at(self.panel.values)

    @cached_property
    def _constants(self) -> np.ndarray:
        return self._placed(self.fitted.constants, typical(self.fitted.constants))

    @cached_property
    def _departures(self) -> np.ndarray:
        return self._placed(self.fitted.climatology.departures, 0)

    @cached_property
    def _attributes(self) -> np.ndarray:
        """`(keys, features)`."""
        return self.fitted.attributes.of_statics(self.fitted.covariates.with_known_statics(self.panel))


class JointBatcher(Batcher):
    """A sample is all the series at one origin, each in its cell of the lattice."""

    @cached_property
    def n_targets(self) -> int:  # type: ignore[override]
        return len(self.index.targets)

    def with_members(self, members: np.ndarray) -> "JointBatcher":
        """A copy in which these of the panel's series take the places of the run's own."""
        batcher = copy.copy(self)
        batcher._members = members
        return batcher

    def _read(self, picks: Picks) -> tuple[Source, Windows]:
        source = self.panel.observations
        return source, Windows.cut(source, picks.origins, self.fitted.spec, self.scales)

    def _of(self, array: np.ndarray, picks: Picks) -> np.ndarray:
        return array[None]

    def _own_scale(self, windows: Windows, picks: Picks) -> np.ndarray:
        return correction_scale(windows)

    def _history(self, windows: Windows, scale: np.ndarray) -> np.ndarray:
        return self.fitted.inputs.tokens(windows, self.fitted.spec.time_tokens, self.fitted.inputs.levels)

    def _identity(self, picks: Picks, scale: np.ndarray) -> list[np.ndarray]:
        return [self._attributes[None, None, :, None]]

    @cached_property
    def _members(self) -> Any:
        return self.known if len(self.known) < self.index.exists.size else slice(None)

    def _present(self, windows: Windows, picks: Picks) -> torch.Tensor | None:
        """The series that have a value in their window."""
        return self.mask_of(~np.isnan(windows.observed).all(-1).reshape(len(windows.observed), -1))

    def mask_of(self, active: np.ndarray) -> torch.Tensor | None:
        """`(windows, series)` on the lattice. None if those are the run's own series in every window."""
        spec, active = self.fitted.spec, active[:, None, self._members]
        if (active == self.fitted.index.exists.ravel()).all():
            return None
        active = active.repeat(spec.time_tokens, 1)
        return self._on_lattice(active[..., None].repeat(spec.horizon, -1) if self.index.future else active)

    def _on_lattice(self, series: np.ndarray) -> torch.Tensor:
        n_cells = math.prod(self.fitted.index.lattice_sizes.values())
        if series.shape[2] == n_cells and not self.fitted.index.nested:
            return super()._on_lattice(series)
        # np.zeros maps its pages only when they are written, so absent cells take no memory.
        cells = np.zeros((*series.shape[:2], n_cells, *series.shape[3:]), series.dtype)
        cells[:, :, self.fitted.cells] = series
        return super()._on_lattice(cells)


class SeriesBatcher(Batcher):
    """A sample is one series at one origin. A window that is cut short stands for a new series."""

    n_targets = 1

    def _read(self, picks: Picks) -> tuple[Source, Windows]:
        source = PickedSeries(self.panel, picks)
        return source, Windows.cut(source, picks.origins, self.fitted.spec, source.scales(self.scales))

    def _of(self, array: np.ndarray, picks: Picks) -> np.ndarray:
        return array[np.divmod(picks.histories, len(self.index.targets))][:, None, None]

    def _own_scale(self, windows: Windows, picks: Picks) -> np.ndarray:
        usual = self._of(self.target_scales.naive_error[..., None], picks)
        usual[picks.is_cut] = np.nan
        return change_scale(windows, self.fitted.spec.season, usual)

    def _history(self, windows: Windows, scale: np.ndarray) -> np.ndarray:
        return history_features(windows, scale, self.fitted.spec, self.fitted.inputs.levels)

    def _identity(self, picks: Picks, scale: np.ndarray) -> list[np.ndarray]:
        assert picks.series is not None
        # The rarest label of a new series is unknown.
        codes = np.where(picks.is_cut[:, None, None] & self._is_rarest, 0, self._labels[picks.series])
        own = self._attributes[picks.series // len(self.index.targets)], codes.sum(1)
        parts = [part[:, None, None, None] for part in own]
        if self.fitted.profiles is not None:
            usual = profile_at(
                self._placed(self.fitted.profiles, 0), picks, self.panel.calendar, self.fitted.spec
            )
            parts.append(np.arcsinh(divide(usual, scale))[:, None])
        return parts

    @cached_property
    def _labels(self) -> np.ndarray:
        return label_codes(self.index, self.fitted.index)

    @cached_property
    def _is_rarest(self) -> np.ndarray:
        sizes = np.array([len(labels) for labels in self.fitted.index.labels.values()])
        return (sizes == sizes.max())[:, None]
