"""Candidates that start from trained weights, and the one test split that is fair to all."""

import hashlib
from collections.abc import Mapping

from tdtrain.config.schema import Config
from tdtrain.data.task import Task
from tdtrain.errors import UsageError, without_notes
from tdtrain.runs.transfer import as_learned, fairly_split


def with_shared_test(configs: Mapping[str, Config]) -> dict[str, Config]:
    """What any candidate's `init_from` has seen is kept out of the test split of all."""
    runs = {
        run for config in configs.values() for run in (config.init_from, *(config.unseen_by or ())) if run
    }
    return {
        name: config.changed(unseen_by=sorted(runs)) if runs and config.uses("task") else config
        for name, config in configs.items()
    }


def shared_task(task: Task, configs: Mapping[str, Config]) -> Task:
    """As the runs will split and score it. Candidates that it would not score alike are refused."""
    first = next(iter(configs.values()))
    usual = fairly_split(task, first.changed(init_from=None))
    starts = {config.init_from: name for name, config in configs.items() if config.init_from}
    with without_notes():
        digest = _test_digest(usual) if starts else None
        for source, name in starts.items():
            if _test_digest(fairly_split(task, configs[name])) != digest:
                raise UsageError(
                    f"With init_from={source}, {name} would be tested on other data than the rest. "
                    "Train that run with this task's split, or start a new comparison with it."
                )
    learned = [as_learned(usual, config) for config in configs.values()]
    if len({repr(getattr(one, "masking", None)) for one in learned}) > 1:
        raise UsageError("The candidates would have other cells hidden. Give all the same model.patch.")
    return learned[0]


def _test_digest(task: Task) -> bytes:
    """Of the targets, and of the inputs where those are samples as they were read."""
    digest = hashlib.blake2b()
    for batch in task.batches("test", 16):
        for values in (batch.y, batch.x) if task.cuts_samples else (batch.y,):
            digest.update(values.contiguous().numpy().tobytes())
    return digest.digest()
