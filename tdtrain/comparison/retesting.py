"""A comparison's trained runs, tested on their task with other keys, such as a larger lattice."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tdtrain.comparison.folder import ComparisonFolder, Trial
from tdtrain.config.build import task_class, task_options
from tdtrain.config.keys import plain
from tdtrain.config.schema import Config
from tdtrain.data.evaluator import SplitBatches, predicting, score_split
from tdtrain.data.task import Split
from tdtrain.errors import UsageError, without_notes
from tdtrain.runs.digests import data_digest, object_digest
from tdtrain.runs.folder import read_arrays, write_arrays
from tdtrain.runs.run import Run

TEST = "test"
"""`test.KEY` is `task.KEY` for the test alone."""


class RetestedFolder(ComparisonFolder):
    """The runs in `path` with new scores, which are kept in `out`.

    A generated task has a validation split for any keys, so the best candidate is chosen under those too.
    """

    def __init__(
        self, path: Path, out: Path, keys: dict[str, Any], configs: Mapping[str, Config], device: str
    ) -> None:
        super().__init__(path)
        self.out, self.keys, self.configs, self.device = out, keys, configs, device
        spec = next(iter(configs.values())).task.spec
        contents = [data_digest(spec, f"task.{key}", value) for key, value in keys.items()]
        self._data = object_digest([keys, contents])

    def scores(self, run: Trial, by_sample: bool) -> dict[str, np.ndarray]:
        own, tested = super().scores(run, by_sample), self._test_scores(run)
        names = [key.removeprefix("test/") for key in own if key in tested and key.startswith("test/")]
        return {key: (own | tested)[key] for name in names for key in (f"val/{name}", f"test/{name}")}

    def test_score(self, run: Trial) -> float | None:
        totals, counts = self._test_scores(run)["test/model"]
        return float(totals.sum() / counts.sum())

    def _test_scores(self, run: Trial) -> dict[str, np.ndarray]:
        folder = self.run_folder(run)
        version = hashlib.blake2b(f"{folder.record()['id']} {self._data}".encode(), digest_size=4).hexdigest()
        file = self.out / "scores" / f"{run.subfolder.relative_to('runs')}_{version}.npz"
        if not file.exists():
            try:
                write_arrays(file, self._scored(run))
            except UsageError as error:
                raise UsageError(
                    f"{run.candidate} cannot be tested with {plain(self.keys)}. {error}"
                ) from None
        return read_arrays(file)

    def _scored(self, trial: Trial) -> dict[str, np.ndarray]:
        config = self.configs[trial.candidate]
        run = Run(self.run_folder(trial).path, device=self.device, trust_code=True)  # it was trusted to train
        run._live = config
        with without_notes():
            task = run._task.to_evaluate(self.keys)
        model = predicting(run._on(task.description.lattice, None), task.objective)
        splits: list[Split] = ["val", "test"] if task.is_generated else ["test"]
        predictors = {"model": model} | task.baselines()
        return {
            f"{split}/{name}": torch.stack(score.per_sample).numpy()
            for split in splits
            for name, score in score_split(
                SplitBatches(task, split, config.batch_size), predictors, {}, run.device
            ).items()
        }


def require_testable(keys: Mapping[str, Any], config: Config) -> None:
    """Before anything is trained."""
    if not config.uses("task") or config.module:
        raise UsageError(f"{TEST}.{min(keys)} needs a task, and no module of your own.")
    try:
        task_options(task_class(config.task.spec), dict(keys), whole=False)
    except UsageError as error:
        raise UsageError(f"{TEST}.KEY sets task.KEY for the test. {error}") from None
