"""What `auto` means on this machine. torch is imported only to ask about GPUs."""

from typing import TYPE_CHECKING

from tdtrain.config.keys import TARGET
from tdtrain.config.schema import TrainerConfig
from tdtrain.distributed import DistInfo
from tdtrain.errors import UsageError, require_count

if TYPE_CHECKING:
    import torch

PLACEMENT_KEYS = ("name", "accelerator", "devices", "num_nodes", "lattice_parallel")
"""Those of `trainer` that `evaluate` and `predict` take too."""


def process_count(trainer: TrainerConfig) -> int:
    """On each node."""
    if isinstance(trainer.devices, list):
        return len(trainer.devices)
    if trainer.devices == "auto":
        return _gpus(trainer) or -(-trainer.lattice_parallel // trainer.num_nodes)
    return int(trainer.devices)


def world_size(trainer: TrainerConfig) -> int:
    return process_count(trainer) * trainer.num_nodes


def resolve_devices(trainer: TrainerConfig, ranks: DistInfo) -> TrainerConfig:
    """With no `auto` left. Under a launcher, its counts fill in for the defaults."""
    trainer = trainer.model_copy(update={"lattice_parallel": _lattice_parallel(trainer)})
    gpus, count, devices = _gpus(trainer), process_count(trainer), trainer.devices
    if ranks.launcher:
        other_count = devices not in ("auto", 1) and count != ranks.per_node
        if other_count or trainer.num_nodes not in (1, ranks.nodes):
            raise UsageError(
                f"trainer.devices={devices} and trainer.num_nodes={trainer.num_nodes} do not match "
                f"{ranks.launcher}'s {ranks.per_node} process(es) on each of {ranks.nodes} node(s)."
            )
        count = ranks.per_node
    if trainer.accelerator == "cuda" and not gpus:
        raise UsageError("trainer.accelerator asks for a GPU, but torch finds no CUDA GPU. Use trainer=cpu.")
    if 0 < gpus < count and not (ranks.launcher == "slurm" and gpus == 1):  # --gpus-per-task=1 shows one
        raise UsageError(
            f"trainer.devices asks for {count} GPUs, and there are {gpus}. Lower it, or use trainer=cpu."
        )
    require_whole_groups(
        trainer.lattice_parallel, ranks.world if ranks.launcher else count * trainer.num_nodes
    )
    precision = trainer.precision
    if precision == "auto":
        precision = "bf16-mixed" if gpus and _has_bf16() else "32-true"
    return trainer.model_copy(
        update={
            "accelerator": "cuda" if gpus else "cpu",
            "devices": devices if gpus and isinstance(devices, list) and len(devices) == count else count,
            "num_nodes": ranks.nodes if ranks.launcher else trainer.num_nodes,
            "precision": precision,
        }
    )


def planned_devices(trainer: TrainerConfig) -> TrainerConfig:
    """As `resolve_devices`, for a plan: the GPUs need not exist. Absent ones are taken to have bf16."""
    gpus, on_cpu = _gpus(trainer), trainer.model_copy(update={"accelerator": "cpu"})
    on_cpu = on_cpu.model_copy(update={"lattice_parallel": (parts := _lattice_parallel(trainer))})
    if trainer.devices == "auto" and gpus and gpus * trainer.num_nodes % parts == 0:
        on_cpu.devices = gpus
    elif trainer.devices == 1 and trainer.num_nodes % parts:
        on_cpu.devices = "auto"
    planned = resolve_devices(on_cpu, DistInfo())
    if not gpus and trainer.accelerator != "cuda":
        return planned
    is_half = trainer.precision == "auto" and (not gpus or _has_bf16())
    return planned.model_copy(
        update={"accelerator": "cuda"} | ({"precision": "bf16-mixed"} if is_half else {})
    )


def shards_weights(trainer: TrainerConfig) -> bool:
    strategy = trainer.strategy
    name = strategy.get(TARGET) if isinstance(strategy, dict) else strategy
    return name == "fsdp" or "ShardedStrategy" in str(name)


def require_whole_groups(size: int, processes: int) -> None:
    if processes % size:
        raise UsageError(
            f"trainer.lattice_parallel={size} needs a multiple of {size} processes, and the run has "
            f"{processes}. Set trainer.devices, which counts all processes on a node."
        )


def device_names(trainer: TrainerConfig) -> list[str]:
    """The device of each process on this node, under a resolved config."""
    count, gpus = process_count(trainer), _gpus(trainer)
    if not gpus:
        return ["cpu"] * count
    return [
        f"cuda:{i % gpus}" for i in (trainer.devices if isinstance(trainer.devices, list) else range(count))
    ]


def own_device(trainer: TrainerConfig) -> "torch.device":
    import torch

    return torch.device(device_names(trainer)[DistInfo.detect().local_rank])


def _lattice_parallel(trainer: TrainerConfig) -> int:
    """A strategy that is given with its arguments may have the number too."""
    strategy, key = trainer.strategy, trainer.lattice_parallel
    arguments = strategy if isinstance(strategy, dict) else getattr(strategy, "__dict__", {})
    require_count("trainer.strategy.lattice_parallel", own := arguments.get("lattice_parallel", 1))
    if key != own and min(key, own) > 1:
        raise UsageError(f"trainer.lattice_parallel is {key}, and the strategy's is {own}. Leave one out.")
    return max(key, own)


def _gpus(trainer: TrainerConfig) -> int:
    if trainer.accelerator == "cpu":
        return 0
    import torch

    return torch.cuda.device_count()  # asks the driver's management library, and so makes no context


def _has_bf16() -> bool:
    import torch

    return bool(torch.version.hip) or torch.cuda.get_device_capability(0) >= (8, 0)
