"""What does not change in a series, as inputs of a model: its labels and its static covariates."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from tdtrain.data.draws import mix_seed

from .panel import Panel
from .series import SeriesIndex

CODE_SIZE = 24
MOST_CODED = 256  # labels. More are ids, whose codes would be noise to the model


class Attributes(NamedTuple):
    """The mean and standard deviation, in training, of each static covariate."""

    static_mean: np.ndarray
    static_std: np.ndarray

    @classmethod
    def fit(cls, panel: Panel) -> Self:
        table = pd.DataFrame(panel.statics)
        std = table.std(ddof=0)
        return cls(table.mean().fillna(0).to_numpy(float), std.where(std > 0, 1).to_numpy(float))

    def of_statics(self, panel: Panel) -> np.ndarray:
        """`(keys, features)`. What is blank or unknown is 0."""
        index, z = panel.index, np.nan_to_num((panel.statics - self.static_mean) / self.static_std)
        parts = [np.zeros((len(z), 0))]
        for i, name in enumerate(index.static):
            if name in index.categories:
                places = np.nan_to_num(panel.statics[:, i], nan=-1).astype(int)
                parts.append(_codes(name, index.categories[name])[places])
            else:
                parts.append(np.arcsinh(z[:, i, None]))
        return np.concatenate(parts, 1, dtype=np.float32)


def label_codes(index: SeriesIndex, trained: SeriesIndex) -> np.ndarray:
    """`(series, axes, features)`. A label that training did not have is 0."""
    places = index.places()
    codes = [_codes(axis, known)[places[axis].clip(max=len(known))] for axis, known in trained.labels.items()]
    return np.stack(codes, 1)


def _codes(name: str, labels: list[Any]) -> np.ndarray:
    """A row for each label and a last one of zeros. A code depends on its text alone, so weights transfer."""
    codes = np.zeros((len(labels) + 1, CODE_SIZE), np.float32)
    for row, label in zip(codes, labels if 1 < len(labels) <= MOST_CODED else (), strict=False):
        row[:] = (mix_seed(name, str(label)) >> np.arange(CODE_SIZE) & 1) / 2 - 0.25
    return codes
