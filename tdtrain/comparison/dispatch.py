"""Keeping an executor busy until the runs of one or more comparisons are done, and showing how far it is."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from tdtrain.comparison.executors import Executor
from tdtrain.comparison.folder import Sizing, Trial
from tdtrain.comparison.schedule import Schedule
from tdtrain.errors import Interrupted
from tdtrain.processes import SignalFlag
from tdtrain.terminal import console, duration, number, say

POLL_SECONDS, REDRAW_SECONDS = 0.05, 1.0


@dataclass(eq=False)
class Backlog:
    """One comparison's runs."""

    label: str
    """Tells it from the others of a study."""
    schedule: Schedule
    sizings: dict[str, Sizing]
    steps: int
    metric: str
    job_of: Callable[[Trial], Callable[[], None]]

    @property
    def runs(self) -> int:
        return sum(len(self.schedule.search(name)) + self.schedule.n_seeds for name in self.sizings)

    @property
    def runs_left(self) -> int:
        return sum(map(self.schedule.runs_left, self.sizings))

    @property
    def seconds_left(self) -> float:
        return sum(
            self.schedule.runs_left(name) * sizing.run_seconds for name, sizing in self.sizings.items()
        )

    def seconds_done(self, run: Trial) -> float:
        logged = self.schedule.folder.curve(run, "step")
        return (
            min(logged[-1][0] / max(self.steps, 1), 1) * self.sizings[run.candidate].run_seconds
            if logged
            else 0
        )


Job = tuple[Backlog, Trial]


class Dispatcher:
    def __init__(self, backlogs: Sequence[Backlog], executor: Executor, out: Path) -> None:
        self.backlogs, self.executor, self.out = backlogs, executor, out
        self.total = sum(backlog.runs for backlog in backlogs)
        self.started: dict[Job, tuple[float, float]] = {}
        """For each live run, when it was started, and how much of it had been done by then."""
        self.expected = self.taken = 0.0
        """The seconds of the runs that have finished, by the estimate and by the clock."""

    @property
    def runs_left(self) -> int:
        return sum(backlog.runs_left for backlog in self.backlogs)

    def run(self) -> None:
        work = self._work_left()
        done = f" ({self.total - self.runs_left} more are done)" if self.runs_left < self.total else ""
        is_estimated = any(sizing.flops for backlog in self.backlogs for sizing in backlog.sizings.values())
        estimate = f": about {self._time_left()}" if is_estimated else ""
        say(f"{self.runs_left} runs{done}, {self._lanes} at a time{estimate}.")
        columns = BarColumn(30), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
        terminal = console()
        shown = terminal.is_terminal or terminal.is_jupyter
        bar = Progress(*columns, console=terminal, transient=True, disable=not shown)
        with SignalFlag() as flag, bar if shown else nullcontext():
            task, drawn = bar.add_task("", total=work), 0.0
            try:
                while (due := self._due()) and not flag.signal:
                    waiting = [job for job in due if job not in self.started]
                    for backlog, run in waiting[: self.executor.slots - len(self.started)]:
                        self.started[backlog, run] = time.monotonic(), backlog.seconds_done(run)
                        self.executor.start((backlog, run), backlog.job_of(run))
                    time.sleep(POLL_SECONDS)
                    for job, error in self.executor.ended().items():
                        if not flag.signal:
                            say(self._ended(job, error))
                    if shown and time.monotonic() > drawn + REDRAW_SECONDS:
                        drawn, left = time.monotonic(), f"about {self._time_left()} left"
                        bar.update(task, completed=work - self._work_left(), description=left)
            finally:
                self.executor.stop()
        if flag.signal:
            raise Interrupted(flag.signal, f"Stopped. To continue, run it again with out={self.out}")

    def _due(self) -> list[Job]:
        """Comparisons take turns, so that each soon has work, which binds it to its settings."""
        lists = ([(backlog, run) for run in backlog.schedule.due()] for backlog in self.backlogs)
        return list(filter(None, chain.from_iterable(zip_longest(*lists))))

    def _ended(self, job: Job, error: BaseException | None) -> str:
        (backlog, run), (since, done_before) = job, self.started.pop(job)
        schedule = backlog.schedule
        outcome = schedule.outcomes[run] = schedule.folder.record_end(run, error)
        text = f"{outcome.status}: {outcome.reason}"
        if outcome.status == "finished":
            self.expected += backlog.sizings[run.candidate].run_seconds - done_before
            self.taken += time.monotonic() - since
            text = f"val {backlog.metric} {number(outcome.val)}"
        stage = "search" if run.seed == schedule.search_seed else f"seed {run.seed}"
        rate = f"lr {run.lr:g}" if run.lr else ""
        name = ", ".join(filter(None, [backlog.label, run.candidate, stage, rate]))
        left = f"  (about {self._time_left()} left)" if self.runs_left else ""
        return f"[{self.total - self.runs_left}/{self.total}] {name}: {text}{left}"

    def _work_left(self) -> float:
        """In estimated seconds."""
        whole = sum(backlog.seconds_left for backlog in self.backlogs)
        return whole - sum(backlog.seconds_done(run) for backlog, run in self.started)

    def _time_left(self) -> str:
        pace = self.taken / self.expected if self.expected else 1
        return duration(max(pace * self._work_left() / self._lanes, 1))

    @property
    def _lanes(self) -> int:
        """However many slots there are, seeds wait for their search."""
        return max(min(self.executor.slots, len(self._due())), 1)
