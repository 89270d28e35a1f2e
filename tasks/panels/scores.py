"""The scores of a panel's predictions: for each target by itself, and pooled only in a common unit."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tdtrain.data.objectives import Tally, have_same_units

from .bands import pinball
from .series import SeriesIndex

MOST_COLUMNS = 32  # of a table that names no target. More are series of one quantity
LIKE_SIZE = 30  # the widest ratio of sizes among such columns that count as having one unit
CALM = 0.1  # of the mean standard deviation of a target's series
FAR = 10  # standard deviations
IN_UNITS = ("mse", "mae", "pinball")
Array = TypeVar("Array", Tensor, np.ndarray)


class Quantities(NamedTuple):
    """What is measured. Each target is a quantity, unless they are the many columns of a wide table."""

    names: list[str]
    of_target: np.ndarray
    """Each target's place among `names`."""
    mean: np.ndarray
    spread: np.ndarray
    """Each quantity's mean, and its series' mean standard deviation, in training."""
    same_units: bool

    @classmethod
    def of(cls, index: SeriesIndex, wide: bool, mean: np.ndarray, std: np.ndarray) -> Self:
        """`mean` and `std` are `(keys, targets)`, and NaN where training cannot tell."""
        names = index.targets[:1] if wide and len(index.targets) > MOST_COLUMNS else index.targets
        mean, spread = (pd.DataFrame(part.reshape(-1, len(names))).mean().to_numpy() for part in (mean, std))
        sizes = (np.hypot(mean, spread) if wide else spread)[spread > 0].tolist() or [1.0]
        alike = max(sizes) <= LIKE_SIZE * min(sizes) if wide else have_same_units(sizes)
        stated = {index.units.get(name, "").strip() for name in names} - {""}
        of_target, spread = np.arange(len(index.targets)) % len(names), np.where(spread > 0, spread, 1)
        return cls(names, of_target, np.nan_to_num(mean), spread, alike and len(stated) < 2)


def has_strayed(std: Array, usual_std: Array, reach: Array) -> Array:
    """Where a series that hardly varied in training has now moved by `reach`, far more than its `std`.

    Errors in units of that `std` would swamp every other series'. `usual_std` is its quantity's `spread`.
    """
    return (std < CALM * usual_std) & (reach > FAR * std)


class Scores:
    """An objective's `names`, `tally` and `summarise`. A prediction is the point, then each quantile.

    `scaled` names the errors that are measured in each series' own unit, such as `z_mae`. Errors in the
    data's units are pooled only if the quantities share one, or if `metric` asks for it. `weighted`
    scores are weighted means, and their `count` is still that of the targets.
    """

    def __init__(
        self,
        quantities: Quantities,
        quantiles: Sequence[float],
        scaled: Sequence[str],
        metric: str,
        weighted: bool = False,
    ) -> None:
        self.quantities, self.quantiles, self.scaled = quantities, quantiles, scaled
        self.pools_units = quantities.same_units or metric in IN_UNITS
        self.of_band = ("pinball", "coverage") if quantiles else ()
        self.suffixes = [f"_{name}" for name in quantities.names] if len(quantities.names) > 1 else []
        kinds = ("mse", "mae", "excess", "size", "offset", "spread", *scaled, *self.of_band)
        self.weighted, names = weighted, [kind + suffix for suffix in ("", *self.suffixes) for kind in kinds]
        self.names = ("targets", *names) if weighted else tuple(names)

    def tally(
        self,
        prediction: Tensor,
        y: Tensor,
        quantity: Tensor,
        scaled: dict[str, Tensor],
        weight: Tensor | None = None,
    ) -> dict[str, Tally]:
        """`quantity` is each target's place among the names. `scaled` errors are NaN where not scored."""
        y = y.double()
        scored, excess = ~y.isnan(), prediction[..., :1] - y
        offset = y - torch.tensor(self.quantities.mean)[quantity]  # so that a variance survives a large mean
        terms = {"mse": excess.square(), "mae": excess.abs(), "excess": excess, "size": y.abs()}
        terms |= {"offset": offset, "spread": offset.square()} | scaled
        counted = {kind: scored & ~errors.isnan() for kind, errors in scaled.items()}
        if self.quantiles:
            errors = (y - prediction)[..., -len(self.quantiles) :]
            terms["pinball"] = pinball(errors, torch.tensor(self.quantiles, dtype=torch.float64))
            terms["coverage"] = ((errors[..., :1] >= 0) & (errors[..., -1:] <= 0)).double()
            counted["pinball"] = scored & (prediction.shape[-1] > 1)  # a baseline has no quantiles
            counted["coverage"] = counted["pinball"] & (len(self.quantiles) > 1)
        tallies = {"targets": Tally.per_sample(y, scored)} if self.weighted else {}
        for kind, values in terms.items():
            shares = counted.get(kind, scored)
            values = torch.where(shares, values, 0)
            if self.weighted and weight is not None:
                values, shares = values * weight, shares * weight
            tallies[kind] = Tally(values.flatten(1).sum(1), shares.flatten(1).sum(1))
            tallies |= self._by_quantity(kind, values, shares, quantity)
        return tallies

    def summarise(self, means: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        """Each R² is taken about its quantity's own mean on the split."""
        centres = self.quantities.mean.tolist()
        pooled = self._metrics(means, counts, "", centres[0])
        if not self.suffixes:
            return pooled
        own = {
            suffix: self._metrics(means, counts, suffix, centre)
            for suffix, centre in zip(self.suffixes, centres, strict=True)
        }
        averages = pd.DataFrame(own.values()).mean()
        pooled["r2"] = float(averages["r2"])
        pooled.pop("bias", None)
        if all("bias" in metrics for metrics in own.values()):
            pooled["bias"] = float(averages["bias"])
        pooled = {kind: value for kind, value in pooled.items() if self.pools_units or kind not in IN_UNITS}
        return pooled | {kind + suffix: value for suffix in own for kind, value in own[suffix].items()}

    def _by_quantity(self, kind: str, values: Tensor, shares: Tensor, quantity: Tensor) -> dict[str, Tally]:
        if not self.suffixes:
            return {}
        places = quantity.expand_as(values).flatten(1)
        totals, counts = (
            part.new_zeros(len(part), len(self.suffixes)).scatter_add(1, places, part.flatten(1)).T
            for part in (values, shares if self.weighted else shares.long())
        )
        return {kind + suffix: Tally(totals[i], counts[i]) for i, suffix in enumerate(self.suffixes)}

    def _metrics(
        self, means: dict[str, float], counts: dict[str, int], suffix: str, centre: float
    ) -> dict[str, float]:
        def mean(kind: str) -> float:
            return means[kind + suffix] if counts[kind + suffix] else math.nan

        variance, actual = mean("spread") - mean("offset") ** 2, mean("offset") + centre
        r2 = 1 - mean("mse") / variance if variance > 1e-12 * mean("spread") else math.nan
        metrics = {"mse": mean("mse"), "mae": mean("mae"), "r2": r2}
        if not mean("size"):
            metrics["bias"] = math.nan
        elif actual > mean("size") / 2:  # values of both signs have no total to be measured against
            metrics["bias"] = mean("excess") / actual
        of_band = [kind for kind in self.of_band if counts[kind + suffix]]
        return metrics | {kind: mean(kind) for kind in (*self.scaled, *of_band)}
