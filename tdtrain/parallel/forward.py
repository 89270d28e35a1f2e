"""A model's forward pass over one slab. It calls the model's own layers, in the model's own order.

The residual stream stays under one cut for as long as that leaves the rows of its sweeps whole, and one
all-to-all then moves it to the next, as in DSP (Zhao et al., 2024).
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tdtrain.compose import Composition
from tdtrain.compose.kernel import PooledKernels
from tdtrain.compose.sweep import Sweep
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.layout import Grouping
from tdtrain.lattice.mask_index import MaskIndex
from tdtrain.lattice.packing import check_input, check_present
from tdtrain.lattice.slab import Slab
from tdtrain.models.lattice_model import LatticeModel
from tdtrain.models.patches import cut_patches
from tdtrain.models.pooling import ClassToken, with_class_slice
from tdtrain.ops.padding import zero_padded
from tdtrain.parallel.cells import SlabCells, SlabPatches
from tdtrain.parallel.collectives import summed
from tdtrain.parallel.cuts import NEARLY_AS_GOOD, Cut
from tdtrain.parallel.heads import SweepByHeads
from tdtrain.parallel.partition import Partition, SlabPacking

POOR_BALANCE = 1.5  # beyond this, attention is split by heads, though that is eight times the traffic
KEPT_PARTITIONS = 4  # for a fixed mask: training, validation, and their last batches


class SlabForward:
    """Stands in for `model.forward`."""

    def __init__(self, model: LatticeModel, group: ProcessGroup) -> None:
        self.model, self.group = model, group
        self._partitions: dict[tuple[Any, ...], Partition] = {}
        self._of_this_batch: list[Partition] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "SlabForward":
        return SlabForward(memo[id(self.model)], self.group)

    def __call__(self, x: Tensor, present: Tensor | MaskIndex | None = None) -> Tensor:
        lattice = self.model.lattice
        slab = Slab(lattice.shape, self.group.rank(), self.group.size())
        lead = 1 + lattice.time
        if is_whole := x.shape[lead:-1] == lattice.shape:
            x = slab.cut(x, lead)
        check_input(lattice.resized(slab.own_shape), x, None, self.model.d_input)
        if present is not None:
            present = (present.mask if isinstance(present, MaskIndex) else present).cpu()
            check_present(present, (*x.shape[:lead], *lattice.shape))
        with self._noise_of_its_own(x.device):
            y = self._predict(x, present)
        while self._of_this_batch:
            self._of_this_batch.pop().release()
        if self.model.pool or not is_whole:
            return y
        return summed(zero_padded(y, lead + slab.axis, slab.start, slab.edges[-1] - slab.stop), self.group)

    def _predict(self, x: Tensor, present: Tensor | None) -> Tensor:
        model, lead, exists = self.model, x.shape[: 1 + self.model.lattice.time], None
        mask = _mask(model.lattice, present)
        whole = None if mask is None else mask.expand(*lead, *model.lattice.shape)
        cells = SlabCells(model.lattice, whole, self.group, x.device)
        if model.stem is not None:
            x = F.gelu(own := cells.convolved(model.stem, x))
        if model.patches is not None:
            x, exists = (patches := SlabPatches(model.patches, cells, lead)).split(x)
            if present is not None and mask is not None:
                present = cut_patches(mask.unsqueeze(-1), model.patches.sizes).any(-1)
        partition = self._partition(model.tokens, present, lead, x.device)
        home = partition.even(cells.dim)
        packing = partition.packing(_first_cut(model.stack, partition))
        x, exists = (None if part is None else home.moved(home.pack(part), packing) for part in (x, exists))
        h = model.embed(x, exists)
        if model.positions is not None:
            h = model.positions(h, packing)
        if model.class_token is not None:
            longer = None if present is None else with_class_slice(present, model.tokens)
            inner = self._partition(model.stack.lattice, longer, lead, h.device)
            h, packing = _run(model.stack, *_with_class_token(model.class_token, h, packing, inner))
            return model.head(model.norm(_class_token_of(h, packing)))
        h, packing = _run(model.stack, h, packing)
        h = model.norm(h)
        if model.pool:
            return model.head(_mean(h, packing))
        y = home.unpack(packing.moved((model.refinement or model).head(h), home))
        y = y if model.patches is None else patches.merge(y)
        if model.refinement is None:
            return y
        return cells.zeroed(model.head(F.gelu(cells.convolved(model.refinement.join, F.gelu(y + own)))))

    def _partition(
        self, lattice: Lattice, present: Tensor | None, lead: Sequence[int], device: torch.device
    ) -> Partition:
        if present is not None:
            self._of_this_batch.append(Partition(lattice, _mask(lattice, present), lead, self.group, device))
            return self._of_this_batch[-1]
        key = id(lattice), *lead, device, torch.is_inference_mode_enabled()
        kept = self._partitions.pop(key, None)
        self._partitions[key] = kept or Partition(lattice, _mask(lattice, None), lead, self.group, device)
        if len(self._partitions) > KEPT_PARTITIONS:
            del self._partitions[next(iter(self._partitions))]
        return self._partitions[key]

    @contextmanager
    def _noise_of_its_own(self, device: torch.device) -> Iterator[None]:
        """The group's processes share a seed, and would all drop the same places of their slabs."""
        if not self.model.training:
            yield
            return
        seed = int(torch.randint(2**62, (), device="cpu")) + self.group.rank()
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(seed)
            yield


def _mask(lattice: Lattice, present: Tensor | None) -> Tensor | None:
    if lattice.is_dense:
        return present
    return lattice.mask if present is None else present & lattice.mask


def _groupings(blocks: Sequence[nn.Module] | nn.ModuleList) -> list[Grouping]:
    return [module.grouping for block in blocks for module in block.modules() if isinstance(module, Sweep)]


def _run(stack: Composition, h: Tensor, packing: SlabPacking) -> tuple[Tensor, SlabPacking]:
    """The stream moves between blocks, so that a recomputed block repeats no traffic."""
    partition = packing.partition
    # From the whole batch, so that all the processes agree.
    recompute = stack.recomputes(partition.n_present * stack.d_model // packing.group.size(), h.device)
    for index, block in enumerate(stack.branches):
        if (cut := _next_cut(stack.branches[index:], packing)) is not None:
            h, packing = packing.moved(h, partition.packing(cut)), partition.packing(cut)
        h = checkpoint(block, h, packing, use_reentrant=False) if recompute else block(h, packing)
    return h, packing


def _first_cut(stack: Composition, partition: Partition) -> Cut:
    cut = partition.best_cut(_groupings(stack.branches), across_time=False)
    return cut if partition.imbalance(cut) <= POOR_BALANCE else partition.best_cut([], across_time=False)


def _next_cut(blocks: nn.ModuleList, packing: SlabPacking) -> Cut | None:
    """The cut for the first of `blocks`, or None if the present one will do."""
    op, partition = blocks[0].op, packing.partition
    if isinstance(op, PooledKernels) or not _groupings(blocks[:1]):
        return None
    assert packing.cut is not None
    cut = partition.best_cut(ahead := _groupings(blocks))
    if partition.suits(packing.cut, ahead[0]):
        is_better = partition.imbalance(cut) * NEARLY_AS_GOOD < partition.imbalance(packing.cut)
        return cut if is_better else None
    return None if isinstance(op, SweepByHeads) and partition.imbalance(cut) > POOR_BALANCE else cut


def _mean(h: Tensor, packing: SlabPacking) -> Tensor:
    """Over each sample's present cells; 0 for a sample with none."""
    samples, h = packing.placed(packing.coordinates(0)), h.flatten(0, 1)
    with_counts = F.pad(h, (0, 1), value=1)
    totals = summed(
        h.new_zeros(packing.dims[0], h.shape[1] + 1).index_add(0, samples, with_counts), packing.group
    )
    return totals[:, :-1] / totals[:, -1:].clamp(min=1)


def _with_class_token(
    token: ClassToken, h: Tensor, packing: SlabPacking, inner: Partition
) -> tuple[Tensor, SlabPacking]:
    assert packing.cut is not None
    dim, owners = packing.cut
    longer = inner.packing(Cut(dim, (owners[0], *owners) if dim == token.axis else owners))
    places = longer.placed(longer.coordinates(token.axis).nonzero().flatten())
    tokens = token.token.to(h.dtype).expand(longer.frames * longer.n, -1)
    return tokens.index_copy(0, places, h.flatten(0, 1)).unflatten(0, (longer.frames, longer.n)), longer


def _class_token_of(h: Tensor, packing: SlabPacking) -> Tensor:
    """`(B, D)`: the first cell of the last step."""
    partition = packing.partition
    wanted = [partition.dims[1] - 1] * packing.lattice.time + [0] * packing.lattice.rank
    found = torch.stack([packing.coordinates(dim) == place for dim, place in enumerate(wanted, 1)]).all(0)
    places, samples = packing.placed(found.nonzero().flatten()), packing.placed(packing.coordinates(0)[found])
    tokens = h.new_zeros(packing.dims[0], h.shape[-1]).index_add(0, samples, h.flatten(0, 1)[places])
    return summed(tokens, packing.group)
