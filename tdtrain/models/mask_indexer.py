"""From a batch's `present` to the index tables that one model needs."""

from dataclasses import dataclass

from torch import Tensor

from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.layout import Grouping, sample_layout
from tdtrain.lattice.mask_index import MaskIndex
from tdtrain.lattice.packing import check_present
from tdtrain.models.patches import cut_patches
from tdtrain.models.pooling import with_class_slice


@dataclass(frozen=True)
class MaskIndexer:
    """Plain data on the CPU, so that it can be sent to a DataLoader's workers."""

    cells: Lattice
    patch: tuple[int, ...] | None
    tokens: Lattice
    with_class_token: Lattice | None
    groupings: tuple[Grouping, ...]
    bucketed: bool

    def __call__(self, present: Tensor) -> MaskIndex:
        """The index holds the tokens' layout, and then the stack's own if a class token sets it apart."""
        check_present(present, (*present.shape[: 1 + self.cells.time], *self.cells.shape))
        present = mask = present.cpu()
        if self.patch is not None:
            mask = cut_patches((mask & self.cells.mask).unsqueeze(-1), self.patch).any(-1)
        if self.with_class_token is None:
            layouts = [sample_layout(self.tokens, mask, self.groupings, self.bucketed)]
        else:
            longer = with_class_slice(mask, self.tokens)
            layouts = [
                sample_layout(self.tokens, mask, (), self.bucketed),
                sample_layout(self.with_class_token, longer, self.groupings, self.bucketed),
            ]
        return MaskIndex(present, layouts, self._geometry)

    def index(self, present: Tensor | MaskIndex) -> MaskIndex:
        """Index a mask, or check that an index fits."""
        if not isinstance(present, MaskIndex):
            return self(present)
        if present.made_for != self._geometry:
            raise UsageError(
                f"This MaskIndex is for a model of {present.made_for}, not of {self._geometry}. "
                "Make it with this model's mask_indexer()."
            )
        return present

    @property
    def _geometry(self) -> str:
        patches = "" if self.patch is None else f", in patches of {self.patch}"
        token = "" if self.with_class_token is None else f", with a class token ({self.with_class_token})"
        return f"{self.cells}{patches}{token}"
