"""The masked autoencoder (He et al., 2022), for any rank, composition, mixer and mask."""

import math
from typing import Any, Literal

from torch import Tensor

from tdtrain.lattice.geometry import Lattice
from tdtrain.models.lattice_model import Encoded, LatticeModel
from tdtrain.ops import Linear

FLAT_DECODER = 1024  # the most tokens of a sample that the decoder takes as one sequence
HEAD_WIDTH = 16


class MaskedAutoencoder(LatticeModel):
    """A `LatticeModel` that has an output at absent cells too.

    Its own layers are the encoder, and run on present tokens only. `head` narrows those to `d_decoder`, and
    `decoder`, a small model of attention, runs on all tokens. `steps` is the usual length of time.
    `decoder_layers="auto"` is the fewest that join any two tokens.
    """

    def __init__(
        self,
        lattice: Lattice,
        d_input: int,
        d_output: int,
        *args: Any,
        d_decoder: int = 32,
        decoder_layers: int | Literal["auto"] = "auto",
        steps: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(lattice, d_input, d_output, *args, **options)
        # A token reads the steps that it restores, so that hiding those makes it absent.
        self.tubelets = self.tubelets and self.tubelets._replace(lags=False)
        self.refinement, self.to_steps, self.head = None, None, Linear(self.stack.d_model, d_decoder)
        self._linears = tuple(module for module in self.modules() if isinstance(module, Linear))
        grid = self.tokens.shape if self.patches is None else self.patches.trained_grid
        length, cells = self.tubelets.size if self.tubelets else 1, self.patches.volume if self.patches else 1
        is_flat = steps / length * math.prod(grid) <= FLAT_DECODER
        fewest = 1 if is_flat else len(self.tokens.long_axes)
        self.decoder = LatticeModel(
            self.tokens,
            d_decoder,
            length * cells * d_output,
            "flatten" if is_flat else "axial",
            d_model=d_decoder,
            n_layers=fewest if decoder_layers == "auto" else decoder_layers,
            n_heads=math.gcd(d_decoder, max(d_decoder // HEAD_WIDTH, 1)),
            causal=False,
            trained_shape=grid,
            other_shape=self.other_shape,
            strict=False,
        )

    def decode(self, encoded: Encoded) -> Tensor:
        """An absent token is 0 to the decoder, whose embedding's bias so serves as the mask token."""
        y = self.decoder(encoded.packing.unpack(self.head(encoded.tokens)))
        if self.tubelets is not None:
            y = self.tubelets.merge(y, encoded.patches.shape[1])
        return y if self.patches is None else self.patches.merge(y, None)
