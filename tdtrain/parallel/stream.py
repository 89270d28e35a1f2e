"""The residual stream of one slab, through a composition's own blocks.

It stays under one cut while that leaves the rows of its sweeps whole, and one all-to-all then moves it to the
next, as in DSP (Zhao et al., 2024). It moves between blocks, so that a recomputed block repeats no traffic.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tdtrain.compose import Composition
from tdtrain.compose.blocks import MLPS, ResidualBlock
from tdtrain.compose.kernel import PooledKernels
from tdtrain.compose.stages import Merge, Spread
from tdtrain.compose.sweep import Sweep
from tdtrain.lattice.layout import Grouping
from tdtrain.lattice.rules import Windows
from tdtrain.lattice.scans import Scan
from tdtrain.parallel.cuts import NEARLY_AS_GOOD, Cut
from tdtrain.parallel.heads import SweepByHeads
from tdtrain.parallel.partition import Partition, SlabPacking

DEEP = 16  # from so many blocks on, keeping half as many inputs saves more than recomputing two at once takes
POOR_BALANCE = 1.5  # beyond this, attention is split by heads, though that is eight times the traffic


def first_packing(stack: Composition, partition: Partition) -> SlabPacking:
    """Its cut is in space, since positions in time are looked up for whole sequences."""
    cut = partition.best_cut(_groupings([*stack.branches]), across_time=False)
    is_fair = partition.imbalance(cut) <= POOR_BALANCE
    return partition.packing(cut if is_fair else partition.best_cut([], across_time=False))


def run_stack(
    stack: Composition, h: Tensor, packing: SlabPacking, further: Sequence[tuple[Any, ...]]
) -> tuple[Tensor, SlabPacking]:
    """`further` are the stack's `block_inputs`."""
    # From the whole batch, so that all the processes agree.
    values = packing.partition.n_present * stack.d_model // packing.group.size()
    recompute, branches, skips = stack.recomputes(values, h.device), [*stack.branches], []
    for index, *following in _segments(branches, joins=recompute and len(branches) >= DEEP):
        if isinstance(branch := branches[index], Merge):
            fine, coarse = _for_merging(packing, branch.factors)
            skips.append((h := packing.moved(h, fine), fine, coarse))
            h, packing = branch(h, fine, coarse), coarse
        elif isinstance(branch, Spread):
            skip, fine, coarse = skips.pop()
            h, packing = branch(packing.moved(h, coarse), fine, skip), fine
        else:
            ready = _for_block(branches[index:], packing)
            h, packing = packing.moved(h, ready), ready
            blocks = [(branches[place], further[place]) for place in (index, *following)]
            h = (
                checkpoint(_run, blocks, h, packing, use_reentrant=False)
                if recompute
                else _run(blocks, h, packing)
            )
    return h, packing


def _segments(branches: Sequence[nn.Module], joins: bool) -> list[list[int]]:
    """The places of the branches that are recomputed together. If it `joins`, an MLP goes with its mixer."""
    segments: list[list[int]] = []
    for index, branch in enumerate(branches):
        if joins and type(getattr(branch, "op", None)) in MLPS.values():
            segments[-1].append(index)
        else:
            segments.append([index])
    return segments


def _run(blocks: Sequence[tuple[nn.Module, tuple[Any, ...]]], h: Tensor, packing: SlabPacking) -> Tensor:
    for block, inputs in blocks:
        h = block(h, packing, *inputs)
    return h


def _groupings(branches: Sequence[nn.Module]) -> list[Grouping]:
    """Up to the next change of scale."""
    blocks = takewhile(lambda branch: isinstance(branch, ResidualBlock), branches)
    return [module.grouping for block in blocks for module in block.modules() if isinstance(module, Sweep)]


def _for_block(branches: Sequence[nn.Module], packing: SlabPacking) -> SlabPacking:
    """The packing for the first of `branches`, which is the present one if that will do."""
    op, partition = branches[0].op, packing.partition
    if isinstance(op, PooledKernels) or not _groupings(branches[:1]):
        return packing
    assert packing.cut is not None
    cut = partition.best_cut(ahead := _groupings(branches))
    if isinstance(op, SweepByHeads) and partition.imbalance(cut) > POOR_BALANCE:
        return packing
    is_better = partition.imbalance(cut) * NEARLY_AS_GOOD < partition.imbalance(packing.cut)
    return partition.packing(cut) if is_better or not packing.suits(ahead[0]) else packing


def _for_merging(packing: SlabPacking, factors: Sequence[int]) -> tuple[SlabPacking, SlabPacking]:
    """The packings of this scale and the next, under which a coarse cell lies with its own cells."""
    lattice, coarser = packing.lattice, packing.partition.coarser
    spatial = tuple(range(lattice.time, len(lattice.axis_names)))
    boxes = Grouping(spatial, rule=Windows(lattice, factors, False, Scan()))
    fine = packing if packing.suits(boxes) else packing.best_for([boxes])
    assert fine.cut is not None and coarser is not None
    dim, owners = fine.cut
    return fine, coarser.packing(Cut(dim, owners[:: [*[1] * len(packing.lead), *factors][dim]]))
