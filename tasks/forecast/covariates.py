"""A window's covariates as inputs of the model, which is shown only what training has taught it to read."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ..panels.observations import chunks
from ..panels.panel import Panel
from ..panels.series import SeriesIndex
from .features import Inputs
from .windows import Scales, Windows


class Covariates(NamedTuple):
    """What the training steps showed of the covariates."""

    standards: dict[str, list[float]]
    """Each future covariate's mean and standard deviation, over all series."""
    constant: list[str]
    """Those that never varied. The weights that would read them were never trained, so they are hidden."""
    unseen: dict[str, list[int]]
    """For the same reason, the categories that occur only in later steps."""

    @classmethod
    def fit(cls, panel: Panel, scales: Scales, stop: int) -> Self:
        index, n_targets = panel.index, len(panel.index.targets)
        means, variances = pd.DataFrame(scales.mean), pd.DataFrame(np.nan_to_num(scales.std) ** 2)
        spreads = np.sqrt(means.var(ddof=0) + variances.mean())
        standards = np.stack([means.mean().fillna(0), spreads.where(spreads > 0, 1)], 1)
        channels = {name: n_targets + i for i, name in enumerate(index.channels[n_targets:])}
        constant = [name for name, channel in channels.items() if np.isnan(scales.std[:, channel]).all()]
        for name, values in zip(index.static, panel.statics.T, strict=True):
            if pd.Series(values).nunique(dropna=name not in index.categories) < 2:
                constant.append(name)
        unseen = {name: np.arange(len(texts)) for name, texts in index.categories.items() if name in channels}
        for name, codes in unseen.items():
            for steps in chunks(panel.values, 0, stop):
                codes = np.setdiff1d(codes, panel.values[steps][..., channels[name]])
            unseen[name] = codes
        return cls(
            {name: standards[channels[name]].tolist() for name in index.future},
            constant,
            {name: codes.tolist() for name, codes in unseen.items()},
        )

    def of_past(
        self, windows: Windows, index: SeriesIndex, inputs: Inputs, n_tokens: int
    ) -> list[np.ndarray]:
        """Each is `(windows, tokens or 1, keys, 1, features)`. `windows` hold the past covariates."""
        parts, names = [], index.covariates
        if numeric := [i for i, name in enumerate(names) if name not in index.categories]:
            tokens = inputs.tokens(windows.channels(numeric), n_tokens, levels=True)
            tokens[..., [names[i] in self.constant for i in numeric], :] = 0
            parts.append(tokens.reshape(*tokens.shape[:3], 1, -1))
        for i, name in enumerate(names):
            if name in index.categories:
                flags = np.nan_to_num(self._encoded(name, windows.filled[:, :, i, None], index))
                parts += [part[:, None, :, None] for part in (flags[..., -1], flags.mean(-1))]
        return parts

    def of_future(
        self, windows: Windows, plans: np.ndarray, index: SeriesIndex
    ) -> tuple[np.ndarray, np.ndarray]:
        """The future covariates over the context and the horizon. A blank plan takes the context's mean."""
        values = np.concatenate([np.where(windows.started, windows.filled, np.nan), plans], -1)
        parts = [self._encoded(name, values[:, :, i, None], index) for i, name in enumerate(index.future)]
        past, ahead = np.split(np.concatenate(parts, 2), [windows.filled.shape[-1]], -1)
        past = np.nan_to_num(past)
        return past, np.where(np.isnan(ahead), past.mean(-1, keepdims=True), ahead)

    def with_known_statics(self, panel: Panel) -> Panel:
        is_constant = [name in self.constant for name in panel.index.static]
        return replace(panel, statics=np.where(is_constant, np.nan, panel.statics))

    def _encoded(self, name: str, values: np.ndarray, index: SeriesIndex) -> np.ndarray:
        """`(windows, keys, 1, steps)` as a standardised number, or as a flag for each category."""
        is_hidden = np.isnan(values) | np.isin(values, self.unseen.get(name, ())) | (name in self.constant)
        if name in index.categories:
            return np.where(is_hidden, np.nan, values == np.arange(len(index.categories[name]))[:, None])
        mean, std = self.standards[name]
        return np.where(is_hidden, np.nan, (values - mean) / std)
