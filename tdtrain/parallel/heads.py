"""Attention over rows that no cut leaves whole: each process takes all the cells, and a share of the heads.

The idea is DeepSpeed-Ulysses's (Jacobs et al., 2023).
"""

import copy

import numpy as np
import torch
from torch import Tensor

from tdtrain.compose.sweep import Sweep
from tdtrain.lattice.packing import Packing
from tdtrain.lattice.slab import even_edges
from tdtrain.mixers.attention import Attention, attend_rows
from tdtrain.mixers.base import Mixer, Rows
from tdtrain.mixers.encodings import RelativeBias
from tdtrain.ops.attention import join_heads, split_heads
from tdtrain.parallel.collectives import exchanged
from tdtrain.parallel.partition import SlabPacking


def splits_by_heads(sweep: Sweep, count: int) -> bool:
    return type(sweep.mixer) is Attention and sweep.mixer.n_heads >= count


def sweep_by_heads(sweep: Sweep, h: Tensor, packing: Packing) -> Tensor:
    """In place of `sweep.forward`, to which it leaves the rows that lie on one process."""
    if not isinstance(packing, SlabPacking) or packing.cut is None:
        return Sweep.forward(sweep, h, packing)
    if packing.partition.suits(packing.cut, sweep.grouping):
        return Sweep.forward(sweep, h, packing)
    mixer, group, whole = sweep.mixer, packing.group, packing.partition.packing(None)
    assert isinstance(mixer, Attention)
    edges, owners = even_edges(mixer.n_heads, group.size()), whole.owners(packing.cut)
    heads = range(*edges[group.rank() : group.rank() + 2])
    cells = owners.bincount(minlength=group.size())
    own = (np.diff(edges) * packing.frames * packing.n).tolist()
    others = (cells * len(heads)).tolist()
    order = _order_of_arrival(owners, cells, len(heads))

    qkv = mixer.qkv(h).flatten(0, 1).unflatten(1, (3, mixer.n_heads, -1)).movedim(2, 0).flatten(0, 1)
    qkv = exchanged(qkv, own, others, group).index_select(0, packing.placed(order))
    q, k, v = (part.flatten(2) for part in qkv.unflatten(0, (whole.frames, whole.n, len(heads))).unbind(3))
    mixed = Sweep.forward(_for_heads(sweep, heads), q, whole, k, v)
    mixed = (
        mixed.unflatten(2, (len(heads), -1)).flatten(0, 2).index_select(0, packing.placed(order.argsort()))
    )
    mixed = exchanged(mixed, others, own, group).unflatten(0, (mixer.n_heads, packing.frames, packing.n))
    return mixer.out(mixed.movedim(0, 2).flatten(2))


def _order_of_arrival(owners: Tensor, cells: Tensor, n_heads: int) -> Tensor:
    """Where each head of each cell is, among rows that came by sender, then by head, then by cell."""
    first, sent = (cells.cumsum(0) - cells)[owners], cells[owners]
    place = owners.argsort(stable=True).argsort() - first
    return ((first * n_heads + place).unsqueeze(1) + sent.unsqueeze(1) * torch.arange(n_heads)).flatten()


def _for_heads(sweep: Sweep, heads: range) -> Sweep:
    encoding = sweep.encoding
    if isinstance(encoding, RelativeBias):
        tables = [table[heads.start : heads.stop] for table in encoding.tables]
        encoding = copy.copy(encoding)
        vars(encoding).update(_modules={}, tables=tables)
    return Sweep(_Heads(len(heads)), sweep.grouping, sweep.facts, encoding, sweep.chunk)


class _Heads(Mixer):
    """Attention between its linear maps."""

    attends = True

    def __init__(self, n_heads: int) -> None:
        super().__init__()
        self.n_heads = n_heads

    def forward(self, x: Tensor, rows: Rows = Rows(), *keys_and_values: Tensor) -> Tensor:
        q, k, v = (split_heads(part, 1, self.n_heads)[0] for part in (x, *keys_and_values))
        return join_heads(attend_rows(q, k, v, rows))
