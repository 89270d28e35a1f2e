"""What the weights cost one process: in memory, and in traffic with the others."""

from typing import NamedTuple

from torch import nn

from tdtrain.costs.probe import Probe
from tdtrain.parallel.collectives import ring_sum_bytes
from tdtrain.parallel.sharding import blocks_of

COPIES = 5  # the weights, their gradients, AdamW's two moments, and the best weights so far


class Processes(NamedTuple):
    world_size: int = 1
    are_sharded: bool = False


ALONE = Processes()


class Weights(NamedTuple):
    parameters: int
    memory: float
    sent_each_batch: float
    sent_each_step: float


def weights_of(probe: Probe, processes: Processes, model: nn.Module | None = None) -> Weights:
    """`model` is the probe's skeleton, if that is at hand."""
    model, width = model or probe.skeleton(), 8 if probe.precision == "64-true" else 4
    parameters, count = sum(weight.numel() for weight in model.parameters()), processes.world_size
    size = parameters * width
    if count == 1 or not processes.are_sharded:  # DDP sums the gradients in a copy
        return Weights(parameters, size * (COPIES + (count > 1)), 0, ring_sum_bytes(size, count))
    blocks = [width * sum(weight.numel() for weight in block.parameters()) for block in blocks_of(model)]
    outside = size - sum(blocks)
    # What lies outside the blocks is gathered for the whole step, and a block while the next one arrives.
    gathered = 2 * outside + 3 * max(blocks, default=0)
    best = size if probe.device.type == "cpu" else 0  # on the host, and whole
    sent = (3 * sum(blocks) + 2 * outside) * (count - 1) / count
    return Weights(parameters, size * (COPIES - 1) / count + gathered + best, sent, 0)
