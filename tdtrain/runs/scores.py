"""A run's scores beside its baselines', for the terminal and for a notebook."""

import base64
import html
from pathlib import Path
from typing import Any

from tdtrain.terminal import number, say, table_text, warn

MOST_COLUMNS = 9
TRENDS = {
    "improving": "It was still improving. To go on, give the same out= and trainer.max_steps={longer}.",
    "overfitted": "It overfitted after step {best}. Raise optim.weight_decay or model.dropout, or add data.",
}


def score_rows(result: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """A column for each metric. Several targets or classes would make that too wide, and get rows instead."""
    names = [name for name in result["test"] if name != "count"]
    scores = {"model": result["test"]} | {
        name: splits["test"] for name, splits in result["baselines"].items()
    }
    if len(names) > MOST_COLUMNS:
        return ["test", *scores], [
            [name, *(number(own.get(name)) for own in scores.values())] for name in names
        ]
    return ["test", *names], [
        [row, *(number(own.get(name)) for name in names)] for row, own in scores.items()
    ]


def scores_text(result: dict[str, Any]) -> str:
    if not result["test"]:
        return "Nothing was tested: that needs a test_step that logs, and a loader for it."
    count = f"{int(result['test']['count']):,} scored targets\n" if "count" in result["test"] else ""
    return f"{table_text(*score_rows(result))}{count}"


def say_scores(path: Path, result: dict[str, Any]) -> None:
    say(scores_text(result))
    for doubt in doubts(result):
        warn(doubt)
    say(f"Tested the weights of step {result['best_step']}. Scores, weights and figures are in {path}")


def doubts(result: dict[str, Any]) -> list[str]:
    """What should make a reader think twice about a run's scores."""
    metric, sign = result["metric"], -1 if result["higher_is_better"] else 1
    own = result["test"].get(metric)
    levels = {name: splits["test"][metric] for name, splits in result["baselines"].items()}
    gaps = {name: sign * (level - own) for name, level in levels.items() if None not in (own, level)}
    gaps = {name: gap if abs(gap) > 1e-6 * abs(own) else 0 for name, gap in gaps.items()}  # beyond rounding
    remarks: list[str] = []
    for verb, names in (
        ("loses to", [n for n in gaps if gaps[n] < 0]),
        ("is no better than", [n for n in gaps if not gaps[n]]),
    ):
        if names and not remarks:
            listed = ", ".join(f"{name} ({number(levels[name])})" for name in names)
            remarks.append(f"The model {verb} a baseline on test {metric} ({number(own)}): {listed}.")
    if result["steps"] and not result["best_step"]:
        remarks.append("Training never improved on the starting weights in validation, so those were tested.")
    if advice := TRENDS.get(result.get("trend", "")):
        remarks.append(advice.format(best=result["best_step"], longer=2 * result["steps"]))
    for split, part in result.get("partial", {}).items():
        remarks.append(f"Only {part['scored']:,} of the {part['samples']:,} {split} samples were scored.")
    return remarks


def run_html(path: Path, result: dict[str, Any], figures: list[Path]) -> str:
    titles, rows = score_rows(result)
    lines = [
        "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)
        for tag, cells in (("th", titles), *(("td", row) for row in rows))
    ]
    about = f"{path}: {result['parameters']:,} parameters, tested at step {result['best_step']:,}."
    parts = [f"<p>{html.escape(text)}</p>" for text in (about, *doubts(result))]
    parts.append(f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>")
    for file in figures:
        data = base64.b64encode(file.read_bytes()).decode()
        parts.append(
            f'<img alt="{html.escape(file.stem)}" style="max-width:100%" src="data:image/png;base64,{data}">'
        )
    return "\n".join(parts)
