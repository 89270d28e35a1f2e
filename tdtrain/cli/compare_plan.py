"""Which candidates take part, and at what size."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from tdtrain.analysis.comparison import ComparisonFolder, Entrant, Plan
from tdtrain.analysis.cost import Cost, count_flops, estimate
from tdtrain.analysis.matching import Sizes, match_sizes
from tdtrain.analysis.memory import in_bytes
from tdtrain.analysis.probe import Probe
from tdtrain.cli.assemble import build_architecture
from tdtrain.cli.candidates import Candidate, Lineup
from tdtrain.data.task import Task
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice
from tdtrain.training.keys import flatten
from tdtrain.training.provenance import fingerprints
from tdtrain.training.resume import FREE
from tdtrain.training.settings import Settings

IN_FOLDER_NAMES = ("seed", "optim.lr")
TWINS = frozenset({"flatten/attention", "axial/attention"})
START_SECONDS = 2  # to build the task, and to draw the figures
FORWARD_SHARE = 1 / 3  # of a training step


def identity(settings: Settings, sections: tuple[str, ...] = ("",)) -> dict[str, Any]:
    """What decides a run's result, apart from what its folder's name says."""
    flat = {
        key: value
        for key, value in flatten(settings.plain()).items()
        if key.startswith(sections) and not {key, key.partition(".")[0]} & {*FREE, *IN_FOLDER_NAMES}
    }
    return flat | {key: f"a file with digest {digest}" for key, digest in fingerprints(flat).items()}


def open_plan(folder: ComparisonFolder, lineup: Lineup, match: str) -> Plan:
    """The folder's plan if the settings are the same, or a new one."""
    settings = identity(lineup.shared) | {"match": match}
    plan = folder.read_plan() or Plan(settings)
    pairs = [(plan.settings, settings)] + [
        (plan.entrants[candidate.name].settings, _own_identity(candidate))
        for candidate in lineup.candidates
        if candidate.name in plan.entrants
    ]
    changes = [
        f"  {key} was {old.get(key)}, and is now {new.get(key)}"
        for old, new in pairs
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    if changes:
        lines = [f"{folder.path} holds a comparison with other settings:", *list(dict.fromkeys(changes))[:6]]
        raise UsageError("\n".join([*lines, "Restore them to continue it, or choose another out=."]))
    return plan


@dataclass(frozen=True)
class Planner:
    task: Task
    match: str
    device: torch.device
    precision: str
    room: float
    """The memory that one run's tensors may take."""

    def admit(self, plan: Plan, candidates: list[Candidate]) -> dict[str, str]:
        """Add those that `plan` lacks; the first sets the target. Returns why the others are left out."""
        left_out: dict[str, str] = {}
        admitted: list[str] = []
        for candidate in candidates:
            try:
                _refuse_pointless(candidate, self.task.description.lattice, admitted)
                if candidate.name not in plan.entrants:
                    plan.entrants[candidate.name] = self._entrant(plan, candidate)
                admitted.append(candidate.name)
            except UsageError as error:
                left_out[candidate.name] = str(error)
            except Exception as error:  # a user's part may raise anything, and the others can go on
                left_out[candidate.name] = f"Sizing it failed with {type(error).__name__}: {error}"
        return left_out

    def _entrant(self, plan: Plan, candidate: Candidate) -> Entrant:
        settings = candidate.settings
        sizes = Sizes(settings.model.d_model, settings.model.mlp_ratio)
        measured: dict[Sizes, float] = {}

        def measure(sizes: Sizes) -> float:
            if sizes not in measured:
                measured[sizes] = self._size(self._probe(settings, sizes), settings.batch_size)
            return measured[sizes]

        if plan.target:
            sizes = match_sizes(measure, plan.target, sizes, settings.model.n_heads)
        probe = self._probe(settings, sizes)
        entrant = Entrant(_own_identity(candidate), *sizes, matched=None, parameters=probe.parameters())
        if cost := self._affordable_cost(probe, settings):
            entrant.flops = cost.flops * settings.trainer.accumulate_grad_batches
            entrant.memory, entrant.run_seconds = cost.footprint, self._run_seconds(settings, cost)
        if self.match != "none":
            plan.target = plan.target or measure(sizes)
            entrant.matched = measure(sizes) / plan.target
        return entrant

    def _affordable_cost(self, probe: Probe, settings: Settings) -> Cost | None:
        try:
            cost = estimate(probe, settings.batch_size)
        except UsageError:
            raise
        except Exception:  # its runs will show a fault in full, and a sound part may just need the true shape
            return None
        if math.isnan(cost.seconds) or (cost.footprint > self.room and settings.check_memory):
            raise UsageError(
                f"It needs about {in_bytes(cost.footprint)}, which is more than is free. "
                "Try model.patch=4, a smaller batch_size or model.checkpoint=true."
            )
        return cost

    def _probe(self, settings: Settings, sizes: Sizes) -> Probe:
        architecture = build_architecture(settings, self.task.description)
        sized = replace(architecture, options=architecture.options | sizes._asdict())
        return Probe(self.task.description, sized, self.device, self.precision)

    def _size(self, probe: Probe, batch_size: int) -> float:
        if self.match == "parameters":
            return probe.parameters()
        return estimate(probe, batch_size).seconds if self.match == "time" else count_flops(probe)

    def _run_seconds(self, settings: Settings, cost: Cost) -> float:
        trainer = settings.trainer
        validations = 2 + math.ceil(trainer.max_steps / trainer.validate_every)
        val, test = (math.ceil(self.task.size(split) / settings.batch_size) for split in ("val", "test"))
        scored = validations * val + test
        batches = trainer.max_steps * trainer.accumulate_grad_batches + FORWARD_SHARE * scored
        return START_SECONDS + batches * cost.seconds


def _own_identity(candidate: Candidate) -> dict[str, Any]:
    return identity(candidate.settings, ("model.", "mixer."))


def _refuse_pointless(candidate: Candidate, lattice: Lattice, admitted: list[str]) -> None:
    if (
        candidate.settings.model.name == "kernel"
        and candidate.name != "kernel/attention"
        and not lattice.time
    ):
        raise UsageError(
            "The kernel's mixer runs along time, and this task has none, so it equals kernel/attention."
        )
    if len(lattice.axis_names) == 1 and candidate.name in TWINS and (twins := TWINS.intersection(admitted)):
        raise UsageError(f"On one axis, a line is the whole lattice, so it is the same as {min(twins)}.")
