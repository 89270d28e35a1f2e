"""`metrics.csv`, and the standing of the best weights. Both travel in the checkpoint."""

import csv
import io
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from tdtrain.files import write_text

TRAINING_COLUMNS = ("step", "train/loss", "lr", "grad_norm", "samples_per_second")


@dataclass
class History:
    rows: list[dict[str, float]] = field(default_factory=list)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    best_step: int = 0
    best_error: float = float("inf")
    """The validation metric, negated if higher is better."""
    stale: int = 0
    """Validations since the best one."""
    validated_step: int = -1
    seconds: float = 0.0


class MetricsFile:
    """Starts from the checkpoint's rows, which drops those that a kill left after it."""

    def __init__(self, path: Path, rows: list[dict[str, float]]) -> None:
        self.path, self.columns = path, list(dict.fromkeys([*TRAINING_COLUMNS, *rows[0]]))
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_text(path, text.getvalue())

    def append(self, row: dict[str, float]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            csv.DictWriter(file, self.columns, lineterminator="\n").writerow(row)
