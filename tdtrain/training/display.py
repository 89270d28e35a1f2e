"""What the terminal shows. Users' text is never read as markup."""

from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from tdtrain.training.cluster import Cluster


def console() -> Console:
    """Silent on all processes but the first."""
    return Console(
        markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=Cluster.detect().rank > 0
    )


def say(text: str, style: str | None = None) -> None:
    console().print(text, style=style)


def show_facts(facts: dict[str, str]) -> None:
    width = max(map(len, facts), default=0)
    for name, value in facts.items():
        say(f"{name:<{width}}  {value}")


def show_scores(scores: dict[str, Any], baselines: dict[str, dict[str, Any]]) -> None:
    """The model's test scores beside the baselines'."""
    names = [name for name in scores if name != "count"]
    table = Table(
        "test", box=box.SIMPLE_HEAD, caption=f"{scores['count']:,} scored targets", caption_justify="left"
    )
    for name in names:
        table.add_column(name, justify="right")
    for row, values in {"model": scores, **baselines}.items():
        table.add_row(
            row, *(number(values.get(name)) for name in names), style="bold" if row == "model" else None
        )
    terminal = console()
    terminal.width = max(terminal.width, 12 * (len(names) + 1))
    terminal.print(table)


def show_result(result: dict[str, Any]) -> None:
    baselines = {name: scores["test"] for name, scores in result["baselines"].items()}
    show_scores(result["test"], baselines)
    metric, sign = result["metric"], -1 if result["higher_is_better"] else 1
    own = result["test"][metric]
    better = [
        f"{name} ({number(scores[metric])})"
        for name, scores in baselines.items()
        if own is not None and scores[metric] is not None and sign * scores[metric] < sign * own
    ]
    if better:
        say(f"The model loses to a baseline on test {metric} ({number(own)}): {', '.join(better)}.", "yellow")
    if result["steps"] and not result["best_step"]:
        say("Training never improved on the starting weights in validation, so those were tested.", "yellow")


def number(value: float | None) -> str:
    if value is None or value != value:
        return "-"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


class ProgressBar:
    """In a log file, where a bar cannot move, each validation is a line. Silent until it is started."""

    def __init__(self, max_steps: int, metric: str) -> None:
        self.max_steps, self.metric, self.validated = max_steps, metric, ""
        self.progress: Progress | None = None

    def start(self, step: int) -> None:
        columns = (BarColumn(30), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True))
        self.progress = Progress(
            *columns, TextColumn("{task.description}", markup=False), console=console(), refresh_per_second=2
        )
        self.task = self.progress.add_task("", total=self.max_steps, completed=step)
        self.progress.start()

    def advance(self, step: int) -> None:
        if self.progress:
            self.progress.update(self.task, completed=step)

    def show(self, row: dict[str, float]) -> None:
        if not self.progress:
            return
        validation = row.get(f"val/{self.metric}")
        if validation is not None:
            self.validated = f"  val {self.metric} {number(validation)}"
        text = f"loss {number(row['train/loss'])}{self.validated}"
        self.progress.update(self.task, description=text)
        if validation is not None and not self.progress.console.is_terminal:
            say(f"step {row['step']}/{self.max_steps}  {text}")

    def stop(self) -> None:
        if self.progress:
            self.progress.stop()
            self.progress = None
