"""The verdict on simulated scores, where the truth is known."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, stats

from tdtrain.comparison import verdict
from tdtrain.comparison.statistics import Scores, difference, for_all_pairs, for_claims, interval
from tdtrain.comparison.verdict import CandidateScores, Ranking

TRIALS = 400
ALLOWED = 0.05 + 2 * math.sqrt(0.05 * 0.95 / TRIALS)


def simulate(rng, gaps, seeds=3, samples=100, luck=0.05, fit=0.3, overlap=1, memory=0.0, block=None):
    """An error is a level, the sample's difficulty, the candidate's fit to it, the seed's luck, and noise.

    `overlap` and `memory` tie neighbouring samples together, as forecast windows and lasting regimes do.
    """

    def series():
        noise = signal.lfilter(
            [math.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=samples + overlap + 19)
        )
        return np.convolve(noise, np.ones(overlap) / math.sqrt(overlap), "valid")[20:]

    difficulty = [series(), series()]

    def entry(gap, seeds, luck):
        lucks = luck * rng.normal(size=(seeds, 1))  # the same on both splits, which misleads the choice
        splits = (5 + gap + hard + fit * series() + lucks for hard in difficulty)
        return CandidateScores(
            *(Scores(each + luck * rng.normal(size=each.shape), np.ones(samples)) for each in splits)
        )

    candidates = {f"c{i}": entry(gap, seeds, luck) for i, gap in enumerate(gaps)}
    return Ranking(candidates, {"level": entry(0, 1, 0)}, block=block or overlap)


def rates(gaps, **world):
    """How often any candidate is told from the best, the best beats the baseline, and c0 wins alone."""
    rng = np.random.default_rng(0)
    verdicts = [simulate(rng, gaps, **world).verdict() for _ in range(TRIALS)]
    return (
        np.mean([len(each["tied"]) < len(gaps) - 1 for each in verdicts]),
        np.mean([each["beats_baseline"] for each in verdicts]),
        np.mean([each["best"] == "c0" and len(each["behind"]) == len(gaps) - 1 for each in verdicts]),
    )


WORLDS = {
    "seeds dominate": {"luck": 0.5, "fit": 0.0},
    "two seeds": {"luck": 0.15, "seeds": 2},
    "the test set dominates": {"luck": 0.001},
    "both matter": {},
    "overlapping windows": {"luck": 0.001, "overlap": 8, "samples": 200},
    "lasting errors": {"luck": 0.001, "memory": 0.5, "samples": 88, "block": 4},
}


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.slow
def test_identical_candidates_are_seldom_told_apart(world, count):
    apart, beats, _ = rates([0] * count, **WORLDS[world])
    assert apart <= ALLOWED
    assert beats <= ALLOWED


def test_without_blocks_they_would_be():
    assert rates([0, 0], **WORLDS["overlapping windows"], block=1)[0] > 0.3


def test_without_allowing_for_their_number_they_would_be(monkeypatch):
    monkeypatch.setattr(verdict, "for_all_pairs", lambda count: for_claims(1))
    assert rates([0] * 5, **WORLDS["the test set dominates"])[0] > 0.1


def test_a_real_gap_is_found():
    _, beats, alone = rates([-0.5, 0, 0, 0, 0])  # half the spread between samples
    assert min(beats, alone) > 0.9


def with_seeds(errors):
    scores = Scores(np.repeat(np.array(errors)[:, None], 20, 1), np.ones(20))
    return CandidateScores(scores, scores)


def test_an_error_hundreds_of_times_larger_is_no_tie():
    errors = {"a": [2.3e-4, 1.7e-4, 2e-4], "b": [0.15, 0.08, 0.26], "c": [0.2, 0.05, 0.21]}
    assert Ranking({k: with_seeds(v) for k, v in errors.items()}, {}).verdict()["behind"] == ["b", "c"]


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("spread", [0.5, 2])
def test_luck_that_multiplies_tells_no_identical_candidates_apart(spread, count):
    draws = np.random.default_rng(0).lognormal(sigma=spread, size=(TRIALS, count, 3))
    verdicts = (Ranking({f"c{i}": with_seeds(e) for i, e in enumerate(each)}, {}).verdict() for each in draws)
    assert np.mean([len(each["tied"]) < count - 1 for each in verdicts]) <= ALLOWED


def test_intervals_hold_the_true_score():
    rng = np.random.default_rng(1)
    contests = [simulate(rng, [0, 0, 0], luck=0.15) for _ in range(TRIALS)]
    held = [all(low < 5 < high for _, low, high in map(c.interval, c.candidates.values())) for c in contests]
    assert np.mean(held) >= 1 - ALLOWED


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 1000), st.integers(2, 30))
def test_each_source_alone_gives_the_textbook_interval(seed, n):
    a, b = np.random.default_rng(seed).normal(size=(2, n))
    paired = difference(Scores(a[None], np.ones(n)), Scores(b[None], np.ones(n)), 1, for_claims(1))
    assert paired[1:] == pytest.approx(tuple(stats.ttest_rel(a, b).confidence_interval()))
    by_seed = (Scores(np.repeat(each[:, None], 4, 1), np.ones(4)) for each in (a, 3 * b))
    welch = stats.ttest_ind(a, 3 * b, equal_var=False).confidence_interval()
    assert difference(*by_seed, 1, for_claims(1))[1:] == pytest.approx(tuple(welch))


@pytest.mark.parametrize(("count", "freedom", "tabled"), [(3, 5, 4.60), (5, 12, 4.51), (5, 120, 3.92)])
def test_critical_values_are_those_of_tukeys_table(count, freedom, tabled):
    assert for_all_pairs(count)(freedom) * math.sqrt(2) == pytest.approx(tabled, rel=0.01)


def test_uneven_counts_agree_with_a_bootstrap():
    rng = np.random.default_rng(2)
    counts = rng.integers(0, 30, 500)
    totals = counts * rng.gamma(2, size=500)
    drawn = rng.integers(500, size=(4000, 500))
    low, high = np.quantile(totals[drawn].sum(1) / counts[drawn].sum(1), [0.025, 0.975])
    found = interval(Scores(totals[None], counts), 1, for_claims(1))
    assert found.high - found.low == pytest.approx(high - low, rel=0.08)


def fixed(val, test=None, seeds=3, samples=50):
    wobble = 0.01 * np.random.default_rng(int(100 * val)).normal(size=(seeds, samples))
    return CandidateScores(
        *(Scores(level + wobble, np.ones(samples)) for level in (val, val if test is None else test))
    )


def test_validation_chooses_even_when_the_test_split_disagrees():
    found = Ranking({"a": fixed(1, 3), "b": fixed(2, 1)}, {"mean": fixed(2.5, seeds=1)}).verdict()
    assert (found["best"], found["ahead"], found["tied"], found["beats_baseline"]) == ("a", ["b"], [], False)
    assert "number 2 of 2 on test" in found["sentence"]
    assert "Nothing beats" not in found["sentence"]


def test_every_baseline_must_be_beaten():
    baselines = {"weak": fixed(9, seeds=1), "strong": fixed(9.5, 0.5, seeds=1)}
    found = Ranking({"a": fixed(1), "b": fixed(2)}, baselines).verdict()
    assert found["beats_baseline"] is False
    assert found["sentence"].startswith("Nothing beats the baseline")


def test_higher_can_be_better():
    found = Ranking({"a": fixed(0.5), "b": fixed(0.9)}, {"chance": fixed(0.1, seeds=1)}, True).verdict()
    assert (found["best"], found["behind"], found["beats_baseline"]) == ("b", ["a"], True)


def test_too_little_evidence_is_a_tie():
    assert Ranking({"a": fixed(1, seeds=1), "b": fixed(2, seeds=1)}, {}).verdict()["tied"] == ["b"]
    assert Ranking({"a": fixed(1), "b": fixed(2)}, {}, block=30).verdict()["tied"] == ["b"]


def test_rounding_is_no_win_over_a_baseline():
    level = fixed(1, seeds=1)
    rounded = Scores(np.repeat(level.test.totals, 3, 0) - 1e-8, level.test.counts)
    assert (
        Ranking({"a": CandidateScores(rounded, rounded)}, {"anchor": level}).verdict()["beats_baseline"]
        is False
    )
