"""Every present cell of a sample in one sequence."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from tdtrain.compose.stack import Composition, MixerSource
from tdtrain.errors import UsageError, require_choice
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.limits import require_flags
from tdtrain.lattice.plan import ScanPlan, Step
from tdtrain.lattice.rules import StepWindows, Windows
from tdtrain.lattice.scans import SCANS, Scan, cyclic_scan
from tdtrain.mixers.base import Mixer


class Flatten(Composition):
    """Each layer is `x + dropout(mixer(LayerNorm(x)))` over the present cells, in the order of `scan`.

    The plan gives the depth only. No position is added. `options` are those of `Composition`.

    Args:
        join_time: make one time-major sequence of all steps. Without it each step is mixed alone.
        scan: the order of a step's cells: `raster`, which is row-major; `cyclic`, which turns the axes' order
            and direction by layer; `snake`; or `hilbert`.
    """

    follows_plan = False

    def __init__(
        self,
        mixer: MixerSource | Sequence[MixerSource],
        plan: ScanPlan,
        lattice: Lattice,
        d_model: int,
        *,
        dropout: float = 0.0,
        norm: bool | str = True,
        residual: bool = True,
        chunk: int | None = None,
        join_time: bool = True,
        scan: str = "raster",
        **options: Any,
    ) -> None:
        require_flags(join_time=join_time)
        require_choice("scan", scan, SCANS)
        if not join_time and not lattice.rank:
            raise UsageError(f"With join_time=False there is nothing to mix on {lattice!r}.")
        self.join_time, self.scan = join_time, scan
        self.n_scans = 0  # the layers whose mixer heeds the order of the cells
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
        return [self.sweep_windows(index, self.lattice.shape)]

    def sweep_windows(
        self, index: int, sizes: Sequence[int], shifted: bool = False, steps: StepWindows | None = None
    ) -> nn.Module:
        """A new mixer inside windows of these sizes, which may be the lattice's own."""
        mixer, joined = self.new_mixer(), self.lattice.time and self.join_time
        axes, scan = self.lattice.axis_names if joined else self.lattice.names, Scan()
        n_axes = sum(length > 1 for length in map(min, sizes, self.lattice.shape))
        if not (isinstance(mixer, Mixer) and mixer.attends):
            # A causal scan sees only the earlier cells of its own step, so odd layers take them in reverse.
            mirror = joined and self.causal and index % 2 == 1 and isinstance(mixer, Mixer)
            scan = Scan(self.scan, backward=mirror)
            if self.scan == "cyclic":
                scan = cyclic_scan(self.n_scans, n_axes)
            self.n_scans += 1
        windows = Windows(self.lattice, sizes, shifted, scan)
        in_order = n_axes < 2 or (scan.kind in ("raster", "cyclic") and not scan.turn)
        if windows.sizes == self.lattice.shape and steps is None and in_order:
            return self.sweep(mixer, axes, mirror=scan.backward)
        return self.sweep(mixer, axes, rule=windows, steps=steps)

    def extra_repr(self) -> str:
        return (
            f"d_model={self.d_model}, layers={len(self.plan)}, tokens={self.seq_len}, "
            f"join_time={self.join_time}, lattice={self.lattice!r}"
        )
