"""Every present cell of a sample in one sequence."""

from typing import Any

from torch import nn

from tdtrain.compose.stack import Composition, MixerSource
from tdtrain.errors import UsageError
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.limits import require_flags
from tdtrain.lattice.plan import ScanPlan, Step
from tdtrain.mixers.base import Mixer


class Flatten(Composition):
    """Each layer is `x + dropout(mixer(LayerNorm(x)))` over the present cells in row-major order.

    The plan gives the depth only. No position is added. `options` are those of `Composition`.

    Args:
        join_time: make one time-major sequence of all steps. Without it each step is mixed alone.
    """

    follows_plan = False

    def __init__(
        self,
        mixer: MixerSource,
        plan: ScanPlan,
        lattice: Lattice,
        d_model: int,
        *,
        dropout: float = 0.0,
        norm: bool | str = True,
        residual: bool = True,
        chunk: int | None = None,
        join_time: bool = True,
        **options: Any,
    ) -> None:
        require_flags(join_time=join_time)
        if not join_time and not lattice.rank:
            raise UsageError(f"With join_time=False there is nothing to mix on {lattice!r}.")
        self.join_time = join_time
        super().__init__(
            mixer,
            plan,
            lattice,
            d_model,
            dropout=dropout,
            norm=norm,
            residual=residual,
            chunk=chunk,
            **options,
        )

    @property
    def seq_len(self) -> int:
        """Tokens per time step: the lattice's present cells."""
        return self.lattice.n_valid

    def build_layer(self, index: int, step: Step) -> list[nn.Module]:
        mixer = self.new_mixer()
        joined = self.lattice.time and self.join_time
        # A causal scan sees only the earlier cells of its own step, so odd layers take them in reverse.
        mirror = joined and self.causal and index % 2 == 1 and isinstance(mixer, Mixer) and not mixer.attends
        return [self.sweep(mixer, self.lattice.axis_names if joined else self.lattice.names, mirror=mirror)]

    def extra_repr(self) -> str:
        return (
            f"d_model={self.d_model}, layers={len(self.plan)}, tokens={self.seq_len}, "
            f"join_time={self.join_time}, lattice={self.lattice!r}"
        )
