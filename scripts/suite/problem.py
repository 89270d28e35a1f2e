"""What the suite asks of a data set, and how a rival is tuned and trained."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import tdtrain

Keys = dict[str, Any]
Outcome = dict[str, Any]
"""At least the `error`, of which less is better."""
Rival = Callable[[Any, float], Outcome]
"""Takes the problem, and the seconds for which tdtrain trained."""
TRIAL_SHARE = 0.2  # of the time, for each setting of a network that is tried


class Problem(ABC):
    metric: str
    rivals: dict[str, Rival]

    @property
    def least_error(self) -> float:
        """What an error of 0 counts as in a ratio."""
        return 0.0

    @abstractmethod
    def without_test(self) -> Self:
        """The same problem with its test removed, and a validation split in its place."""

    @abstractmethod
    def solved(self, keys: Keys, out: Path) -> tuple[tdtrain.Run, Outcome]:
        """By tdtrain with these keys, and those that describe the data."""

    def outcome(self, keys: Keys) -> Outcome:
        """`own_error` and `baseline_error` are from the run's own test split."""
        with TemporaryDirectory() as folder:
            start = time.process_time()
            run, outcome = self.solved(keys | {"trainer": quiet(keys)}, Path(folder))
            result = run.result
        metric = result["metric"]
        baselines = {name: as_error(own["test"], metric) for name, own in result["baselines"].items()}
        best = min(baselines, key=baselines.__getitem__)
        return outcome | {
            "own_error": as_error(result["test"], metric),
            "own_coverage": result["test"].get("coverage"),
            "baseline": best,
            "baseline_error": baselines[best],
            "training_seconds": result["seconds"],
            "seconds": time.process_time() - start,
        }


def quiet(keys: Keys) -> Keys:
    return {"enable_progress_bar": False} | keys.get("trainer", {})


def with_task(keys: Keys, **task: Any) -> Keys:
    return keys | {"task": task | keys.get("task", {})}


def as_error(scores: dict[str, float], metric: str) -> float:
    return 1 - scores[metric] if metric in ("accuracy", "dice") else scores[metric]


def tuned(error: Callable[..., float], **choices: Sequence[Any]) -> Rival:
    """`error(problem, **setting)`, with whichever setting is best without the test."""
    settings = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]

    def rival(problem: Problem, seconds: float) -> Outcome:
        trial = partial(error, problem.without_test())
        best = min(settings, key=lambda setting: trial(**setting)) if len(settings) > 1 else settings[0]
        return {"error": error(problem, **best), "setting": str(best)}

    return rival


def network(*settings: Keys) -> Rival:
    """Trained by tdtrain on the same task, for as long as tdtrain's own model was."""

    def rival(problem: Problem, seconds: float) -> Outcome:
        def error(problem: Problem, setting: Keys, seconds: float) -> float:
            return problem.outcome(setting | {"trainer": {"max_time": seconds}})["error"]

        trial = partial(error, problem.without_test(), seconds=TRIAL_SHARE * seconds)
        best = min(settings, key=trial)
        return {"error": error(problem, best, seconds), "setting": str(best)}

    return rival
