"""Which runs a comparison needs: a search for each candidate's learning rate, and then its seeds."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from tdtrain.comparison.folder import ComparisonFolder, Outcome, Trial


@dataclass
class Schedule:
    """The search has a seed of its own: its winner is partly luck, which would flatter the result."""

    folder: ComparisonFolder
    candidates: Sequence[str]
    lrs: Sequence[float]
    search_seed: int
    n_seeds: int
    higher_is_better: bool
    without_rate: Container[str] = ()
    """The candidates that configure their own optimisers."""
    outcomes: dict[Trial, Outcome | None] = field(default_factory=dict)

    @property
    def seeds(self) -> range:
        return range(self.search_seed + 1, self.search_seed + 1 + self.n_seeds)

    def outcome(self, run: Trial) -> Outcome | None:
        if run not in self.outcomes:
            self.outcomes[run] = self.folder.outcome(run)
        return self.outcomes[run]

    def search(self, candidate: str) -> list[Trial]:
        if candidate in self.without_rate or len(self.lrs) == 1:
            return []
        return [Trial(candidate, lr, self.search_seed) for lr in self.lrs]

    def chosen_lr(self, candidate: str) -> float | None:
        """The best on validation. None while the search goes on, and if none of its runs finished."""
        outcomes = {run.lr: self.outcome(run) for run in self.search(candidate)}
        if not outcomes:
            return None if candidate in self.without_rate else self.lrs[0]
        if None in outcomes.values():
            return None
        sign = -1 if self.higher_is_better else 1
        errors = {lr: sign * end.val for lr, end in outcomes.items() if end and end.val is not None}
        return min(errors, key=errors.__getitem__, default=None)

    def finals(self, candidate: str) -> list[Trial]:
        lr = self.chosen_lr(candidate)
        return (
            []
            if lr is None and self.search(candidate)
            else [Trial(candidate, lr, seed) for seed in self.seeds]
        )

    def due(self) -> list[Trial]:
        """The runs that can start or have started, searches first."""
        runs = [
            run for stage in (self.search, self.finals) for name in self.candidates for run in stage(name)
        ]
        return [run for run in runs if self.outcome(run) is None]

    def runs_left(self, candidate: str) -> int:
        if searching := [run for run in self.search(candidate) if self.outcome(run) is None]:
            return len(searching) + self.n_seeds
        return sum(self.outcome(run) is None for run in self.finals(candidate))
