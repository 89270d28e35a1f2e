"""One comparison, from its folder's lock to its report."""

import math
import os
import shlex
import shutil
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from tdtrain.comparison.dispatch import Dispatcher
from tdtrain.comparison.executors import Executor, LocalExecutor, train_logged
from tdtrain.comparison.folder import FORMAT, THREADS, ComparisonFolder, Plan, Sizing, Trial
from tdtrain.comparison.planning import (
    SIZE_KEYS,
    USUAL,
    Options,
    Planner,
    candidate_configs,
    planned_steps,
    refuse_unsuitable,
    stored_options,
)
from tdtrain.comparison.plots import figures
from tdtrain.comparison.report import Comparison, render_report
from tdtrain.comparison.results import best_run, rows_and_verdict
from tdtrain.comparison.schedule import Schedule
from tdtrain.config import presets
from tdtrain.config.build import build_task, with_task_defaults
from tdtrain.config.candidates import line_up
from tdtrain.config.devices import resolve_devices
from tdtrain.config.keys import flatten, is_object, plain
from tdtrain.config.overrides import as_argument
from tdtrain.config.request import Request, identity
from tdtrain.config.schema import Config, WandbConfig, naming_keys
from tdtrain.config.targets import is_target, locate
from tdtrain.costs.estimate import process_memory
from tdtrain.costs.memory import free_memory, in_bytes, with_prefix
from tdtrain.data.task import Task
from tdtrain.distributed import DistInfo
from tdtrain.errors import UsageError
from tdtrain.figures.style import save_figure
from tdtrain.files import write_json, write_text
from tdtrain.processes import threads_each, usable_cores
from tdtrain.runs.digests import config_digests
from tdtrain.runs.folder import locked
from tdtrain.runs.resume import FREE, refuse_changes
from tdtrain.terminal import duration, number, say, say_facts, table_text, warn
from tdtrain.training.loggers import SafeWandbLogger
from tdtrain.training.trainer import build_trainer, own_callbacks, trainer_globals


class Session:
    """`given` are the comparison's own options, and `keywords` those of `train`."""

    def __init__(self, out: Path, candidates: Any, given: dict[str, Any], keywords: dict[str, Any]) -> None:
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
            self.options = options = Options.model_validate(stored | given)
        if options.slurm and options.launcher != "slurm":
            raise UsageError(f"slurm.{next(iter(options.slurm))} has no effect without launcher=slurm.")
        if stored.get("match", options.match) != options.match:
            refuse_changes(
                out, "a comparison", {"match": f"match was {stored['match']}, and is now {options.match}"}
            )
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

    def run(self) -> Comparison:
        executor = None if self.is_local else self._slurm_executor()
        self._check_early()
        task, options = build_task(self.shared), self.options
        self.configs = {name: with_task_defaults(config, task) for name, config in self.configs.items()}
        self.shared = next(iter(self.configs.values()))
        say_facts(task.summary())
        with locked(self.folder.path):
            base, lrs = process_memory(), options.rates(self.shared.optim.lr)
            self.plan.settings = {
                "match": options.match,
                "seeds": options.seeds,
                "lrs": lrs,
                "candidates": list(self.configs),
            }
            self.plan.settings |= {"seed": self.shared.seed, "optim.lr": self.shared.optim.lr}
            left_out = self._admit(task, base)
            sizings = {name: self.plan.entrants[name] for name in self.configs if name not in left_out}
            slowest_first = sorted(sizings, key=lambda name: -sizings[name].run_seconds)  # or one ends alone
            schedule = Schedule(
                self.folder,
                slowest_first,
                lrs,
                self.shared.seed,
                options.seeds,
                task.objective.higher_is_better,
            )
            if schedule.due():
                self._say_plan(sizings, left_out)
                executor = executor or self._local_executor(sizings, base, schedule)
                digests = {name: config_digests(self.configs[name]) for name in sizings}
                Dispatcher(schedule, sizings, executor, planned_steps(self.shared, task)).run(
                    lambda run: partial(train_logged, self._config_of(run), digests[run.candidate]),
                    task.objective.metric,
                )
            write_json(self.folder.result_file, self._result(task, schedule, sizings, left_out))
            comparison = Comparison(self.folder.path)  # in which whatever is not finite has become null
            write_text(self.folder.report_file, render_report(comparison.result))
            if isinstance(self.shared.logger, WandbConfig):
                self._log_summary(comparison, self.shared.logger)
        return comparison

    def _config_of(self, run: Trial) -> Config:
        config, sizing = self.configs[run.candidate], self.plan.entrants[run.candidate]
        sizes = {key: getattr(sizing, key) for key in SIZE_KEYS if getattr(sizing, key) is not None}
        config = config.changed(
            model=sizes | sizing.trimmed, optim={"lr": run.lr}, trainer={"devices": 1}, seed=run.seed
        )
        if isinstance(config.logger, WandbConfig):
            config = config.changed(
                logger={"group": self._group(config.logger), "name": run.place.relative_to("runs").as_posix()}
            )
        return config.changed(out=str(self.folder.run_folder(run).path))

    def _group(self, logger: WandbConfig) -> str:
        return logger.group or f"compare-{self.plan.id}"

    def _check_early(self) -> None:
        """A misspelt trainer key, file or class is a mistake to mend now, not a failure of each run."""
        with trainer_globals(tf32=False):
            on_cpu = self.trainer.model_copy(update={"accelerator": "cpu", "precision": "32-true"})
            build_trainer(self.shared.changed(trainer=on_cpu), own_callbacks(self.shared), [])
        for config in self.configs.values():
            for spec in filter(is_target, (config.model.spec, config.mixer.spec)):
                locate(spec, torch.nn.Module)

    def _admit(self, task: Task, base: float) -> dict[str, str]:
        admit = partial(
            _admitted,
            task,
            self.plan,
            self.configs,
            self.options.match,
            self.trainer,
            base if self.is_local else None,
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

    def _local_executor(self, sizings: dict[str, Sizing], base: float, schedule: Schedule) -> Executor:
        if not self.options.jobs:
            each = base + (0 if self.gpus else max(sizing.memory for sizing in sizings.values()))
            widest = len(sizings) * max(len(schedule.lrs), schedule.n_seeds)
            self.slots = max(min(self.slots, int(free_memory(torch.device("cpu")) // each), widest), 1)
        return LocalExecutor(self.slots, threads_each(self.slots), self.gpus)

    def _slurm_executor(self) -> Executor:
        if not find_spec("submitit"):
            raise UsageError("launcher=slurm needs submitit. Install it: pip install 'tdtrain[slurm]'")
        from tdtrain.comparison.slurm_executor import SlurmExecutor

        wants_gpu = self.shared.trainer.accelerator in ("gpu", "cuda")
        return SlurmExecutor(
            self.options.jobs or sys.maxsize, self.folder.path, self.options.slurm, wants_gpu
        )

    def _say_plan(self, sizings: dict[str, Sizing], left_out: dict[str, str]) -> None:
        rows = [
            [
                name,
                number(each.d_model),
                number(each.mlp_ratio),
                f"{each.parameters:,}",
                with_prefix(each.flops),
            ]
            + ([in_bytes(each.memory), duration(each.run_seconds)] if each.flops is not None else ["-", "-"])
            for name, each in sizings.items()
        ]
        say(table_text(["", "d_model", "mlp_ratio", "parameters", "FLOPs", "memory", "one run"], rows))
        for name, reason in left_out.items():
            warn(f"{name} is left out. {reason}")
        if not self.is_local:
            say("Times are for this machine's CPU, and leave out the queue.")
        say(f"Writing to {self.folder.path}")

    def _result(
        self, task: Task, schedule: Schedule, sizings: dict[str, Sizing], left_out: dict[str, str]
    ) -> dict[str, Any]:
        rows, verdict = rows_and_verdict(schedule, sizings, task.objective.metric, task.block)
        for row in rows:
            if row["name"] in sizings and isinstance(self.configs[row["name"]].model.spec, torch.nn.Module):
                row["notes"].append(
                    "It is an object, so all its seeds start from the same weights. Give its class."
                )
        winner = verdict["best"] and best_run(schedule, verdict["best"])
        verdict |= {
            "command": winner and self._command(winner, task),
            "run": winner and winner.place.as_posix(),
        }
        scored = len(self.folder.scores(winner)["test/model"][0]) if winner else task.size("test")
        return {
            "format": FORMAT,
            "task": plain(self.shared.task.spec),
            "data": task.summary(),
            "metric": task.objective.metric,
            "higher_is_better": task.objective.higher_is_better,
            "test": {"samples": scored, "block": task.block},
            "match": self.options.match,
            "lrs": list(schedule.lrs),
            "seeds": list(schedule.seeds),
            "rows": rows,
            "left_out": [{"name": name, "reason": reason} for name, reason in left_out.items()],
            "verdict": verdict,
        }

    def _command(self, run: Trial, task: Task) -> str | None:
        """Trains a finished run again, in a new folder. On a CPU, the threads decide how sums round."""
        values, folder = self._config_of(run).values() | {"out": None}, self.folder.run_folder(run)
        if is_object({key: each for key, each in values.items() if key not in FREE}):
            return None
        parts = {key: identity(key, values[key]) for key in ("model", "mixer", "task", "optim", "scheduler")}
        parts = {
            key: each
            for key, each in parts.items()
            if key in ("model", "task") or each != presets.usual(key, parts["task"])
        }
        usual = flatten(with_task_defaults(Request(parts).config(allow_missing=True), task).values())
        keys = {
            key: each
            for key, each in flatten(values).items()
            if key.partition(".")[0] not in FREE and each != usual.get(key)
        }
        on_cpu = folder.config()["trainer"]["accelerator"] == "cpu" and (folder.path / THREADS).exists()
        threads = [f"OMP_NUM_THREADS={int((folder.path / THREADS).read_text())}"] if on_cpu else []
        program = ["tdtrain"] if shutil.which("tdtrain") else [sys.executable, "-m", "tdtrain"]
        return shlex.join(
            [
                *threads,
                *program,
                "train",
                *(f"{key}={as_argument(each)}" for key, each in (parts | keys).items()),
            ]
        )

    def _log_summary(self, comparison: Comparison, logger: WandbConfig) -> None:
        images = {}
        for name, figure in figures(comparison.result).items():
            images[name] = self.folder.path / "figures" / f"{name}.png"
            save_figure(figure, images[name])
        config = {key: comparison.result[key] for key in ("task", "metric", "match", "lrs", "seeds")}
        named = logger.model_copy(update={"group": self._group(logger), "name": logger.name or "summary"})
        wandb = SafeWandbLogger(named, self.folder.path)
        with wandb.open(self.plan.id, config):
            wandb.report({"verdict": comparison.verdict}, images, {"comparison": comparison.table})


def _admitted(
    task: Task, plan: Plan, configs: dict[str, Config], match: str, trainer: Any, base: float | None
) -> tuple[Plan, dict[str, str]]:
    """`base` is a process's memory besides its tensors, or None if the runs are for other machines."""
    device = torch.device(trainer.accelerator if configs.keys() - plan.entrants.keys() else "cpu")
    room = math.inf if base is None else free_memory(device) - base * (device.type == "cpu")
    return plan, Planner(task, match, device, trainer.precision, room).admit(plan, configs)


def _visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [listed.split(",")[i] if listed else str(i) for i in range(torch.cuda.device_count())]
