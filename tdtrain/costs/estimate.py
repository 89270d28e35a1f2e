"""What training a model will cost: measured where that is affordable, and extrapolated beyond."""

import math
from collections.abc import Iterator
from importlib import import_module
from typing import NamedTuple

from tdtrain.costs.memory import free_memory, in_bytes, resident_memory
from tdtrain.costs.probe import Measurement, Probe
from tdtrain.costs.slab_probe import SlabProbe, with_parts
from tdtrain.costs.weights import ALONE, Processes, weights_of
from tdtrain.errors import UsageError
from tdtrain.parallel import check_splittable

PROBE_SECONDS = 1.5  # the longest that one probing step is expected to take
PROBE_SHARE = 0.25  # of the free memory
PROBE_BYTES = 2**30
PASSES = 3  # the backward pass takes twice the forward pass's arithmetic
RUN_BYTES = 70e6  # the kernels' code, the trainer and the figures
HEAP_MARGIN = 1.3  # for the gaps that the CPU's allocator leaves, as scripts/check_cost.py measures
MAPPED_BYTES = 2**25  # a tensor of this size is mapped by itself, and leaves no gap
LEAST_SLOPE = 0.8  # of the mean; a steeper fall comes from a change of route, and does not go on
MOST_DEVICES = 1024
SPLIT_MARGIN = 1.1  # for what a split adds to each process's share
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
    sent_each_batch: float = 0
    sent_each_step: float = 0
    """The bytes that go to other processes: in each pass over a batch, and once for the optimiser's step."""


def estimate(probe: Probe, batch_size: int, processes: Processes = ALONE) -> Cost:
    """For the fullest process, whose batch has `batch_size` samples."""
    skeleton = (whole := with_parts(probe, 1)).skeleton()
    parameters, weights, *sent = weights_of(whole, processes, skeleton)
    if weights_of(whole, ALONE, skeleton).memory > (free := free_memory(probe.device)) / 2:
        return Cost(probe.tokens, parameters, math.nan, weights, weights, math.nan, True, *sent)
    room, ladder = _room(free), probe.ladder()
    timed = not (probe.stands_in or isinstance(probe, SlabProbe))
    readings = list(_climb(probe, room, timed))
    one = _extrapolate(readings, probe.cells)

    # What further samples add is read on the largest lattice that has room for a few of them.
    affordable = [min(int(min(room / r.memory, PROBE_SECONDS / r.seconds)), batch_size) for r in readings]
    at = max((i for i, n in enumerate(affordable) if n >= min(FEW_SAMPLES, batch_size)), default=0)
    alone, samples = readings[at], max(affordable[at], 1)
    together = ladder[at].read(samples, timed) if samples > 1 else alone

    def for_batch(single: float, several: float) -> float:
        added = (several / single - 1) / (samples - 1) if samples > 1 and single else 1
        return 1 + max(added, 0) * (batch_size - 1)

    flops, *probed = (float(sum(reading.flops.values())) for reading in (one, alone, together))
    memory = one.memory * for_batch(alone.memory, together.memory)
    if isinstance(probe, SlabProbe):  # a smaller lattice had fewer processes, so its trend is another
        wholes = [_of_all(reading, rung) for reading, rung in zip(readings, ladder, strict=False)]
        flops = sum(_extrapolate(wholes, whole.cells).flops.values()) * probe.cells / whole.cells
        sent[0] += one.sent * batch_size * (1 - 1 / probe.parts)
    stream = (
        4
        * batch_size
        * probe.architecture.options.get("d_model", 0)
        * probe.tokens
        * probe.cells
        / whole.cells
    )
    has_gaps = probe.device.type == "cpu" and stream < MAPPED_BYTES
    return Cost(
        probe.tokens,
        parameters,
        PASSES * flops * for_batch(*probed),
        weights + memory,
        weights + memory * (HEAP_MARGIN if has_gaps else 1),
        one.seconds * for_batch(alone.seconds, together.seconds) if not probe.stands_in else math.nan,
        (together.cells, samples) != (probe.cells, batch_size),
        *sent,
    )


def count_flops(probe: Probe) -> float:
    """Of a step on one sample. Quicker than `estimate`, because nothing is timed."""
    readings = list(_climb(probe, _room(free_memory(probe.device)), timed=False))
    return PASSES * sum(_extrapolate(readings, probe.cells).flops.values())


def check_memory(probe: Probe, batch_size: int, processes: Processes = ALONE, sharing: int = 1) -> None:
    """Raise `UsageError` if a step's tensors do not fit on a device that `sharing` processes use."""
    free = free_memory(probe.device) // sharing
    try:
        weights = weights_of(with_parts(probe, 1), processes).memory
        activations = _activations_if_over(probe, batch_size, free - weights) if weights <= free else 0
    except Exception:  # a faulty part is reported by the run itself, and a sound one may need the true shape
        return
    if activations is not None:
        mends = [
            *filter(None, [least_split(probe, weights, activations, free)]),
            "fewer tokens, with patches: model.patch=4",
            "a smaller batch_size, with trainer.accumulate_grad_batches to make up for it",
            "model.checkpoint=true, which recomputes activations, or a smaller model.d_model",
            "another composition or mixer: `tdtrain cost` with the same keys shows what each needs",
        ]
        raise UsageError(
            f"One step on {batch_size} sample(s) of {probe.tokens:,} tokens needs about "
            f"{in_bytes(weights + activations)}, and {in_bytes(free)} is free on {probe.device}. "
            "Try one of:\n"
            + "".join(f"  {mend}\n" for mend in mends)
            + "To try it as it is, add check_memory=false."
        )


def least_split(probe: Probe, weights: float, activations: float, free: float) -> str | None:
    """The keys for the fewest devices with `free` bytes each, on which what `probe` needs would fit."""
    whole = with_parts(probe, 1)
    model, per_cell = whole.skeleton().model, activations / probe.cells
    are_sharded = weights > free / 2
    for count in range(2, MOST_DEVICES + 1):
        held = weights_of(whole, Processes(count, True), model).memory if are_sharded else weights
        keys = ["trainer.strategy=fsdp"] if are_sharded else []
        if held + per_cell * whole.cells > free:
            if held + per_cell * whole.cells / count * SPLIT_MARGIN > free:
                continue
            try:
                check_splittable(model, count)
            except UsageError:
                return None
            if held + per_cell * with_parts(probe, count).cells * SPLIT_MARGIN > free:
                continue
            keys.append(f"trainer.lattice_parallel={count}")
        return f"{count} devices with that much each: trainer=ddp {' '.join(keys)}" if keys else None
    return None


def _activations_if_over(probe: Probe, batch_size: int, free: float) -> float | None:
    readings = []
    for reading in _climb(probe, _room(free), timed=False):
        readings.append(reading)
        if batch_size * reading.memory * (probe.cells / reading.cells) ** 2 <= free:
            return None  # it fits even if memory is quadratic from here on
    needed = batch_size * _extrapolate(readings, probe.cells).memory
    return needed if needed > free else None


def process_memory() -> float:
    """What a run on the CPU holds besides its model's tensors. Call it once the task has been built."""
    import_module("lightning")
    return resident_memory() + RUN_BYTES


def _room(free: float) -> float:
    return min(PROBE_SHARE * free, PROBE_BYTES)


def _of_all(reading: Measurement, rung: Probe) -> Measurement:
    """The arithmetic of all the processes, from the fullest one's."""
    cells = with_parts(rung, 1).cells
    flops = {kind: round(count * cells / reading.cells) for kind, count in reading.flops.items()}
    return reading._replace(cells=cells, flops=flops)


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
    if before.flops.keys() != last.flops.keys():  # another route moved work between kinds, which is no trend
        then, now = (sum(_extrapolate(readings[:-1], n).flops.values()) or n for n in (last.cells, cells))
        flops = {kind: round(n * now / then) for kind, n in last.flops.items()}
    # Timings are noisy, and cannot keep growing faster than the arithmetic does.
    slowing = min(
        power(before.seconds, last.seconds), power(*(sum(r.flops.values()) for r in (before, last)))
    )
    memory = last.memory * growth ** power(before.memory, last.memory)
    if before is not last and last.memory / last.cells < before.memory / before.cells:  # a part is constant
        slope = (last.memory - before.memory) / (last.cells - before.cells)
        memory = last.memory + max(slope, LEAST_SLOPE * last.memory / last.cells) * (cells - last.cells)
    return Measurement(cells, memory, flops, last.seconds * growth**slowing, last.sent * growth)
