"""From finished runs to the rows and the verdict of `comparison.json`."""

import math
from collections.abc import Container
from typing import Any

import numpy as np

from tdtrain.comparison.folder import Sizing, Trial
from tdtrain.comparison.matching import TOLERANCE
from tdtrain.comparison.recommendation import recommend
from tdtrain.comparison.schedule import Schedule
from tdtrain.comparison.statistics import Scores
from tdtrain.comparison.verdict import CandidateScores, Ranking

Row = dict[str, Any]


def rows_and_verdict(
    schedule: Schedule, sizings: dict[str, Sizing], metric: str, block: int | None, timed: bool = False
) -> tuple[list[Row], dict[str, Any]]:
    """Rows are in the order of validation. A candidate that lost a seed is shown, but cannot win.

    `block` is None if the runs have no scores of samples.
    """
    finished = {
        name: [schedule.folder.scores(run, block is not None) for run in _finished(schedule, name)]
        for name in sizings
    }
    entries = {name: _entry(runs, "model") for name, runs in finished.items() if runs}
    baselines = _baselines([run for runs in finished.values() for run in runs], taken=sizings)
    is_untested = block is None and any(math.isnan(entry.test.mean) for entry in entries.values())
    if is_untested:
        entries, baselines = {name: entry._replace(test=entry.val) for name, entry in entries.items()}, {}
    complete = {name: entry for name, entry in entries.items() if len(finished[name]) == schedule.n_seeds}
    ranking = Ranking(complete, baselines, schedule.higher_is_better, block)
    verdict = ranking.verdict()

    rows = [_candidate_row(schedule, name, sizing, metric) for name, sizing in sizings.items()]
    free = {"status": "finished", "parameters": 0, "lr": None, "seconds": 0.0, "notes": []}
    rows += [{"name": name, "kind": "baseline"} | free for name in baselines]
    everyone = entries | baselines
    for row in rows:
        row |= _scores(ranking, row["name"], everyone.get(row["name"]))
        if is_untested:
            row["test"] = dict.fromkeys(row["test"])
    rows.sort(
        key=lambda row: ranking.error(everyone[row["name"]].val) if row["name"] in everyone else math.inf
    )
    # Under a budget of seconds all take as long, and the cheaper one has done more steps.
    paces = {name: _pace(schedule, name) for name in complete}
    seconds = {name: taken / max(steps, 1) if timed else taken for name, (taken, steps) in paces.items()}
    advice = recommend(ranking, verdict, seconds, per="step" if timed else "run")
    verdict["recommended"], verdict["recommendation"] = advice
    if lost := [name for name in sizings if name not in complete and complete]:
        verdict["sentence"] += f" Not judged, as runs diverged or failed: {', '.join(lost)}."
    if is_untested:
        verdict["sentence"] += f" Not all log test/{metric}, so this rests on validation alone."
    return rows, verdict


def best_run(schedule: Schedule, candidate: str) -> Trial:
    """The seed with the best validation score."""
    scores = {run: end.val or 0 for run in schedule.finals(candidate) if (end := schedule.outcome(run))}
    return (max if schedule.higher_is_better else min)(scores, key=scores.__getitem__)


def _pace(schedule: Schedule, candidate: str) -> tuple[float, float]:
    """The median seconds and steps of its seeds."""
    results = [schedule.folder.run_folder(run).result() for run in schedule.finals(candidate)]
    seconds, steps = (float(np.median([result[key] for result in results])) for key in ("seconds", "steps"))
    return seconds, steps


def _finished(schedule: Schedule, candidate: str) -> list[Trial]:
    outcomes = {run: schedule.outcome(run) for run in schedule.finals(candidate)}
    return [run for run, outcome in outcomes.items() if outcome and outcome.status == "finished"]


def _baselines(runs: list[dict[str, np.ndarray]], taken: Container[str]) -> dict[str, CandidateScores]:
    """Those that have a score. One gives way to a candidate that has its name."""
    baselines, run = {}, max(runs, key=len, default={})
    for name in (key.removeprefix("test/") for key in run if key.startswith("test/") and key != "test/model"):
        shown = name
        while shown in taken:
            shown += " (baseline)"
        if math.isfinite((entry := _entry([run], name)).test.mean):
            baselines[shown] = entry
    return baselines


def _entry(runs: list[dict[str, np.ndarray]], predictor: str) -> CandidateScores:
    def scores(key: str) -> Scores:
        return Scores(np.stack([run[key][0] for run in runs]), runs[0][key][1])

    return CandidateScores(scores(f"val/{predictor}"), scores(f"test/{predictor}"))


def _scores(ranking: Ranking, name: str, entry: CandidateScores | None) -> Row:
    if entry is None:
        return {"val": {"mean": None}, "test": dict.fromkeys(("mean", "low", "high")), "behind_best": None}
    test = ranking.interval(entry)
    if (entry.test.totals >= 0).all():  # an error is never negative, and a share is never above 1
        is_share = ranking.higher_is_better and (entry.test.totals <= entry.test.counts).all()
        test = test._replace(low=max(test.low, 0.0), high=min(test.high, 1.0) if is_share else test.high)
    judged = ranking.best not in (None, name) and name in ranking.candidates | ranking.baselines
    row = {
        "val": {"mean": entry.val.mean},
        "test": test._asdict(),
        "behind_best": ranking.behind_best(name)._asdict() if judged else None,
    }
    return row | ({"beats_baseline": ranking.beats_baselines(name)} if name in ranking.candidates else {})


def _candidate_row(schedule: Schedule, name: str, sizing: Sizing, metric: str) -> Row:
    search = [_run_record(schedule, run, metric) for run in schedule.search(name)]
    runs = [_run_record(schedule, run, metric) for run in schedule.finals(name)]
    statuses = {run["status"] for run in runs or search}
    seconds = [run["seconds"] for run in runs if "seconds" in run]
    trained = [schedule.folder.run_folder(run).result()["parameters"] for run in _finished(schedule, name)]
    row = {
        "name": name,
        "kind": "candidate",
        "status": next(status for status in ("failed", "diverged", "finished") if status in statuses),
        **{key: getattr(sizing, key) for key in ("flops", "d_model", "mlp_ratio", "matched")},
        "parameters": trained[0] if trained else sizing.parameters,
        "memory": round(sizing.memory) or None,
        "lr": schedule.chosen_lr(name),
        "seconds": round(float(np.mean(seconds)), 2) if seconds else None,
        "search": search,
        "runs": runs,
    }
    return row | {"notes": _notes(row, sorted(schedule.lrs))}


def _run_record(schedule: Schedule, run: Trial, metric: str) -> dict[str, Any]:
    outcome = schedule.outcome(run)
    assert outcome is not None
    record = {"lr": run.lr, "seed": run.seed, "folder": run.subfolder.as_posix(), "status": outcome.status}
    if outcome.status != "finished":
        return record | {"reason": outcome.reason}
    result = schedule.folder.run_folder(run).result()
    record |= {"val": outcome.val, "seconds": result["seconds"], "best_step": result["best_step"]}
    if run.seed == schedule.search_seed:
        return record
    curve = schedule.folder.curve(run, f"val/{metric}") or schedule.folder.curve(run, f"val_{metric}")
    return record | {"test": schedule.folder.test_score(run), "curve": curve}


def _notes(row: Row, lrs: list[float]) -> list[str]:
    notes = []
    for stage, runs in (("search runs", row["search"]), ("seeds", row["runs"])):
        for status in ("diverged", "failed"):
            if lost := [run for run in runs if run["status"] == status]:
                notes.append(
                    f"{len(lost)} of {len(runs)} {stage} {status}. {lost[0]['folder']}: {lost[0]['reason']}"
                )
    if row["matched"] is not None and abs(row["matched"] - 1) > TOLERANCE:
        notes.append(f"It is not matched: its size is {row['matched']:.0%} of the target.")
    if row["runs"] and all(run.get("best_step") == 0 for run in row["runs"]):
        notes.append("Training never improved on the starting weights.")
    elif len(lrs) > 2 and row["lr"] in (lrs[0], lrs[-1]):
        notes.append(f"Its best rate is the {'lowest' if row['lr'] == lrs[0] else 'highest'} that was tried.")
    return notes
