"""A model's forward pass over one slab. It calls the model's own layers, in the model's own order."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.mask_index import MaskIndex
from tdtrain.lattice.packing import check_input, check_present
from tdtrain.lattice.scales import Scale, coarsened
from tdtrain.lattice.slab import Slab
from tdtrain.models.lattice_model import Encoded, LatticeModel
from tdtrain.models.pooling import ClassToken, with_class_slice
from tdtrain.ops.padding import zero_padded
from tdtrain.parallel.cells import SlabCells, SlabPatches
from tdtrain.parallel.collectives import summed
from tdtrain.parallel.cuts import Cut
from tdtrain.parallel.partition import Partition, SlabPacking
from tdtrain.parallel.stream import first_packing, run_stack

KEPT_PARTITIONS = 8  # for a fixed mask: training, validation, and their last batches


class SlabForward:
    """Stands in for `model.forward`."""

    def __init__(self, model: LatticeModel, group: ProcessGroup) -> None:
        self.model, self.group = model, group
        self._partitions: dict[tuple[Any, ...], Partition] = {}
        self._of_this_batch: list[Partition] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "SlabForward":
        return SlabForward(memo[id(self.model)], self.group)

    def __call__(
        self, x: Tensor, present: Tensor | MaskIndex | None = None, condition: Tensor | None = None
    ) -> Tensor:
        lattice, stack = self.model.lattice, self.model.stack
        slab = Slab(lattice.shape, self.group.rank(), self.group.size())
        lead = 1 + lattice.time
        if is_whole := x.shape[lead:-1] == lattice.shape:
            x = slab.cut(x, lead)
        check_input(lattice.resized(slab.own_shape), x, None, self.model.d_input)
        if present is not None:
            present = (present.mask if isinstance(present, MaskIndex) else present).cpu()
            check_present(present, (*x.shape[:lead], *lattice.shape))
        # A sample skips a block in all its slabs, so that is drawn with the seed that they share.
        further = stack.block_inputs(condition, stack.kept_paths(len(x), self.model.embed.weight), len(x))
        with self._noise_of_its_own(x.device):
            y = self._predict(x, present, further)
        while self._of_this_batch:
            self._of_this_batch.pop().release()
        if self.model.pool or not is_whole:
            return y
        return summed(zero_padded(y, lead + slab.axis, slab.start, slab.edges[-1] - slab.stop), self.group)

    def _predict(self, x: Tensor, present: Tensor | None, further: Sequence[tuple[Any, ...]]) -> Tensor:
        model, lead, exists = self.model, x.shape[: 1 + self.model.lattice.time], None
        mask = _mask(model.lattice, present)
        whole = None if mask is None else mask.expand(*lead, *model.lattice.shape)
        cells = SlabCells(model.lattice, whole, self.group, x.device)
        if model.stem is not None:
            x = F.gelu(own := cells.convolved(model.stem, x))
        if model.patches is not None:
            x, exists = (patches := SlabPatches(model.patches, cells, lead)).split(x)
            present = None if present is None or mask is None else coarsened(mask, model.patches.sizes)
        inputs: list[Any] = [x, exists]
        if model.tubelets is not None:
            inputs = [model.tubelets.split(part) for part in inputs]
            present = None if present is None else model.tubelets.split(present.unsqueeze(-1)).any(-1)

        lead, stack = inputs[0].shape[: len(lead)], model.stack
        scales = stack.scales if model.class_token is None else [Scale(model.tokens)]
        partition = self._partition(scales, present, lead, x.device)
        home = partition.even(cells.dim)
        packing = first_packing(stack, partition) if model.class_token is None else home
        h = model.embed(*(None if part is None else home.moved(home.pack(part), packing) for part in inputs))
        if model.positions is not None:
            h = model.positions(h, packing)
        if model.class_token is not None:
            longer = None if present is None else with_class_slice(present, model.tokens)
            inner = self._partition(stack.scales, longer, lead, h.device)
            h, packing = _with_class_token(model.class_token, h, packing, inner)
            balanced = first_packing(stack, inner)
            h, packing = run_stack(stack, packing.moved(h, balanced), balanced, further)
            return model.head(model.norm(_class_token_of(h, packing)))
        h, packing = run_stack(stack, h, packing, further)
        h = model.norm(h)
        if model.pool:
            return model.head(_mean(h, packing))

        head = (model.refinement or model).head
        if model.tubelets is None:
            y = home.unpack(packing.moved(head(h), home))
        else:
            y = head(model.at_each_step(Encoded(packing.moved(h, home), home, None, None, x, exists)))
            y = y * 0 if home.is_idle else y  # its one token stands in for none
        y = y if model.patches is None else patches.merge(y)
        if model.refinement is None:
            return y
        return cells.zeroed(model.head(F.gelu(cells.convolved(model.refinement.join, F.gelu(y + own)))))

    def _partition(
        self, scales: Sequence[Scale], present: Tensor | None, lead: Sequence[int], device: torch.device
    ) -> Partition:
        if present is not None:
            self._of_this_batch.append(_new_partition(scales, present, lead, self.group, device))
            return self._of_this_batch[-1]
        key = id(scales[0].lattice), *lead, device, torch.is_inference_mode_enabled()
        kept = self._partitions.pop(key, None)
        self._partitions[key] = kept or _new_partition(scales, None, lead, self.group, device)
        if len(self._partitions) > KEPT_PARTITIONS:
            self._partitions.pop(next(iter(self._partitions))).release()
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
                torch.cuda.manual_seed(seed)
            yield


def _mask(lattice: Lattice, present: Tensor | None) -> Tensor | None:
    if lattice.is_dense:
        return present
    return lattice.mask if present is None else present & lattice.mask


def _new_partition(
    scales: Sequence[Scale],
    present: Tensor | None,
    lead: Sequence[int],
    group: ProcessGroup,
    device: torch.device,
) -> Partition:
    (lattice, groupings, _), *rest = scales
    mask, coarser = _mask(lattice, present), None
    if rest:
        merged = None if present is None or mask is None else coarsened(mask, rest[0].factors)
        coarser = _new_partition(rest, merged, lead, group, device)
    if mask is None and any(grouping.rule for grouping in groupings):  # such rows always come from tables
        mask = torch.ones((), dtype=torch.bool, device="cpu").expand(lattice.shape)
    return Partition(lattice, mask, lead, group, device, groupings, coarser)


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
