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

FORMAT, PLAN_FORMAT = 1, 2
LOG, DIVERGED, THREADS = "log.txt", "diverged.txt", "threads.txt"  # added to each run folder


class Trial(NamedTuple):
    candidate: str
    lr: float
    seed: int

    @property
    def place(self) -> Path:
        """Within the comparison folder."""
        return _place_of(self.candidate) / f"lr{self.lr}_seed{self.seed}"


def _place_of(candidate: str) -> Path:
    name = re.sub(r"\W+", "_", candidate, flags=re.ASCII).strip("_")[-60:]
    if not re.fullmatch("[a-z0-9]+/[a-z0-9]+", candidate):  # two paths may reduce to one name
        name += "_" + hashlib.blake2b(candidate.encode(), digest_size=3).hexdigest()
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
    parameters: int
    flops: float | None = None
    """None, with no memory or seconds, if the trial step failed."""
    memory: float = 0
    run_seconds: float = 0
    trimmed: dict[str, float] = field(default_factory=dict)
    """A rival's other key that was changed to make up what its width could not."""


@dataclass
class Plan:
    settings: dict[str, Any]
    """`match`, `budget`, `seeds`, `lrs`, `candidates`, `seed` and `optim.lr`. Format 1 kept only `match`."""
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    target: float | None = None
    entrants: dict[str, Sizing] = field(default_factory=dict)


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
            sizings = {
                name: Sizing(**each) for name, each in stored["entrants"].items() if self.work_of(name)
            }
            plan = Plan(
                {"candidates": list(stored["entrants"])} | stored["settings"],
                stored["id"],
                stored["target"],
                sizings,
            )
        return plan if plan.entrants else None

    def write_plan(self, plan: Plan) -> None:
        write_json(self.plan_file, {"format": PLAN_FORMAT} | asdict(plan))

    def work_of(self, candidate: str) -> list[RunFolder]:
        """The runs that have left a checkpoint, a result or a divergence."""
        runs = map(RunFolder, sorted((self.path / _place_of(candidate)).glob("lr*_seed*")))
        return [each for each in runs if each.has_work or (each.path / DIVERGED).exists()]

    def run_folder(self, run: Trial) -> RunFolder:
        return RunFolder(self.path / run.place)

    def outcome(self, run: Trial) -> Outcome | None:
        """None if the run is still to do. A failure is not stored, so the next attempt tries again."""
        folder = self.run_folder(run)
        if folder.result_file.exists():
            result = folder.result()
            if result["test"][result["metric"]] is None:
                return Outcome("diverged", reason=f"Its test {result['metric']} is not a finite number.")
            return Outcome("finished", result["val"][result["metric"]])
        if (folder.path / DIVERGED).exists():
            return Outcome("diverged", reason=(folder.path / DIVERGED).read_text(encoding="utf-8"))
        return None

    def record_end(self, run: Trial, error: BaseException | None) -> Outcome:
        reason = str(error) if isinstance(error, UsageError | OSError) else f"{type(error).__name__}: {error}"
        if isinstance(error, Diverged):
            write_text(self.run_folder(run).path / DIVERGED, reason)
        return self.outcome(run) or Outcome("failed", reason=reason)

    def scores(self, run: Trial) -> dict[str, np.ndarray]:
        try:
            return read_arrays(self.run_folder(run).scores)
        except UsageError as error:
            raise UsageError(f"{error}\nRemove that run's result.json, and it is scored again.") from None

    def curve(self, run: Trial, column: str) -> list[tuple[int, float]]:
        """A column of `metrics.csv` by step, as far as it has been written."""
        file = self.run_folder(run).metrics
        lines = file.read_text(encoding="utf-8").split("\n")[:-1] if file.exists() else []
        return [(int(row["step"]), float(row[column])) for row in csv.DictReader(lines) if row.get(column)]
