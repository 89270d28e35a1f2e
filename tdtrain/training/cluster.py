"""Who started this process, and how many others there are. Read from the environment, without torch."""

import os
from typing import Literal, NamedTuple


class Cluster(NamedTuple):
    launcher: Literal["torchrun", "slurm"] | None = None
    """tdtrain's own launcher sets what torchrun sets."""
    rank: int = 0
    nodes: int = 1
    per_node: int = 1

    @classmethod
    def detect(cls) -> "Cluster":
        env = os.environ
        if "LOCAL_WORLD_SIZE" in env and "RANK" in env:
            per_node = int(env["LOCAL_WORLD_SIZE"])
            return cls("torchrun", int(env["RANK"]), int(env["WORLD_SIZE"]) // per_node, per_node)
        if "SLURM_STEP_ID" in env and int(env.get("SLURM_NTASKS", 1)) > 1 and "SLURM_PTY_PORT" not in env:
            nodes = int(env.get("SLURM_NNODES", 1))  # under srun, and not in its interactive shell
            return cls("slurm", int(env["SLURM_PROCID"]), nodes, int(env["SLURM_NTASKS"]) // nodes)
        return cls()
