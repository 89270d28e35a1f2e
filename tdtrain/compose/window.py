"""The cells of one window in a sequence."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from tdtrain.compose.flatten import Flatten
from tdtrain.compose.stack import MixerSource
from tdtrain.errors import UsageError, require_count
from tdtrain.lattice.geometry import Lattice
from tdtrain.lattice.plan import ScanPlan, Step
from tdtrain.lattice.rules import StepWindows


class Window(Flatten):
    """`Flatten` inside windows, which shift by half their size on odd layers, as in Swin (Liu et al., 2021).

    Windows wrap round a periodic axis, and are cut off at any other edge. One that covers an axis does not
    shift along it. `options` are those of `Flatten`.

    Args:
        window: the tokens in a window along every axis, time included; or a list by axis, which may leave out
            time to take all steps.
    """

    def __init__(
        self,
        mixer: MixerSource | Sequence[MixerSource],
        plan: ScanPlan,
        lattice: Lattice,
        d_model: int,
        *,
        window: int | Sequence[int] = 4,
        **options: Any,
    ) -> None:
        is_list = isinstance(window, Sequence) and not isinstance(window, str)
        sizes: list[Any] = [*window] if is_list else [window] * len(lattice.axis_names)  # type: ignore[misc]
        if len(sizes) not in (lattice.rank, len(lattice.axis_names)):
            raise UsageError(f"window={sizes} needs one size for each axis of {lattice!r}, or a single size.")
        for size in sizes:
            require_count("window", size)
        self.steps = sizes.pop(0) if len(sizes) > lattice.rank else None
        self.sizes = tuple(sizes)
        if is_list and (self.steps or 1) > 1 and not options.get("join_time", True):
            raise UsageError(f"window={window} spans {self.steps} steps, so it needs join_time.")
        super().__init__(mixer, plan, lattice, d_model, **options)

    @property
    def covers_lattice(self) -> bool:
        """Whether one window holds a whole step."""
        return all(size >= length for size, length in zip(self.sizes, self.lattice.shape, strict=True))

    def build_layer(self, index: int, step: Step) -> list[nn.Module]:
        shifted, steps = index % 2 == 1, None
        if self.steps is not None and self.lattice.time and self.join_time:
            # Time has no known end, so the first window grows: a sequence that one window covers stays whole.
            steps = StepWindows(self.steps + shifted * (self.steps // 2), self.steps)
        return [self.sweep_windows(index, self.sizes, shifted, steps)]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, window={self.sizes}, steps={self.steps}"
