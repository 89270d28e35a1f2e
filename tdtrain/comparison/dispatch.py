"""Keeping an executor busy until a comparison's runs are done, and showing how far it is."""

import time
from collections.abc import Callable

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from tdtrain.comparison.executors import Executor
from tdtrain.comparison.folder import Sizing, Trial
from tdtrain.comparison.schedule import Schedule
from tdtrain.errors import Interrupted
from tdtrain.processes import SignalFlag
from tdtrain.terminal import console, duration, number, say

POLL_SECONDS, REDRAW_SECONDS = 0.05, 1.0


class Dispatcher:
    def __init__(
        self, schedule: Schedule, sizings: dict[str, Sizing], executor: Executor, steps: int
    ) -> None:
        self.schedule, self.sizings, self.executor, self.steps = schedule, sizings, executor, steps
        self.started: dict[Trial, tuple[float, float]] = {}
        """For each live run, when it was started, and how much of it had been done by then."""
        self.expected = self.taken = 0.0
        """The seconds of the runs that have finished, by the estimate and by the clock."""

    @property
    def runs_left(self) -> int:
        return sum(map(self.schedule.runs_left, self.sizings))

    def run(self, job_of: Callable[[Trial], Callable[[], None]], metric: str) -> None:
        work = self._work_left()
        total = len(self.sizings) * (len(self.schedule.search("")) + self.schedule.n_seeds)
        done = f" ({total - self.runs_left} more are done)" if self.runs_left < total else ""
        say(f"{self.runs_left} runs{done}, {self._lanes} at a time: about {self._time_left()}.")
        columns = BarColumn(30), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
        terminal = console()
        shown = terminal.is_terminal or terminal.is_jupyter
        with (
            SignalFlag() as flag,
            Progress(*columns, console=terminal, transient=True, disable=not shown) as bar,
        ):
            task, drawn = bar.add_task("", total=work), 0.0
            try:
                while (due := self.schedule.due()) and not flag.signal:
                    for run in [run for run in due if run not in self.started][
                        : self.executor.slots - len(self.started)
                    ]:
                        self.started[run] = time.monotonic(), self._share_done(run)
                        self.executor.start(run, job_of(run))
                    time.sleep(POLL_SECONDS)
                    for run, error in self.executor.ended().items():
                        if not flag.signal:
                            say(self._ended(run, error, metric, total))
                    if shown and time.monotonic() > drawn + REDRAW_SECONDS:
                        drawn, left = time.monotonic(), f"about {self._time_left()} left"
                        bar.update(task, completed=work - self._work_left(), description=left)
            finally:
                self.executor.stop()
        if flag.signal:
            raise Interrupted(
                flag.signal, f"Stopped. To continue, run it again with out={self.schedule.folder.path}"
            )

    def _ended(self, run: Trial, error: BaseException | None, metric: str, total: int) -> str:
        outcome = self.schedule.outcomes[run] = self.schedule.folder.record_end(run, error)
        since, share = self.started.pop(run)
        text = f"{outcome.status}: {outcome.reason}"
        if outcome.status == "finished":
            self.expected += (1 - share) * self.sizings[run.candidate].run_seconds
            self.taken += time.monotonic() - since
            text = f"val {metric} {number(outcome.val)}"
        stage = "search" if run.seed == self.schedule.search_seed else f"seed {run.seed}"
        left = f"  (about {self._time_left()} left)" if self.runs_left else ""
        return f"[{total - self.runs_left}/{total}] {run.candidate}, {stage}, lr {run.lr:g}: {text}{left}"

    def _share_done(self, run: Trial) -> float:
        logged = self.schedule.folder.curve(run, "step")
        return logged[-1][0] / max(self.steps, 1) if logged else 0

    def _work_left(self) -> float:
        """In estimated seconds."""
        whole = sum(self.schedule.runs_left(name) * each.run_seconds for name, each in self.sizings.items())
        return whole - sum(
            self._share_done(run) * self.sizings[run.candidate].run_seconds for run in self.started
        )

    def _time_left(self) -> str:
        pace = self.taken / self.expected if self.expected else 1
        return duration(max(pace * self._work_left() / self._lanes, 1))

    @property
    def _lanes(self) -> int:
        """However many slots there are, seeds wait for their search."""
        return max(min(self.executor.slots, len(self.schedule.due())), 1)
