"""One comparison, from its folder's lock to its report."""

import math
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from tdtrain.comparison.commands import command_for
from tdtrain.comparison.dispatch import Backlog, Dispatcher
from tdtrain.comparison.executors import Executor, LocalExecutor, train_logged
from tdtrain.comparison.folder import ComparisonFolder, Plan, Trial
from tdtrain.comparison.pages import save_figures, save_tables
from tdtrain.comparison.planning import (
    SIZE_KEYS,
    Criterion,
    Options,
    Planner,
    planned_steps,
    refuse_idle_keys,
    refuse_unsuitable,
)
from tdtrain.comparison.report import Comparison, render_report
from tdtrain.comparison.results import best_run, rows_and_verdict
from tdtrain.comparison.resuming import candidate_configs, candidates_of, options_of
from tdtrain.comparison.retesting import RetestedFolder
from tdtrain.comparison.schedule import Schedule
from tdtrain.comparison.starts import shared_task
from tdtrain.comparison.tables import count, label
from tdtrain.config.build import build_task, with_task_defaults
from tdtrain.config.candidates import shared_keys
from tdtrain.config.devices import resolve_devices
from tdtrain.config.keys import flatten, merge, plain
from tdtrain.config.request import Request
from tdtrain.config.schema import Config, WandbConfig
from tdtrain.config.targets import is_target, locate
from tdtrain.costs.estimate import process_memory
from tdtrain.costs.memory import free_memory, in_bytes, with_prefix
from tdtrain.data.task import Task
from tdtrain.distributed import DistInfo
from tdtrain.errors import UsageError
from tdtrain.files import write_json, write_text
from tdtrain.processes import threads_each, usable_cores
from tdtrain.runs.digests import using
from tdtrain.runs.folder import locked
from tdtrain.runs.migrate.comparison import RESULT_FORMAT
from tdtrain.terminal import duration, number, say, say_facts, table_text, warn
from tdtrain.training.loggers import SUMMARY, SafeWandbLogger, say_how_to_sync
from tdtrain.training.trainer import build_trainer, own_callbacks, trainer_globals


class Session:
    """`keywords` are all those of `compare`. In a study, `setting` has those of them that are swept."""

    def __init__(self, out: Path, keywords: dict[str, Any], setting: dict[str, Any] | None = None) -> None:
        if launcher := DistInfo.detect().launcher:
            raise UsageError(
                f"compare starts its own jobs, so it cannot run as several processes under {launcher}."
            )
        self.label, self.folder = label(setting or {}), ComparisonFolder(out)
        self.folder.refuse_foreign()
        plan, candidates = self.folder.read_plan(), keywords.get("candidates")
        given = {key: keywords[key] for key in Options.model_fields if keywords.get(key) is not None}
        keywords = {
            key: keywords[key] for key in keywords if key not in (*Options.model_fields, "candidates")
        }
        self.options = options_of(out, given, plan, Request(keywords).given.get("optim", {}).get("lr"))
        self.requests = candidates_of(candidates, self.options.within_budget(keywords), plan)
        for request in self.requests.values():
            refuse_unsuitable(request.config(allow_missing=True))
        self.configs = candidate_configs(self.folder, plan, self.requests)
        self.plan, self.shared = plan or Plan({}), next(iter(self.configs.values()))
        self.plan.candidates = {name: plain(request.own) for name, request in self.requests.items()}
        self.plan.shared = merge(self.plan.shared, plain(shared_keys(keywords)))
        swept = flatten(setting or {})
        refuse_idle_keys(given, swept, self.requests, self.configs)
        if "optim.lr" in swept and not self.options.lrs:  # a search would leave the swept rate
            self.options.lrs = [swept["optim.lr"]]
        self.is_local = self.options.launcher == "local"
        # A cluster's nodes are unknown here, so its candidates are sized on this machine's CPU.
        here: dict[str, Any] = {"devices": 1, "lattice_parallel": 1}
        here |= {} if self.is_local else {"accelerator": "cpu", "precision": "32-true"}
        self.trainer = resolve_devices(self.shared.trainer.model_copy(update=here), DistInfo())
        self.gpus = _visible_gpus() if self.trainer.accelerator == "cuda" else []
        self.slots = self.options.jobs or len(self.gpus) or usable_cores()

    def open(self, stack: ExitStack) -> None:
        """Read the data, lock the folder and size the candidates."""
        self.digests = {name: stack.enter_context(using(config)) for name, config in self.configs.items()}
        self._check_early()
        self._read_task()
        stack.enter_context(locked(self.folder.path))
        options, self.base_memory = self.options, process_memory()
        usual_lrs = {name: config.optim.lr for name, config in self.configs.items() if config.uses("optim")}
        lr = next(iter(usual_lrs.values()), None)
        lrs = [] if lr is None else options.rates(lr)
        self.plan.settings = options.model_dump(include={"match", "budget", "seeds"})
        self.plan.settings |= {"lrs": lrs or None, "seed": self.shared.seed, "optim.lr": lr}
        self.plan.target = options.budget.parameters or self.plan.target
        self.left_out = self._admit()
        self.sizings = {name: self.plan.sizings[name] for name in self.configs if name not in self.left_out}
        # Otherwise a slow run may end alone, with the other cores idle.
        slowest_first = sorted(self.sizings, key=lambda name: -self.sizings[name].run_seconds)
        without_rate = self.configs.keys() - usual_lrs.keys()
        self.schedule = Schedule(
            self.folder,
            slowest_first,
            lrs,
            self.shared.seed,
            options.seeds,
            self.criterion.higher_is_better,
            without_rate,
        )
        if self.schedule.due():
            self._say_plan()

    def backlog(self) -> Backlog:
        return Backlog(
            self.label,
            self.schedule,
            self.sizings,
            planned_steps(self.shared, self.task),
            self.criterion.metric,
            lambda run: partial(train_logged, self._config_of(run), self.digests[run.candidate]),
        )

    def finish(self) -> Comparison:
        comparison, figures = _written(self.folder, self._result(self.schedule))
        if isinstance(self.shared.logger, WandbConfig):
            self._log_summary(comparison, self.shared.logger, figures)
        return comparison

    def retest(self, out: Path, task_keys: dict[str, Any]) -> Comparison:
        """Once it has finished: the same runs and choices, tested on the task with these keys."""
        device = "cuda" if self.gpus else "cpu"
        folder = RetestedFolder(self.folder.path, out, task_keys, self.configs, device)
        result = self._result(replace(self.schedule, folder=folder))
        result["data"] = self.facts | {"tested with": label(plain(task_keys))}
        paths = [(result["verdict"], "run"), (result["verdict"], "recommended_run")]
        runs = (run for row in result["rows"] for run in (*row.get("search", ()), *row.get("runs", ())))
        for holder, key in (*paths, *((run, "folder") for run in runs)):
            holder[key] = holder[key] and os.path.relpath(self.folder.path / holder[key], out)
        return _written(ComparisonFolder(out), result)[0]

    def _read_task(self) -> None:
        """There is none if the data is a DataModule."""
        self.task = task = build_task(self.shared) if self.shared.uses("task") else None
        if task:
            self.configs = {name: with_task_defaults(config, task) for name, config in self.configs.items()}
            self.shared = next(iter(self.configs.values()))
            self.task = task = shared_task(task, self.configs)
        self.data = self.shared.datamodule or self.shared.task
        self.facts = task.summary() if task else {"datamodule": plain(self.data.spec)}
        say_facts(({"setting": self.label} if self.label else {}) | self.facts)
        self.criterion = Criterion.of(self.configs, task)

    def _config_of(self, run: Trial) -> Config:
        config, sizing = self.configs[run.candidate], self.plan.sizings[run.candidate]
        sizes = {key: getattr(sizing, key) for key in SIZE_KEYS if getattr(sizing, key) is not None}
        rate = {} if run.lr is None else {"lr": run.lr}
        config = config.changed(
            model=sizes | sizing.trimmed, optim=rate, trainer={"devices": 1}, seed=run.seed
        )
        if isinstance(config.logger, WandbConfig):
            stage = "search" if run.seed == self.schedule.search_seed else "seed"
            labels = self._labels(config.logger, stage, candidate=run.candidate)
            config = config.changed(logger=labels | {"name": run.subfolder.relative_to("runs").as_posix()})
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
            for spec in filter(is_target, (config.model.spec or "", config.mixer.spec or "")):
                locate(spec, torch.nn.Module)

    def _admit(self) -> dict[str, str]:
        fixed = frozenset(name for name, request in self.requests.items() if request.has_own_size)
        base = self.base_memory if self.is_local else None
        admit = partial(
            _admitted, self.task, self.plan, self.configs, self.options.match, self.trainer, base, fixed
        )
        threads = threads_each(self.slots)
        if self.gpus and self.configs.keys() - self.plan.sizings.keys():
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
        rows = []
        for name, sizing in self.sizings.items():
            sizes = [number(sizing.d_model), number(sizing.mlp_ratio), count(sizing.parameters)]
            costs = ["-"] * 3
            if sizing.flops is not None:
                costs = [with_prefix(sizing.flops), in_bytes(sizing.memory), duration(sizing.run_seconds)]
            rows.append([name, *sizes, *costs])
        if any(sizing.parameters is not None for sizing in self.sizings.values()):
            say(table_text(["", "d_model", "mlp_ratio", "parameters", "FLOPs", "memory", "one run"], rows))
        for name, reason in self.left_out.items():
            warn(f"{name} is left out. {reason}")
        if not self.is_local:
            say("Times are for this machine's CPU, and leave out the queue.")

    def _result(self, schedule: Schedule) -> dict[str, Any]:
        task, timed = self.task, self.shared.trainer.max_steps < 0
        metric, higher_is_better, block = self.criterion
        rows, verdict = rows_and_verdict(schedule, self.sizings, metric, block, timed)
        is_matched = any(sizing.matched for sizing in self.sizings.values())
        for row in (row for row in rows if row["kind"] == "candidate"):
            config = self.configs[row["name"]]
            if any(part and isinstance(part.spec, torch.nn.Module) for part in (config.model, config.module)):
                row["notes"].append(
                    "It is an object, so all its seeds start from the same weights. Give its class."
                )
            if is_matched and row["matched"] is None:
                row["notes"].append("It is not matched, as its module builds its own network.")
        winner = verdict["best"] and best_run(schedule, verdict["best"])
        advised = (
            best_run(schedule, verdict["recommended"]) if verdict["recommended"] in self.sizings else None
        )
        for prefix, run in (("", winner), ("recommended_", advised)):
            command = run and command_for(self.folder.run_folder(run), task)
            verdict |= {f"{prefix}command": command, f"{prefix}run": run and run.subfolder.as_posix()}
        scored = task.size("test") if task and block else None
        if scored and winner:  # `trainer.limit_test_batches` may leave fewer
            scored = len(schedule.folder.scores(winner, by_sample=True)["test/model"][0])
        return {
            "format": RESULT_FORMAT,
            "task": plain(self.data.spec),
            "data": self.facts,
            "metric": metric,
            "higher_is_better": higher_is_better,
            "test": {"samples": scored, "block": block},
            "match": self.options.match if is_matched else "none",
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
            Dispatcher(
                [session.backlog() for session in sessions], cluster or _local_executor(sessions), out
            ).run()
        comparisons = [session.finish() for session in sessions]
    say_how_to_sync(out)
    return comparisons


def _written(folder: ComparisonFolder, result: dict[str, Any]) -> tuple[Comparison, list[str]]:
    """With the names of its figures."""
    write_json(folder.result_file, result)
    comparison = Comparison(folder.path)  # in which whatever is not finite has become null
    figures = comparison.figures()
    write_text(folder.report_file, render_report(comparison.result, figures))
    save_figures(folder.path, figures)
    save_tables(folder.path / "tables" / "comparison", comparison)
    return comparison, list(figures)


def _local_executor(sessions: list[Session]) -> Executor:
    first, slots = sessions[0], sessions[0].slots
    if not first.options.jobs:
        tensors = 0 if first.gpus else max(size.memory for one in sessions for size in one.sizings.values())
        room = free_memory(torch.device("cpu")) // (max(one.base_memory for one in sessions) + tensors)
        widest = sum(len(one.sizings) * max(len(one.schedule.lrs), one.schedule.n_seeds) for one in sessions)
        slots = max(min(slots, int(room), widest), 1)
    return LocalExecutor(slots, threads_each(slots), first.gpus)


def _slurm_executor(session: Session, out: Path) -> Executor:
    if not find_spec("submitit"):
        raise UsageError("launcher=slurm needs submitit. Install it: pip install 'tdtrain[slurm]'")
    from tdtrain.comparison.slurm_executor import SlurmExecutor

    wants_gpu = session.shared.trainer.accelerator in ("gpu", "cuda")
    return SlurmExecutor(session.options.jobs or sys.maxsize, out, session.options.slurm, wants_gpu)


def _admitted(
    task: Task | None,
    plan: Plan,
    configs: dict[str, Config],
    match: str,
    trainer: Any,
    base: float | None,
    fixed: frozenset[str],
) -> tuple[Plan, dict[str, str]]:
    """`base` is a process's memory besides its tensors, or None if the runs are for other machines."""
    device = torch.device(trainer.accelerator if configs.keys() - plan.sizings.keys() else "cpu")
    room = math.inf if base is None else free_memory(device) - base * (device.type == "cpu")
    return plan, Planner(task, match, device, trainer.precision, room, fixed).admit(plan, configs)


def _visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [listed.split(",")[i] if listed else str(i) for i in range(torch.cuda.device_count())]
