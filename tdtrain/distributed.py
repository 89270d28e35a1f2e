"""This process's place among those of one run. Read from the environment, without torch."""

import os
from typing import Literal, NamedTuple


class DistInfo(NamedTuple):
    launcher: Literal["torchrun", "slurm"] | None = None
    """tdtrain's own launcher sets what torchrun sets."""
    rank: int = 0
    local_rank: int = 0
    nodes: int = 1
    per_node: int = 1

    @classmethod
    def detect(cls) -> "DistInfo":
        env = os.environ
        if "LOCAL_WORLD_SIZE" in env and "RANK" in env:
            rank, per_node = int(env["RANK"]), int(env["LOCAL_WORLD_SIZE"])
            return cls("torchrun", rank, rank % per_node, int(env["WORLD_SIZE"]) // per_node, per_node)
        tasks = int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS", "1"))
        if "SLURM_STEP_ID" in env and tasks > 1 and "SLURM_PTY_PORT" not in env:  # not srun's own shell
            nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES", "1"))
            return cls("slurm", int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"]), nodes, tasks // nodes)
        return cls()

    @property
    def world(self) -> int:
        return self.nodes * self.per_node
