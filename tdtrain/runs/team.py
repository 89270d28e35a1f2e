"""Several processes that evaluate or predict together, with a finished run's model split between them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from tdtrain.config.devices import PLACEMENT_KEYS, own_device, process_count, resolve_devices, world_size
from tdtrain.config.request import Request
from tdtrain.config.schema import TrainerConfig
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.data.share import SlabShare
from tdtrain.data.task import Forward, Task
from tdtrain.distributed import DistInfo
from tdtrain.errors import UsageError, require_choice
from tdtrain.parallel import Slab, split_model
from tdtrain.processes import call_on_devices

Value = TypeVar("Value")
TrainerKeys = str | Mapping[str, Any] | None
ModelFor = Callable[[Sequence[int]], ScaledModel]
"""The model for a whole `x` of a shape."""


class Team:
    """One process on its own."""

    rank, world = 0, 1
    """Among the groups, each of which has samples of its own."""
    group: ProcessGroup | None = None
    """The processes that split this one's samples with it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def model(self, scaled: ScaledModel) -> ScaledModel:
        scaled = copy.deepcopy(scaled).to(self.device)  # it may be the user's own object
        if self.group is not None:
            split_model(scaled.model, self.group)
        return scaled

    def task(self, task: Task) -> Task:
        """As this process reads it."""
        if self.group is None or not (task.makes_slabs and task.objective.takes_slabs):
            return task
        return task.shared(SlabShare(task.description.lattice.shape, self.group, self.device))

    def led(self, model_for: ModelFor, work: Callable[[Forward], Value]) -> Value | None:
        """`work` runs on the first process alone, with a forward pass for whole samples."""
        return work(lambda x, present, **inputs: model_for(x.shape).infer(x, present, **inputs))


class ProcessTeam(Team):
    """Groups of `size` processes with neighbouring ranks."""

    def __init__(self, size: int, device: torch.device) -> None:
        from tdtrain.parallel.process_group import PATIENCE

        self.size, self.device, self.is_first = size, device, distributed.get_rank() == 0
        self.rank, self.world = distributed.get_rank() // size, distributed.get_world_size() // size
        if size > 1:
            self.group = distributed.new_subgroups(size)[0]
            self._hosts = distributed.new_subgroups(size, timeout=PATIENCE, backend="gloo")[0]

    def led(self, model_for: ModelFor, work: Callable[[Forward], Value]) -> Value | None:
        """The rest of its group get their slabs from it, and so read and write nothing."""
        if self.rank:
            return None
        if self.group is None:
            return super().led(model_for, work)
        if not self.is_first:
            while request := self._dealt(None):
                self._answers(model_for, *request)
            return None
        self._is_between_calls = True
        try:
            return work(partial(self._forward, model_for))
        finally:
            if self._is_between_calls:  # or the others may be waiting for something else
                self._dealt([None] * self.size)

    def _forward(self, model_for: ModelFor, x: Tensor, present: Tensor | None, **inputs: Tensor) -> Tensor:
        described = model_for(shape := tuple(x.shape)).description
        lattice, is_cut = described.lattice, described.sample_shape is None
        slabs = [Slab(lattice.shape, index, self.size) for index in range(self.size)]
        # A view would be sent with all of its storage.
        parts = [slab.cut(x, 1 + lattice.time).clone() if is_cut else x for slab in slabs]
        self._is_between_calls = False
        answers = self._answers(model_for, *self._dealt([(shape, part, present, inputs) for part in parts]))
        self._is_between_calls = True
        if described.pooled or not is_cut:
            return answers[0]
        return torch.cat(answers, 1 + lattice.time + slabs[0].axis)

    def _dealt(self, requests: list[Any] | None) -> Any:
        distributed.scatter_object_list(own := [None], requests, src=0, group=self._hosts)
        return own[0]

    def _answers(
        self, model_for: ModelFor, shape: tuple[int, ...], x: Tensor, present: Any, inputs: dict[str, Tensor]
    ) -> Any:
        answers = [None] * self.size if self.is_first else None
        distributed.gather_object(model_for(shape).infer(x, present, **inputs), answers, 0, self._hosts)
        return answers


def team_keys(trainer: str | Mapping[str, Any], device: torch.device, one_group: bool) -> TrainerConfig:
    """Without a preset, there is one group of processes, on the kind of `device`."""
    given = {"name": trainer} if isinstance(trainer, str) else dict(trainer)
    for key in given:
        require_choice("key of trainer", key, PLACEMENT_KEYS)
    usual = {} if "name" in given else {"accelerator": device.type}
    keys, ranks = Request({"trainer": usual | given}).config(allow_missing=True).trainer, DistInfo.detect()
    if keys.devices == 1 and "devices" not in given and not ranks.launcher:
        keys = keys.model_copy(update={"devices": -(-keys.lattice_parallel // keys.num_nodes)})
    keys = resolve_devices(keys, ranks)
    if one_group and world_size(keys) != keys.lattice_parallel:
        raise UsageError(
            f"predict takes the samples in turn, so all its {world_size(keys)} processes must share each. "
            "Make trainer.lattice_parallel and trainer.devices agree."
        )
    return keys


def in_team(keys: TrainerConfig, work: Callable[[Team], Value]) -> Value:
    """Start the processes, unless a launcher has. Returns what this one's work does, or the first one's."""
    if not DistInfo.detect().launcher and world_size(keys) > 1:
        return call_on_devices(partial(in_team, keys, work), process_count(keys), keys.num_nodes)
    from tdtrain.parallel.process_group import joined  # it brings Lightning, which one process does without

    with joined(device := own_device(keys)) as peers:
        done = work(ProcessTeam(keys.lattice_parallel, device) if world_size(keys) > 1 else Team(device))
        peers.meet()
        return done
