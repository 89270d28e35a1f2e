"""One axis per layer."""

from torch import nn

from tdtrain.compose.stack import Composition
from tdtrain.lattice.plan import Step


class AxialScan(Composition):
    """Each layer is `x + dropout(mixer(LayerNorm(x)))` over every line along that layer's axis."""

    def build_layer(self, index: int, step: Step) -> list[nn.Module]:
        return [self.sweep(self.new_mixer(step.axis), step.axis, step.direction)]
