"""A comparison in words and cells, the same for the terminal and the report."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from rich import box
from rich.table import Table

from tdtrain.training.display import console, number

Comparison = dict[str, Any]
"""The contents of `comparison.json`."""


def header(comparison: Comparison) -> list[str]:
    metric = comparison["metric"]
    return ["", "standing", f"val {metric}", f"test {metric}", "95% interval", "parameters", "lr", "seconds"]


def cells(comparison: Comparison, row: dict[str, Any]) -> list[str]:
    trained = [f"{row['parameters']:,}", number(row["lr"]), _seconds(row["seconds"])]
    return [
        row["name"],
        standing(comparison, row),
        number(row["val"]["mean"]),
        number(row["test"]["mean"]),
        span(row["test"]),
        *(trained if row["kind"] == "candidate" else [""] * len(trained)),
    ]


def standing(comparison: Comparison, row: dict[str, Any]) -> str:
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


def notes(comparison: Comparison) -> list[tuple[str, str]]:
    """Each remark, after the candidates that it is about."""
    names: dict[str, list[str]] = {}
    for row in comparison["rows"]:
        for note in row["notes"]:
            names.setdefault(note, []).append(row["name"])
    left_out = [(each["name"], f"Left out. {each['reason']}") for each in comparison["left_out"]]
    return [(", ".join(about), note) for note, about in names.items()] + left_out


def method(comparison: Comparison) -> str:
    seeds, test = len(comparison["seeds"]), comparison["test"]
    covered = f"{seeds} seeds and" if seeds > 1 else "no variation between seeds, only"
    blocks = f" in blocks of {test['block']}" if test["block"] > 1 else ""
    sizes = "not matched" if comparison["match"] == "none" else f"matched in {comparison['match']}"
    return (
        f"{'Higher' if comparison['higher_is_better'] else 'Lower'} is better. Sizes are {sizes}. Intervals "
        f"cover {covered} the {test['samples']:,} test samples{blocks}. Standings come from paired "
        "differences, so intervals that overlap need not be a tie."
    )


def duration(seconds: float) -> str:
    if seconds != seconds:
        return "-"
    for unit, size, limit in (("ms", 1e-3, 1), ("s", 1, 120), ("min", 60, 7200), ("h", 3600, 172_800)):
        if seconds < limit:
            return f"{seconds / size:.{1 if seconds < 10 * size else 0}f} {unit}"
    return f"{seconds / 86_400:,.0f} days"


def show_table(titles: list[str], rows: list[list[str]], styles: Sequence[str | None] = ()) -> None:
    """As wide as it needs to be: a number that is cut short would mislead."""
    table = Table(titles[0], box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for title in titles[1:]:
        table.add_column(title, justify="right")
    for row, style in zip_longest(rows, styles):
        table.add_row(*row, style=style)
    terminal = console()
    terminal.width = terminal.measure(table, options=terminal.options.update_width(10_000)).maximum
    terminal.print(table)


def _seconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:,.1f}"
