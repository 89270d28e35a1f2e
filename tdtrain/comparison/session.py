"""One comparison, from its folder's lock to its report."""

import math
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from tdtrain.comparison.commands import command_for
from tdtrain.comparison.dispatch import Backlog, Dispatcher
from tdtrain.comparison.executors import Executor, LocalExecutor, train_logged
from tdtrain.comparison.folder import FORMAT, ComparisonFolder, Plan, Trial
from tdtrain.comparison.pages import save_figures, save_tables
from tdtrain.comparison.planning import (
    SIZE_KEYS,
    USUAL,
    Budget,
    Options,
    Planner,
    candidate_configs,
    planned_steps,
    refuse_unsuitable,
    stored_options,
)
from tdtrain.comparison.report import Comparison, render_report
from tdtrain.comparison.results import best_run, rows_and_verdict
from tdtrain.comparison.schedule import Schedule
from tdtrain.config.build import build_task, with_task_defaults
from tdtrain.config.candidates import line_up
from tdtrain.config.devices import resolve_devices
from tdtrain.config.keys import flatten, merge, plain, simplified
from tdtrain.config.request import Request
from tdtrain.config.schema import Config, WandbConfig, naming_keys
from tdtrain.config.targets import is_target, locate
from tdtrain.costs.estimate import process_memory
from tdtrain.costs.memory import free_memory, in_bytes, with_prefix
from tdtrain.data.task import Task
from tdtrain.distributed import DistInfo
from tdtrain.errors import UsageError
from tdtrain.files import write_json, write_text
from tdtrain.processes import threads_each, usable_cores
from tdtrain.runs.digests import config_digests
from tdtrain.runs.folder import locked
from tdtrain.runs.resume import refuse_changes
from tdtrain.terminal import duration, number, say, say_facts, table_text, warn
from tdtrain.training.loggers import SUMMARY, SafeWandbLogger, say_how_to_sync
from tdtrain.training.trainer import build_trainer, own_callbacks, trainer_globals


class Session:
    """`keywords` are all those of `compare`. `label` tells it from the other comparisons of a study."""

    def __init__(self, out: Path, keywords: dict[str, Any], label: str = "") -> None:
        self.label, candidates = label, keywords.get("candidates")
        given = {key: keywords[key] for key in Options.model_fields if keywords.get(key) is not None}
        keywords = {
            key: each for key, each in keywords.items() if key not in (*Options.model_fields, "candidates")
        }
        if launcher := DistInfo.detect().launcher:
            raise UsageError(
                f"compare starts its own jobs, so it cannot run as several processes under {launcher}."
            )
        self.folder = ComparisonFolder(out)
        self.folder.refuse_foreign()
        plan = self.folder.read_plan()
        stored = stored_options(self.folder, plan) if plan else {}
        if "lr" in Request(keywords).given.get("optim", {}):
            stored.pop("lrs", None)
        with naming_keys(given):
            self.options = options = Options.model_validate(merge(stored, simplified(given)))
        if options.slurm and options.launcher != "slurm":
            raise UsageError(f"slurm.{next(iter(options.slurm))} has no effect without launcher=slurm.")
        if plan:
            before = {"match": stored["match"], "budget": Budget().model_dump() | stored.get("budget", {})}
            old, new = flatten(before), flatten(options.model_dump(include={"match", "budget"}))
            changes = {
                key: f"{key} was {old[key]}, and is now {new[key]}" for key in new if old[key] != new[key]
            }
            refuse_changes(out, "a comparison", changes)
        keywords = options.within_budget(keywords)
        self.requests = line_up(candidates, keywords, plan.settings["candidates"] if plan else USUAL)
        for request in self.requests.values():
            refuse_unsuitable(request.config(allow_missing=True))
        self.configs = candidate_configs(self.folder, plan, self.requests)
        self.plan, self.shared = plan or Plan({}), next(iter(self.configs.values()))
        self.is_local = options.launcher == "local"
        # A cluster's nodes are unknown here, so its candidates are sized on this machine's CPU.
        here = {"devices": 1} | ({} if self.is_local else {"accelerator": "cpu", "precision": "32-true"})
        self.trainer = resolve_devices(self.shared.trainer.model_copy(update=here), DistInfo())
        self.gpus = _visible_gpus() if self.trainer.accelerator == "cuda" else []
        self.slots = options.jobs or len(self.gpus) or usable_cores()

    def open(self, stack: ExitStack) -> None:
        """Read the data, lock the folder and size the candidates."""
        self._check_early()
        self.task, options = build_task(self.shared), self.options
        self.configs = {name: with_task_defaults(config, self.task) for name, config in self.configs.items()}
        self.shared = next(iter(self.configs.values()))
        say_facts(({"setting": self.label} if self.label else {}) | self.task.summary())
        stack.enter_context(locked(self.folder.path))
        self.base_memory, lrs = process_memory(), options.rates(self.shared.optim.lr)
        self.plan.settings = options.model_dump(include={"match", "budget", "seeds"}) | {
            "lrs": lrs,
            "candidates": list(self.configs),
            "seed": self.shared.seed,
            "optim.lr": self.shared.optim.lr,
        }
        self.plan.target = options.budget.parameters or self.plan.target
        self.left_out = self._admit()
        self.sizings = {name: self.plan.entrants[name] for name in self.configs if name not in self.left_out}
        # Otherwise a slow run may end alone, with the other cores idle.
        slowest_first = sorted(self.sizings, key=lambda name: -self.sizings[name].run_seconds)
        rises = self.task.objective.higher_is_better
        self.schedule = Schedule(self.folder, slowest_first, lrs, self.shared.seed, options.seeds, rises)
        if self.schedule.due():
            self._say_plan()

    def backlog(self) -> Backlog:
        digests = cache(lambda name: config_digests(self.configs[name]))
        return Backlog(
            self.label,
            self.schedule,
            self.sizings,
            planned_steps(self.shared, self.task),
            self.task.objective.metric,
            lambda run: partial(train_logged, self._config_of(run), digests(run.candidate)),
        )

    def finish(self) -> Comparison:
        write_json(self.folder.result_file, self._result())
        comparison = Comparison(self.folder.path)  # in which whatever is not finite has become null
        figures = comparison.figures()
        write_text(self.folder.report_file, render_report(comparison.result, figures))
        save_figures(self.folder.path, figures)
        save_tables(self.folder.path / "tables" / "comparison", comparison)
        if isinstance(self.shared.logger, WandbConfig):
            self._log_summary(comparison, self.shared.logger, list(figures))
        return comparison

    def _config_of(self, run: Trial) -> Config:
        config, sizing = self.configs[run.candidate], self.plan.entrants[run.candidate]
        sizes = {key: getattr(sizing, key) for key in SIZE_KEYS if getattr(sizing, key) is not None}
        config = config.changed(
            model=sizes | sizing.trimmed, optim={"lr": run.lr}, trainer={"devices": 1}, seed=run.seed
        )
        if isinstance(config.logger, WandbConfig):
            stage = "search" if run.seed == self.schedule.search_seed else "seed"
            labels = self._labels(config.logger, stage, candidate=run.candidate)
            config = config.changed(logger=labels | {"name": run.place.relative_to("runs").as_posix()})
        return config.changed(out=str(self.folder.run_folder(run).path))

    def _labels(self, logger: WandbConfig, job_type: str, **facts: str) -> dict[str, Any]:
        """Those by which W&B groups runs."""
        facts |= {"setting": self.label} if self.label else {}
        group = logger.group or f"compare-{self.plan.id}"
        return {"group": group, "job_type": job_type, "config": logger.config | facts}

    def _check_early(self) -> None:
        """A misspelt trainer key, file or class is a mistake to mend now, not a failure of each run."""
        with trainer_globals(tf32=False):
            on_cpu = self.trainer.model_copy(update={"accelerator": "cpu", "precision": "32-true"})
            build_trainer(self.shared.changed(trainer=on_cpu), own_callbacks(self.shared), [])
        for config in self.configs.values():
            for spec in filter(is_target, (config.model.spec, config.mixer.spec)):
                locate(spec, torch.nn.Module)

    def _admit(self) -> dict[str, str]:
        fixed = frozenset(name for name, each in self.requests.items() if each.has_own_size)
        base = self.base_memory if self.is_local else None
        admit = partial(
            _admitted, self.task, self.plan, self.configs, self.options.match, self.trainer, base, fixed
        )
        threads = threads_each(self.slots)
        if self.gpus and self.configs.keys() - self.plan.entrants.keys():
            self.plan, left_out = LocalExecutor(1, threads, self.gpus).call(admit)
        else:
            before = torch.get_num_threads()
            try:
                torch.set_num_threads(threads)
                self.plan, left_out = admit()
            finally:
                torch.set_num_threads(before)
        if len(left_out) == len(self.configs):
            raise UsageError(
                "\n".join(["No candidate can run.", *(f"  {k}: {v}" for k, v in left_out.items())])
            )
        self.folder.write_plan(self.plan)
        return left_out

    def _say_plan(self) -> None:
        rows = [
            [
                name,
                number(each.d_model),
                number(each.mlp_ratio),
                f"{each.parameters:,}",
                with_prefix(each.flops),
            ]
            + ([in_bytes(each.memory), duration(each.run_seconds)] if each.flops is not None else ["-", "-"])
            for name, each in self.sizings.items()
        ]
        say(table_text(["", "d_model", "mlp_ratio", "parameters", "FLOPs", "memory", "one run"], rows))
        for name, reason in self.left_out.items():
            warn(f"{name} is left out. {reason}")
        if not self.is_local:
            say("Times are for this machine's CPU, and leave out the queue.")

    def _result(self) -> dict[str, Any]:
        task, schedule, timed = self.task, self.schedule, self.shared.trainer.max_steps < 0
        rows, verdict = rows_and_verdict(schedule, self.sizings, task.objective.metric, task.block, timed)
        for row in rows:
            if row["name"] in self.sizings and isinstance(
                self.configs[row["name"]].model.spec, torch.nn.Module
            ):
                row["notes"].append(
                    "It is an object, so all its seeds start from the same weights. Give its class."
                )
        winner = verdict["best"] and best_run(schedule, verdict["best"])
        advised = (
            best_run(schedule, verdict["recommended"]) if verdict["recommended"] in self.sizings else None
        )
        for prefix, run in (("", winner), ("recommended_", advised)):
            command = run and command_for(self._config_of(run), self.folder.run_folder(run), task)
            verdict |= {f"{prefix}command": command, f"{prefix}run": run and run.place.as_posix()}
        scored = len(self.folder.scores(winner)["test/model"][0]) if winner else task.size("test")
        return {
            "format": FORMAT,
            "task": plain(self.shared.task.spec),
            "data": task.summary(),
            "metric": task.objective.metric,
            "higher_is_better": task.objective.higher_is_better,
            "test": {"samples": scored, "block": task.block},
            "match": self.options.match,
            "budget": self.options.budget.model_dump(),
            "lrs": list(schedule.lrs),
            "seeds": list(schedule.seeds),
            "rows": rows,
            "left_out": [{"name": name, "reason": reason} for name, reason in self.left_out.items()],
            "verdict": verdict,
        }

    def _log_summary(self, comparison: Comparison, logger: WandbConfig, figures: list[str]) -> None:
        images = {name: self.folder.path / "figures" / f"{name}.png" for name in figures}
        config = {key: comparison.result[key] for key in ("task", "metric", "match", "lrs", "seeds")}
        named = logger.model_copy(update=self._labels(logger, SUMMARY) | {"name": logger.name or SUMMARY})
        wandb = SafeWandbLogger(named, self.folder.path)
        with wandb.open(self.plan.id, config):
            wandb.report({"verdict": comparison.verdict}, images, {"comparison": comparison.table})


def run_sessions(
    sessions: list[Session], out: Path, when_planned: Callable[[], None] = lambda: None
) -> list[Comparison]:
    """All their runs share one queue."""
    cluster = None if sessions[0].is_local else _slurm_executor(sessions[0], out)  # a mistake shows at once
    with ExitStack() as stack:
        for session in sessions:
            session.open(stack)
        when_planned()
        if any(session.schedule.due() for session in sessions):
            say(f"Writing to {out}")
            Dispatcher([each.backlog() for each in sessions], cluster or _local_executor(sessions), out).run()
        comparisons = [session.finish() for session in sessions]
    say_how_to_sync(out)
    return comparisons


def _local_executor(sessions: list[Session]) -> Executor:
    first, slots = sessions[0], sessions[0].slots
    if not first.options.jobs:
        tensors = 0 if first.gpus else max(each.memory for own in sessions for each in own.sizings.values())
        room = free_memory(torch.device("cpu")) // (max(each.base_memory for each in sessions) + tensors)
        widest = sum(
            len(each.sizings) * max(len(each.schedule.lrs), each.schedule.n_seeds) for each in sessions
        )
        slots = max(min(slots, int(room), widest), 1)
    return LocalExecutor(slots, threads_each(slots), first.gpus)


def _slurm_executor(session: Session, out: Path) -> Executor:
    if not find_spec("submitit"):
        raise UsageError("launcher=slurm needs submitit. Install it: pip install 'tdtrain[slurm]'")
    from tdtrain.comparison.slurm_executor import SlurmExecutor

    wants_gpu = session.shared.trainer.accelerator in ("gpu", "cuda")
    return SlurmExecutor(session.options.jobs or sys.maxsize, out, session.options.slurm, wants_gpu)


def _admitted(
    task: Task,
    plan: Plan,
    configs: dict[str, Config],
    match: str,
    trainer: Any,
    base: float | None,
    fixed: frozenset[str],
) -> tuple[Plan, dict[str, str]]:
    """`base` is a process's memory besides its tensors, or None if the runs are for other machines."""
    device = torch.device(trainer.accelerator if configs.keys() - plan.entrants.keys() else "cpu")
    room = math.inf if base is None else free_memory(device) - base * (device.type == "cpu")
    return plan, Planner(task, match, device, trainer.precision, room, fixed).admit(plan, configs)


def _visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [listed.split(",")[i] if listed else str(i) for i in range(torch.cuda.device_count())]
