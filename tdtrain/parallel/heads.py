"""Attention over rows that no cut leaves whole: each process takes all the cells, and a share of the heads.

The idea is DeepSpeed-Ulysses's (Jacobs et al., 2023).
"""

import copy

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tdtrain.compose.sweep import Sweep
from tdtrain.lattice.packing import Packing
from tdtrain.lattice.slab import even_edges
from tdtrain.mixers.attention import Attention, attend_rows
from tdtrain.mixers.base import Mixer, Rows
from tdtrain.mixers.encodings import RelativeBias
from tdtrain.ops import LinearPair
from tdtrain.ops.attention import join_heads, split_heads
from tdtrain.parallel.collectives import Transfer
from tdtrain.parallel.partition import SlabPacking


def splits_by_heads(sweep: Sweep, count: int) -> bool:
    return type(sweep.mixer) is Attention and sweep.mixer.n_heads >= count


class SweepByHeads(Sweep):
    """Rows that lie on one process are swept as usual."""

    def forward(self, h: Tensor, packing: Packing, *more: Tensor) -> Tensor:
        if isinstance(packing, SlabPacking) and not packing.suits(self.grouping):
            return _by_heads(self, h, packing)
        return super().forward(h, packing, *more)

    def without_rows(self, packing: Packing) -> LinearPair | None:
        """The routes take this from a subclass only if it says so itself."""
        return super().without_rows(packing)


def _by_heads(sweep: Sweep, h: Tensor, packing: SlabPacking) -> Tensor:
    mixer, group, whole = sweep.mixer, packing.group, packing.partition.packing(None)
    assert isinstance(mixer, Attention)
    edges = even_edges(mixer.n_heads, group.size())
    heads = range(*edges[group.rank() : group.rank() + 2])
    if (key := ("heads", mixer.n_heads)) not in packing.transfers:
        packing.transfers[key] = _transfer(packing, edges)
    transfer = packing.transfers[key]

    def back(mixed: Tensor) -> Tensor:
        rows = transfer.reversed()(mixed.unflatten(2, (len(heads), -1)).flatten(0, 2), group)
        return mixer.out(
            rows.unflatten(0, (mixer.n_heads, packing.frames, packing.n)).movedim(0, 2).flatten(2)
        )

    qkv = transfer(mixer.qkv(h).unflatten(2, (3, mixer.n_heads, -1)).movedim(3, 0).flatten(0, 2), group)
    q, k, v = qkv.unflatten(0, (whole.frames, whole.n, len(heads))).transpose(2, 3).flatten(3).unbind(2)
    mixed = _for_heads(sweep, heads)(q, whole, k, v)
    # Attention keeps its output for the backward pass. Sending that again is cheaper than keeping it twice.
    return checkpoint(back, mixed, use_reentrant=False, preserve_rng_state=False)


def _transfer(packing: SlabPacking, edges: list[int]) -> Transfer:
    """From all heads of this process's cells, head by head, to its own heads of all cells, cell by cell."""
    assert packing.cut is not None
    n_heads, owners = np.diff(edges), packing.partition.packing(None).owners(packing.cut)
    own, cells = int(n_heads[packing.group.rank()]), owners.bincount(minlength=packing.group.size())
    senders_and_heads = (owners.unsqueeze(1) * own + torch.arange(own)).flatten()
    sent = (n_heads * packing.frames * packing.n).tolist()
    return Transfer(None, sent, (cells * own).tolist(), packing.order_by(senders_and_heads))


def _for_heads(sweep: Sweep, heads: range) -> Sweep:
    encoding = sweep.encoding
    if isinstance(encoding, RelativeBias):
        tables = [table[heads.start : heads.stop] for table in encoding.tables]
        encoding = copy.copy(encoding)
        vars(encoding).update(_modules={}, tables=tables)
    return Sweep(_Heads(len(heads)), sweep.grouping, sweep.facts, encoding, sweep.chunk)


class _Heads(Mixer):
    """Attention between its linear maps."""

    attends = takes_ragged = True

    def __init__(self, n_heads: int) -> None:
        super().__init__()
        self.n_heads = n_heads

    def forward(self, x: Tensor, rows: Rows = Rows(), *keys_and_values: Tensor) -> Tensor:
        q, k, v = (split_heads(part, 1, self.n_heads)[0] for part in (x, *keys_and_values))
        return join_heads(attend_rows(q, k, v, rows))
