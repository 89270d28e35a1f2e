"""A comparison in words and cells, the same for the terminal and the report."""

from typing import Any

from tdtrain.terminal import number

Result = dict[str, Any]
"""The contents of `comparison.json`."""


def header(comparison: Result) -> list[str]:
    metric = comparison["metric"]
    return ["", "standing", f"val {metric}", f"test {metric}", "95% interval", "parameters", "lr", "seconds"]


def cells(comparison: Result, row: dict[str, Any]) -> list[str]:
    trained = [f"{row['parameters']:,}", number(row["lr"]), _seconds(row["seconds"])]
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
    left_out = [(each["name"], f"Left out. {each['reason']}") for each in comparison["left_out"]]
    return [(", ".join(about), note) for note, about in names.items()] + left_out


def method(comparison: Result) -> str:
    seeds, test = len(comparison["seeds"]), comparison["test"]
    covered = f"{seeds} seeds and" if seeds > 1 else "no variation between seeds, only"
    blocks = f" in blocks of {test['block']}" if test["block"] > 1 else ""
    sizes = "not matched" if comparison["match"] == "none" else f"matched in {comparison['match']}"
    return (
        f"{'Higher' if comparison['higher_is_better'] else 'Lower'} is better. Sizes are {sizes}. Intervals "
        f"cover {covered} the {test['samples']:,} test samples{blocks}. Standings come from paired "
        "differences, so intervals that overlap need not be a tie."
    )


def _seconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:,.1f}"
