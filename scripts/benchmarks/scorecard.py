"""The task × model scorecard of docs/choosing-a-composition.md.

python scripts/benchmarks/scorecard.py DIR [KEY=VALUE ...]    # keys of `tdtrain compare`, such as seeds=5

Run again, it resumes. It writes scorecard.md beside one comparison folder per task.
"""

import json
import sys
from pathlib import Path

import numpy as np

from tdtrain.cli.main import main as tdtrain

MODELS = ["flatten/attention", "axial/attention", "kernel/attention", "axial/lstm", "axial/conv"]
TASKS = {
    "cumsum": ["task=cumsum"],
    "gather, shared": ["task=gather", "task.permutation=shared"],
    "gather, per line": ["task=gather", "task.permutation=per_line"],
    "transpose": ["task=transpose"],
    "recall": ["task=recall"],
    "diffusion": ["task=diffusion", "task.frames=3", "batch_size=8", "model.n_layers=3"],  # a layer per axis
}
SETTINGS = [
    "task.shape=[6,6]",
    "task.n_val=128",
    "batch_size=16",
    "model.d_model=32",
    "model.n_layers=2",
    "trainer.max_steps=800",
    "lrs=[0.005]",
    "optim.adamw_scale=1",
    "seeds=3",
]


def error_over_chance(comparison_file: Path) -> list[float]:
    comparison = json.loads(comparison_file.read_text())
    scores = {row["name"]: row["test"]["mean"] for row in comparison["rows"] if row["status"] == "finished"}
    errors = {name: 1 - score if comparison["higher_is_better"] else score for name, score in scores.items()}
    return [errors.get(name, np.nan) / errors["chance"] for name in MODELS]


def markdown(card: np.ndarray) -> str:
    lines = [["task", *MODELS], ["---", *["--:"] * len(MODELS)]]
    lines += [[task, *(f"{error:.2f}" for error in row)] for task, row in zip(TASKS, card, strict=True)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main(folder: Path, overrides: list[str]) -> int:
    rows = []
    for name, keys in TASKS.items():
        out = folder / name.replace(",", "").replace(" ", "_")
        last_wins = {word.partition("=")[0]: word for word in (*SETTINGS, *keys, *overrides)}
        if status := tdtrain(
            ["compare", f"candidates=[{','.join(MODELS)}]", *last_wins.values(), f"out={out}"]
        ):
            return status
        rows.append(error_over_chance(out / "comparison.json"))
    card = np.array(rows)
    (folder / "scorecard.md").write_text(markdown(card))
    print(f"\n{markdown(card)}")
    return 0


if __name__ == "__main__":
    if len(sys.argv) < 2 or "=" in sys.argv[1] or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
