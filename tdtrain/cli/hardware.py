"""What `auto` means on this machine. torch is imported only to ask about GPUs."""

from typing import TYPE_CHECKING

from tdtrain.errors import UsageError
from tdtrain.training.cluster import Cluster
from tdtrain.training.settings import TrainerSettings

if TYPE_CHECKING:
    import torch


def process_count(trainer: TrainerSettings) -> int:
    """On each node."""
    if isinstance(trainer.devices, list):
        return len(trainer.devices)
    if trainer.devices in ("auto", -1):
        return max(_gpus(trainer), 1)
    return int(trainer.devices)


def settled(trainer: TrainerSettings, cluster: Cluster) -> TrainerSettings:
    """With no `auto` left. Under a launcher, its counts fill in for the defaults."""
    gpus, count, devices = _gpus(trainer), process_count(trainer), trainer.devices
    if cluster.launcher:
        if (devices not in ("auto", -1, 1) and count != cluster.per_node) or trainer.num_nodes not in (
            1,
            cluster.nodes,
        ):
            raise UsageError(
                f"trainer.devices={devices} and trainer.num_nodes={trainer.num_nodes} do not match "
                f"{cluster.launcher}'s {cluster.per_node} process(es) on each of {cluster.nodes} node(s)."
            )
        count = cluster.per_node
    if trainer.accelerator in ("gpu", "cuda") and not gpus:
        raise UsageError(
            f"trainer.accelerator={trainer.accelerator}, but torch finds no CUDA GPU. Use trainer=cpu."
        )
    if 0 < gpus < count:
        raise UsageError(
            f"trainer.devices asks for {count} GPUs, and there are {gpus}. Lower it, or use trainer=cpu."
        )
    precision = {"32": "32-true", "64": "64-true", "bf16": "bf16-mixed", "16": "16-mixed"}.get(
        trainer.precision
    )
    if trainer.precision == "auto":
        import torch

        precision = (
            "bf16-mixed" if gpus and torch.cuda.is_bf16_supported(including_emulation=False) else "32-true"
        )
    return trainer.model_copy(
        update={
            "accelerator": "cuda" if gpus else "cpu",
            "devices": devices if gpus and isinstance(devices, list) and len(devices) == count else count,
            "num_nodes": cluster.nodes,
            "precision": precision or trainer.precision,
        }
    )


def own_device(trainer: TrainerSettings) -> "torch.device":
    """This process's device, under settled settings."""
    import torch

    if trainer.accelerator == "cpu":
        return torch.device("cpu")
    local = Cluster.detect().rank % process_count(trainer)
    return torch.device("cuda", trainer.devices[local] if isinstance(trainer.devices, list) else local)


def _gpus(trainer: TrainerSettings) -> int:
    if trainer.accelerator == "cpu":
        return 0
    import torch

    return torch.cuda.device_count()
