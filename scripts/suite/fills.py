"""Filling gaps: the values that `truth` has and `observed` lacks are scored."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from forecasts import BAND, SUFFIXES
from problem import Keys, Outcome, Problem, Rival, tuned, with_task

import tdtrain


def with_outages(truth: pd.DataFrame, groups: list[list[str]], count: int) -> pd.DataFrame:
    """Each group of columns fails together `count` times, for one to four days."""
    observed, rng = truth.copy(), np.random.default_rng(0)
    for columns in groups:
        for start, hours in zip(
            rng.integers(len(truth), size=count), rng.integers(24, 97, count), strict=True
        ):
            observed.loc[truth.index[start : start + hours], columns] = np.nan
    return observed


def _hidden_again(observed: pd.DataFrame, share: float) -> pd.DataFrame:
    """With a copy of its own gaps, moved by that share of the time."""
    return observed.mask(np.roll(observed.isna(), round(share * len(observed)), 0))


def lightgbm(problem: "Fills", leaves: int) -> float:
    """For each series, from the others, the hour, and its own errors on both sides of the gap."""
    from lightgbm import LGBMRegressor

    observed, filled = problem.observed, problem.observed.copy()
    mean, std, steps = observed.mean(), observed.std(), np.arange(len(observed))

    def features(seen: pd.DataFrame, name: str) -> tuple[np.ndarray, np.ndarray]:
        z = (seen - mean) / std
        others = z.drop(columns=name)
        weights = ((observed - mean) / std).corr()[name].drop(name).clip(0).fillna(0) ** 8 + 1e-9
        near = ((others * weights).sum(axis=1) / (others.notna() * weights).sum(axis=1)).interpolate(
            limit_direction="both"
        )
        line, guess = (base + (z[name] - base).interpolate(limit_direction="both") for base in (0, near))
        at = pd.Series(steps, z.index).where(z[name].notna())
        days = [z[name].shift(hours).ffill() for hours in (24, -24)]
        parts = [others, near, line, guess, line - guess, steps - at.ffill(), at.bfill() - steps, *days]
        return np.column_stack([*parts, z.index.hour, z.index.dayofweek, steps]), guess.to_numpy()

    maskings = [_hidden_again(observed, share) for share in np.linspace(0.05, 0.95, 8)]
    for name in observed.columns[problem.scored.any(0)]:
        x, y = [], []
        for seen in maskings:
            rows, (own, guess) = (seen[name].isna() & observed[name].notna()).to_numpy(), features(seen, name)
            x.append(own[rows])
            y.append((((observed[name] - mean[name]) / std[name]).to_numpy() - guess)[rows])
        model = LGBMRegressor(objective="l1", num_leaves=leaves, n_estimators=200, colsample_bytree=0.7)
        model.set_params(max_bin=63, verbose=-1, n_jobs=1).fit(np.concatenate(x), np.concatenate(y))
        own, guess = features(observed, name)
        filled[name] = mean[name] + std[name] * (guess + model.predict(own))
    return problem.error(filled.to_numpy())


def lightgbm_on_others(problem: "Fills", leaves: int) -> float:
    """For each series, from the hour and the series that its gaps leave, plus its interpolated error."""
    from lightgbm import LGBMRegressor

    observed, filled = problem.observed, problem.observed.copy()
    for name, wanted in zip(observed, problem.scored.T, strict=True):
        if wanted.any():
            others = observed.loc[:, observed[wanted].notna().mean() > 0.5]
            time = observed.index
            x = np.column_stack([others, others.shift(), time.hour, time.dayofweek, np.arange(len(time))])
            model = LGBMRegressor(
                num_leaves=leaves, n_estimators=300, learning_rate=0.05, verbose=-1, n_jobs=1
            )
            seen = observed[name].notna().to_numpy()
            guess = model.fit(x[seen], observed[name][seen]).predict(x)
            filled[name] = guess + (observed[name] - guess).interpolate(limit_direction="both")
    return problem.error(filled.to_numpy())


@dataclass
class Fills(Problem):
    """Both are hourly, with a column for each series."""

    observed: pd.DataFrame
    truth: pd.DataFrame
    metric: str
    """`MAE`, or `scaled MAE` for errors in each series' standard deviations."""
    rivals: ClassVar[dict[str, Rival]] = {  # type: ignore[misc]
        "LightGBM on hidden gaps": tuned(lightgbm, leaves=[7, 31]),
        "LightGBM on the other series": tuned(lightgbm_on_others, leaves=[7, 31]),
    }

    @property
    def scored(self) -> np.ndarray:
        return (self.observed.isna() & self.truth.notna()).to_numpy()

    def error(self, filled: np.ndarray) -> float:
        unit = 1 if self.metric == "MAE" else self.observed.std().to_numpy()
        return float((np.abs(filled - self.truth.to_numpy()) / unit)[self.scored].mean())

    def without_test(self) -> Self:
        hidden = np.roll(self.scored, len(self.observed) // 12, 0)
        return replace(self, observed=self.observed.mask(hidden), truth=self.observed.where(hidden))

    def solved(self, keys: Keys, out: Path) -> tuple[tdtrain.Run, Outcome]:
        table = self.observed.rename_axis("time")
        run = tdtrain.train(
            **with_task(keys, name="impute", path=table, time="time", quantiles=BAND), out=out
        )
        filled, actual = run.predict(table), self.truth.to_numpy()
        point, low, high = (filled[table.columns + suffix].to_numpy() for suffix in SUFFIXES)
        is_covered = (low <= actual) & (actual <= high)
        return run, {"error": self.error(point), "coverage": is_covered[self.scored].mean()}
