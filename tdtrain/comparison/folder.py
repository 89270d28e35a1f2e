"""The comparison folder: its plan, and what has become of each run."""

import csv
import hashlib
import re
import secrets
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from tdtrain.errors import Diverged, UsageError
from tdtrain.files import write_json, write_text
from tdtrain.runs.folder import RunFolder, read_arrays, read_versioned, reading
from tdtrain.runs.migrate.comparison import PLAN_FORMAT, upgraded_plan

LOG, DIVERGED, THREADS = "log.txt", "diverged.txt", "threads.txt"  # added to each run folder
LONGEST_NAME = 60


class Trial(NamedTuple):
    candidate: str
    lr: float | None
    """None for a module that configures its own optimisers."""
    seed: int

    @property
    def subfolder(self) -> Path:
        """Within the comparison folder."""
        rate = "" if self.lr is None else f"lr{self.lr}_"
        return folder_of(self.candidate) / f"{rate}seed{self.seed}"


def folder_of(candidate: str) -> Path:
    name = re.sub(r"\W+", "_", candidate, flags=re.ASCII).strip("_")[-LONGEST_NAME:]
    if not re.fullmatch("[a-z0-9]+/[a-z0-9]+", candidate) or len(candidate) > LONGEST_NAME:
        name += "_" + hashlib.blake2b(candidate.encode(), digest_size=3).hexdigest()  # two may reduce to one
    return Path("runs", name)


class Outcome(NamedTuple):
    status: Literal["finished", "diverged", "failed"]
    val: float | None = None
    reason: str | None = None


@dataclass
class Sizing:
    """A candidate as it was sized. Timings differ from day to day, so this is decided once and stored."""

    settings: dict[str, Any]
    """`model.d_model` and `model.mlp_ratio` as they were before sizing. Its runs hold all its other keys."""
    d_model: int | None
    mlp_ratio: float | None
    matched: float | None
    """Its size over the target, or None if sizes are not matched."""
    parameters: int | None
    """None, as the sizes are, if the model is not built for a task."""
    flops: float | None = None
    """None, with no memory or seconds, if the trial step failed."""
    memory: float = 0
    run_seconds: float = 0
    trimmed: dict[str, float] = field(default_factory=dict)
    """A rival's other key that was changed to make up what its width could not."""


@dataclass
class Plan:
    settings: dict[str, Any]
    """`match`, `budget`, `seeds`, `lrs`, `seed` and `optim.lr`."""
    candidates: dict[str, Any] = field(default_factory=dict)
    """Each one's own keys."""
    shared: dict[str, Any] = field(default_factory=dict)
    """The keys of `model`, `mixer` and `module` that were given for all."""
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    target: float | None = None
    sizings: dict[str, Sizing] = field(default_factory=dict)


class ComparisonFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.plan_file, self.result_file = self.path / "plan.json", self.path / "comparison.json"
        self.report_file = self.path / "report.html"

    def refuse_foreign(self) -> None:
        ours = (
            self.result_file,
            self.report_file,
            *(self.path / name for name in ("runs", "figures", "tables", "run.json", "study.json")),
        )
        if not self.plan_file.exists() and (taken := [path for path in ours if path.exists()]):
            raise UsageError(
                f"out={self.path} is not a comparison folder, and it holds {taken[0].name}. Choose another."
            )

    def read_plan(self) -> Plan | None:
        """It binds only those candidates that have left work, so a mistake can be mended in place."""
        if not self.plan_file.exists():
            return None
        stored = read_versioned(self.plan_file, PLAN_FORMAT)
        with reading(self.plan_file):
            stored = upgraded_plan(stored, self._configs_of)
            sizings = {name: Sizing(**keys) for name, keys in stored["sizings"].items() if self.work_of(name)}
            fields: dict[str, Any] = {key: value for key, value in stored.items() if key != "format"}
            fields["sizings"] = sizings
            plan = Plan(**fields)
        return plan if plan.sizings else None

    def write_plan(self, plan: Plan) -> None:
        write_json(self.plan_file, {"format": PLAN_FORMAT} | asdict(plan))

    def work_of(self, candidate: str) -> list[RunFolder]:
        """The runs that have left a checkpoint, a result or a divergence."""
        runs = map(RunFolder, sorted((self.path / folder_of(candidate)).glob("*seed*")))
        return [run for run in runs if run.has_work or (run.path / DIVERGED).exists()]

    def _configs_of(self, candidate: str) -> list[dict[str, Any]]:
        return [run.config() for run in self.work_of(candidate) if run.config_file.exists()]

    def run_folder(self, run: Trial) -> RunFolder:
        return RunFolder(self.path / run.subfolder)

    def outcome(self, run: Trial) -> Outcome | None:
        """None if the run is still to do. A failure is not stored, so the next attempt tries again."""
        folder = self.run_folder(run)
        if folder.result_file.exists():
            result = folder.result()
            for split in ("val", "test"):
                if result[split].get(result["metric"], 0) is None:
                    return Outcome(
                        "diverged", reason=f"Its {split} {result['metric']} is not a finite number."
                    )
            if result["metric"] not in result["val"]:
                return Outcome("failed", reason=f"It logs no val/{result['metric']}.")
            return Outcome("finished", result["val"][result["metric"]])
        if (folder.path / DIVERGED).exists():
            return Outcome("diverged", reason=(folder.path / DIVERGED).read_text(encoding="utf-8"))
        return None

    def record_end(self, run: Trial, error: BaseException | None) -> Outcome:
        reason = str(error) if isinstance(error, UsageError | OSError) else f"{type(error).__name__}: {error}"
        if isinstance(error, Diverged):
            write_text(self.run_folder(run).path / DIVERGED, reason)
        return self.outcome(run) or Outcome("failed", reason=reason)

    def scores(self, run: Trial, by_sample: bool) -> dict[str, np.ndarray]:
        """By `SPLIT/PREDICTOR`, each sample's total and count. Unless `by_sample`, a split is one sample."""
        folder = self.run_folder(run)
        if not by_sample:
            result = folder.result()
            metric, predictors = result["metric"], result["baselines"] | {"model": result}
            return {
                f"{split}/{name}": np.array([[scores[split].get(metric)], [1]], float)
                for name, scores in predictors.items()
                for split in ("val", "test")
            }
        try:
            return read_arrays(folder.scores)
        except UsageError as error:
            raise UsageError(f"{error}\nRemove that run's result.json, and it is scored again.") from None

    def test_score(self, run: Trial) -> float | None:
        result = self.run_folder(run).result()
        return result["test"].get(result["metric"])

    def curve(self, run: Trial, column: str) -> list[tuple[int, float]]:
        """A column of `metrics.csv` by step, as far as it has been written."""
        file = self.run_folder(run).metrics
        lines = file.read_text(encoding="utf-8").split("\n")[:-1] if file.exists() else []
        return [(int(row["step"]), float(row[column])) for row in csv.DictReader(lines) if row.get(column)]
