"""Which candidates take part, with which settings, and at what size."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

from tdtrain.comparison.folder import Plan, Sizing, folder_of
from tdtrain.comparison.matching import TRIMMED, Sizes, match_rival, match_sizes
from tdtrain.config.architecture import Architecture
from tdtrain.config.candidates import CHOOSERS, Candidate
from tdtrain.config.keys import TARGET, flatten
from tdtrain.config.own_module import OwnModule
from tdtrain.config.request import section_of
from tdtrain.config.schema import Config, ModelConfig
from tdtrain.costs.estimate import Cost, count_flops, estimate
from tdtrain.costs.memory import in_bytes
from tdtrain.costs.probe import Probe
from tdtrain.data.datamodule import LatticeDataModule
from tdtrain.data.task import Task
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice
from tdtrain.training.best_weights import bare_name

USUAL = ("flatten/attention", "axial/attention", "kernel/attention", "axial/lstm", "axial/conv")
SIZE_KEYS = ("d_model", "mlp_ratio")
LR_STEP = 3
START_SECONDS = 2  # to build the task, and to draw the figures
FORWARD_SHARE = 1 / 3  # of a training step

Rates = Annotated[list[Annotated[float, Field(gt=0, allow_inf_nan=False)]], Field(min_length=1)]


class Budget(BaseModel):
    """What each candidate gets, in place of the first one's size and of a number of steps.

    Args:
        parameters: the size that every candidate is matched to; by default the first one's.
        seconds: each run trains for this long, with its schedule fitted to the time.
    """

    model_config = ConfigDict(extra="forbid")

    parameters: PositiveInt | None = None
    seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None


class Options(BaseModel):
    """The keys of `compare` that `train` does not have.

    Args:
        seeds: runs of each candidate at its best learning rate.
        lrs: the rates to search; by default `optim.lr` times 1/3, 1 and 3. With one rate there is no search.
        match: what is made equal: `parameters`, `flops`, `time` or `none`.
        jobs: runs side by side; by default one for each GPU or core, as memory allows.
        launcher: `local`, or `slurm` for a job for each run.
        slurm: the parameters of submitit's `SlurmExecutor`, such as `slurm.partition` and `slurm.time`.
    """

    model_config = ConfigDict(extra="forbid")

    seeds: Annotated[int, Field(gt=0, strict=True)] = 3
    lrs: (
        Annotated[Rates, BeforeValidator(lambda given: [given] if isinstance(given, int | float) else given)]
        | None
    ) = None
    match: Literal["parameters", "flops", "time", "none"] = "parameters"
    budget: Budget = Budget()
    jobs: PositiveInt | None = None
    launcher: Literal["local", "slurm"] = "local"
    slurm: dict[str, Any] = Field(default_factory=dict)

    def within_budget(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """The keywords of `train`, with a budget of seconds as each run's time limit."""
        if self.budget.parameters and self.match != "parameters":
            raise UsageError(f"budget.parameters cannot be met with match={self.match}. Leave one out.")
        if not self.budget.seconds:
            return keywords
        trainer = section_of(keywords.get("trainer") or {})
        for key in trainer.keys() & {"max_time", "max_steps", "max_epochs"}:
            raise UsageError(f"budget.seconds decides how long a run is. Leave out trainer.{key}.")
        return keywords | {"trainer": trainer | {"max_time": self.budget.seconds, "max_steps": -1}}

    def rates(self, usual: float) -> list[float]:
        return sorted(
            set(self.lrs or [float(f"{usual / LR_STEP:.2g}"), usual, float(f"{usual * LR_STEP:.2g}")])
        )


def refuse_unsuitable(config: Config) -> None:
    if getattr(config.model, "pretrained", None):
        raise UsageError(
            "compare cannot size model.pretrained. Fine-tune it with train, and give that run to a candidate "
            "as init_from."
        )
    trainer = config.trainer
    if trainer.devices not in (1, "auto", -1) or trainer.num_nodes > 1 or trainer.lattice_parallel > 1:
        raise UsageError(
            "compare gives each run one device. Leave out trainer.devices, num_nodes and lattice_parallel: "
            "jobs=N sets how many run side by side, and CUDA_VISIBLE_DEVICES on which GPUs."
        )
    if 0 in (config.trainer.options.get(f"limit_{split}_batches") for split in ("val", "test")):
        raise UsageError(
            "compare needs validation and test scores. Raise the trainer.limit_*_batches that is 0."
        )
    if not (config.monitor or config.uses("task")):
        raise UsageError("compare needs validation scores. Give the module a validation_step.")
    if hasattr(config.optim.options.get(TARGET), "param_groups"):
        raise UsageError("compare builds an optimiser for each run. Give optim as a class, not as an object.")


def refuse_idle_keys(
    given: Mapping[str, Any],
    swept: Mapping[str, Any],
    candidates: Mapping[str, Candidate],
    configs: Mapping[str, Config],
) -> None:
    """Those, `given` to `compare` or `swept`, that the runs would not obey."""
    if len({folder_of(name) for name in configs}) < len(configs):
        raise UsageError("Two of the candidates' names would share a folder. Rename one.")
    for name, config in configs.items():
        if config.init_from and "init_from" not in candidates[name].own:
            raise UsageError(
                "init_from fits one model, so it belongs to a candidate: "
                "candidates={pretrained: {init_from: RUN}, scratch: {}}."
            )
    if "lrs" in given and not any(config.uses("optim") for config in configs.values()):
        raise UsageError("lrs has no effect, as the modules configure their own optimisers. Sweep module.lr.")
    budget = given.get("budget", {}).get("parameters")
    can_be_sized = any(config.uses("model") and config.uses("task") for config in configs.values())
    if (budget or given.get("match", "none") != "none") and not can_be_sized:
        key = "budget.parameters" if budget else "match"
        raise UsageError(f"{key} has no effect, as only a model that is built for a task can be sized.")
    overriding = {"optim.lr": "lrs"} if "lrs" in given else {}
    overriding |= {f"model.{key}": "budget.parameters" for key in SIZE_KEYS if budget}
    for name, candidate in candidates.items():
        own = (key for key in flatten(candidate.own) if key.rpartition(".")[2] not in CHOOSERS)
        overriding |= dict.fromkeys(own, f"the candidate {name}")
    for key in sorted(swept.keys() & overriding.keys()):
        raise UsageError(f"{key} cannot be swept, since {overriding[key]} sets it. Leave one of them out.")


class Criterion(NamedTuple):
    """The score by which candidates are ranked."""

    metric: str
    higher_is_better: bool
    block: int | None
    """How many neighbouring samples share their errors. None if a module scores itself, and so no sample."""

    @classmethod
    def of(cls, configs: Mapping[str, Config], task: Task | None) -> "Criterion":
        criteria = {}
        for name, config in configs.items():
            if task and not OwnModule(config.values()["module"]).replaces("validation_step"):
                criteria[name] = cls(task.objective.metric, task.objective.higher_is_better, task.block)
            else:
                criteria[name] = cls(bare_name(str(config.monitor)), config.monitor_mode == "max", None)
        if len(names := {criterion[:2]: name for name, criterion in criteria.items()}) > 1:
            judged = ", and ".join(f"{name} by {metric}" for (metric, _), name in names.items())
            raise UsageError(
                f"The candidates are judged differently: {judged}. Give monitor= a name that all log."
            )
        return min(criteria.values(), key=lambda criterion: criterion.block or 0)


@dataclass(frozen=True)
class Planner:
    task: Task | None
    match: str
    device: torch.device
    precision: str
    room: float
    """The memory that one run's tensors may take."""
    fixed: frozenset[str] = frozenset()
    """The candidates that have a width of their own, which they keep."""

    def admit(self, plan: Plan, candidates: dict[str, Config]) -> dict[str, str]:
        """Add those that `plan` lacks; the first sets the target. Returns why the others are left out."""
        left_out: dict[str, str] = {}
        for name, config in candidates.items():
            try:
                if name in plan.sizings:
                    continue
                if self.task and config.uses("model"):
                    admitted = {other: candidates[other] for other in candidates if other in plan.sizings}
                    _refuse_twin(config, self.task.description.lattice, admitted)
                    plan.sizings[name] = self._sizing(plan, config, self.task, name not in self.fixed)
                else:  # its runs will show its size and its pace
                    plan.sizings[name] = Sizing({}, None, None, None, None, run_seconds=START_SECONDS)
            except UsageError as error:
                left_out[name] = str(error)
            except Exception as error:  # a user's part may raise anything, and the others can go on
                left_out[name] = f"Sizing it failed with {type(error).__name__}: {error}"
        return left_out

    def _sizing(self, plan: Plan, config: Config, task: Task, resizes: bool) -> Sizing:
        """A user's whole model is matched by its `d_model`, if it has one."""
        keys = {
            key: value
            for key, value in config.model.values().items()
            if key == "d_model" or (key in SIZE_KEYS and isinstance(config.model, ModelConfig))
        }
        sizes, measured = Sizes(keys.get("d_model", 0), keys.get("mlp_ratio", 0)), dict[Any, float]()
        architecture = Architecture.choose(config, task.description)
        fine = TRIMMED.get(architecture.model) if architecture.is_built_in else None
        trimmed = {fine: architecture.options[fine]} if fine else {}
        given = {f"model.{key}": value for key, value in (keys | trimmed).items()}

        def probe_of(sizes: Sizes, *value: float) -> Probe:
            changed = (
                {key: getattr(sizes, key) for key in keys} | trimmed | dict(zip(trimmed, value, strict=False))
            )
            sized = replace(architecture, options=architecture.options | changed)
            return Probe(task.description, sized, self.device, self.precision)

        def measure(sizes: Sizes, *value: float) -> float:
            if (at := (sizes, *(value or trimmed.values()))) not in measured:
                measured[at] = self._size(probe_of(sizes, *value), config.batch_size)
            return measured[at]

        architecture.require_obeyed(config, probe_of(sizes).skeleton())
        if resizes and plan.target and fine:
            sizes, trimmed[fine] = match_rival(measure, plan.target, sizes, fine, trimmed[fine])
        elif resizes and plan.target and keys:
            sizes = match_sizes(measure, plan.target, sizes, getattr(config.model, "n_heads", 1))
        d_model, mlp_ratio = (getattr(sizes, key) if key in keys else None for key in SIZE_KEYS)
        sizing = Sizing(
            given, d_model, mlp_ratio, matched=None, parameters=probe_of(sizes).parameters(), trimmed=trimmed
        )
        if cost := self._affordable_cost(probe_of(sizes), config):
            sizing.flops = cost.flops * config.trainer.accumulate_grad_batches
            sizing.memory, sizing.run_seconds = cost.footprint, _run_seconds(config, task, cost)
        if self.match != "none":
            plan.target = plan.target or measure(sizes)
            sizing.matched = measure(sizes) / plan.target
        return sizing

    def _affordable_cost(self, probe: Probe, config: Config) -> Cost | None:
        try:
            cost = estimate(probe, config.batch_size)
        except UsageError:
            raise
        except Exception:  # its runs will show a fault in full, and a sound part may just need the true shape
            return None
        if math.isnan(cost.seconds) or (cost.footprint > self.room and config.check_memory):
            raise UsageError(
                f"It needs about {in_bytes(cost.footprint)}, which is more than is free. "
                "Try model.patch=4, a smaller batch_size or model.checkpoint=true."
            )
        return cost

    def _size(self, probe: Probe, batch_size: int) -> float:
        if self.match == "parameters":
            return probe.parameters()
        return estimate(probe, batch_size).seconds if self.match == "time" else count_flops(probe)


def _run_seconds(config: Config, task: Task, cost: Cost) -> float:
    if config.trainer.max_steps < 0 and isinstance(
        limit := config.trainer.options.get("max_time"), int | float
    ):
        return float(START_SECONDS + limit)
    trainer, steps = config.trainer, planned_steps(config, task)
    val, test = (math.ceil(task.size(split) / config.batch_size) for split in ("val", "test"))
    validations = 2 + (trainer.options.get("max_epochs") or math.ceil(steps / trainer.validate_every))
    batches = steps * trainer.accumulate_grad_batches + FORWARD_SHARE * (validations * val + test)
    return float(START_SECONDS + batches * cost.seconds)


def planned_steps(config: Config, task: Task | None) -> int:
    """0 if that is unknown."""
    trainer = config.trainer
    if trainer.max_steps >= 0 or task is None:
        return max(trainer.max_steps, 0)
    epoch = LatticeDataModule(task, config.batch_size).steps_per_epoch(trainer.accumulate_grad_batches)
    return epoch * (trainer.options.get("max_epochs") or 1)


def _refuse_twin(config: Config, lattice: Lattice, admitted: dict[str, Config]) -> None:
    if len(lattice.axis_names) == 1 and config.mixer.spec == "attention":
        for name, other in admitted.items():
            compositions = {getattr(one.model, "composition", None) for one in (config, other)}
            if compositions == {"flatten", "axial"} and _differ_in_composition_alone(config, other):
                raise UsageError(f"On one axis, a line is the whole lattice, so it is the same as {name}.")


def _differ_in_composition_alone(*configs: Config) -> bool:
    first, second = (flatten(config.plain()) for config in configs)
    differing = {key for key in first.keys() & second.keys() if first[key] != second[key]}
    return differing <= {"model.name", "model.composition"} and configs[0].module == configs[1].module
