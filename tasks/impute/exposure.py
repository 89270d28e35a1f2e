"""Which values a run's weights have learned from, so that no later score counts them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from tdtrain.data.description import Description
from tdtrain.data.draws import mix_seed
from tdtrain.errors import note

from ..panels.panel import Panel
from ..panels.periods import Period, restore_periods, series_ids, stored_periods
from ..panels.series import SeriesIndex
from .features import Filler
from .masks import Hider, fingerprints


class Exposure(NamedTuple):
    """All of a period, but for the values that were held out. A forecaster holds none out within it."""

    period: Period
    names: np.ndarray | None = None
    """`(2, series)`: a number for each series' labels, and one for its values."""
    held: np.ndarray | None = None
    """`(2, steps, series)`, for validation and test, packed into bits along time."""

    @classmethod
    def of(cls, panel: Panel, values: np.ndarray, held: np.ndarray) -> Self:
        names = np.stack([_label_ids(panel.index), fingerprints(values)])
        return cls(Period.first_steps(panel, len(values)), names, np.packbits(held, 1))

    def on(self, panel: Panel, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of these `(steps, series)` values it covers, and which of those it held out."""
        covered, held = np.zeros(values.shape, bool), np.zeros((2, *values.shape), bool)
        period, steps = self.period, self.period.steps_in(panel.calendar)
        shared = slice(*np.clip([steps.start, steps.stop], 0, len(values)))
        same_steps = period.frequency[:3] == panel.calendar.frequency[:3] and (
            len(steps) * period.frequency.every == period.stop - period.start
        )
        if self.names is None or self.held is None or not same_steps:
            covered[shared] = np.isin(period.series, series_ids(panel.index)).any()
            return covered, held
        places = _places(self.names[0], _label_ids(panel.index))
        if len(values[shared]) == len(steps):  # then it is known under another name too
            by_value = _places(self.names[1], fingerprints(values[shared]))
            places = np.where(places < 0, by_value, places)
        own_steps = np.arange(len(values))[shared] - steps.start
        covered[shared] = places >= 0
        held[:, shared] = np.unpackbits(self.held, 1)[:, own_steps][..., places]
        return covered, held & covered


def unexposed(
    exposures: Sequence[Exposure], panel: Panel, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The values that none of them covers; and those that all who cover them held out, for each split."""
    fresh, held = np.ones(values.shape, bool), np.ones((2, *values.shape), bool)
    for exposure in exposures:
        covered, own = exposure.on(panel, values)
        fresh &= ~covered
        held &= own | ~covered
    return fresh, held & ~fresh


def exposure_by_settings(source: Description, panel: Panel, values: np.ndarray) -> list[Exposure]:
    """For a run that says only how it hid values. Hiding them again finds them, if the data is the same."""
    filler, settings, seen = Filler.restore(source), source.facts["settings"], ~np.isnan(values)
    held = Hider(filler.context // 2).hold_out(seen, seen, settings["split"][1:], settings["seed"])
    mean, known = pd.DataFrame(values).mask(held.any(0)).mean(), filler.of_series(filler.mean)
    if len(mean) == len(known) and np.allclose(mean.fillna(pd.Series(known)), known, rtol=1e-9, atol=1e-12):
        return [Exposure.of(panel, values, held)]
    if np.isin(_label_ids(panel.index), _label_ids(filler.schema.series)).any():
        note(
            f"The run does not record the times that it was trained on. If {panel.source} has some of them, "
            "score only later ones."
        )
    return []


def stored_exposures(exposures: Sequence[Exposure]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """As a description's `facts` and `arrays`."""
    facts, arrays = stored_periods([exposure.period for exposure in exposures])
    for i, (_, names, held) in enumerate(exposures):
        if names is not None and held is not None:
            arrays |= {f"names{i}": names, f"held{i}": held}
    return facts, arrays


def restore_exposures(description: Description) -> list[Exposure]:
    return [
        Exposure(period, description.arrays.get(f"names{i}"), description.arrays.get(f"held{i}"))
        for i, period in enumerate(restore_periods(description))
    ]


def _label_ids(index: SeriesIndex) -> np.ndarray:
    def ids(axis: str, labels: list[Any]) -> np.ndarray:
        return np.array([mix_seed(axis.casefold(), str(label).casefold()) for label in labels], np.int64)

    places, targets = index.places(), np.tile(ids("", index.targets), len(index.keys))
    return np.sum([targets, *(ids(axis, labels)[places[axis]] for axis, labels in index.axes.items())], 0)


def _places(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Of each among the known, or -1."""
    distinct, firsts = np.unique(known, return_index=True)
    return np.append(firsts, -1)[pd.Index(distinct).get_indexer(wanted)]
