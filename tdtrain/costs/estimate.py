"""What training a model will cost: measured where that is affordable, and extrapolated beyond."""

import math
from collections.abc import Iterator
from importlib import import_module
from typing import NamedTuple

import torch

from tdtrain.config.architecture import Architecture
from tdtrain.costs.memory import free_memory, in_bytes, resident_memory
from tdtrain.costs.probe import Measurement, Probe
from tdtrain.data.description import Description
from tdtrain.errors import UsageError

PROBE_SECONDS = 1.5  # the longest that one probing step is expected to take
PROBE_SHARE = 0.25  # of the free memory
PROBE_BYTES = 2**30
WEIGHT_COPIES = 5  # the weights, their gradients, AdamW's two moments, and the best weights so far
PASSES = 3  # the backward pass takes twice the forward pass's arithmetic
RUN_BYTES = 70e6  # the kernels' code, the trainer and the figures
HEAP_MARGIN = 1.3  # for the gaps that the CPU's allocator leaves, as scripts/check_cost.py measures
FEW_SAMPLES = 4  # enough to see what a further sample adds


class Cost(NamedTuple):
    """Of one training step. What could not be measured, because the weights alone do not fit, is NaN."""

    tokens: int
    """In one sample."""
    parameters: int
    flops: float
    memory: float
    """The peak of all tensors, in bytes."""
    footprint: float
    """What those take from the device, with the gaps that the allocator leaves."""
    seconds: float
    extrapolated: bool


def estimate(probe: Probe, batch_size: int) -> Cost:
    parameters = probe.parameters()
    weights, free = _weight_bytes(probe, parameters), free_memory(probe.device)
    if weights > free / 2:
        return Cost(probe.tokens, parameters, math.nan, weights, weights, math.nan, extrapolated=True)
    room = _room(free)
    readings = list(_climb(probe, room, timed=True))
    one = _extrapolate(readings, probe.cells)

    # What further samples add is read on the largest lattice that has room for a few of them.
    affordable = [min(int(min(room / r.memory, PROBE_SECONDS / r.seconds)), batch_size) for r in readings]
    at = max((i for i, n in enumerate(affordable) if n >= min(FEW_SAMPLES, batch_size)), default=0)
    alone, samples = readings[at], max(affordable[at], 1)
    together = probe.ladder()[at].read(samples, timed=True) if samples > 1 else alone

    def for_batch(single: float, several: float) -> float:
        added = (several / single - 1) / (samples - 1) if samples > 1 and single else 1
        return 1 + max(added, 0) * (batch_size - 1)

    flops, *probed = (sum(reading.flops.values()) for reading in (one, alone, together))
    memory = one.memory * for_batch(alone.memory, together.memory)
    return Cost(
        probe.tokens,
        parameters,
        PASSES * flops * for_batch(*probed),
        weights + memory,
        weights + memory * (HEAP_MARGIN if probe.device.type == "cpu" else 1),
        one.seconds * for_batch(alone.seconds, together.seconds),
        extrapolated=(together.cells, samples) != (probe.cells, batch_size),
    )


def count_flops(probe: Probe) -> float:
    """Of a step on one sample. Quicker than `estimate`, because nothing is timed."""
    readings = list(_climb(probe, _room(free_memory(probe.device)), timed=False))
    return PASSES * sum(_extrapolate(readings, probe.cells).flops.values())


def check_memory(
    description: Description,
    architecture: Architecture,
    batch_size: int,
    device: torch.device,
    precision: str = "32-true",
) -> None:
    """Raise `UsageError` if the tensors of a step on `batch_size` samples exceed the device's free memory."""
    probe, free = Probe(description, architecture, device, precision), free_memory(device)
    try:
        needed = _memory_if_over(probe, batch_size, free)
    except Exception:  # a faulty part is reported by the run itself, and a sound one may need the true shape
        return
    if needed:
        raise UsageError(
            f"One step on {batch_size} sample(s) of {probe.tokens:,} tokens "
            f"needs about {in_bytes(needed)}, and {in_bytes(free)} is free on {device}. Try one of:\n"
            "  fewer tokens, with patches: model.patch=4\n"
            "  a smaller batch_size, with trainer.accumulate_grad_batches to make up for it\n"
            "  model.checkpoint=true, which recomputes activations, or a smaller model.d_model\n"
            "  another composition or mixer: `tdtrain cost` with the same keys shows what each needs\n"
            "To try it as it is, add check_memory=false."
        )


def _memory_if_over(probe: Probe, batch_size: int, free: int) -> float | None:
    weights, readings = _weight_bytes(probe, probe.parameters()), []
    if weights > free:
        return weights
    for reading in _climb(probe, _room(free), timed=False):
        readings.append(reading)
        if weights + batch_size * reading.memory * (probe.cells / reading.cells) ** 2 <= free:
            return None  # it fits even if memory is quadratic from here on
    needed = weights + batch_size * _extrapolate(readings, probe.cells).memory
    return needed if needed > free else None


def process_memory() -> float:
    """What a run on the CPU holds besides its model's tensors. Call it once the task has been built."""
    import_module("lightning")
    return resident_memory() + RUN_BYTES


def _room(free: int) -> float:
    return min(PROBE_SHARE * free, PROBE_BYTES)


def _weight_bytes(probe: Probe, parameters: int) -> int:
    return WEIGHT_COPIES * parameters * (8 if probe.precision == "64-true" else 4)


def _climb(probe: Probe, room: float, timed: bool) -> Iterator[Measurement]:
    """Single samples on ever larger lattices, while the next is sure to fit and likely to be quick."""
    readings: list[Measurement] = []
    for rung in probe.ladder():
        if readings:
            worst = readings[-1].memory * (rung.cells / readings[-1].cells) ** 2
            slow = len(readings) > 1 and _extrapolate(readings, rung.cells).seconds > PROBE_SECONDS
            if worst > 3 * room or slow:
                return
        readings.append(rung.read(1, timed))
        yield readings[-1]


def _extrapolate(readings: list[Measurement], cells: int) -> Measurement:
    """Each quantity keeps the power of the cell count that it had between the last two readings."""
    before, last = readings[-2:] if len(readings) > 1 else readings * 2

    def power(earlier: float, later: float) -> float:
        if before is last or not earlier or not later:
            return 1
        return min(max(math.log(later / earlier) / math.log(last.cells / before.cells), 1), 2)

    growth = cells / last.cells
    flops = {kind: round(n * growth ** power(before.flops.get(kind, 0), n)) for kind, n in last.flops.items()}
    # Timings are noisy, and cannot keep growing faster than the arithmetic does.
    slowing = min(
        power(before.seconds, last.seconds), power(*(sum(r.flops.values()) for r in (before, last)))
    )
    memory = last.memory * growth ** power(before.memory, last.memory)
    return last._replace(cells=cells, memory=memory, flops=flops, seconds=last.seconds * growth**slowing)
