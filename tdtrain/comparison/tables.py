"""A comparison in words and cells, the same for the terminal and the report."""

import json
from typing import Any

from tdtrain.terminal import number

Result = dict[str, Any]
"""The contents of `comparison.json`."""
_NAMED = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
LATEX = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"} | {c: f"\\text{name}{{}}" for c, name in _NAMED.items()}
)


def header(comparison: Result) -> list[str]:
    metric = comparison["metric"]
    return ["", "standing", f"val {metric}", f"test {metric}", "95% interval", "parameters", "lr", "seconds"]


def grid(comparison: Result) -> tuple[list[str], list[list[str]]]:
    return header(comparison), [cells(comparison, row) for row in comparison["rows"]]


def latex(titles: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        return " & ".join(f"{{{' '.join(cell.split()).translate(LATEX)}}}" for cell in cells) + r" \\"

    begin = rf"\begin{{tabular}}{{l{'r' * (len(titles) - 1)}}}"
    return "\n".join(
        [
            begin,
            r"\toprule",
            line(titles),
            r"\midrule",
            *map(line, rows),
            r"\bottomrule",
            r"\end{tabular}",
            "",
        ]
    )


def by_kind(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rows, key=lambda row: (row["kind"] != "candidate", row["name"]))


def with_span(interval: dict[str, float | None]) -> str:
    return "-" if interval["mean"] is None else f"{number(interval['mean'])} ({span(interval)})"


def commands(comparison: Result) -> list[tuple[str, str, str]]:
    """The name, run and command of the recommended candidate, and of the best if that is another."""
    verdict = comparison["verdict"]
    recommended = (verdict["recommended"], verdict["recommended_run"], verdict["recommended_command"])
    both = [recommended, (verdict["best"], verdict["run"], verdict["command"])]
    return [(name, run, command) for name, run, command in dict.fromkeys(both) if command]


def cells(comparison: Result, row: dict[str, Any]) -> list[str]:
    trained = [count(row["parameters"]), number(row["lr"]), _seconds(row["seconds"])]
    return [
        row["name"],
        standing(comparison, row),
        number(row["val"]["mean"]),
        number(row["test"]["mean"]),
        span(row["test"]),
        *(trained if row["kind"] == "candidate" else [""] * len(trained)),
    ]


def standing(comparison: Result, row: dict[str, Any]) -> str:
    verdict = comparison["verdict"]
    if row["kind"] == "baseline":
        return "baseline"
    if row["name"] == verdict["best"]:
        return "best"
    return next((word for word in ("tied", "behind", "ahead") if row["name"] in verdict[word]), row["status"])


def span(interval: dict[str, float | None] | None) -> str:
    if interval is None or interval["mean"] is None:
        return "-"
    if interval["high"] is None or interval["low"] is None:
        return "unknown"
    return f"{number(interval['low'])} to {number(interval['high'])}"


def notes(comparison: Result) -> list[tuple[str, str]]:
    """Each remark, after the candidates that it is about."""
    names: dict[str, list[str]] = {}
    for row in comparison["rows"]:
        for note in row["notes"]:
            names.setdefault(note, []).append(row["name"])
    left_out = [(row["name"], f"Left out. {row['reason']}") for row in comparison["left_out"]]
    return [(", ".join(about), note) for note, about in names.items()] + left_out


def method(comparison: Result) -> str:
    seeds, test = len(comparison["seeds"]), comparison["test"]
    if test["samples"] is None:
        covered = f"{seeds} seed(s), but not the draw of the test samples, whose scores are unknown"
    else:
        covered = f"{seeds} seeds and" if seeds > 1 else "no variation between seeds, only"
        covered += f" the {test['samples']:,} test samples"
        covered += f" in blocks of {test['block']}" if test["block"] > 1 else ""
    sizes = "not matched" if comparison["match"] == "none" else f"matched in {comparison['match']}"
    budget = comparison["budget"]
    sizes += f", at {budget['parameters']:,}" if budget["parameters"] else ""
    sizes += f", and each run has {budget['seconds']:g} seconds" if budget["seconds"] else ""
    return (
        f"{'Higher' if comparison['higher_is_better'] else 'Lower'} is better. Sizes are {sizes}. Intervals "
        f"cover {covered}. Standings come from paired "
        "differences, so intervals that overlap need not be a tie."
    )


def count(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def label(setting: dict[str, Any]) -> str:
    """Tells a comparison from the others of a study."""
    return ", ".join(f"{key}={as_text(value)}" for key, value in setting.items())


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _seconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:,.1f}"
