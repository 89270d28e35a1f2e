"""A finished comparison, to its folder, the terminal and W&B."""

import json

from tdtrain.analysis import tables
from tdtrain.analysis.comparison import ComparisonFolder
from tdtrain.analysis.plots import figures
from tdtrain.analysis.report import render_report
from tdtrain.figures.style import save_figure
from tdtrain.files import write_json, write_text
from tdtrain.training.display import say
from tdtrain.training.settings import LoggerSettings
from tdtrain.training.tracking import Tracker

STYLES = {"best": "bold", "baseline": "dim", "diverged": "red", "failed": "red"}


def publish(
    comparison: tables.Comparison, folder: ComparisonFolder, logger: LoggerSettings, run_id: str
) -> None:
    write_json(folder.result_file, comparison)
    stored = json.loads(folder.result_file.read_bytes())  # in which whatever is not finite has become null
    write_text(folder.report_file, render_report(stored))
    if logger.kind == "wandb":
        _log_summary(stored, folder, logger, run_id)
    _show(stored)
    say(f"Report: {folder.report_file}")


def _show(comparison: tables.Comparison) -> None:
    rows, verdict = comparison["rows"], comparison["verdict"]
    styles = [STYLES.get(tables.standing(comparison, row)) for row in rows]
    tables.show_table(tables.header(comparison), [tables.cells(comparison, row) for row in rows], styles)
    say(tables.method(comparison), "dim")
    for names, note in tables.notes(comparison):
        say(f"{names}: {note}", "yellow")
    say(f"\n{verdict['sentence']}\n", "bold")
    if verdict["command"]:
        say(f"To train {verdict['best']} as in {verdict['run']}:\n  {verdict['command']}")


def _log_summary(
    comparison: tables.Comparison, folder: ComparisonFolder, logger: LoggerSettings, run_id: str
) -> None:
    import pandas as pd

    table = pd.DataFrame(
        {"name": row["name"], "standing": tables.standing(comparison, row), "val": row["val"]["mean"]}
        | {"test": row["test"]["mean"], "low": row["test"]["low"], "high": row["test"]["high"]}
        | {key: row[key] for key in ("parameters", "lr", "seconds")}
        for row in comparison["rows"]
    )
    images = {}
    for name, figure in figures(comparison).items():
        images[name] = folder.path / "figures" / f"{name}.png"
        save_figure(figure, images[name])
    config = {key: comparison[key] for key in ("task", "metric", "match", "lrs", "seeds")}
    tracker = Tracker()
    with tracker.open(
        logger.model_copy(update={"name": logger.name or "summary"}), folder.path, run_id, config
    ):
        tracker.report({"verdict": comparison["verdict"]}, images, {"comparison": table})
