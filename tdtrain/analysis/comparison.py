"""The comparison folder: its plan, and what has become of each run."""

import csv
import hashlib
import json
import re
import secrets
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from tdtrain.errors import Diverged, UsageError
from tdtrain.files import write_json, write_text
from tdtrain.training.folder import RunFolder

FORMAT = 1
LOG, DIVERGED, THREADS = "log.txt", "diverged.txt", "threads.txt"  # added to each run folder
WORK = ("result.json", "checkpoints/last.ckpt", DIVERGED)


class Run(NamedTuple):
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
class Entrant:
    """A candidate as it was sized. Timings differ from day to day, so this is decided once and stored."""

    settings: dict[str, Any]
    """Its flat config before sizing, with digests in place of files."""
    d_model: int
    mlp_ratio: float
    matched: float | None
    """Its size over the target, or None if sizes are not matched."""
    parameters: int
    flops: float | None = None
    """None, with no memory or seconds, if the trial step failed."""
    memory: float = 0
    run_seconds: float = 0


@dataclass
class Plan:
    settings: dict[str, Any]
    """What all candidates share, in the form of `Entrant.settings`."""
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    target: float | None = None
    entrants: dict[str, Entrant] = field(default_factory=dict)


class ComparisonFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.plan_file, self.result_file = self.path / "plan.json", self.path / "comparison.json"
        self.report_file = self.path / "report.html"

    def refuse_foreign(self) -> None:
        ours = (self.result_file, self.report_file, self.path / "runs", RunFolder(self.path).record_file)
        if not self.plan_file.exists() and (taken := [path for path in ours if path.exists()]):
            raise UsageError(
                f"out={self.path} is not a comparison folder, and it holds {taken[0].name}. Choose another."
            )

    def read_plan(self) -> Plan | None:
        """It binds only those candidates that have left work, so a mistake can be mended in place."""
        if not self.plan_file.exists():
            return None
        try:
            stored = json.loads(self.plan_file.read_bytes())
            if (version := int(stored.pop("format"))) <= FORMAT:
                entrants = {name: Entrant(**entrant) for name, entrant in stored["entrants"].items()}
                plan = Plan(**stored | {"entrants": entrants})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{self.plan_file} is damaged, or tdtrain did not write it: {error}") from None
        if version > FORMAT:
            raise UsageError(
                f"{self.plan_file} has format {version}, and this tdtrain reads up to {FORMAT}. Upgrade it."
            )
        plan.entrants = {
            name: entrant
            for name, entrant in plan.entrants.items()
            if any(any((self.path / _place_of(name)).glob(f"*/{file}")) for file in WORK)
        }
        return plan if plan.entrants else None

    def write_plan(self, plan: Plan) -> None:
        write_json(self.plan_file, {"format": FORMAT} | asdict(plan))

    def run_folder(self, run: Run) -> RunFolder:
        return RunFolder(self.path / run.place)

    def outcome(self, run: Run) -> Outcome | None:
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

    def conclude(self, run: Run, status: int) -> Outcome:
        """Record how a run's process ended."""
        path = self.run_folder(run).path
        log = (path / LOG).read_text(encoding="utf-8", errors="replace") if (path / LOG).exists() else ""
        lines = log.strip().splitlines() or [""]
        errors = [line.removeprefix("Error: ") for line in lines if line.startswith("Error: ")]
        reason = errors[-1] if errors else lines[-1] if status == 1 else f"It ended with status {status}."
        if status == Diverged.status:
            write_text(path / DIVERGED, reason)
        return self.outcome(run) or Outcome("failed", reason=reason)

    def scores(self, run: Run) -> dict[str, np.ndarray]:
        with np.load(self.run_folder(run).scores, allow_pickle=False) as file:
            return dict(file)

    def curve(self, run: Run, column: str) -> list[tuple[int, float]]:
        """A column of `metrics.csv` by step, as far as it has been written."""
        file = self.run_folder(run).metrics
        lines = file.read_text(encoding="utf-8").split("\n")[:-1] if file.exists() else []
        return [(int(row["step"]), float(row[column])) for row in csv.DictReader(lines) if row.get(column)]
