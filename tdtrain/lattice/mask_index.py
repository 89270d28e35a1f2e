"""A batch's mask together with its index tables, which a DataLoader's worker can build."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tdtrain.lattice.grouping import Grouping
from tdtrain.lattice.layout import Layout, RaggedIndex, RaggedLines, RowIndex
from tdtrain.lattice.transfer import aligned_size, join_bytes, send, split_bytes
from tdtrain.ops.gate import mark_varying

AnyModule = TypeVar("AnyModule", bound=nn.Module)


class MaskIndex:
    """What `LatticeModel.mask_indexer()` makes of `present`. The model takes it in place of that mask.

    `mask` is the `present` that it was made from. Between processes, into pinned memory and to a device,
    the mask and all the tables travel as one buffer.
    """

    def __init__(self, mask: Tensor, layouts: Sequence[Layout], made_for: str = "") -> None:
        self.mask, self.layouts, self.made_for = mask, list(layouts), made_for
        self.for_compiler: list[Any] = [_Varying(layout) if layout.bucketed else layout for layout in layouts]
        self._buffer: Tensor | None = None

    def pin_memory(self) -> "MaskIndex":
        """A DataLoader with `pin_memory=True` calls this."""
        return self._over(self._joined().pin_memory()) if torch.cuda.is_available() else self

    def to(self, device: torch.device | str, non_blocking: bool = True) -> "MaskIndex":
        """With `mask` and the tables on `device`. A copy from the host never needs to block."""
        device = torch.device(device)
        return self if device == self.mask.device else self._over(send(self._joined(), device))

    def __reduce__(self) -> tuple[Any, ...]:
        # Each tensor that passes between processes costs a shared file, unless it holds no data.
        outline = self._mapped(lambda table: torch.empty_like(table, device="meta"))
        return _restore, (outline.mask, outline.layouts, self.made_for, self._joined())

    def _tables(self) -> list[Tensor]:
        return [self.mask, *(table for layout in self.layouts for table in layout.buffers())]

    def _joined(self) -> Tensor:
        tables = self._tables()
        if self._buffer is not None and len(self._buffer) == sum(map(aligned_size, tables)):
            return self._buffer
        return join_bytes(tables)

    def _over(self, buffer: Tensor) -> "MaskIndex":
        """The same index, with its tables as views of `buffer`."""
        views = iter(split_bytes(buffer, self._tables()))
        index = self._mapped(lambda _: next(views))
        index._buffer = buffer
        return index

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "MaskIndex":
        """`change` meets the tables in the order of `_tables`."""
        return MaskIndex(
            change(self.mask), [_map_buffers(layout, change) for layout in self.layouts], self.made_for
        )


class _Varying:
    """A batch's layout for `torch.compile`, which takes a module's buffers to be the same at each call."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self.lead, self.bucketed, self.mask = layout, layout.lead, True, layout.mask
        tables = {name: table for name, table in layout.named_buffers(recurse=False) if name != "mask"}
        vars(self).update(tables)
        varying: list[Any] = [*tables.values()]
        self._lines: dict[str, RaggedLines] = {}
        for key, index in layout.groupings.items():
            if isinstance(index, RaggedIndex):
                lines = index.tables()
                self._lines[key] = lines._replace(ragged=lines.ragged._replace(buckets=()))
                varying += [lines.ragged.line, lines.ragged.places, lines.cell_of_slot, lines.slot_of_cell]
        mark_varying(table for table in varying if table is not None)

    def lines(self, grouping: Grouping) -> RaggedLines:
        return self._lines.get(grouping.key("ragged", self.lead)) or self._layout.lines(grouping)

    def rows(self, grouping: Grouping) -> RowIndex:
        return self._layout.rows(grouping)

    def merged_slots(self, factors: Sequence[int]) -> Tensor:
        return self.slots_in_boxes  # type: ignore[attr-defined]


def _restore(mask: Tensor, layouts: list[Layout], made_for: str, buffer: Tensor) -> MaskIndex:
    return MaskIndex(mask, layouts, made_for)._over(buffer)


def _map_buffers(module: AnyModule, change: Callable[[Tensor], Tensor]) -> AnyModule:
    """A copy with other buffers. `Module.to` would alter the original."""
    twin = copy.copy(module)
    twin._buffers = {name: change(table) for name, table in module.named_buffers(recurse=False)}
    twin._modules = {name: _map_buffers(child, change) for name, child in module.named_children()}
    return twin
