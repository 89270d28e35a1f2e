"""The vision transformer (Dosovitskiy et al., 2021), for lattices of any rank."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tdtrain.lattice.geometry import Lattice
from tdtrain.models.lattice_model import LatticeModel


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
        the head to train.
        """
        from tdtrain.models.pretrained import Pretrained

        checkpoint = Pretrained(source)
        size = image_size or checkpoint.image_size
        lattice = Lattice([size, size] if isinstance(size, int) else size, ("height", "width"))
        model = cls(lattice, checkpoint.channels, n_classes or checkpoint.n_classes, **checkpoint.architecture)
        checkpoint.load_into(model, with_head=n_classes is None)
        model.requires_grad_(not freeze).head.requires_grad_(True)
        return model.eval()
