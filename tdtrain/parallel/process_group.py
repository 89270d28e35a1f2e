"""Joining the processes of one run, and parting from them without a hang."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import ParallelStrategy, Strategy
from torch import distributed

from tdtrain.distributed import DistInfo
from tdtrain.errors import Interrupted

PATIENCE = timedelta(days=30)  # for the first process to finish work of its own. Its death is seen at once

Value = TypeVar("Value")


class Peers:
    """The run's processes, outside Lightning's loops. They meet on the CPU, with no time limit to outlast."""

    def __init__(self) -> None:
        is_alone = not distributed.is_initialized()
        self._group = None if is_alone else distributed.new_group(backend="gloo", timeout=PATIENCE)
        self.is_first = is_alone or distributed.get_rank() == 0

    def from_first(self, value: Value) -> Value:
        shared = [value]
        if self._group is not None:
            distributed.broadcast_object_list(shared, group=self._group)
        return shared[0]

    def meet(self) -> None:
        if self._group is not None:
            distributed.barrier(self._group)


@contextmanager
def joined(device: torch.device, strategy: Strategy | None = None) -> Iterator[Peers]:
    """Start the process group, with the strategy's backend and time limit, unless the caller has one.

    Destroying an NCCL group is a collective, which would hang a process that failed alone. So the group is
    destroyed only at an end that all have reached. Had Lightning started it, any exit would try.
    """
    ranks = DistInfo.detect()
    if (ranks.world == 1 and not isinstance(strategy, ParallelStrategy)) or distributed.is_initialized():
        yield Peers()
        return
    cluster, on_gpu = cluster_environment(), device.type == "cuda"
    os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
    if on_gpu:
        torch.cuda.set_device(device)
    distributed.init_process_group(
        getattr(strategy, "process_group_backend", None)
        or distributed.get_default_backend_for_device(device),
        timeout=getattr(strategy, "_timeout", None),
        rank=ranks.rank,
        world_size=ranks.world,
        device_id=device if on_gpu else None,
    )
    try:
        yield Peers()
    except BaseException as stop:
        if ranks.world == 1 or (isinstance(stop, Interrupted) and stop.is_agreed):
            distributed.destroy_process_group()
        raise
    distributed.destroy_process_group()


def cluster_environment() -> ClusterEnvironment:
    ranks = DistInfo.detect()
    if ranks.world == 1:
        return LightningEnvironment()  # or Lightning takes a SLURM job's variables for its own
    return _Slurm(auto_requeue=False) if ranks.launcher == "slurm" else TorchElasticEnvironment()


class _Slurm(SLURMEnvironment):
    """Lightning's insists on --ntasks-per-node, and on seeing all of a node's GPUs."""

    @staticmethod
    def _validate_srun_variables() -> None:
        pass

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass

    def world_size(self) -> int:
        return DistInfo.detect().world
