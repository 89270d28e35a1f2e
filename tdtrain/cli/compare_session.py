"""One comparison, from its folder's lock to its report."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tdtrain.analysis.comparison import FORMAT, ComparisonFolder, Entrant
from tdtrain.analysis.cost import process_memory
from tdtrain.analysis.memory import free_memory, in_bytes, with_prefix
from tdtrain.analysis.publishing import publish
from tdtrain.analysis.results import best_run, rows_and_verdict
from tdtrain.analysis.schedule import Schedule
from tdtrain.analysis.tables import duration, show_table
from tdtrain.cli.assemble import build_task
from tdtrain.cli.candidates import Lineup
from tdtrain.cli.compare_commands import Commands
from tdtrain.cli.compare_jobs import LocalPool, Pool, warm_up
from tdtrain.cli.compare_options import Options
from tdtrain.cli.compare_plan import Planner, open_plan
from tdtrain.cli.compare_progress import Dispatcher
from tdtrain.cli.hardware import settled
from tdtrain.cli.launch import usable_cores
from tdtrain.compose import Composition
from tdtrain.data.task import Task
from tdtrain.errors import UsageError
from tdtrain.training.cluster import Cluster
from tdtrain.training.display import say, show_facts
from tdtrain.training.folder import locked
from tdtrain.training.parts import UserPart


class Session:
    def __init__(self, options: Options, lineup: Lineup, out: str | Path) -> None:
        self.options, self.lineup, self.shared = options, lineup, lineup.shared
        self.folder, self.local = ComparisonFolder(out), options.launcher == "local"
        self.candidates = {candidate.name: candidate for candidate in lineup.candidates}
        # A cluster's nodes are unknown here, so its candidates are sized on this machine's CPU.
        here = {"devices": 1} | ({} if self.local else {"accelerator": "cpu", "precision": "32-true"})
        self.trainer = settled(self.shared.trainer.model_copy(update=here), Cluster())
        self.device = torch.device(self.trainer.accelerator)
        self.gpus = _visible_gpus() if self.device.type == "cuda" else []
        self.slots = options.jobs or len(self.gpus) or usable_cores()

    def run(self) -> int:
        self.folder.refuse_foreign()
        pool = None if self.local else self._slurm_pool()
        if self.local:
            warm_up()
        self._check_early()
        task = build_task(self.shared.task)
        objective = task.objective
        show_facts(task.summary())
        with locked(self.folder.path):
            self.plan = open_plan(self.folder, self.lineup, self.options.match)
            self.commands = Commands(self.lineup, self.plan, self.folder)
            base = process_memory()
            left_out = self._admit(task, base)
            entrants = {name: self.plan.entrants[name] for name in self.candidates if name not in left_out}
            schedule = Schedule(
                self.folder,
                sorted(entrants, key=lambda name: -entrants[name].run_seconds),  # the slow must not end alone
                self.options.rates(self.shared.optim.lr),
                self.shared.seed,
                self.options.seeds,
                objective.higher_is_better,
            )
            pool = pool or self._local_pool(entrants, base, schedule)
            if schedule.due():
                self._show_plan(entrants, left_out, schedule)
                dispatcher = Dispatcher(schedule, entrants, pool, self.trainer.max_steps)
                if signal := dispatcher.run(self.commands.for_job, objective.metric):
                    say(f"Stopped. To continue, run the same command with out={self.folder.path}")
                    return 128 + signal
            comparison = self._comparison(task, schedule, entrants, left_out)
            logger = self.shared.logger.model_copy(update={"group": self.commands.group})
            publish(comparison, self.folder, logger, self.plan.id)
        if comparison["verdict"]["best"] is None:
            raise UsageError(
                f"No candidate finished. Each run's log.txt is under {self.folder.path / 'runs'}."
            )
        return 0

    @property
    def _threads(self) -> int:
        given = os.environ.get("OMP_NUM_THREADS", "")
        return int(given) if given.isdigit() and int(given) else max(usable_cores() // self.slots, 1)

    def _check_early(self) -> None:
        """A misspelt trainer key, file or class is a mistake to mend now, not a failure of each run."""
        from tdtrain.training.devices import build_trainer  # after the fork server has begun its own imports

        build_trainer(self.trainer)
        for candidate in self.candidates.values():
            names = {
                Composition: candidate.settings.model.composition,
                nn.Module: candidate.settings.mixer.name,
            }
            for base, name in names.items():
                if part := UserPart.parse(name):
                    part.load(base)

    def _admit(self, task: Task, base: float) -> dict[str, str]:
        room = free_memory(self.device) - (0 if self.gpus else base) if self.local else math.inf
        planner = Planner(task, self.options.match, self.device, self.trainer.precision, room)
        with _torch_threads(self._threads):
            left_out = planner.admit(self.plan, self.lineup.candidates)
        if len(left_out) == len(self.candidates):
            raise UsageError(
                "\n".join(["No candidate can run.", *(f"  {k}: {v}" for k, v in left_out.items())])
            )
        self.folder.write_plan(self.plan)
        torch.cuda.empty_cache()  # the probes' memory is the jobs' now
        return left_out

    def _local_pool(self, entrants: dict[str, Entrant], base: float, schedule: Schedule) -> Pool:
        if not self.options.jobs:
            each = base + (0 if self.gpus else max(entrant.memory for entrant in entrants.values()))
            widest = len(entrants) * max(len(schedule.lrs), schedule.n_seeds)
            self.slots = max(min(self.slots, int(free_memory(torch.device("cpu")) // each), widest), 1)
        return LocalPool(self.slots, self._threads, self.gpus)

    def _slurm_pool(self) -> Pool:
        from tdtrain.cli.compare_slurm import SlurmPool

        wants_gpu = self.shared.trainer.accelerator in ("gpu", "cuda")
        return SlurmPool(self.options.jobs or sys.maxsize, self.folder.path, self.options.slurm, wants_gpu)

    def _show_plan(self, entrants: dict[str, Entrant], left_out: dict[str, str], schedule: Schedule) -> None:
        rows = [
            [
                name,
                f"{each.d_model}",
                f"{each.mlp_ratio:.3g}",
                f"{each.parameters:,}",
                with_prefix(each.flops),
                *([in_bytes(each.memory), duration(each.run_seconds)] if each.flops is not None else "--"),
            ]
            for name, each in entrants.items()
        ]
        show_table(["", "d_model", "mlp_ratio", "parameters", "FLOPs", "memory", "one run"], rows)
        for name, reason in left_out.items():
            say(f"{name} is left out. {reason}", "yellow")
        if not self.local:
            say("Times are for this machine's CPU, and leave out the queue.")
        say(f"Writing to {self.folder.path}")

    def _comparison(
        self, task: Task, schedule: Schedule, entrants: dict[str, Entrant], left_out: dict[str, str]
    ) -> dict[str, Any]:
        rows, verdict = rows_and_verdict(schedule, entrants, task.objective.metric, task.block)
        winner = verdict["best"] and best_run(schedule, verdict["best"])
        verdict |= {
            "command": winner and self.commands.for_shell(winner),
            "run": winner and winner.place.as_posix(),
        }
        return {
            "format": FORMAT,
            "task": self.shared.task.name,
            "data": task.summary(),
            "metric": task.objective.metric,
            "higher_is_better": task.objective.higher_is_better,
            "test": {"samples": task.size("test"), "block": task.block},
            "match": self.options.match,
            "lrs": list(schedule.lrs),
            "seeds": list(schedule.seeds),
            "rows": rows,
            "left_out": [{"name": name, "reason": reason} for name, reason in left_out.items()],
            "verdict": verdict,
        }


def _visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [listed.split(",")[i] if listed else str(i) for i in range(torch.cuda.device_count())]


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
