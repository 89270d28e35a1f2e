"""From a panel's windows to the model's batches."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tdtrain.data.batch import Batch

from ..panels.attributes import label_codes
from ..panels.observations import chunks
from ..panels.panel import Panel
from ..panels.time.cycles import cycle_features, weekday_surplus
from .baselines import simple_forecast
from .features import correction_scale, token_ends
from .lone_features import change_scale, history_features, joined, lead_features
from .preprocessor import Preprocessor
from .profiles import Profiles
from .smoothing import smoothed_forecasts, typical
from .volatility import recent_volatility
from .windows import Picked, Picks, Scales, Windows, divide


class Batcher:
    """`panel` may have more series than the run that `preprocessor` is from.

    Training is on its first `training_steps`.
    """

    def __init__(self, preprocessor: Preprocessor, panel: Panel, training_steps: int = 0) -> None:
        self.fitted, self.panel, self.index = preprocessor, panel, panel.index
        self.training_steps = training_steps
        trained, n_targets = preprocessor.index, len(panel.index.targets)
        self._keys = trained.keys_in(panel.index)
        self.known = (self._keys[:, None] * n_targets + np.arange(len(trained.targets))).ravel()
        """Where the run's own series are among the panel's."""
        self.scales = Scales(*(self._placed(each, np.nan) for each in preprocessor.scales))

    def cut(self, picks: Picks, stop: int | None = None) -> tuple[Windows, np.ndarray]:
        """The windows of the targets alone, and what follows them up to `stop`."""
        source, everything = self._windows(picks)
        windows = everything.channels(slice(self._n_targets(picks)))
        return windows, self._targets(source, windows, picks, stop)

    def scale(self, windows: Windows, picks: Picks) -> np.ndarray:
        """The unit of the model's correction. It is 0 for a constant series."""
        if not (added := self.fitted.added):
            return correction_scale(windows)
        usual = self._of(self.scales.naive_error[:, : len(self.index.targets)], picks, np.nan)[..., None]
        own = (
            correction_scale(windows)
            if self.fitted.mixes
            else change_scale(windows, self.fitted.spec.season, usual)
        )
        return np.hypot(own, added.typical.guess(windows))

    def batch(
        self,
        picks: Picks,
        baselines: Iterable[str] = (),
        stop: int | None = None,
        members: np.ndarray | None = None,
    ) -> Batch:
        """Only `x` and `present` span the lattice; the rest is `(B, series, horizon or 1, 1)`.

        Targets from `stop` on are hidden. Where series mix, `members` take the places of the run's own.
        """
        fitted, size = self.fitted, len(picks.origins)
        source, everything = self._windows(picks)
        windows = everything.channels(slice(self._n_targets(picks)))
        scale = self.scale(windows, picks)
        extra = self._forecasts(
            windows, picks, {*baselines, fitted.anchor, *filter(None, [fitted.choice.baseline])}
        )
        features = self._features(source, everything, picks, scale, extra[fitted.anchor])
        series = self._of(np.arange(self.index.exists.size).reshape(self.index.exists.shape), picks)
        extra |= {
            "scale": scale,
            "std": windows.std,
            "series": series[..., None],
            "origin": picks.origins[:, None, None, None],
        }
        if fitted.added:
            usual = self._of(self.scales.naive_error[:, : len(self.index.targets)], picks)
            extra |= {"floor": self._floor(picks), "naive_error": usual[..., None]}
            if fitted.quantiles:
                extra["volatility"] = recent_volatility(windows, fitted.spec.season, scale)
        chosen: Any = slice(None)
        if fitted.mixes and (members is not None or len(self.known) < self.index.exists.size):
            chosen = self.known if members is None else members

        def by_series(array: np.ndarray) -> torch.Tensor:
            whole = np.broadcast_to(array, (*scale.shape[:-1], array.shape[-1]))
            return torch.tensor(whole.reshape(size, -1, array.shape[-1], 1)[:, chosen])

        present = self._present(windows, chosen) if fitted.mixes else None
        y = by_series(self._targets(source, windows, picks, stop))
        return Batch(
            self._on_lattice(features[:, :, chosen]), y, present, {k: by_series(v) for k, v in extra.items()}
        )

    def _present(self, windows: Windows, chosen: Any) -> torch.Tensor | None:
        """The series that have a value in their window. None if those are the run's own in every window."""
        spec = self.fitted.spec
        active = ~np.isnan(windows.observed).all(-1).reshape(len(windows.observed), 1, -1)[..., chosen]
        if (active == self.fitted.index.exists.ravel()).all():
            return None
        active = active.repeat(spec.time_tokens, 1)
        return self._on_lattice(active[..., None].repeat(spec.horizon, -1) if self.index.future else active)

    def _windows(self, picks: Picks) -> tuple[Any, Windows]:
        observations, spec = self.panel.observations, self.fitted.spec
        if picks.series is None:
            return observations, Windows.cut(observations, picks.origins, spec, self.scales)
        source = Picked(self.panel, picks)
        return source, Windows.cut(source, picks.origins, spec, source.scales(self.scales))

    def _targets(self, source: Any, windows: Windows, picks: Picks, stop: int | None) -> np.ndarray:
        y = windows.targets(source, picks.origins)
        if stop is not None:
            y = np.where(picks.origins[:, None, None, None] + np.arange(y.shape[-1]) < stop, y, np.nan)
        return y

    def _forecasts(self, windows: Windows, picks: Picks, names: set[str]) -> dict[str, np.ndarray]:
        added, smoothed = self.fitted.added, {}
        if added and (smoothers := [name for name in added.smoothers if name in names]):
            found = smoothed_forecasts(
                windows, self._of(self._constants, picks), self.fitted.spec.season, smoothers
            )
            smoothed = {name: np.maximum(each, self._floor(picks)) for name, each in found.items()}
        return {
            name: simple_forecast(name, windows, self.fitted.ridges) for name in sorted(names - {*smoothed})
        } | smoothed

    def _features(
        self, source: Any, everything: Windows, picks: Picks, scale: np.ndarray, anchor: np.ndarray
    ) -> np.ndarray:
        """`(windows, tokens, series, [horizon,] features)`."""
        fitted, index, calendar = self.fitted, self.index, self.panel.calendar
        spec, inputs, n_targets = fitted.spec, fitted.inputs, self._n_targets(picks)
        channels = {name: n_targets + i for i, name in enumerate((*index.covariates, *index.future))}
        numeric = [channels[name] for name in index.covariates if name not in index.categories]
        targets, ends = everything.channels(slice(n_targets)), token_ends(picks.origins, spec)
        parts = [
            inputs.tokens(targets, spec.time_tokens, inputs.levels)
            if fitted.mixes
            else history_features(targets, scale, spec, inputs.levels),
            *inputs.surroundings(everything.channels(numeric), calendar, ends),
        ]
        for name in (name for name in index.covariates if name in index.categories):
            flags = (
                everything.filled[:, :, channels[name], None]
                == np.arange(len(index.categories[name]))[:, None]
            )
            parts += [each[:, None, :, None] for each in (flags[..., -1], flags.mean(-1))]
        if fitted.added:
            parts.append(self._of(self._attributes, picks, own=True)[:, None])
        if not fitted.mixes:
            codes = self._of(self._labels, picks, own=True)
            is_cut = picks.since is not None and (picks.since > 0)[:, None, None, None, None]
            # A window that is cut short stands for a new series, whose rarest label is unknown.
            parts.append(np.where(is_cut & self._is_rarest, 0, codes).sum(-2)[:, None])
        if inputs.profile:
            parts.append(np.arcsinh(divide(self._profiles.at(picks), scale))[:, None])
        features = joined(parts, parts[0].shape[:-1])
        if index.future:
            steps = picks.origins[:, None] + np.arange(spec.horizon)
            dates = [cycle_features(calendar, inputs.cycles, steps)]
            dates += [weekday_surplus(calendar, steps)] if inputs.weekdays else []
            leads = lead_features(targets, scale, anchor, *self._known_ahead(source, everything, picks), spec)
            parts = [features[..., None, :], leads[:, None], *(each[:, None, None, None] for each in dates)]
            features = joined(parts, (*features.shape[:-1], spec.horizon))
        return features.reshape(*features.shape[:2], -1, *features.shape[4:])

    def _known_ahead(self, source: Any, everything: Windows, picks: Picks) -> tuple[np.ndarray, np.ndarray]:
        """The future covariates over the context and the horizon. A blank ahead takes the context's mean."""
        assert self.fitted.added
        index, (context, horizon, *_) = self.index, self.fitted.spec
        own = slice(-len(index.future), None)
        past = np.where(everything.started[:, :, own], everything.filled[:, :, own], np.nan)
        values = np.concatenate([past, source.observed(picks.origins, horizon)[:, :, own]], -1)
        parts = []
        for i, (name, (mean, std)) in enumerate(
            zip(index.future, self.fitted.added.pooled.T[own], strict=True)
        ):
            column = values[:, :, i, None]
            if name in index.categories:
                parts.append(
                    np.where(
                        np.isnan(column), np.nan, column == np.arange(len(index.categories[name]))[:, None]
                    )
                )
            else:
                parts.append((column - mean) / std)
        past, ahead = np.split(np.concatenate(parts, 2), [context], -1)
        past = np.nan_to_num(past)
        return past, np.where(np.isnan(ahead), past.mean(-1, keepdims=True), ahead)

    def _floor(self, picks: Picks) -> np.ndarray:
        negative = self._of(self._first_negative, picks) < picks.origins[:, None, None]
        return np.where(negative, -np.inf, 0)[..., None]

    def _n_targets(self, picks: Picks) -> int:
        return len(self.index.targets) if picks.series is None else 1

    def _of(
        self, array: np.ndarray, picks: Picks, if_cut: float | None = None, own: bool = False
    ) -> np.ndarray:
        """`(keys, targets, ...)` to `(windows or 1, keys, targets, ...)`, for the series of the windows."""
        if picks.series is None:
            return array[None]
        found = array[np.divmod(picks.series if own else picks.histories, len(self.index.targets))]
        if if_cut is not None and picks.since is not None:
            found = np.where(picks.since > 0, if_cut, found)
        return found[:, None, None]

    def _placed(self, array: np.ndarray, blank: Any) -> np.ndarray:
        """The run's `(keys, channels or targets, ...)` for the panel's keys and targets."""
        trained = len(self.fitted.index.targets)
        added, channels = len(self.index.targets) - trained, np.arange(array.shape[1])
        placed = np.full((len(self.index.keys), array.shape[1] + added, *array.shape[2:]), blank, array.dtype)
        placed[np.ix_(self._keys, channels + added * (channels >= trained))] = array
        return placed

    def _on_lattice(self, series: np.ndarray) -> torch.Tensor:
        """`(B, tokens, series, [horizon,] ...)` to `(B, [T,] *shape, ...)`."""
        lattice, by_lead = self.fitted.lattice, bool(self.index.future)
        n_cells = lattice.n_cells // (self.fitted.spec.horizon if by_lead else 1)
        if self.fitted.mixes and (series.shape[2] < n_cells or self.index.nested):
            # np.zeros maps its pages only when they are written, so absent cells take no memory.
            cells = np.zeros((*series.shape[:2], n_cells, *series.shape[3:]), series.dtype)
            cells[:, :, self.fitted.cells] = series
            series = cells
        shape = (*series.shape[: 1 + lattice.time], *lattice.shape, *series.shape[3 + by_lead :])
        return torch.from_numpy(series.reshape(shape))

    @cached_property
    def _constants(self) -> np.ndarray:
        assert self.fitted.added
        return self._placed(self.fitted.added.constants, typical(self.fitted.added.constants))

    @cached_property
    def _profiles(self) -> Profiles:
        assert self.fitted.added
        learned = self._placed(self.fitted.added.profile, 0)
        return Profiles(learned, self.panel, self.fitted.spec, self.training_steps)

    @cached_property
    def _attributes(self) -> np.ndarray:
        assert self.fitted.added
        features = self.fitted.added.attributes.of_statics(self.panel)
        return np.broadcast_to(features[:, None], (*self.index.exists.shape, features.shape[-1]))

    @cached_property
    def _labels(self) -> np.ndarray:
        codes = label_codes(self.index, self.fitted.index)
        return codes.reshape(*self.index.exists.shape, *codes.shape[1:])

    @cached_property
    def _is_rarest(self) -> np.ndarray:
        sizes = np.array([len(each) for each in self.fitted.index.labels.values()])
        return (sizes == sizes.max())[:, None]

    @cached_property
    def _first_negative(self) -> np.ndarray:
        """The step of each series' first value below 0; -1 if training saw one."""
        assert self.fitted.added
        values, never = self.panel.values, np.iinfo(int).max
        first = np.where(self._placed(self.fitted.added.negative, False), -1, never)
        for steps in chunks(values, 0, values.shape[0]):
            below = values[steps][..., : first.shape[1]] < 0
            first = np.minimum(first, np.where(below.any(0), steps.start + below.argmax(0), never))
        return first
