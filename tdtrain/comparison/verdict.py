"""Who won, and how sure that is. Validation makes the choice, and the test split judges it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tdtrain.comparison.statistics import (
    Critical,
    Interval,
    Scores,
    difference,
    for_all_pairs,
    for_claims,
    interval,
)


class CandidateScores(NamedTuple):
    val: Scores
    test: Scores


@dataclass(frozen=True)
class Ranking:
    """`candidates` are those whose seeds all finished."""

    candidates: dict[str, CandidateScores]
    baselines: dict[str, CandidateScores]
    higher_is_better: bool = False
    block: int | None = 1
    """How many neighbouring samples share their errors. None if there are no scores of samples."""

    @cached_property
    def best(self) -> str | None:
        return min(self.candidates, key=lambda name: self.error(self.candidates[name].val), default=None)

    def error(self, scores: Scores) -> float:
        return -scores.mean if self.higher_is_better else scores.mean

    def interval(self, entry: CandidateScores) -> Interval:
        if self.block is None and len(entry.test.totals) == 1:
            return Interval(entry.test.mean, -math.inf, math.inf)
        return interval(entry.test, self.block, for_claims(len(self.candidates)))

    def behind_best(self, name: str) -> Interval:
        """How much worse than the best a candidate or baseline is on test."""
        assert self.best is not None
        count = len(self.candidates)
        # Any candidate might have come first, so the risk is spread over all that might have been compared.
        critical = for_all_pairs(count) if name in self.candidates else for_claims(count)
        own = (self.baselines | self.candidates)[name]
        return self._behind(own, self.candidates[self.best], critical)

    def beats_baselines(self, name: str) -> bool | None:
        """Clearly ahead of every baseline; None if the task has none."""
        gaps = [
            self._behind(baseline, self.candidates[name], for_claims(len(self.candidates)))
            for baseline in self.baselines.values()
        ]
        return all(gap.low > 0 for gap in gaps) if gaps else None

    def verdict(self) -> dict[str, Any]:
        if self.best is None:
            nobody: dict[str, Any] = {
                "best": None,
                "tied": [],
                "behind": [],
                "ahead": [],
                "beats_baseline": False,
            }
            return nobody | {"sentence": "There is no verdict: no candidate finished all of its runs."}
        gaps = {name: self.behind_best(name) for name in self.candidates if name != self.best}
        # One seed says nothing about the next, so it cannot tell candidates apart.
        behind = [name for name, gap in gaps.items() if gap.low > 0 and not self._one_seed]
        ahead = [name for name, gap in gaps.items() if gap.high < 0 and not self._one_seed]
        tied = [name for name in gaps if name not in behind + ahead]
        beats = self.beats_baselines(self.best)
        standing, baselines = self._standing(self.best, tied, behind, ahead), self._on_baselines(self.best)
        return {
            "best": self.best,
            "tied": tied,
            "behind": behind,
            "ahead": ahead,
            "beats_baseline": beats,
            "sentence": " ".join([standing, baselines] if beats is not False else [baselines, standing]),
        }

    @property
    def _one_seed(self) -> bool:
        return any(len(entry.test.totals) == 1 for entry in self.candidates.values())

    def _behind(self, own: CandidateScores, other: CandidateScores, critical: Critical) -> Interval:
        first, second = (other, own) if self.higher_is_better else (own, other)
        return difference(first.test, second.test, self.block, critical)

    def _standing(self, best: str, tied: list[str], behind: list[str], ahead: list[str]) -> str:
        errors = {name: self.error(entry.test) for name, entry in self.candidates.items()}
        rank = 1 + sum(error < errors[best] for error in errors.values())
        leads = f"{best} leads on validation"
        if rank > 1:
            leads += f", and is number {rank} of {len(errors)} on test"
        if len(errors) == 1:
            return f"{best} is the only candidate with a result."
        if self._one_seed:
            return f"{leads}; one seed cannot tell candidates apart."
        if ahead:
            return f"{leads}, clearly behind {listed(ahead)}: validation and test disagree."
        if not tied:
            return f"{best} is the best, clearly ahead of {listed(behind)}."
        rest = f" It is clearly ahead of {listed(behind)}." if behind else ""
        return f"These are tied: {listed([best, *tied])}. {leads}.{rest}"

    def _on_baselines(self, best: str) -> str:
        if not self.baselines:
            return "There is no baseline."
        strongest = min(self.baselines, key=lambda name: self.error(self.baselines[name].test))
        level = f"the baseline ({strongest})"
        if len(self.baselines) > 1:
            level = f"every baseline (the strongest is {strongest})"
        winners = [name for name in self.candidates if self.beats_baselines(name)]
        if best in winners:
            return f"{'Its one run' if self._one_seed else 'It'} beats {level}."
        if winners:
            return f"{best} does not clearly beat {level}, unlike {listed(winners)}."
        level = level if len(self.baselines) > 1 else strongest
        return f"Nothing beats the baseline: no candidate is clearly ahead of {level}."


def listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
