"""Keeping a pool busy until a comparison's runs are done, and showing how far it is."""

import time
from collections.abc import Callable

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from tdtrain.analysis.comparison import Entrant, Run
from tdtrain.analysis.schedule import Schedule
from tdtrain.analysis.tables import duration
from tdtrain.cli.compare_jobs import Pool
from tdtrain.training.display import console, number, say
from tdtrain.training.interrupts import Interrupts

POLL_SECONDS, REDRAW_SECONDS = 0.05, 1.0


class Dispatcher:
    def __init__(self, schedule: Schedule, entrants: dict[str, Entrant], pool: Pool, max_steps: int) -> None:
        self.schedule, self.entrants, self.pool, self.max_steps = schedule, entrants, pool, max_steps
        self.started: dict[Run, float] = {}
        self.shares: dict[Run, float] = {}
        """How much of each live run had been done when it was started."""
        self.expected = self.taken = 0.0
        """The seconds of the runs that have finished, by the estimate and by the clock."""

    @property
    def runs_left(self) -> int:
        return sum(map(self.schedule.runs_left, self.entrants))

    def run(self, arguments: Callable[[Run], list[str]], metric: str) -> int:
        """Returns the number of the signal that interrupted it, or 0."""
        work = self._work_left()
        total = len(self.entrants) * (len(self.schedule.search("")) + self.schedule.n_seeds)
        done = f" ({total - self.runs_left} more are done)" if self.runs_left < total else ""
        say(f"{self.runs_left} runs{done}, {self._lanes} at a time: about {self._time_left()}.")
        columns = BarColumn(30), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
        terminal = console()
        bar = Progress(*columns, console=terminal, transient=True, disable=not terminal.is_terminal)
        with Interrupts() as interrupts, bar:
            task, drawn = bar.add_task("", total=work), 0.0
            try:
                while (due := self.schedule.due()) and not interrupts.signal:
                    waiting = [run for run in due if run not in self.started]
                    for run in waiting[: self.pool.slots - len(self.started)]:
                        self.shares[run] = self._share_done(run)
                        self.pool.start(run, arguments(run), self.schedule.folder.run_folder(run).path)
                        self.started[run] = time.monotonic()
                    time.sleep(POLL_SECONDS)
                    for run, status in self.pool.ended().items():
                        if not interrupts.signal:
                            terminal.print(self._conclude(run, status, metric, total))
                    if terminal.is_terminal and time.monotonic() > drawn + REDRAW_SECONDS:
                        drawn, left = time.monotonic(), f"about {self._time_left()} left"
                        bar.update(task, completed=work - self._work_left(), description=left)
            finally:
                self.pool.stop()
        return interrupts.signal

    def _conclude(self, run: Run, status: int, metric: str, total: int) -> str:
        outcome = self.schedule.outcomes[run] = self.schedule.folder.conclude(run, status)
        seconds, share = time.monotonic() - self.started.pop(run), 1 - self.shares.pop(run)
        text = f"{outcome.status}: {outcome.reason}"
        if outcome.status == "finished":
            self.expected += share * self.entrants[run.candidate].run_seconds
            self.taken += seconds
            text = f"val {metric} {number(outcome.val)}"
        stage = "search" if run.seed == self.schedule.search_seed else f"seed {run.seed}"
        left = f"  (about {self._time_left()} left)" if self.runs_left else ""
        return f"[{total - self.runs_left}/{total}] {run.candidate}, {stage}, lr {run.lr:g}: {text}{left}"

    def _share_done(self, run: Run) -> float:
        logged = self.schedule.folder.curve(run, "step")
        return logged[-1][0] / max(self.max_steps, 1) if logged else 0

    def _work_left(self) -> float:
        """In estimated seconds."""
        whole = sum(self.schedule.runs_left(name) * each.run_seconds for name, each in self.entrants.items())
        begun = sum(self._share_done(run) * self.entrants[run.candidate].run_seconds for run in self.started)
        return whole - begun

    def _time_left(self) -> str:
        pace = self.taken / self.expected if self.expected else 1
        return duration(max(pace * self._work_left() / self._lanes, 1))

    @property
    def _lanes(self) -> int:
        """However many slots there are, seeds wait for their search."""
        return max(min(self.pool.slots, len(self.schedule.due())), 1)
