"""Which model to use, why, and what it would take to be surer."""

import math
from typing import Any

from tdtrain.comparison.statistics import for_all_pairs, to_separate
from tdtrain.comparison.verdict import Ranking, listed
from tdtrain.terminal import duration

# A gap that needs more seeds, or more times the test data, is not worth chasing.
MOST_SEEDS, MOST_SAMPLES = 50, 100


def recommend(
    ranking: Ranking, verdict: dict[str, Any], seconds: dict[str, float], per: str = "run"
) -> tuple[str | None, str]:
    """The cheapest of those tied for best that beat the baselines, or else the best baseline.

    `seconds` is what each candidate takes `per` run or step.
    """
    if (best := verdict["best"]) is None:
        return None, ""
    winners = [name for name in ranking.candidates if ranking.beats_baselines(name) is not False]
    if not winners:
        name = min(ranking.baselines, key=lambda name: ranking.error(ranking.baselines[name].val))
        return (
            name,
            f"Use the baseline {name}: it needs no training, and no candidate is clearly ahead of them all.",
        )
    level = [name for name in (best, *verdict["tied"], *verdict["ahead"]) if name in winners]
    name = min(level or winners, key=seconds.__getitem__)
    if not level:
        return name, f"Use {name}: it is the cheapest that clearly beats every baseline."
    if len(level) == 1:
        alone = "is the only one of the leaders that clearly beats every baseline"
        is_clear = name == best and not verdict["tied"] + verdict["ahead"]
        why = (
            "is the only candidate"
            if len(ranking.candidates) == 1
            else "is clearly the best"
            if is_clear
            else alone
        )
        return name, f"Use {name}: it {why}."
    rival = (
        best
        if name != best
        else min(set(level) - {best}, key=lambda other: ranking.error(ranking.candidates[other].val))
    )
    times = f"{duration(seconds[name])} a {per} against {duration(seconds[rival])} for {rival}"
    needed = _needed(ranking, name, rival)
    return name, f"Use {name}: it is the cheapest of the {len(level)} leaders, at {times}; {needed}."


def _needed(ranking: Ranking, name: str, rival: str) -> str:
    first, second = ranking.candidates[name].test, ranking.candidates[rival].test
    if len(first.totals) < 2:
        return "telling the two apart would take at least 3 seeds"
    seeds, factor = to_separate(
        first, second, ranking.block, for_all_pairs(len(ranking.candidates)), MOST_SEEDS
    )
    if not math.isfinite(seeds) or factor > MOST_SAMPLES:
        return "the gap between the two is too small for any practical test to show"
    needs = [f"{seeds} seeds"] if seeds > len(first.totals) else []
    if factor > 1:
        needs.append(f"{math.ceil(factor)} times the test data")
    if not needs:
        return "the two differ on test"
    return f"if the gap between the two is real, it would take about {listed(needs)} to show it"
