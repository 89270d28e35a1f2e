"""What `compile=true` does to a model."""

from typing import Any

import torch
from lightning import Trainer
from torch import Tensor, nn

from tdtrain.compose.blocks import MLPS
from tdtrain.data.scaled_model import ScaledModel
from tdtrain.mixers.base import Mixer
from tdtrain.models.lattice_model import LatticeModel
from tdtrain.ops.routes import is_off

CUDA_GRAPHS = "cuda graphs"
"""Their name among the routes that can be turned off."""


def whole_network(model: nn.Module) -> LatticeModel | None:
    """The `LatticeModel` of `model`, unless it is split into slabs."""
    network = model.model if isinstance(model, ScaledModel) else model
    return network if isinstance(network, LatticeModel) and "forward" not in vars(network) else None


def serves_all_masks(model: nn.Module) -> bool:
    """Whether one graph does, given each as a bucketed `MaskIndex`."""
    network = whole_network(model)
    return network is not None and all(
        grouping.ragged for scale in network.stack.scales for grouping in scale.groupings
    )


def compile_in_place(model: nn.Module, varying_mask: bool, cuda_graphs: bool = False) -> None:
    """One graph for the whole model. If its rows follow the mask, only the mixers and MLPs, for any shape."""
    if varying_mask and not serves_all_masks(model):
        parts = [part for part in model.modules() if isinstance(part, Mixer) or type(part) in MLPS.values()]
        for part in parts or [model]:
            part.compile(dynamic=bool(parts))
        return
    if (network := whole_network(model)) is not None and not varying_mask:
        _ = network.stack.layouts  # a large lattice's are built on first use, which a graph cannot do
    model.compile(mode="reduce-overhead" if cuda_graphs else None)


def graph_input(model: nn.Module, present: Any, x: Tensor) -> Any:
    """`present` as its tables, on the device of `x`, since building them would break the graph."""
    network = whole_network(model)
    if present is None or network is None or not serves_all_masks(model):
        return present
    return (network.mask_indexer(bucketed=True)(present) if torch.is_tensor(present) else present).to(
        x.device
    )


def suits_cuda_graphs(model: nn.Module, trainer: Trainer | None) -> bool:
    """A replay overwrites the last one's outputs and gradients, so none may be kept from batch to batch."""
    if trainer is None or whole_network(model) is None or is_off(CUDA_GRAPHS):
        return False
    is_alone = trainer.world_size == 1 and trainer.accumulate_grad_batches == 1
    return is_alone and trainer.strategy.root_device.type == "cuda"
