"""The vision transformer (Dosovitskiy et al., 2021), for lattices of any rank."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from tdtrain.errors import require_count
from tdtrain.lattice.geometry import Lattice
from tdtrain.models.lattice_model import LatticeModel
from tdtrain.models.pretrained import Pretrained


class ViT(LatticeModel):
    """Flatten, plus patches and positions: `(B, [T,] *shape, d_input)` to `(B, d_output)`.

    `pool` is `cls`, `mean`, or None for an output per cell. `options` are those of `LatticeModel`,
    so any composition and mixer can go inside.
    """

    def __init__(
        self,
        lattice: Lattice,
        d_input: int,
        d_output: int,
        *,
        patch: int | Sequence[int] = 4,
        pool: str | None = "mean",
        **options: Any,
    ) -> None:
        options = {"composition": "flatten", "positions": "full"} | options
        super().__init__(lattice, d_input, d_output, patch=patch, pool=pool, **options)

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path,
        *,
        n_classes: int | None = None,
        image_size: int | Sequence[int] | None = None,
        freeze: bool = False,
    ) -> "ViT":
        """A Hugging Face ViT, by id or folder, in eval mode. It takes normalised `(B, H, W, C)` images.

        `n_classes` puts a new head on it, `image_size` resamples its positions, and `freeze` leaves only
        the head to train. With no classifier and no `n_classes`, it gives the class token's features.
        """
        if n_classes is not None:
            require_count("n_classes", n_classes)
        checkpoint = Pretrained(source)
        size = checkpoint.image_size if image_size is None else image_size
        lattice = Lattice([size, size] if isinstance(size, int) else size, ("height", "width"))
        d_output = n_classes or checkpoint.n_classes
        model = cls(lattice, checkpoint.channels, d_output or 1, **checkpoint.architecture)
        checkpoint.load_into(model, with_head=n_classes is None and d_output > 0)
        if not d_output:
            model.head = nn.Identity()  # type: ignore[assignment]
        model.requires_grad_(not freeze).head.requires_grad_(True)
        return model.eval()
