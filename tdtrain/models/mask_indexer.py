"""From a batch's `present` to the index tables that one model needs."""

from dataclasses import dataclass

from torch import Tensor

from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.layout import sample_layout
from tdtrain.lattice.mask_index import MaskIndex
from tdtrain.lattice.packing import check_present
from tdtrain.lattice.scales import Scale, sample_layouts
from tdtrain.models.patches import cut_patches
from tdtrain.models.pooling import with_class_slice
from tdtrain.models.tubelets import Tubelets


@dataclass(frozen=True)
class MaskIndexer:
    """Plain data on the CPU, so that it can be sent to a DataLoader's workers."""

    cells: Lattice
    patch: tuple[int, ...] | None
    tubelets: Tubelets | None
    tokens: Lattice
    has_class_token: bool
    scales: tuple[Scale, ...]
    """The stack's."""
    bucketed: bool

    def __call__(self, present: Tensor) -> MaskIndex:
        """The index holds the stack's layout at each scale, after the tokens' if there is a class token."""
        check_present(present, (*present.shape[: 1 + self.cells.time], *self.cells.shape))
        present = present.cpu()
        mask, layouts = self.of_tokens(present), []
        if self.has_class_token:
            layouts.append(sample_layout(self.tokens, mask, (), self.bucketed))
            mask = with_class_slice(mask, self.tokens)
        return MaskIndex(present, layouts + sample_layouts(self.scales, mask, self.bucketed), self.geometry)

    def of_tokens(self, mask: Tensor) -> Tensor:
        """A token is present if any of its cells is."""
        if self.patch is not None:
            mask = cut_patches((mask & self.cells.mask).unsqueeze(-1), self.patch).any(-1)
        return mask if self.tubelets is None else self.tubelets.split(mask.unsqueeze(-1)).any(-1)

    def index(self, present: Tensor | MaskIndex) -> MaskIndex:
        """Index a mask, or check that an index fits."""
        if not isinstance(present, MaskIndex):
            return self(present)
        if present.made_for != self.geometry:
            raise UsageError(
                f"This MaskIndex is for a model of {present.made_for}, not of {self.geometry}. "
                "Make it with this model's mask_indexer()."
            )
        return present

    @property
    def geometry(self) -> str:
        patches = "" if self.patch is None else f", in patches of {self.patch}"
        steps = "" if self.tubelets is None else f", in {self.tubelets}"
        token = f", with a class token ({self.scales[0].lattice})" if self.has_class_token else ""
        stages = "".join(f", merged by {scale.factors}" for scale in self.scales[1:])
        return f"{self.cells}{patches}{steps}{token}{stages}"
